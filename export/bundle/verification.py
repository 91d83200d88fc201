"""What a bundle must pass before it is delivered."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mobilize.base.units import format_tokens
from mobilize.bundle.manifest import Manifest
from mobilize.errors import CheckFailedError
from mobilize.export.bundle.checks import PromptCheck, run_checks
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.fidelity import verdict
from mobilize.export.fidelity.checkpoint_logits import Largest
from mobilize.export.fidelity.compare import runs_unrounded
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.fidelity.verdict import WeightsCheck
from mobilize.export.fidelity.weights_check import FLOAT16_MAX, MadeFrom, Measured, Sample, measure
from mobilize.export.litert.interpreter import UnsupportedGraphError
from mobilize.export.weights.recipe import Recipe
from mobilize.progress import Progress

LEAST_SPEEDUP = 1.05  # that a drafter must bring to chat, where lookup alone brings about 1
# float16 may add this KLD, which is about what int8 weights lose, or else this share of what the recipe usually loses.
FLOAT16_KLD, FLOAT16_SHARE = 0.003, 0.2
# It must have this many times the room that the sample needs. A first token depends on no other, and varies little.
FIRST_MARGIN, LATER_MARGIN = 2, 8


@dataclass(frozen=True)
class Candidate:
    """A bundle that is being made. A method that finds it unfit raises `CheckFailedError`."""

    graphs: Mapping[str, Path]
    output: Path  # the name that it would get
    manifest: Manifest
    recipe: Recipe
    source: MadeFrom
    progress: Progress

    def check_prompts(self, packed: Path, files: ChatFiles, template: str | None) -> tuple[PromptCheck, ...]:
        checks = tuple(run_checks(packed, files, template, self.progress))
        if failures := "".join(f"  {check.name}: {check.detail}\n" for check in checks if check.outcome == "failed"):
            raise CheckFailedError(
                f"The bundle failed its checks, so {self.output} was not written.\n{failures}"
                "--chat-template takes a corrected template, and --no-verify writes the bundle as it is."
            )
        return checks

    def check_weights(self, sample: Sample, usual_kld: float) -> WeightsCheck:
        """Compare logits with the checkpoint's, to find damage. Both use the LongRoPE factors of the bundle's cap."""
        try:
            measured = self._measure(self.source.for_length(self.manifest.context), sample)
        except UnsupportedGraphError as error:
            if self.source.shape:
                raise
            return WeightsCheck("skipped", f"mobilize can't take logits from this graph: {error.why}.", usual_kld)
        largest, most = measured.largest, max(FLOAT16_KLD, FLOAT16_SHARE * usual_kld)
        safe = sample.in_float16 and largest and self._judge_float16(largest, measured.float16_kld, most)
        check = verdict.judge(measured.fidelity, usual_kld, self.recipe, self._remedy)
        if (kld := measured.fidelity.kld_mean.value) > max(verdict.WRECKED_KLD, self.manifest.max_kld or 0):
            raise CheckFailedError(
                f"The bundle's mean KLD from the checkpoint is {kld:.3g}, so {self.output} was not written. "
                f"{check.detail} To write it all the same, give a higher --max-kld."
            )
        chat = next((gain for gain in measured.gains if gain.kind == "chat"), None)
        if sample.trial and not chat and self.manifest.draft != "lookup":
            self.progress.note("The drafter's gain in chat is unknown: each reply looped, or no prompt fits the cap.")
        elif chat and self.manifest.draft != "lookup" and chat.speedup < LEAST_SPEEDUP:
            self.progress.note(
                f"This drafter doesn't pay: it yields {chat.tokens_a_step} tokens a step in chat, for about "
                f"{chat.speedup} times the speed of none. --draft lookup is smaller, and likely no slower."
            )
        return replace(check, guesses=measured.gains, float16_kld=measured.float16_kld if safe else None)

    def _judge_float16(self, largest: Largest, kld: float | None, most_kld: float) -> bool:
        """Whether float16 activations are safe. Refuses a bundle that asks for them and would be wrecked."""
        needed = max(largest.first * FIRST_MARGIN, largest.later * LATER_MARGIN)
        safe = kld is not None and kld <= most_kld and needed <= FLOAT16_MAX
        if self.manifest.activations == "fp16" and not safe:
            facts = f"The model's activations reach {max(largest):,.0f}, and float16 ends at 65,504"
            facts += "" if kld is None else f". It adds a KLD of about {kld:.1g}"
            if kld is None or not kld <= verdict.WRECKED_KLD:
                raise CheckFailedError(
                    f"{facts}, so {self.output} would give garbage on a GPU and was not written. Export with "
                    "--activations fp32."
                )
            self.progress.note(f"{facts}. --activations fp32 is safer.")
        return safe

    def _measure(self, original: MadeFrom, sample: Sample) -> Measured:
        """The graph runs in float32 here. For a bundle in float16, what that costs the checkpoint is added."""
        in_float16 = self.manifest.activations == "fp16" and original.shape is not None
        sample = replace(sample, in_float16=sample.in_float16 or in_float16)
        measured = measure(self.graphs, original, sample, runs_unrounded(self.manifest), self.progress)
        if not in_float16:
            return measured
        kld = measured.fidelity.kld_mean
        total = replace(kld, value=kld.value + (math.inf if measured.float16_kld is None else measured.float16_kld))
        return replace(measured, fidelity=replace(measured.fidelity, kld_mean=total))

    def hold_to_max_kld(self, sample: Sample, max_kld: float) -> Fidelity:
        """Require a KLD within `max_kld`. As in `eval`, the reference is the original as transformers would run it."""
        original = self.source.for_length(len(sample.passages[0]) - 1)
        fidelity = self._measure(original, sample).fidelity
        if fidelity.kld_mean.value > max_kld:
            remedy = self._remedy
            if original.shape and original.shape != self.source.for_length(self.manifest.context).shape:
                short = format_tokens(original.shape.short_context)
                remedy = f"LongRoPE's long factors cause some of that, and --ctx {short} avoids them."
            raise CheckFailedError(
                f"The bundle's mean KLD is {fidelity.kld_mean.value:.3g} and --max-kld is {max_kld:g}, so "
                f"{self.output} was not written. {remedy}"
            )
        return fidelity

    @property
    def _remedy(self) -> str:
        return verdict.remedy(self.recipe, self.manifest.kv, self.source.shape is not None, self.manifest.activations)
