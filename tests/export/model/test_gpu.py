"""GPU bundles on the runtime's real GPU backend, over software Vulkan. This shows correctness, and nothing of speed."""

import re
import string

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mobilize.base.gpu_fallbacks import broken_kernel
from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.gpu.signature import FusedSignature
from mobilize.runtime import Engine
from tests.conftest import SMOL
from tests.export.model.test_logits import MODELS
from tests.export.weights.calibration.helpers import edited_weights, stored_matrices
from tests.support import tokenizers
from tests.support import training as known
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize

FAMILIES = [  # test_windows.py has Gemma 3 and LFM2
    "Qwen3",
    "Mistral with a window",  # in every layer
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("Qwen2", "Granite 3", "Granite 4", "SmolLM3")),
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("Phi-4-mini", "MiniCPM4", "Phi-3")),
]
PROMPTS = string.ascii_letters[:16]
MIXED = """format = "int4"
rules = [{ tensors = "*.[qg]*_proj", format = "int4-row" }, { tensors = "*.[vd]*_proj", format = "int8" }]
"""


def on_gpu(vulkan, bundle, *arguments, **options):
    """The answer, once the runtime's log has shown that the GPU took every node of every signature."""
    result = mobilize("chat", bundle, "--backend", "gpu", "--verbose", *arguments, env=vulkan, **options)
    assert (result.returncode, broken_kernel(result.stderr)) == (0, None), result.stderr[-3000:]
    shares = re.findall(r"Replacing (\d+) out of (\d+) node\(s\) with delegate \((\w+)\)", result.stderr)
    assert len(shares) >= 3  # the sampler has graphs too
    assert {(taken == total, delegate) for taken, total, delegate in shares} == {(True, "LITERT_WEBGPU")}
    return result.stdout


@pytest.mark.parametrize("activations", ["fp32", "fp16"])
def test_the_gpu_holds_the_same_chat_as_the_cpu(vulkan, trained_model, tmp_path, activations):
    bundle = export(trained_model, output=tmp_path, ctx="1k", backend="gpu", activations=activations).path
    found = read_bundle(bundle)
    assert (found.backends, found.decoder.items["prefer_activation_type"]) == (("gpu", "cpu"), activations)
    typed = f"{known.QUESTION}\n/think\n{known.FOLLOW_UP}\n"
    expected = f"{known.ANSWER}\n{known.SECOND_ANSWER}\n"
    assert on_gpu(vulkan, bundle, input=typed) == mobilize("chat", bundle, input=typed).stdout == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_parts_run_on_the_gpu(vulkan, tmp_path, name):
    config = MODELS[name] | {"tie_word_embeddings": False}  # a random tied model only repeats its last token
    folder = tiny_checkpoint(tmp_path / "model", dtype="F32", seed=1, **config)
    bundle = export(folder, output=tmp_path, ctx=512, backend="gpu", quant="fp32", activations="fp32").path
    arguments = ("-p", "Long enough for both prefills. " * 7, "--max-tokens", 16)
    answer = on_gpu(vulkan, bundle, *arguments)
    assert len(answer) > 8
    assert answer == mobilize("chat", bundle, *arguments).stdout


