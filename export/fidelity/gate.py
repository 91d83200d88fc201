"""`mobilize export --max-kld`: a bundle is measured before it is delivered."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mobilize.bundle import read_bundle
from mobilize.errors import CheckFailedError
from mobilize.export.fidelity.compare import SAMPLE_TEXT, compare, cut_chunks
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.settings import CHUNK_TOKENS, CHUNKS
from mobilize.export.template.reference import Reference
from mobilize.export.weights.calibration import require_torch
from mobilize.progress import Progress


@dataclass(frozen=True)
class Gate:
    checkpoint: Path
    chunks: list[list[int]]
    max_kld: float

    @classmethod
    def prepare(cls, checkpoint: Path, text: Path | None, context: int, max_kld: float) -> Self:
        require_torch("--max-kld")
        tokenizer = Reference.of_checkpoint(checkpoint).tokenizer
        return cls(checkpoint, cut_chunks(tokenizer, text or SAMPLE_TEXT, CHUNKS, min(CHUNK_TOKENS, context)), max_kld)

    def check(self, partial: Path, output: Path, progress: Progress) -> Fidelity:
        (fidelity,) = compare([read_bundle(partial)], self.checkpoint, self.chunks, progress)
        if fidelity.kld_mean.value > self.max_kld:
            raise CheckFailedError(
                f"The bundle's mean KLD is {fidelity.kld_mean.value:.3g} and --max-kld is {self.max_kld:g}, so "
                f"{output} was not written. Calibrate, or choose a larger recipe."
            )
        return fidelity
