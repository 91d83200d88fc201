import pytest

from mobilize.base.files import sha256_file
from mobilize.device import bench, read_results
from mobilize.device.benchmarking import answer_check, jobs
from mobilize.device.results.result import Answer
from mobilize.device.targets.phone import Phone
from mobilize.device.targets.readings import find_fallbacks
from mobilize.export import export
from mobilize.export.model import arithmetic
from mobilize.export.model.gpu import composites
from tests.conftest import SMOL
from tests.device.helpers import QUICK
from tests.support.cli import mobilize
from tests.support.training import ANSWER, QUESTION, THOUGHT

HOST = ["The capital of France is Paris.", "The largest planet is Jupiter.", "The door code is 48271."]


def judged(device, host=HOST):
    answers = (
        [text if isinstance(text, Answer) else Answer(prompt="", text=text) for text in side] for side in (host, device)
    )
    return answer_check.judge(answer_check.questions(8192), *answers)


def test_wording_may_drift():
    assert judged(["It is paris, of course", "Jupiter is the largest.", "48271"]).verdict == "passed"


@pytest.mark.parametrize(
    "device",
    [
        [*HOST[:2], "The door code is 48217."],
        [*HOST[:2], "The door code is 482711."],
        [*HOST[:2], "The harbour is a door to the sea."],
        ["", *HOST[1:]],
        [Answer(prompt="", text="Paris", ending="error", error="INTERNAL"), *HOST[1:]],
    ],
    ids=["scrambled digits", "a digit too many", "fluent nonsense", "silence", "an error"],
)
def test_one_wrong_answer_fails(device):
    check = judged(device)
    assert check.verdict == "failed"
    assert "Wrong answers on 1 of 3 probes" in check.reason


def test_one_recalled_fact_may_be_missed_and_two_may_not():
    rambling = "The capital of France is a country located in Western Europe."  # SmolLM2 on a right fp16 graph
    check = judged([rambling, *HOST[1:]])
    assert (check.verdict, check.probes[0].verdict) == ("passed", "missed")
    assert "left out “Paris”" in check.reason
    assert judged([rambling, "A comparison.", HOST[2]]).verdict == "failed"
    assert judged([rambling, "b", "c"], host=[HOST[0], "y", "z"]).verdict == "failed"


def test_a_leading_space_that_only_the_app_keeps_is_no_other_answer():
    assert judged([" x", " y", " z"], host=["x", "y", "z"]).verdict == "passed"


def test_what_the_host_cannot_answer_decides_nothing():
    assert judged(["Paris", "Mars", "1"], host=["Paris", "Saturn", "2"]).verdict == "passed"
    assert judged(["a", "b", "c"], host=["x", "y", "z"]).verdict == "undecided"
    assert judged(["", "", ""], host=["", "", ""]).verdict == "undecided"


@pytest.mark.parametrize("context", [256, 1024, 8192, None])
def test_the_digits_lie_inside_a_text_that_fits(context):
    prompt = answer_check.questions(context)[-1].prompt
    assert len(prompt) < min(context or 4096, 4096) * 0.75
    assert prompt.count("48271") == 1
    assert context == 256 or 0.4 < prompt.index("48271") / len(prompt) < 0.6


def test_a_phone_that_runs_other_weights_fails_the_check(smol_bundle, tiny_bundle, rig, monkeypatch, tmp_path):
    """The phone really answers with nonsense here: the file that it loads is swapped for a random model."""
    rig.phone()
    place = Phone.place
    monkeypatch.setattr(
        Phone, "place", lambda self, _, __, *rest: place(self, tiny_bundle, sha256_file(tiny_bundle), *rest)
    )
    (result,) = bench(smol_bundle, **QUICK | {"check": True}, ctx=1024, out=tmp_path)
    assert (result.status, result.error) == ("failed", None)
    assert "this computer's CPU says 'The capital of France is Paris." in result.problems[0]


def test_a_chat_that_fails_on_the_host_too_is_told_and_not_passed():
    broken = [Answer(prompt="", ending="error", error="template: no such method")] * 3
    check = judged(broken, host=broken)
    assert check.verdict == "undecided"
    assert "its chat fails there too: template: no such method" in check.reason


