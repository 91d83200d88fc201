"""Calibration text that the model writes itself (Liu et al., LLM-QAT, arXiv 2305.17888).

All rows advance together, a token a step, so each weight is read once for all of them. The weights are held as int8.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from mobilize.export.calibration.model import Cache, Original, rms_norm
from mobilize.export.calibration.script import Script
from mobilize.export.linear import EMBEDDING
from mobilize.progress import Advance
from mobilize.shape import Shape

TEMPERATURE = 0.9
MAX_ROWS, MAX_CACHE_BYTES = 32, 2_400_000_000  # for the rows that advance together
PIECE_VALUES = 1 << 21  # widened to float32 at a time, so that they stay in the processor's cache


@dataclass(frozen=True)
class _Narrow:
    """A matrix as int8, with a scale for each row."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, slices: Iterable[Tensor], bias: Tensor | None = None) -> "_Narrow":
        codes, scales = [], []
        for rows in slices:
            scales.append(rows.abs().amax(1).clamp_min(1e-20) / 127)
            codes.append((rows / scales[-1][:, None]).round().to(torch.int8))
        return cls(torch.cat(codes), torch.cat(scales), bias)

    def __call__(self, x: Tensor) -> Tensor:
        pieces = torch.split(self.codes, max(1, PIECE_VALUES // self.codes.shape[1]))
        columns = x.flatten(0, -2).T
        y = torch.cat([piece.float() @ columns for piece in pieces]).T.reshape(*x.shape[:-1], -1).contiguous()
        return y * self.scales if self.bias is None else y * self.scales + self.bias


@dataclass(frozen=True)
class Draft:
    """Rows that are being written."""

    drawn: list[list[int]]  # at each step, a token for each row
    memory: Tensor  # keys and values: [layers, 2, rows, kv_heads, length, D]

    @classmethod
    def blank(cls, model: Original, rows: int, length: int) -> "Draft":
        shape = model.shape
        return cls([], torch.zeros(shape.layers, 2, rows, shape.kv_heads, length, shape.head_dim, device=model.device))


class Writer:
    def __init__(self, model: Original) -> None:
        self.model, self.gain = model, model.read("model.norm.weight")
        self.table = _Narrow.of(model.slices(EMBEDDING))
        self.head = self.table if model.shape.tied else _Narrow.of(model.slices(model.head_name))
        self.halves = [
            model.half(index, *(_Narrow.of([site.weight], site.bias) for site in model.sites(index)))
            for index in model.halves
        ]

    def _step(self, tokens: list[int], caches: list[Cache], chances: Tensor) -> list[int]:
        ids = torch.tensor(tokens, device=self.model.device)[:, None]
        x = self.table.codes[ids] * self.table.scales[ids][..., None]
        for index, half in enumerate(self.halves):
            x = half(x, caches[index // 2])
        logits = self.head(rms_norm(x, self.gain, self.model.shape))[:, 0]
        below = (logits / TEMPERATURE).softmax(-1).cpu().cumsum(-1)
        return torch.searchsorted(below, chances[:, None] * below[:, -1:])[:, 0].tolist()

    def write(self, script: Script, rows: range, draft: Draft, seed: int, advance: Advance) -> Tensor:
        """[rows, length] tokens. Each row has an opening, and whenever the model stops, a follow-up is put in.

        `draft` is up to date whenever `advance` is called. The steps that it already holds aren't computed again.
        """
        length = draft.memory.shape[-2]
        chances = torch.rand(rows.stop, length, generator=torch.Generator().manual_seed(seed))[rows.start :]
        follow_ups = islice(cycle(script.follow_ups), rows.start // 2, None)
        waiting = [deque(script.openings[row % len(script.openings)]) for row in rows]
        texts = [[queue.popleft()] for queue in waiting]
        caches = [Cache(keys, values, len(draft.drawn)) for keys, values in draft.memory]
        for position in range(1, length):
            if position > len(draft.drawn):
                draft.drawn.append(self._step([text[-1] for text in texts], caches, chances[:, position]))
                advance(len(rows))
            for text, queue, token in zip(texts, waiting, draft.drawn[position - 1], strict=True):
                if not queue:
                    queue.extend(next(follow_ups) if token in script.stops else [token])
                text.append(queue.popleft())
        return torch.tensor(texts)


def batches(shape: Shape, rows: int, length: int) -> list[range]:
    row_bytes = 8 * shape.layers * shape.kv_heads * shape.head_dim * length
    step = max(1, min(MAX_ROWS, MAX_CACHE_BYTES // row_bytes))
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]
