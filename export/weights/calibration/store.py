"""Calibrated weights in the cache folder, and the graph's view of them. None of this needs torch.

A calibration is a folder named after a hash of all that decides its weights. It has one safetensors file for each
block and one for the head. Every file is written whole or not at all, so a run can stop anywhere.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from mobilize.base.files import cache_dir, replacing
from mobilize.caches.folder import CALIBRATION, Claim, prune
from mobilize.errors import PlatformError
from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.matrix import Packed
from mobilize.export.weights.basis import Basis, Rotation
from mobilize.export.weights.stream import Weights
from mobilize.progress import Progress

# Raise one of these when the method or the files change, so that no stale weights are used.
VERSION, FILES_VERSION = 2, 2

Arrays = dict[str, NDArray[Any]]


def digest(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, FILES_VERSION, *inputs], sort_keys=True).encode()).hexdigest()[:24]


class Store:
    def __init__(self, key: str) -> None:
        self.folder = cache_dir(CALIBRATION) / key
        self._claim = Claim(self.folder)  # keeps the folder from being pruned for as long as this object lives

    def path(self, part: str) -> Path:
        return self.folder / f"{part}.safetensors"

    def has(self, part: str) -> bool:
        """Whether the part is stored whole. A file that was cut short counts as missing, so it is made again."""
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


@contextmanager
def locked(store: Store, doing: str, progress: Progress) -> Iterator[Store]:
    """Keep other exports out of a store. `doing` says what one that got there first is doing to the model."""
    lock = FileLock(store.folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress.note(f"Another export is {doing} this model. Waiting to use its result.")
        lock.acquire()
    try:
        store.remove_scraps()
        prune(store.folder.parent)
        yield store
        prune(store.folder.parent)
    finally:
        lock.release()


def parts(shape: Shape) -> list[str]:
    return [*(f"block-{index}" for index in range(len(shape.blocks))), "head"]


def calibrated_weights(store: Store, shape: Shape, weights: Weights, rotation: Rotation) -> Weights:
    """Return `weights` with the stored matrices and bases in place of those that calibration covered."""
    bases, matrices = {}, {}
    for part in parts(shape):
        with safe_open(store.path(part), "np") as file:
            for name in shape.matrices.keys() & file.keys():
                bases[name] = Basis(file.get_tensor(f"{name}.basis"), rotation.group_of(name))
                matrices[name] = partial(_read_matrix, store, part, name)
    return replace(weights, bases=bases, calibrated=matrices)


def _read_matrix(store: Store, part: str, name: str) -> Packed:
    with safe_open(store.path(part), "np") as file:
        return Packed(*(file.get_tensor(key) for key in (name, f"{name}.scales") if key in file.keys()))  # noqa: SIM118
