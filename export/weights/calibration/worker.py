"""The steps of calibration that need torch. Each saves its progress, and resumes from what was saved."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.litert.matrix import INT4_FORMATS, INTEGER_FORMATS, Format
from mobilize.export.weights.basis import Rotation
from mobilize.export.weights.calibration import sampling, sensitivity
from mobilize.export.weights.calibration.layers import Quantized, States, quantize_block, quantize_head
from mobilize.export.weights.calibration.model import Original, best_device
from mobilize.export.weights.calibration.script import Script
from mobilize.export.weights.calibration.store import Arrays, Store, parts
from mobilize.export.weights.rounding import pack_nibbles
from mobilize.progress import Advance, Progress

SAVE_SECONDS = 60.0  # work in progress is large, so it is saved no more often than this

Tokens = NDArray[np.int64]


class Worker:
    def __init__(self, shape: Shape, tensors: Tensors, seed: int, progress: Progress) -> None:
        self.seed, self.progress = seed, progress
        self.model = Original(shape, tensors, best_device())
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
            drawn = saved.pop("drawn")
            states = {index: torch.from_numpy(state).to(self.model.device) for index, state in saved.items()}
            draft = sampling.Draft(drawn.tolist(), states)
            advance(drawn.size)
        else:
            draft = sampling.Draft.blank(self.model, len(rows), length)

        def snapshot() -> Arrays:
            return {"drawn": np.array(draft.drawn), **{i: state.cpu().numpy() for i, state in draft.states.items()}}

        def stepped(amount: int) -> None:
            self._save_if_due(store, part, snapshot)
            advance(amount)

        return writer.write(script, rows, length, draft, self.seed, stepped)[0].numpy()

    def _save_if_due(self, store: Store, part: str, arrays: Callable[[], Arrays]) -> None:
        if time.monotonic() - self._saved >= SAVE_SECONDS:
            store.save(part, arrays())
            self._saved = time.monotonic()

    @torch.no_grad()
    def sensitivity(self, tokens: Tokens, rotation: Rotation) -> Arrays:
        costs = sensitivity.measure(self.model, torch.from_numpy(tokens), rotation, self.seed, self.progress)
        return {name: np.array([cost]) for name, cost in costs.items()}

    @torch.no_grad()
    def quantize(self, tokens: Tokens, formats: Mapping[str, Format], rotation: Rotation, store: Store) -> None:
        shape = self.model.shape
        *blocks, head = parts(shape)
        start, states = self._resume(tokens, store)
        with self.progress.task("calibrate", len(blocks) - start + 1) as advance:
            for index in range(start, len(blocks)):
                projections = quantize_block(self.model, shape.blocks[index], states, formats, rotation)
                store.save(blocks[index], _arrays(*projections))
                del projections
                self._save_if_due(store, "states", partial(_snapshot, states, index + 1))
                advance(1)
            format = formats[shape.head.linears[0].weight]
            rounded = [quantize_head(self.model, states, format, rotation)] if format in INTEGER_FORMATS else []
            store.save(head, _arrays(*rounded))
        store.path("states").unlink(missing_ok=True)

    def _resume(self, tokens: Tokens, store: Store) -> tuple[int, States]:
        if store.has("states"):
            saved = store.load("states")
            if all(map(store.has, parts(self.model.shape)[: (start := int(saved["next"][0]))])):
                self.progress.note(f"Resuming calibration after {start // 2} of {self.model.shape.layers} layers.")
                streams = (torch.tensor(saved[name], device=self.model.device) for name in ("original", "quantized"))
                return start, States(*streams)
        x = self.model.embed(torch.from_numpy(tokens))
        return 0, States(x, x.clone())


def _arrays(*projections: Quantized) -> Arrays:
    """Convert projections to the arrays that `store.calibrated_weights` reads."""
    arrays = Arrays()
    for projection in projections:
        for name, matrix in projection.matrices.items():
            codes, scales = matrix.codes.cpu().numpy(), matrix.scales.cpu().numpy()
            if not (np.isfinite(scales).all() and np.isfinite(codes.max()) and np.isfinite(codes.min())):
                raise BadInputError(f"{name} holds values that are too large for {matrix.format}. Use --quant int8.")
            arrays[name] = pack_nibbles(codes) if matrix.format in INT4_FORMATS else codes
            if matrix.format in INTEGER_FORMATS:
                arrays[f"{name}.scales"] = scales.astype(np.float16) if matrix.format == "int4" else scales[:, 0]
            arrays[f"{name}.basis"] = projection.basis.scale.cpu().numpy()
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _snapshot(states: States, next_block: int) -> Arrays:
    original, quantized = states.original.cpu().numpy(), states.quantized.cpu().numpy()
    return {"original": original, "quantized": quantized, "next": np.array([next_block])}
