"""Logits from a bundle's own graph, run in LiteRT on the CPU."""

import atexit
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.options import Options

from mobilize.bundle.reader import DECODER, EMBEDDER, Bundle
from mobilize.errors import BadInputError
from mobilize.export.arrays import Floats
from mobilize.export.litert.unrounded import as_on_a_gpu
from mobilize.runtime import native_logs_hidden

MASKED = -0.7  # LiteRT-LM masks a position with this, times the largest number of the mask's type
UNROUNDED = "unrounded"  # the name of a changed copy of a graph's file
# The inputs that another graph looks up for each token, and that graph's model type.
_EMBEDDERS = {"embeddings": EMBEDDER, "per_layer_embeddings": "tf_lite_per_layer_embedder"}
_FED = {"tokens", "input_pos", "mask", "param_tensor", *_EMBEDDERS}


class UnsupportedGraphError(BadInputError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(path, why)
        self.path, self.why = path, why

    def __str__(self) -> str:
        return (
            f"mobilize can't take logits from the graph of {self.path}: {self.why}. `mobilize eval --tasks` measures "
            "any bundle that the runtime can run."
        )


@atexit.register
def _hide_last_logs() -> None:
    """Silence stderr at exit, when LiteRT frees its environment and logs each part of it."""
    if GraphRunner.used:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class GraphRunner:
    """Feeds a graph as LiteRT-LM does: prefills padded with zeros, and one cache that is updated in place.

    Setting `position` to 0 starts a new text.
    """

    used = False

    def __init__(
        self,
        graphs: Bundle | Mapping[str, Path],
        threads: int = 1,
        cache: Path | None = None,
        unrounded: bool = False,
    ) -> None:
        """Load a bundle's graphs, which copies them into memory, or map graphs from files, given by model type.

        With `cache`, XNNPACK keeps its repacked weights in that file. With `unrounded`, the decoder multiplies
        integer weights by float32 inputs, as a GPU does. For a file, that leaves `UNROUNDED` beside it.
        """
        GraphRunner.used = True
        self.path = graphs.path if isinstance(graphs, Bundle) else graphs[DECODER]
        self.position = 0
        self._source = graphs
        self._copies = list[bytes]()  # LiteRT reads from these for as long as it runs
        # In a bundle from litert-torch itself, the graph neither clears a running state nor recognizes our padding.
        self._unguarded = isinstance(graphs, Bundle) and graphs.has_unguarded_state
        with self._native():
            # Paths go as bytes, because LiteRT refuses a `str` of a file name that isn't UTF-8.
            cpu = CpuOptions(threads, xnnpack_weight_cache_path=os.fsencode(cache or ""))
            self._model = self._load(DECODER, cpu, unrounded)
            names = [name for name in self._model.get_signature_list() if name.startswith(("prefill", "decode"))]
            self._inputs = {name: self._model.get_input_tensor_details(name) for name in names}
            decode = self._check(self._inputs.get("decode", {}))
            self._prefills = {self._inputs[n]["input_pos"]["shape"][0]: n for n in names if n.startswith("prefill")}
            self.slots = int(decode["mask"]["shape"][-1])
            self._cache = {name: self._filled("decode", name, 0) for name in decode if name.startswith("kv_cache")}
            outputs = self._model.get_output_tensor_details("decode")
            results = [name for name in outputs if name not in self._cache]
            self._results = {name: self._model.create_output_buffer_by_name("decode", name) for name in results}
            self._vocabulary = outputs["logits"]["shape"][-1]
            self._embedders = {key: self._load(_EMBEDDERS[key], CpuOptions(1)) for key in _EMBEDDERS if key in decode}

    def __del__(self) -> None:
        with native_logs_hidden():  # LiteRT reports each thing that it frees
            for name in ("_cache", "_results", "_embedders", "_model"):
                vars(self).pop(name, None)

    def prefill(self, tokens: Sequence[int]) -> None:
        while len(tokens):
            # A prefill whose padding passed the end of the cache would be shifted back, over real tokens.
            room = [length for length in self._prefills if self.position + length <= self.slots]
            length = max((n for n in room if n <= len(tokens)), default=min(room, default=0))
            if length and not (self._unguarded and length > len(tokens)):
                self._run(self._prefills[length], tokens[:length], {})
            else:
                length = 1
                self.decode(tokens[0])
            tokens = tokens[length:]

    def decode(self, token: int) -> Floats:
        """Feed one token, and return the logits for the next."""
        self._run("decode", [token], self._results)
        return np.asarray(self._results["logits"].read(self._vocabulary, np.float32))

    def read_state(self, name: str) -> Floats:
        """A copy of one float32 tensor of the state."""
        shape = self._inputs["decode"][name]["shape"]
        return np.array(self._cache[name].read(math.prod(shape), np.float32)).reshape(shape)

    def write_state(self, name: str, values: Floats) -> None:
        self._cache[name].write(values)

    def _run(self, signature: str, tokens: Sequence[int], outputs: dict[str, Any]) -> None:
        details = self._inputs[signature]
        end = self.position + len(tokens)
        ids, positions = np.zeros((2, details["input_pos"]["shape"][0]), np.int32)
        ids[: len(tokens)] = tokens
        positions[: len(tokens)] = np.arange(self.position, end)
        visible = np.arange(self.slots) <= positions[:, None]
        visible[len(tokens) :] = False
        kind = np.dtype(details["mask"]["dtype"])
        mask = visible if kind == np.bool_ else np.where(visible, 0, MASKED * np.finfo(kind).max)
        values: dict[str, Any] = {"tokens": ids, "input_pos": positions, "mask": mask}
        with self._native():
            if self._unguarded and self.position == 0:
                self._cache = {name: self._filled("decode", name, 0) for name in self._cache}
            for key in self._embedders.keys() & details.keys():
                values[key] = [self._embed(key, token) for token in ids]
            if "param_tensor" in details:  # tells fused GPU operators which slots are written and read
                unused = details["param_tensor"]["shape"][-1] - 3
                values["param_tensor"] = [self.position, end, end, *[0] * unused]
            inputs = {name: self._filled(signature, name, value) for name, value in values.items() if name in details}
            self._model.run_by_name(signature, self._cache | inputs, self._cache | outputs)
        self.position = end

    def _embed(self, key: str, token: int) -> Any:
        model = self._embedders[key]
        signatures = model.get_signature_list()
        name = next((name for name in signatures if name.startswith("decode")), next(iter(signatures)))
        (source,), (result,) = signatures[name]["inputs"], signatures[name]["outputs"]
        given, taken = model.create_input_buffer_by_name(name, source), model.create_output_buffer_by_name(name, result)
        given.write(np.array([token], np.int32))
        model.run_by_name(name, {source: given}, {result: taken})
        shape = self._inputs["decode"][key]["shape"][2:]
        return taken.read(math.prod(shape), np.float32).reshape(shape)

    def _filled(self, signature: str, name: str, value: Any) -> Any:
        details = self._inputs[signature][name]
        buffer = self._model.create_input_buffer_by_name(signature, name)
        buffer.write(np.full(details["shape"], value, details["dtype"]))
        return buffer

    def _load(self, kind: str, cpu: Any, unrounded: bool = False) -> Any:
        if not isinstance(source := self._source, Bundle):
            path = source[kind].with_name(UNROUNDED) if unrounded else source[kind]
            if unrounded:
                with path.open("wb") as file:
                    file.writelines(as_on_a_gpu(np.memmap(source[kind], mode="r").data))
            return CompiledModel.from_file(os.fsencode(path), options=Options(cpu_options=cpu))
        named = (section for section in source.sections if section.items.get("model_type", "").lower() == kind)
        if (section := source.decoder if kind == DECODER else next(named, None)) is None:
            raise UnsupportedGraphError(self.path, "it takes embeddings, and the bundle has no embedder")
        if unrounded:
            content = np.memmap(source.path, np.uint8, "r", section.offset, section.size)
            self._copies.append(b"".join(as_on_a_gpu(content.data)))
        else:
            self._copies.append(source.read(section))
        return CompiledModel.from_buffer(self._copies[-1], options=Options(cpu_options=cpu))

    def _check(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if unknown := sorted(name for name in inputs if name not in _FED and not name.startswith("kv_cache")):
            raise UnsupportedGraphError(self.path, f"it takes {', '.join(unknown[:3])}")
        if not {"input_pos", "mask"} <= inputs.keys():
            raise UnsupportedGraphError(self.path, "it has no `decode` signature with a position and a mask")
        if inputs["mask"]["shape"][-1] <= 1:
            raise UnsupportedGraphError(self.path, "its shapes are dynamic")
        return inputs

    @contextmanager
    def _native(self) -> Iterator[None]:
        try:
            with native_logs_hidden():
                yield
        except RuntimeError as error:
            raise UnsupportedGraphError(self.path, f"LiteRT says “{str(error).strip()[:300]}”") from error