def test_float16_keeps_positions_apart_far_into_the_context(vulkan, tmp_path):
    """This model's one head looks, by position alone, at the token before the last, and the model repeats it."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny_checkpoint(tmp_path / "a", None, dtype="F32", attention_bias=True, tie_word_embeddings=True, **sizes)
    tensors, head = load_file(folder / "model.safetensors"), "model.layers.0.self_attn"
    tensors |= {name: np.full_like(values, "norm" in name) for name, values in tensors.items() if "embed" not in name}
    one_back = -(10000.0 ** (-np.arange(32) / 32))
    tensors[f"{head}.q_proj.bias"][:] = 6 * np.r_[np.cos(one_back), np.sin(one_back)]
    tensors[f"{head}.k_proj.bias"][:32] = 6
    tensors[f"{head}.v_proj.weight"][:] = tensors[f"{head}.o_proj.weight"][:] = np.eye(64)
    save_file(tensors, folder / "model.safetensors")
    bundle = export(folder, output=tmp_path, ctx="4k", backend="gpu", activations="fp16", verify=False).path
    arguments = ("-p", "0" * 3000 + "12", "--max-tokens", 12)
    assert on_gpu(vulkan, bundle, *arguments) == mobilize("chat", bundle, *arguments).stdout == "121212121212\n"


@pytest.mark.parametrize("where", [pytest.param((), marks=pytest.mark.slow), ("--device", "local")])
def test_no_part_of_a_long_message_is_lost(vulkan, tmp_path, where):
    folder = tiny_checkpoint(tmp_path / "model", dtype="F32")
    bundle = export(folder, output=tmp_path, ctx="2k", backend="gpu", quant="fp32", verify=False).path
    digits = "".join(map(str, np.random.default_rng(0).integers(0, 10, 1900)))
    typed = {"input": f"{digits[:1000]}\n{digits[1000:]}\n"}
    answer = mobilize("chat", bundle, "--max-tokens", 8, "--backend", "gpu", *where, env=vulkan, **typed)
    assert answer.stdout == mobilize("chat", bundle, "--max-tokens", 8, **typed).stdout, answer.stderr
    assert len(answer.stdout) > 10


def test_the_cap_can_be_lowered_at_load(vulkan, trained_model, tmp_path):
    bundle = export(trained_model, output=tmp_path, ctx="8k", backend="gpu", verify=False).path
    for flags, slots in (((), 8192), (("--ctx", 200), 200)):
        result = mobilize("chat", bundle, "--backend", "gpu", "--verbose", "-p", known.QUESTION, *flags, env=vulkan)
        assert result.stdout == f"{known.ANSWER}\n"
        assert re.search(rf"magic_number=8209\D+target_number={slots}\b", result.stderr)


def test_a_tied_table_in_float16_says_the_same_as_in_float32(vulkan, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", dtype="F32", tie_word_embeddings=True)
    half, whole = (
        export(folder, output=tmp_path, ctx=512, backend="gpu", quant=q, verify=False) for q in ("fp16", "fp32")
    )
    arguments = ("-p", "Hello there", "--max-tokens", 8)
    expected = mobilize("chat", whole.path, *arguments).stdout
    assert mobilize("chat", half.path, *arguments).stdout == on_gpu(vulkan, half.path, *arguments) == expected


def shortfalls(bundle, replies):
    """For each letter of the replies to `PROMPTS`, how far its logit on the CPU is below the best."""
    runner, found = GraphRunner(read_bundle(bundle)), []
    with Engine(bundle) as engine:
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            *earlier, last = engine.start_ids + engine.tokenize(engine.chat().render(prompt))
            runner.position = 0
            runner.prefill(earlier)
            for token in engine.tokenize(reply):
                logits, last = runner.decode(last), token
                found.append(logits.max() - logits[token])
    return np.array(found)


@pytest.mark.parametrize(
    ("recipe", "tied", "activations"),
    [
        pytest.param(MIXED + 'untied_embedding = "int4"', False, "fp16", id="mixed"),
        pytest.param(MIXED + 'untied_embedding = "int4-row"', False, "fp32", id="mixed, fp32", marks=pytest.mark.slow),
        pytest.param('format = "int4-row"', True, "fp16", id="int4-row, tied", marks=pytest.mark.slow),
        pytest.param('format = "int4-row"', False, "fp32", id="int4-row, fp32", marks=pytest.mark.slow),
    ],
)
def test_each_token_from_int4_weights_is_the_cpus_best_or_nearly(vulkan, tmp_path, recipe, tied, activations):
    """The CPU rounds activations to int8 and the GPU doesn't, so near-ties may fall either way."""
    folder, tokenizer = tiny_checkpoint(tmp_path / "model", dtype="F32", tie_word_embeddings=tied), tokenizers.chatml()
    letters, random = [*map(tokenizer.token_to_id, string.ascii_uppercase)], np.random.default_rng(0)
    with edited_weights(folder) as weights:
        for values in (values for name, values in weights.items() if "proj" in name):
            values *= 2 ** random.uniform(-1, 1.5, (len(values), 1))  # so that each row needs its own scale
        head = weights["model.embed_tokens.weight" if tied else "lm_head.weight"]
        head[np.setdiff1d(range(len(head)), letters)] *= 0.1  # the model writes only letters that are one token each
    (quant := tmp_path / "recipe.toml").write_text(recipe)
    options = {"output": tmp_path, "ctx": 256, "backend": "gpu", "calibrate": False, "verify": False}
    bundle = export(folder, quant=quant, activations=activations, **options).path
    assert stored_matrices(bundle)["model.embed_tokens.weight"][0] == "INT4"
    replies = on_gpu(vulkan, bundle, "--max-tokens", 3, input="\n/new\n".join(PROMPTS)).split()
    assert len("".join(replies)) == 3 * len(PROMPTS)
    found = shortfalls(bundle, replies)
    assert found.mean() < 0.02
    assert found.max() < 0.3
    # The check is fine enough to tell these weights from the same ones in int8.
    assert shortfalls(export(folder, quant="int8", **options).path, replies).mean() > 0.1


def test_a_kernel_that_does_not_compile_is_an_error_and_not_garbage(vulkan, tiny_model, tmp_path, monkeypatch):
    run_block = FusedSignature.run_block

    def with_a_padding_of_integers(signature, x, block):
        padded = signature.new.positions.reshape(1, 1, -1, 1).padded(x.shape[-1]).cast("float32")
        return run_block(signature, x + padded.reshape(*x.shape), block)

    monkeypatch.setattr(FusedSignature, "run_block", with_a_padding_of_integers)
    bundle = export(tiny_model, output=tmp_path, ctx=256, backend="gpu", verify=False).path
    for where in ((), ("--device", "local")):
        result = mobilize("chat", bundle, "--backend", "gpu", "-p", "Hi", "--max-tokens", 4, *where, env=vulkan)
        assert (result.returncode, result.stdout) == (3, ""), result.stderr


def test_a_cpu_bundle_says_that_it_is_one(tiny_bundle):
    result = mobilize("chat", tiny_bundle, "--backend", "gpu", "-p", "Hi")
    assert result.returncode == 2
    assert "runs only on the CPU. Export it again with --backend gpu" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["fp32", "fp16"])
def test_smollm2_on_the_gpu(vulkan, tmp_path, activations):
    bundle = export(SMOL, output=tmp_path, ctx=256, backend="gpu", activations=activations).path
    arguments = ("-p", "What is the capital of France?", "--max-tokens", 7)
    assert on_gpu(vulkan, bundle, *arguments) == mobilize("chat", bundle, *arguments).stdout
    assert mobilize("chat", bundle, *arguments).stdout == "The capital of France is Paris.\n"


@pytest.mark.slow
def test_smollm2_recalls_a_long_message_on_the_gpu(vulkan, tmp_path):
    bundle = export(SMOL, output=tmp_path, ctx=512, backend="gpu", quant="fp16", verify=False).path
    filler = "The weather is fine. " * 40
    question = f"{filler}By the way, my dog is called Zorblax Quindle. {filler}What is my dog called?"
    arguments = ("-p", question, "--max-tokens", 10, "--temperature", 0)
    answer = on_gpu(vulkan, bundle, *arguments)
    assert (answer, "Zorblax" in answer) == (mobilize("chat", bundle, *arguments).stdout, True)
