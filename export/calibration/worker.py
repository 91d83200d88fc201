"""The steps of calibration that need torch. Each saves as it goes, and goes on from what was saved."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from mobilize.errors import BadInputError
from mobilize.export.calibration import sampling, sensitivity
from mobilize.export.calibration.layers import Quantized, States, quantize_half, quantize_head
from mobilize.export.calibration.model import Original, best_device
from mobilize.export.calibration.script import Script
from mobilize.export.calibration.store import Arrays, Store, parts
from mobilize.export.checkpoint import StoredTensor
from mobilize.export.linear import EMBEDDING
from mobilize.export.quantize import Format, hadamard, pack_nibbles
from mobilize.progress import Advance, Progress
from mobilize.shape import Shape

SAVE_SECONDS = 60.0  # work in progress is large, so it is saved no more often than this

Tokens = NDArray[np.int64]


class Worker:
    def __init__(self, shape: Shape, tensors: Mapping[str, StoredTensor], seed: int, progress: Progress) -> None:
        self.model, self.seed, self.progress = Original(shape, tensors, best_device()), seed, progress
        self._saved = time.monotonic()

    @torch.no_grad()
    def write_text(self, script: Script, rows: int, length: int, store: Store) -> Tokens:
        batches = {f"text-{b.start}": b for b in sampling.batches(self.model.shape, rows, length)}
        missing = {part: batch for part, batch in batches.items() if not store.has(part)}
        with self.progress.task("write text", sum(map(len, missing.values())) * (length - 1)) as advance:
            writer = sampling.Writer(self.model)
            for part, batch in missing.items():
                store.save(part, {"tokens": self._write(writer, script, batch, length, store, advance)})
                store.path(f"draft-{batch.start}").unlink(missing_ok=True)
        return np.concatenate([store.load(part)["tokens"] for part in batches])

    def _write(
        self, writer: sampling.Writer, script: Script, rows: range, length: int, store: Store, advance: Advance
    ) -> Tokens:
        if store.has(part := f"draft-{rows.start}"):
            saved = store.load(part)
            draft = sampling.Draft(saved["drawn"].tolist(), torch.from_numpy(saved["memory"]).to(self.model.device))
            advance(saved["drawn"].size)
        else:
            draft = sampling.Draft.blank(self.model, len(rows), length)

        def stepped(amount: int) -> None:
            self._save_if_due(
                store, part, lambda: {"drawn": np.array(draft.drawn), "memory": draft.memory.cpu().numpy()}
            )
            advance(amount)

        return writer.write(script, rows, draft, self.seed, stepped).numpy()

    def _save_if_due(self, store: Store, part: str, arrays: Callable[[], Arrays]) -> None:
        if time.monotonic() - self._saved >= SAVE_SECONDS:
            store.save(part, arrays())
            self._saved = time.monotonic()

    @torch.no_grad()
    def sensitivity(self, tokens: Tokens) -> Arrays:
        costs = sensitivity.measure(self.model, torch.from_numpy(tokens), self.seed, self.progress)
        return {f"{module}.weight": np.array([cost]) for module, cost in costs.items()}

    @torch.no_grad()
    def quantize(self, tokens: Tokens, formats: Mapping[str, Format], store: Store) -> None:
        model, (*halves, head) = self.model, parts(self.model.shape.layers)
        by_module = {name.removesuffix(".weight"): format for name, format in formats.items()}
        start, states = self._resume(tokens, store)
        with self.progress.task("calibrate", len(halves) - start + 1) as advance:
            for index in model.halves[start:]:
                first, second = quantize_half(model, index, states, by_module)
                store.save(halves[index], self._arrays(first, model.norm_name(index)) | self._arrays(second, None))
                del first, second
                self._save_if_due(store, "states", partial(_snapshot, states, index + 1))
                advance(1)
            store.save(head, self._head(states, by_module[model.head_name]))
        store.path("states").unlink(missing_ok=True)

    def _resume(self, tokens: Tokens, store: Store) -> tuple[int, States]:
        if store.has("states"):
            saved, halves = store.load("states"), parts(self.model.shape.layers)
            if all(map(store.has, halves[: (start := int(saved["next"][0]))])):
                self.progress.note(f"Resuming calibration after {start // 2} of {self.model.shape.layers} layers.")
                streams = (torch.tensor(saved[name], device=self.model.device) for name in ("original", "quantized"))
                return start, States(*streams)
        x = self.model.embed(torch.from_numpy(tokens))
        return 0, States(x, x.clone())

    def _head(self, states: States, format: Format) -> Arrays:
        if format not in ("int4", "int8"):
            return {}
        head = quantize_head(self.model, states, format)
        arrays = self._arrays(head, "model.norm.weight")
        if self.model.shape.tied:
            arrays[f"{EMBEDDING}.output_rotation"] = hadamard(self.model.shape.hidden)
            arrays[f"{EMBEDDING}.output_scale"] = head.basis.scale.cpu().numpy()
        return arrays

    def _arrays(self, site: Quantized, norm: str | None) -> Arrays:
        """A site under the names that the graph asks for. After a norm, the scale is folded into its gain."""
        scale, arrays = site.basis.scale.cpu().numpy(), Arrays()
        if norm:
            arrays[norm] = self.model.tensors[norm].read() * scale
        for module, matrix in site.matrices.items():
            name, codes, scales = f"{module}.weight", matrix.codes.cpu().numpy(), matrix.scales.cpu().numpy()
            if not (np.isfinite(scales).all() and np.isfinite(codes.max()) and np.isfinite(codes.min())):
                raise BadInputError(f"{name} holds values that are too large for {matrix.format}. Use --quant int8.")
            arrays[name] = pack_nibbles(codes) if matrix.format == "int4" else codes
            if matrix.format in ("int4", "int8"):
                arrays[f"{name}.scales"] = scales.astype(np.float16) if matrix.format == "int4" else scales[:, 0]
            arrays[f"{module}.input_rotation"] = hadamard(len(scale))
            if not norm:
                arrays[f"{module}.input_scale"] = scale
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _snapshot(states: States, next_half: int) -> Arrays:
    original, quantized = states.original.cpu().numpy(), states.quantized.cpu().numpy()
    return {"original": original, "quantized": quantized, "next": np.array([next_half])}
