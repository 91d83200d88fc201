"""The tensors in a checkpoint's safetensors files, read a slice at a time.

The safetensors library maps a whole file, so every page that is read stays in the process's resident set. Here it
only validates a file; the values are read with plain reads, which keeps the memory of an export flat.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.parallel import Outcome, ordered_map

SLICE_VALUES = 1 << 17  # 512 kB of float32, which stays in a core's cache between the passes over it
INDEX = "model.safetensors.index.json"

_DTYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


@dataclass(frozen=True)
class WeightTensor:
    """A tensor whose values are read only when they are asked for."""

    shape: tuple[int, ...]
    dtype: str  # in the file
    rows: Callable[[int, int], Floats]  # reads rows, given the first one's index and a count

    @staticmethod
    def of(values: Floats) -> "WeightTensor":
        return WeightTensor(values.shape, "F32", lambda start, count: values[start : start + count].copy())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in _DTYPES

    @property
    def stored_bytes(self) -> int:
        return self.size * int(np.dtype(_DTYPES[self.dtype]).itemsize)

    def slices(self, values: int = SLICE_VALUES) -> Iterator[Floats]:
        """Whole rows, about `values` numbers at a time."""
        return starmap(self.rows, self._spans(values))

    def map_slices(self, function: Callable[[Floats], Outcome], values: int = SLICE_VALUES) -> Iterator[Outcome]:
        """Apply `function` to each slice, on several threads, and yield in order. It may overwrite the slice."""
        return ordered_map(lambda span: function(self.rows(*span)), self._spans(values))

    def _spans(self, values: int) -> Iterator[tuple[int, int]]:
        step = max(1, values // math.prod(self.shape[1:]))
        return ((start, min(step, self.shape[0] - start)) for start in range(0, self.shape[0], step))

    def read(self) -> Floats:
        return self.rows(0, self.shape[0])


Tensors = Mapping[str, WeightTensor]


def _read_rows(name: str, path: Path, header_bytes: int, entry: dict[str, Any], start: int, count: int) -> Floats:
    dtype = np.dtype(_DTYPES[entry["dtype"]])
    width = math.prod(entry["shape"][1:])
    offset = header_bytes + entry["data_offsets"][0] + start * width * dtype.itemsize
    rows = np.fromfile(path, dtype, count * width, offset=offset).astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        raise BadInputError(
            f"{name} in {path} holds NaN or infinity in row {start + int(np.isfinite(rows).argmin()) // width}. The "
            "checkpoint is damaged or its training diverged: download it again, or export an earlier save."
        )
    return rows.reshape(count, *entry["shape"][1:])


def weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files that hold the model. As in transformers, one whole file beats an index."""
    index = {} if (folder / "model.safetensors").is_file() else read_json(folder / INDEX)
    if not index:
        return ["model.safetensors"]
    names = index.get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise BadInputError(f"{folder / INDEX} must map each tensor to a file beside it. Download it again.")
    return sorted(set(names.values()))


def read_tensors(folder: Path) -> dict[str, WeightTensor]:
    tensors = dict[str, WeightTensor]()
    for path in (folder / name for name in weight_files(folder)):
        if not (path.is_file() or path.is_symlink()):
            raise BadInputError(f"{path} is missing, and {INDEX} lists it. Download the rest of the checkpoint.")
        tensors |= read_file(path)
    return tensors


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Write the float tensors as a safetensors file, a slice at a time. The library would need them all in memory."""
    floats = sorted(((name, t) for name, t in tensors.items() if t.is_float), key=lambda item: item[1].dtype != "F32")
    header = dict[str, Any](__metadata__={"format": "pt"})
    end = 0
    for name, tensor in floats:
        start, end = end, end + tensor.stored_bytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in floats:
            for rows in tensor.slices() if tensor.shape else [tensor.rows(0, 1)]:
                file.write(rows.astype(_DTYPES[tensor.dtype]).tobytes())


def read_file(path: Path) -> dict[str, WeightTensor]:
    if not path.is_file():
        raise BadInputError(f"{path} is a link to a file that is gone. Download it again, or copy it with `cp -L`.")
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise BadInputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        try:
            with safe_open(path, "np") as checked:
                saved_by = (checked.metadata() or {}).get("format")
        except SafetensorError as error:
            raise BadInputError(f"{path} is truncated or damaged ({error}). Download it again.") from error
        length = int.from_bytes(start, "little")
        entries = json.loads(file.read(length))
    if saved_by == "mlx":
        raise BadInputError(f"{path} is an MLX checkpoint. Export the model that it was converted from.")
    entries.pop("__metadata__", None)
    return {
        name: WeightTensor(tuple(entry["shape"]), entry["dtype"], partial(_read_rows, name, path, 8 + length, entry))
        for name, entry in entries.items()
    }


def decoder_tensors(tensors: Tensors, shape: Shape) -> dict[str, WeightTensor]:
    """The decoder's part of a checkpoint, under the names that `shape` uses."""
    kept = {}
    for name, tensor in tensors.items():
        there, here = next((pair for pair in shape.prefixes if name.startswith(pair[0])), ("", ""))
        if here is not None:
            kept[here + name.removeprefix(there)] = tensor
    return kept


def check_tensors(tensors: Tensors, shape: Shape, source: str) -> None:
    """Refuse a checkpoint that doesn't hold exactly what its config describes."""
    expected = shape.tensors
    mismatch = f"The weights of {source} don't match its config.json"
    fix = "Use the config.json that was saved with these weights."
    for name, size in expected.items():
        if name not in tensors:
            raise BadInputError(f"{mismatch}: {name} is missing. {fix}")
        if not tensors[name].is_float:
            raise BadInputError(
                f"{name} of {source} is stored as {tensors[name].dtype}, so the checkpoint is already quantized. "
                "Export the original bf16, f16 or f32 model."
            )
        if tensors[name].shape != size:
            raise BadInputError(f"{mismatch}: {name} is {list(tensors[name].shape)}, not {list(size)}. {fix}")
    # Old versions of transformers saved the rotary frequencies, and some tools save a tied head twice.
    for name in sorted(tensors.keys() - expected.keys()):
        if name == shape.lm_head.weight and same_values(tensors[name], tensors[shape.embedding.weight]):
            continue
        if not name.endswith("rotary_emb.inv_freq"):
            raise BadInputError(f"{mismatch}: it has no place for {name}. {fix}")


def same_values(a: WeightTensor, b: WeightTensor) -> bool:
    return a.shape == b.shape and a.is_float and b.is_float and all(map(np.array_equal, a.slices(), b.slices()))