def test_fallbacks_are_found_in_the_runtimes_log():
    quiet = (
        "INFO: [cpu_registry.cc:75] XNNPACK CPU accelerator registered.\n"
        "W0000 00:00:1.5 30 a.cc:492] WebGPU sampler not available, falling back to statically linked C API.\n"
        "Replacing 9 out of 9 node(s) with delegate (LITERT_CL) node, yielding 1 partitions for subgraph 0 (decode).\n"
        "Replacing 2 out of 3 node(s) with delegate (TfLiteXNNPackDelegate) node, for subgraph 0 (embedder).\n"
    )
    sampler = "W0000 00:00:1.5 30 sampler_factory.cc:9] GPU sampler unavailable. Falling back to CPU sampling.\n"
    split = "1500 operations will run on the GPU, and the remaining 12 operations will run on the CPU.\n"
    assert find_fallbacks(quiet) == []
    found = find_fallbacks(quiet + sampler + split + sampler)
    assert found == ["GPU sampler unavailable. Falling back to CPU sampling.", split.strip()]


def test_the_gpu_backend_runs_and_a_software_gpu_is_called_one(tiny_model, vulkan, tmp_path):
    bundle = export(
        tiny_model, output=tmp_path / "gpu.litertlm", ctx=256, backend="gpu", activations="fp16", verify=False
    ).path
    flags = ["--device", "local", "--prompt", "16", "--decode", "8", "--repeats", "1", "--out", tmp_path]
    done = mobilize("bench", bundle, *flags, env=vulkan)
    assert done.returncode == 0, done.stderr
    gpu, cpu = read_results(tmp_path)
    assert [(result.setup.backend, len(result.runs)) for result in (gpu, cpu)] == [("gpu", 1), ("cpu", 1)]
    assert "adapterType=CPU" in gpu.fallbacks[0]
    assert "Part of the GPU's work ran on the CPU" in done.stderr
    assert [bool(probe.device) for probe in gpu.check.probes] == [True] * 3
    assert (cpu.fallbacks, cpu.check) == ([], None)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "verdict"), [("composite", "passed"), ("spelled out", "failed")])
def test_a_right_gpu_graph_passes_and_the_one_that_overflows_fp16_fails(norm, verdict, vulkan, tmp_path, monkeypatch):
    if norm == "spelled out":
        monkeypatch.setattr(composites, "rms_norm", arithmetic.rms_norm)
    options = {"ctx": 512, "backend": "gpu", "activations": "fp16", "verify": False}
    bundle = export(SMOL, output=tmp_path / "gpu.litertlm", **options).path
    for name, value in vulkan.items():
        monkeypatch.setenv(name, value)
    (result,) = bench(bundle, "local", backends="gpu", prompts=8, decode=4, repeats=1)
    assert result.error is None
    print(*result.check.probes, sep="\n")
    assert result.check.verdict == verdict
    assert (result.status == "passed") == (verdict == "passed")


def test_thinking_counts_the_answers_that_finish(trained_bundle, rig, monkeypatch):
    monkeypatch.setattr(jobs, "THINKING_PROMPTS", [QUESTION] * 2)
    rig.phone()
    (result,) = bench(trained_bundle, **QUICK, think=True)
    assert (result.thinking.finished, result.thinking.budget_s, result.warnings) == (2, 60, [])
    assert (result.thinking.answers[0].thought.strip(), result.thinking.answers[0].text.strip()) == (THOUGHT, ANSWER)
    (hurried,) = bench(trained_bundle, **QUICK, think=True, think_budget=1e-6)
    assert [answer.ending for answer in hurried.thinking.answers] == ["out of time"] * 2
    assert hurried.thinking.finished == 0


def test_a_thought_that_never_closes_is_no_answer():
    assert not Answer(prompt="", thought="Let me think, and think", ending="finished").answered
    assert not Answer(prompt="", thought="Hm.", text="The ans", ending="context full").answered
    assert Answer(prompt="", thought="Hm.", text="4").answered
