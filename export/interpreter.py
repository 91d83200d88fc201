"""Logits from a bundle's own graph, run in LiteRT on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel

from mobilize.bundle import Bundle
from mobilize.export.quantize import Floats

MASKED = -0.7 * np.finfo(np.float32).max  # what LiteRT-LM puts in a mask


class Decoder:
    """Feeds a graph as LiteRT-LM does: prefills padded with zeros, and one cache that is updated in place."""

    def __init__(self, bundle: Bundle) -> None:
        self._graph = bundle.read(bundle.decoder)
        self._model = CompiledModel.from_buffer(self._graph)
        signatures = self._model.get_signature_list()
        self._inputs = {name: self._model.get_input_tensor_details(name) for name in signatures}
        self._prefills = {self._inputs[name]["input_pos"]["shape"][0]: name for name in signatures if name != "decode"}
        self._cache = {}
        for name, details in self._inputs["decode"].items():
            if name.startswith("kv_cache"):
                self._cache[name] = self._model.create_input_buffer_by_name("decode", name)
                self._cache[name].write(np.zeros(details["shape"], details["dtype"]))
        self._logits = self._model.create_output_buffer_by_name("decode", "logits")
        self._vocabulary = self._model.get_output_tensor_details("decode")["logits"]["shape"][-1]
        self.position = 0

    def prefill(self, tokens: Sequence[int]) -> None:
        while len(tokens):
            length = max((n for n in self._prefills if n <= len(tokens)), default=min(self._prefills))
            self._run(self._prefills[length], tokens[:length], {})
            tokens = tokens[length:]

    def decode(self, token: int) -> Floats:
        """The logits of the token that follows."""
        self._run("decode", [token], {"logits": self._logits})
        return np.asarray(self._logits.read(self._vocabulary, np.float32))

    def _run(self, signature: str, tokens: Sequence[int], outputs: dict[str, Any]) -> None:
        length, slots = self._inputs[signature]["mask"]["shape"][2:]
        ids, positions = np.zeros((2, length), np.int32)
        ids[: len(tokens)], positions[: len(tokens)] = tokens, self.position + np.arange(len(tokens))
        mask = np.where(np.arange(slots) <= positions[:, None], np.float32(0), MASKED)
        mask[len(tokens) :] = MASKED
        inputs = dict(self._cache)
        for name, values in (("tokens", ids), ("input_pos", positions), ("mask", mask)):
            inputs[name] = self._model.create_input_buffer_by_name(signature, name)
            inputs[name].write(values)
        self._model.run_by_name(signature, inputs, self._cache | outputs)
        self.position += len(tokens)
