"""Other architectures, through the real litert-torch."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Olmo2Config, Phi3Config

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError, PlatformError
from mobilize.export import export
from mobilize.export.fidelity.evaluation import remedy
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.torch_engine import engine as torch_engine
from tests.support import tokenizers
from tests.support import training as known
from tests.support.checkpoints import TINY, tiny_checkpoint
from tests.support.cli import mobilize


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    """OLMo 2 puts its norms after attention and the MLP, so the direct writer doesn't cover it."""
    folder, sizes = tmp_path_factory.mktemp("olmo"), {key: TINY[key] for key in TINY if isinstance(TINY[key], int)}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Olmo2Config(**sizes, initializer_range=0.1)).save_pretrained(folder)
    tokenizers.save_tokenizer(folder, tokenizers.chatml(), tokenizers.CHATML)
    return folder


def test_another_family_gets_the_same_template_metadata_and_checks(olmo, tiny_bundle, tmp_path):
    done = export(olmo, output=tmp_path, ctx="1k", quant="fp32")
    bundle = read_bundle(done.path)
    assert (done.manifest.engine, done.manifest.source.architecture) == ("litert-torch", "Olmo2ForCausalLM")
    assert ("litert-torch" in done.manifest.tools, done.manifest.recipe["rotation"]) == (True, 0)
    assert [check.name for check in done.checks if check.outcome != "passed"] == ["tools"]
    assert bundle.metadata == read_bundle(tiny_bundle).metadata
    assert len(list(tmp_path.iterdir())) == 2

    tokens, decoder = list(range(10, 170)), GraphRunner(bundle)
    decoder.prefill(tokens)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(olmo)(torch.tensor([[*tokens, 5]])).logits[0, -1].numpy()
    assert np.abs(decoder.decode(5) - expected).max() < 1e-3


@pytest.mark.slow
def test_it_can_be_forced_for_a_llama_and_makes_gpu_bundles(trained_model, vulkan, tmp_path):
    done = export(trained_model, output=tmp_path, ctx=256, engine="litert-torch", backend="gpu")
    assert done.manifest.engine == "litert-torch"
    assert remedy(done.path) == "litert-torch can't rotate or calibrate. Export with --quant fp32, for the CPU."
    assert "--calibrate" not in done.weights_check.detail
    result = mobilize("chat", done.path, "--backend", "gpu", "--think", "-p", known.QUESTION, env=vulkan)
    assert (result.stdout, known.THOUGHT in result.stderr) == (f"{known.ANSWER}\n", True)


def test_check_catches_the_broken_chat_in_litert_torchs_own_bundle(tiny_model, tmp_path):
    """The template joins strings with +, as SmolLM2's does. The slow tier runs SmolLM2 itself."""
    subprocess.run([sys.executable, "-m", "litert_torch.generative.export_hf", tiny_model, tmp_path], check=True)
    result = mobilize("inspect", tmp_path / "model.litertlm", "--check")
    assert result.returncode == 1
    assert "another tool made this bundle" in result.stdout
    assert "first prompt: failed" in result.stdout


def test_an_option_that_the_direct_writer_lacks_is_never_ignored(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("{", '{"hidden_act": "gelu",', 1))
    with pytest.raises(BadInputError, match="hidden_act = 'gelu'.*Leave out --engine"):
        export(folder, output=tmp_path, engine="direct")


def test_a_rotation_that_was_asked_for_is_refused(tiny_model, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text('format = "int8"\nrotation = 64')
    with pytest.raises(BadInputError, match="can't rotate weights. Remove `rotation` from mine"):
        export(tiny_model, output=tmp_path, engine="litert-torch", quant=recipe)


def test_without_the_extra_the_install_line_is_printed(olmo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    with pytest.raises(PlatformError, match=r"Olmo2ForCausalLM.*pip install \"\.\[litert-torch\]\""):
        export(olmo, output=tmp_path)


@pytest.mark.slow
def test_a_failure_gives_the_exceptions_own_line_and_names_a_wrong_transformers(tmp_path, monkeypatch):
    """litert-torch can't trace LongRoPE's choice between its two sets of factors."""
    sizes = {key: TINY[key] for key in TINY if isinstance(TINY[key], int) and key != "head_dim"}
    half = sizes["hidden_size"] // sizes["num_attention_heads"] // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [2.0] * half, "rope_theta": 1e4}
    config = Phi3Config(**sizes, pad_token_id=0, rope_parameters=rope, original_max_position_embeddings=128)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizers.save_tokenizer(tmp_path, tokenizers.chatml(), tokenizers.CHATML)
    real = torch_engine.version
    monkeypatch.setattr(torch_engine, "version", lambda name: "5.99.0" if name == "transformers" else real(name))
    with pytest.raises(PlatformError) as raised:
        export(tmp_path, output=tmp_path, ctx=256, engine="litert-torch")
    cause, _, advice = str(raised.value).splitlines()
    assert re.search(r"litert-torch failed with \w+: .*data-dependent", cause), cause
    assert re.match(r"litert-torch needs transformers 5\.[\d.]+ \(here: 5.99.0\)\. .*pip install", advice)
