"""Calibrated weights in the cache folder, and the graph's view of them. None of this needs torch.

A calibration is a folder named after a hash of all that decides its weights. It has one safetensors file for each
half of a layer and one for the head. Every file is written whole or not at all, so a run can stop anywhere.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from mobilize.errors import PlatformError
from mobilize.export.quantize import Floats, Format, Matrix, Packed, Weights
from mobilize.files import cache_dir, replacing

# Raise this whenever the files or the method change, so that no stale weights are used.
VERSION = 1

Arrays = dict[str, NDArray[Any]]


def digest(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *inputs], sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def named(cls, key: str) -> "Store":
        return cls(cache_dir(f"calibration/{key}"))

    def path(self, part: str) -> Path:
        return self.folder / f"{part}.safetensors"

    def has(self, part: str) -> bool:
        """False for a file that was cut short, too, so it is made again."""
        try:
            with safe_open(self.path(part), "np"):
                return True
        except (FileNotFoundError, SafetensorError):
            return False

    def remove_scraps(self) -> None:
        """Delete what a killed run was in the middle of writing."""
        for scrap in self.folder.glob(".*"):
            shutil.rmtree(scrap, ignore_errors=True)

    def load(self, part: str) -> Arrays:
        return load_file(self.path(part))

    def save(self, part: str, arrays: Arrays) -> None:
        try:
            with replacing(self.path(part)) as partial:
                save_file(arrays, partial)
        except (OSError, SafetensorError) as error:
            raise PlatformError(
                f"Can't write in {self.folder}: {error}. Free some space, or set MOBILIZE_CACHE to another folder."
            ) from error


def parts(layers: int) -> list[str]:
    return [*(f"half-{index}" for index in range(2 * layers)), "head"]


@dataclass(frozen=True)
class CalibratedWeights:
    """What calibration made, and `rest` for what it left alone."""

    store: Store
    layers: int
    formats: Mapping[str, Format]
    rest: Weights

    @cached_property
    def _places(self) -> dict[str, Path]:
        places: dict[str, Path] = {}
        for path in map(self.store.path, parts(self.layers)):
            with safe_open(path, "np") as file:
                places |= dict.fromkeys(file.keys(), path)
        return places

    def _read(self, name: str) -> Any:
        if name not in self._places:
            return None
        with safe_open(self._places[name], "np") as file:
            return file.get_tensor(name)

    def matrix(self, name: str) -> Matrix:
        def slices() -> Iterator[Packed]:
            yield Packed(self._read(name), self._read(f"{name}.scales"))

        plain = self.rest.matrix(name)
        return Matrix(name, plain.rows, plain.columns, self.formats[name], slices) if name in self._places else plain

    def vector(self, name: str) -> Floats | None:
        found: Floats | None = self._read(name)
        return self.rest.vector(name) if found is None else found
