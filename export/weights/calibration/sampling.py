"""Calibration text that the model writes itself (Liu et al., LLM-QAT, arXiv 2305.17888).

All rows advance together, a token a step, so each weight is read once for all of them. The weights are held as int8.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.architecture.shape import Attention, Block, Shape, ShortConv
from mobilize.export.weights.calibration.model import Multiply, Original, rms_norm
from mobilize.export.weights.calibration.script import Script
from mobilize.progress import Advance

TEMPERATURE = 0.9
MAX_ROWS, MAX_CACHE_BYTES = 48, 2_400_000_000  # limits on the rows that advance together
PIECE_VALUES = 1 << 19  # the weights that are widened to float32 at a time, so that they stay in the processor's cache
ROW_MULTIPLE = 16  # torch multiplies 16 rows twice as fast as 15


@dataclass(frozen=True)
class _Int8Matrix:
    codes: Tensor
    scales: Tensor  # one for each row
    bias: Tensor | None

    @classmethod
    def of(cls, slices: Iterable[Tensor], bias: Tensor | None = None) -> "_Int8Matrix":
        codes, scales = [], []
        for rows in slices:
            scales.append(rows.abs().amax(1).clamp_min(1e-20) / 127)
            codes.append((rows / scales[-1][:, None]).round().to(torch.int8))
        return cls(torch.cat(codes), torch.cat(scales), bias)

    def __call__(self, x: Tensor) -> Tensor:
        pieces = torch.split(self.codes, max(1, PIECE_VALUES // self.codes.shape[1]))
        widened = x.new_empty(pieces[0].shape)  # reused, since new memory for each piece costs page faults
        rows = x.flatten(0, -2)
        columns = functional.pad(rows, (0, 0, 0, -len(rows) % ROW_MULTIPLE)).T
        y = torch.cat([widened[: len(piece)].copy_(piece) @ columns for piece in pieces])
        y = y.T[: len(rows)].reshape(*x.shape[:-1], -1).contiguous()
        return y * self.scales if self.bias is None else y * self.scales + self.bias


@dataclass(frozen=True)
class Draft:
    """Rows that are being written."""

    drawn: list[list[int]]  # at each step, a token for each row
    states: dict[str, Tensor]  # of each block that has one, by its index

    @classmethod
    def blank(cls, model: Original, rows: int, length: int) -> "Draft":
        sizes = {str(index): _state_size(block, rows, length) for index, block in enumerate(model.shape.blocks)}
        return cls([], {index: torch.zeros(size, device=model.device) for index, size in sizes.items() if size})


def _state_size(block: Block, rows: int, length: int) -> tuple[int, ...]:
    mixer = block.mixer
    if isinstance(mixer, ShortConv):
        return rows, mixer.window - 1, mixer.channels
    return (2, rows, mixer.kv_heads, length, mixer.head_dim) if isinstance(mixer, Attention) else ()


class Writer:
    def __init__(self, model: Original) -> None:
        self.model = model
        self.gain = model.gain(model.shape.norm)
        self.table = _Int8Matrix.of(model.slices(model.shape.embedding))
        self.head = self.matrix(model.slices(model.shape.head.linears[0]))
        self.blocks = [
            model.block(spec, *(self.matrix([stacked.weight], stacked.bias) for stacked in model.stacked(spec)))
            for spec in model.shape.blocks
        ]

    def matrix(self, slices: Iterable[Tensor], bias: Tensor | None = None) -> Multiply:
        return _Int8Matrix.of(slices, bias)

    def _step(self, tokens: list[int], draft: Draft, chances: Tensor) -> list[int]:
        ids = torch.tensor(tokens, device=self.model.device)[:, None]
        x = self.table.codes[ids] * self.table.scales[ids][..., None] * self.model.shape.embedding_multiplier
        outputs = []
        for index, block in enumerate(self.blocks):
            x = replace(block, state=draft.states.get(str(index)), position=len(draft.drawn))(x)
            outputs.append(x)
        return self.draw(outputs, self.head(rms_norm(x, self.gain, self.model.shape.norm))[:, 0], chances)

    def draw(self, outputs: list[Tensor], logits: Tensor, chances: Tensor) -> list[int]:
        """Sample a token for each row, given a uniform number for each. `outputs` are those of the blocks."""
        below = (logits / TEMPERATURE).softmax(-1).cpu().cumsum(-1)
        return torch.searchsorted(below, chances[:, None] * below[:, -1:])[:, 0].tolist()

    def write(
        self, script: Script, rows: range, length: int, draft: Draft, seed: int, advance: Advance
    ) -> tuple[Tensor, Tensor]:
        """Write [rows, length] tokens. A row starts with an opening, and gets a follow-up whenever the model stops.

        Returns the tokens, and for each whether the model drew it. `draft` is up to date whenever `advance` is called.
        The steps that it already holds aren't computed again.
        """
        chances = torch.rand(rows.stop, length, generator=torch.Generator().manual_seed(seed))[rows.start :]
        follow_ups = islice(cycle(script.follow_ups), rows.start // 2, None)
        waiting = [deque(script.openings[row % len(script.openings)]) for row in rows]
        texts = [[queue.popleft()] for queue in waiting]
        own = [[False] * len(rows)]
        for position in range(1, length):
            own.append([not queue for queue in waiting])
            if position > len(draft.drawn):
                draft.drawn.append(self._step([text[-1] for text in texts], draft, chances[:, position]))
                advance(len(rows))
            for text, queue, token in zip(texts, waiting, draft.drawn[position - 1], strict=True):
                if not queue:
                    queue.extend(next(follow_ups) if token in script.stops else [token])
                text.append(queue.popleft())
        return torch.tensor(texts), torch.tensor(own).T


def row_values(shape: Shape, length: int) -> int:
    """The numbers in the state of one row."""
    return sum(math.prod(size) for block in shape.blocks if (size := _state_size(block, 1, length)))


def batches(shape: Shape, rows: int, length: int) -> list[range]:
    step = max(1, min(MAX_ROWS, MAX_CACHE_BYTES // (4 * row_values(shape, length))))
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]
