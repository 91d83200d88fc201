"""Real models on the rig's GPU. Each is exported before the rig starts, since no hub can be reached from there."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.device import load
from mobilize.export import export
from mobilize.export.bundle.verification import FLOAT16_KLD
from tests.conftest import SMOL
from tests.export.test_real_models import GRANITE, WEATHER, assert_uses_the_tool
from tests.export.weights.calibration.helpers import quick
from tests.rig.fixtures import opencl, rig_image  # noqa: F401
from tests.rig.phones import Rig
from tests.support.opencl import kld_on_wikitext
from tests.support.replies import AppChat, collect

pytestmark = pytest.mark.slow

# The sample is short, and so is the calibration, so these are looser than the figures in docs/gpu.md.
MOST_KLD = {
    "fp32": 0.001,
    "fp16": 0.001,
    "int8": 0.006,
    "int8-xl": 0.006,
    "int4": 0.15,
    "int4-mix": 0.1,
    "int4-row": 0.2,
}


@pytest.mark.parametrize(("activations", "maker"), [("fp32", "mali"), ("fp16", "adreno")])
@pytest.mark.parametrize("recipe", MOST_KLD)
def test_smollm2_is_faithful_in_each_recipe(opencl, rig_image, tmp_path, recipe, activations, maker):  # noqa: F811
    quant = quick(tmp_path, recipe) if "int4" in recipe else recipe
    bundle = export(SMOL, output=tmp_path, quant=quant, ctx=512, backend="gpu", activations=activations, verify=False)
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
    with Rig(rig_image, tmp_path) as rig:
        phone = rig.phone(opencl=opencl)
        phone.gpu.pose_as(maker)
        found = kld_on_wikitext(phone, bundle.path, *original, chunks=1, scored=32)
    assert found < MOST_KLD[recipe] + FLOAT16_KLD * (activations == "fp16")


def test_float16_is_the_default_for_smollm2(tmp_path):
    done = export(SMOL, output=tmp_path, ctx=512, backend="gpu")
    assert (done.manifest.activations, done.weights_check.verdict) == ("fp16", "good")
    assert done.weights_check.kld < 0.004  # the CPU's rounding of activations would make it 0.009


def test_granite_stays_in_float32_and_calls_a_tool_on_a_mali(opencl, rig_image, tmp_path):  # noqa: F811
    done = export(GRANITE, output=tmp_path, ctx=512, backend="gpu")
    assert (done.manifest.activations, done.weights_check.verdict) == ("fp32", "good")  # its first token overflows
    with Rig(rig_image, tmp_path) as rig:
        phone = rig.phone(opencl=opencl)
        phone.gpu.pose_as("mali")
        with load(done.path, phone.serial, backend="gpu") as engine:
            assert_uses_the_tool(engine, "Oslo")
            with AppChat(engine, tools=[WEATHER]) as app:
                calls = collect(app.send({"role": "user", "content": "What is the weather in Lima?"}, max_tokens=64))[2]
    assert calls == [("get_weather", {"city": "Lima"})]
