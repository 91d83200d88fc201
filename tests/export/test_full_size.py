"""Real SmolLM2, and random weights in MiniCPM5's exact shapes."""

import subprocess
import sys
import tomllib

import litert_lm
import numpy as np
import pytest

from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.checkpoint.tensors import read_tensors
from mobilize.runtime import Engine
from tests.conftest import SMOL
from tests.support.checkpoints import minicpm5_checkpoint, tiny_checkpoint
from tests.support.cli import mobilize
from tests.support.needs import ROOT

QUESTION = "What is the capital of France?"


def parameters(folder):
    return sum(tensor.size for tensor in read_tensors(folder).values())


def assert_decodes(path):
    bundle = read_bundle(path)
    assert (bundle.context, list(bundle.metadata.start_token.token_ids.ids)) == (8192, [0])
    with Engine(bundle, cache=path.parent) as engine:
        assert engine.stop_tokens == [[1], [130073]]
        assert engine.tokenize("<think><function</param><|im_start|><unused_token_477>") == [8, 18, 21, 130072, 130559]
        assert len({chunk.text for chunk in engine.chat(seed=0).send(QUESTION, max_tokens=8)}) > 4


def test_smollm2_answers_through_googles_own_binding(smol_bundle):
    with litert_lm.Engine(str(smol_bundle), cache_dir=":nocache") as engine, engine.create_conversation() as chat:
        assert "Paris" in str(chat.send_message(f"{QUESTION} One sentence."))


@pytest.mark.slow
def test_the_1b_shape(tmp_path):
    folder = minicpm5_checkpoint(tmp_path / "1B", "1B")
    assert parameters(folder) == 1_080_632_832
    assert_decodes(export(folder, output=tmp_path).path)


@pytest.mark.slow
def test_the_2b_shape_from_a_hub_cache_with_the_shortest_command(tmp_path):
    preset = tomllib.loads((ROOT / "configs/models/minicpm5-2b.toml").read_text())
    snapshot = tmp_path / "hf/hub/models--openbmb--MiniCPM5-2B/snapshots" / preset["revision"]
    assert parameters(minicpm5_checkpoint(snapshot, "2B")) == 2_516_756_480
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    result = mobilize("export", "--ctx", "8k", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "two turns" in result.stdout
    bundle = tmp_path / "minicpm5-2b-int8-8k-cpu.litertlm"
    assert bundle.stat().st_size > 2**31
    assert_decodes(bundle)


@pytest.mark.slow
def test_weights_past_4_gib_are_the_right_ones(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from mobilize.export.litert.interpreter import GraphRunner

    folder = tiny_checkpoint(tmp_path / "model", vocab_size=530_000, hidden_size=1024, intermediate_size=4096)
    bundle = read_bundle(export(folder, output=tmp_path, quant="fp32", ctx=256, verify=False).path)
    assert bundle.size > 2**32
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = model(torch.tensor([[529_999]])).logits[0, 0].numpy()
    del model
    assert np.abs(GraphRunner(bundle).decode(529_999) - expected).max() < 1e-3


@pytest.mark.slow
def test_check_catches_the_broken_chat_in_litert_torchs_own_smollm2(tmp_path):
    subprocess.run([sys.executable, "-m", "litert_torch.generative.export_hf", SMOL, tmp_path], check=True)
    result = mobilize("inspect", tmp_path / "model.litertlm", "--check")
    assert result.returncode == 1
    assert "first prompt: failed" in result.stdout
