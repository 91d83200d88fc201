"""The steps of training that need torch. Each saves its progress, and resumes from what was saved."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from mobilize.base.files import require_space
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.drafters.training.examples import Recorder, has_fast_bfloat16
from mobilize.export.drafters.training.fitting import Examples, Fitting
from mobilize.export.model.guessing.trained import TrainedHead
from mobilize.export.weights.calibration.model import Original, best_device
from mobilize.export.weights.calibration.sampling import row_values
from mobilize.export.weights.calibration.script import Script
from mobilize.export.weights.calibration.store import Store
from mobilize.progress import Progress

MAX_ROWS, MAX_CACHE_BYTES = 64, 4_300_000_000  # limits on the rows that advance together
# The default text has this many tokens times the model's parameters, within the limit. That takes a little over an hour
# on two cores with bfloat16. Without it, a processor is about four times slower, and gets a quarter of the text.
WORK, MAX_TOKENS, SLOWER = 850e12, 1_500_000, 4
GIVEN_WEIGHT = 4  # the user's text counts this many times, or fewer if it would then outweigh the model's
PASSES = 3
SAVE_SECONDS = 60.0


def default_tokens(parameters: int) -> int:
    return min(MAX_TOKENS, int(WORK / parameters)) // (1 if has_fast_bfloat16(best_device()) else SLOWER)


@dataclass(frozen=True)
class Worker:
    head: TrainedHead
    tensors: Tensors
    store: Store
    progress: Progress

    @property
    def model(self) -> Original:
        return Original(self.head.shape, self.tensors, best_device())

    @torch.no_grad()
    def record(self, given: Sequence[list[int]], script: Script, length: int) -> dict[str, int]:
        """Record the user's rows, and one for each opening. Returns the store's parts, with their weights."""
        step = max(1, min(MAX_ROWS, MAX_CACHE_BYTES // (4 * row_values(self.head.shape, length))))
        batches = {
            f"{name}-{start}": (each, range(start, min(start + step, len(each.openings))))
            for name, each in (("given", replace(script, openings=list(given))), ("written", script))
            for start in range(0, len(each.openings), step)
        }
        if missing := {part: batch for part, batch in batches.items() if not self.store.has(part)}:
            tokens = sum(len(rows) for _, rows in missing.values()) * (length - 1)
            needed = tokens * (self.head.linears["start"].columns + 200) + 30 * self.head.weight_bytes
            require_space(self.store.folder, needed, "training", "or set MOBILIZE_CACHE to a folder on another disk")
            with self.progress.task("write text", tokens) as advance:
                recorder = Recorder(self.model, self.head.taps)
                for part, (each, rows) in missing.items():
                    arrays = recorder.record(each, rows, length, advance)
                    arrays["drawn"] |= each is not script  # all of the user's text is learned from
                    self.store.save(part, arrays)
        weight = int(np.clip(len(script.openings) // max(1, len(given)), 1, GIVEN_WEIGHT))
        return {part: 1 if each is script else weight for part, (each, _) in batches.items()}

    def fit(self, parts: Mapping[str, int]) -> None:
        model, store = self.model, self.store
        fitting = Fitting(
            self.head, model, Examples([*map(store.load, parts)], [*parts.values()], model.device), PASSES
        )
        start = 0
        if store.has("fitting"):
            fitting.restore(saved := store.load("fitting"))
            start = int(saved["next"][0])
            self.progress.note(f"Resuming training after {start} of {fitting.steps} steps.")
        saved_at = time.monotonic()
        with self.progress.task("train", fitting.steps - start) as advance:
            for number in range(start, fitting.steps):
                fitting.step(number)
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    store.save("fitting", fitting.snapshot() | {"next": np.array([number + 1])})
                    saved_at = time.monotonic()
                advance(1)
        store.save("head", fitting.result())
