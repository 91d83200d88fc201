"""Judging a bundle's KLD: what its recipe usually gives, and what to do when it is far above that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Shape
from mobilize.export.fidelity.guesses import Gain
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.litert.matrix import INT4_FORMATS, INTEGER_FORMATS, Format
from mobilize.export.weights.recipe import Recipe

WRECKED_KLD = 1.0
TOLERATED_RATIO = 3  # to the usual KLD. The sample is short, and healthy models differ by a factor of two.
LEAST_WARNED_KLD = 0.005

# The mean KLD with every layer in one format, without and with calibration, on SmolLM2 of 135M to 1.7B parameters.
USUAL_KLD = {"int8": (0.003, 0.0015), "int4": (0.13, 0.045), "int4-row": (0.25, 0.07)}
INT8_CACHE_KLD = 0.0002


@dataclass(frozen=True)
class WeightsCheck:
    verdict: Literal["good", "uncalibrated", "degraded", "wrecked", "skipped"]
    detail: str  # the verdict in words, with a remedy if one is needed
    usual_kld: float
    kld: float | None = None
    same_top_token: float | None = None  # a share of `tokens`
    tokens: int = 0
    guesses: tuple[Gain, ...] = ()  # for a graph that guesses, whose logits were then those of plain steps too
    float16_kld: float | None = None  # what a GPU's float16 adds, if export had to decide on that and found it safe


def usual_kld(shape: Shape, formats: Mapping[str, Format], calibrated: bool, kv: Precision) -> float:
    """The KLD that these formats usually give. Each counts by its share of the weights in the blocks."""
    errors = sum(
        m.rows * m.columns * USUAL_KLD.get(formats[m.weight], (0, 0))[calibrated] for m in shape.block_matrices
    )
    kld = errors / sum(m.rows * m.columns for m in shape.block_matrices) or INT8_CACHE_KLD * (kv == "int8")
    return float(f"{kld:.2g}")


def judge(fidelity: Fidelity, usual: float, recipe: Recipe, remedy: str) -> WeightsCheck:
    """Give the verdict on a measured KLD.

    int4 that skipped calibration is never `good`: it loses about three times what the same bytes could.
    """
    uncalibrated = not recipe.calibrate and recipe.formats & INT4_FORMATS
    kld = fidelity.kld_mean.value
    usually = f"{recipe.name} usually gives {usual:g}{' without calibration' if uncalibrated else ''}"
    figures = usual, kld, fidelity.top1_agreement.value, fidelity.tokens
    if kld > WRECKED_KLD:
        return WeightsCheck("wrecked", f"The model is wrecked: {usually}. {remedy}", *figures)
    if kld > max(TOLERATED_RATIO * usual, LEAST_WARNED_KLD):
        return WeightsCheck("degraded", f"This model loses more than most: {usually}. {remedy}", *figures)
    if uncalibrated:
        without, calibrated = USUAL_KLD[min(uncalibrated)]
        gain = f"Calibration removes about {1 - calibrated / without:.0%} of that, at the same size"
        return WeightsCheck("uncalibrated", f"{usually}. {gain}. {remedy}", *figures)
    return WeightsCheck("good", f"That is normal: {usually}.", *figures)


def remedy(recipe: Recipe, kv: Precision, direct: bool, activations: str = "fp32") -> str:
    """The next step that this model's engine can take towards the original."""
    rounded = recipe.formats & INTEGER_FORMATS
    if not rounded and activations == "fp16":
        return "Export with --activations fp32."
    if not rounded and kv != "f32":
        return "Export with --kv f32."
    if not rounded:
        return "No weight was rounded to integers, so the graph itself may be wrong. Please report this model."
    if not direct:
        return "litert-torch can't rotate or calibrate. Export with --quant fp32, for the CPU."
    if not recipe.rotation:
        return "Remove `rotation = 0` from the recipe."
    if not recipe.calibrate:
        cache = ", or with --kv f16" * (kv == "int8" and not rounded & INT4_FORMATS)
        return f"Export with --calibrate to reduce the error{cache}."
    return f"Export with --quant {'int8' if rounded & INT4_FORMATS else 'fp16'}."
