"""A head's training data: text that the model writes or reads, with its states and its likeliest tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.model.guessing.trained import EPS
from mobilize.export.weights.calibration.model import Multiply, Original
from mobilize.export.weights.calibration.sampling import Draft, Writer
from mobilize.export.weights.calibration.script import Script
from mobilize.export.weights.calibration.store import Arrays
from mobilize.progress import Advance

LIKELIEST = 24  # the tokens that are kept of each distribution, and that text is drawn from
TEMPERATURE = 0.7
STEPS_A_DEVIATION = 20


def norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@dataclass(frozen=True)
class _HalfMatrix:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        y = (self.weight @ x.flatten(0, -2).bfloat16().T).T.to(x.dtype, memory_format=torch.contiguous_format)
        return (y if self.bias is None else y + self.bias).reshape(*x.shape[:-1], -1)


class Recorder(Writer):
    """Writes rows as calibration does. It keeps the outputs of the blocks `taps`."""

    def __init__(self, model: Original, taps: Sequence[int]) -> None:
        self.taps = taps
        self.half = has_fast_bfloat16(model.device)
        self._steps: list[tuple[Tensor, ...]] = []
        super().__init__(model)

    def matrix(self, slices: Iterable[Tensor], bias: Tensor | None = None) -> Multiply:
        return (
            _HalfMatrix(torch.cat([rows.bfloat16() for rows in slices]), bias)
            if self.half
            else super().matrix(slices, bias)
        )

    def draw(self, outputs: list[Tensor], logits: Tensor, chances: Tensor) -> list[int]:
        values, tokens = logits.topk(LIKELIEST)
        taps = torch.cat([norm(outputs[tap][:, 0]) for tap in self.taps], -1)
        self._steps.append((taps.half().cpu(), tokens.int().cpu(), (values - values[:, :1]).half().cpu()))
        below = (values / TEMPERATURE).softmax(-1).cpu().cumsum(-1)
        return tokens.cpu().gather(1, torch.searchsorted(below, chances[:, None] * below[:, -1:]))[:, 0].tolist()

    def record(self, script: Script, rows: range, length: int, advance: Advance) -> Arrays:
        """Write some rows, and return arrays of [rows, length - 1, ...].

        At each place, `taps` gave the `logits` of the `likeliest` tokens, and `tokens` has what came next, which the
        model may have `drawn`. To halve their size, the taps are int8: multiply by `step`, and add `mean`.
        """
        self._steps = []
        tokens, drawn = self.write(script, rows, length, Draft.blank(self.model, len(rows), length), 0, advance)
        taps, likeliest, logits = (torch.stack(each, 1) for each in zip(*self._steps, strict=True))
        spread, mean = torch.std_mean(taps[:, 1:].flatten(0, 1).float(), 0)  # the first token's are unlike any other's
        step = spread.clamp_min(1e-6) / STEPS_A_DEVIATION
        rounded = torch.stack([((row - mean) / step).round().clamp(-127, 127).to(torch.int8) for row in taps])
        found = {"taps": rounded, "mean": mean, "step": step, "likeliest": likeliest, "logits": logits}
        found |= {"tokens": tokens[:, 1:], "drawn": drawn[:, 1:]}
        return {name: array.contiguous().numpy() for name, array in found.items()}
