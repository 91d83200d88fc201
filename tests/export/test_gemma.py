"""Gemma 3n and Gemma 4, through the real litert-torch."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mobilize.bundle.reader import read_bundle
from mobilize.export import evaluate, export
from mobilize.export.checkpoint.source import open_checkpoint
from mobilize.export.fidelity.original import OriginalModel
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.support import tokenizers
from tests.support.adapters import peft_logits, random_adapter
from tests.support.checkpoints import TINY, write_json
from tests.support.notes import Notes

TEXT = {key: value for key, value in TINY.items() if isinstance(value, int)} | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 16,
    "head_dim": 16,
    "final_logit_softcapping": 2.0,
    "initializer_range": 0.1,
}
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 384}
MODELS = {
    "Gemma 4 E2B": ("Gemma4", PER_LAYER | {"global_head_dim": 32, "use_double_wide_mlp": True}),
    "Gemma 3n": ("Gemma3n", PER_LAYER | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]}),
    "Gemma 4 26B-A4B": (
        "Gemma4",
        {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "global_head_dim": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "Gemma 4 unified": ("Gemma4Unified", {"num_kv_shared_layers": 0, "global_head_dim": 32}),
}
TOKENS = list(range(10, 170))


def decoder(name, **changes):
    family, keys = MODELS[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}TextConfig")(**TEXT | keys | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for tensor in model.state_dict().values():  # some scales start as 0 or 1, which would hide their loss
        tensor += 0.05 * torch.randn_like(tensor)
    return model


def save_whole(model, folder):
    """In the form of the published models. transformers can't build Gemma 3n's vision tower without timm."""
    folder.mkdir(exist_ok=True)
    tensors = {f"model.language_model.{name}": value for name, value in model.model.state_dict().items()}
    tensors.setdefault("model.language_model.layers.3.self_attn.k_proj.weight", torch.ones(4, 4))  # in a sharing layer
    tensors["model.vision_tower.encoder.layers.0.self_attn.q_proj.weight"] = torch.ones(4, 4)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": [type(model).__name__.replace("CausalLM", "ConditionalGeneration")],
        "model_type": model.config.model_type.removesuffix("_text"),
        "text_config": model.config.to_dict(),
        "vision_config": {"hidden_size": 4},
    }
    write_json(folder / "config.json", config)
    tokenizers.save_tokenizer(folder, tokenizers.chatml(), tokenizers.CHATML)
    return folder


def last_logits(bundle, tokens):
    runner = GraphRunner(read_bundle(bundle))
    runner.prefill(tokens[:-1])
    return runner.decode(tokens[-1])


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "Gemma 4 E2B")) for n in MODELS])
@torch.no_grad()
def test_the_text_half_gives_transformers_logits_and_its_reply_in_the_runtime(tmp_path, name):
    folder = save_whole(model := decoder(name), tmp_path / "model")
    done = export(folder, output=tmp_path, ctx=512, quant="fp32", progress=(notes := Notes()))
    assert [check.name for check in done.checks if check.outcome != "passed"] == ["tools"]
    assert (done.weights_check.kld < 1e-8, "takes no images" in notes[-1]) == (True, True)
    np.testing.assert_allclose(last_logits(done.path, TOKENS), model(torch.tensor([TOKENS])).logits[0, -1], atol=1e-3)
    assert evaluate(done.path, reference=folder, chunks=1, chunk_size=64, max_kld=1e-8).results[0].passed

    tokenizer, question = transformers.AutoTokenizer.from_pretrained(folder), "Tell me of Oslo, and then of Lima."
    chat = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    banned = list(read_bundle(done.path).metadata.suppress_tokens.ids) or None
    written = model.generate(ids, max_new_tokens=8, do_sample=False, suppress_tokens=banned)[0, ids.shape[1] :]
    with Engine(done.path) as engine, engine.chat(temperature=0) as talk:
        assert "".join(chunk.text for chunk in talk.send(question, max_tokens=8)) == tokenizer.decode(written)


@pytest.mark.slow
def test_gemma_3ns_decoder_saved_alone_is_exported_as_int8_and_takes_tokens_past_its_per_layer_table(tmp_path):
    tokenizers.save_tokenizer(tmp_path, tokenizers.chatml(), tokenizers.CHATML)
    decoder("Gemma 3n", vocab_size=392).save_pretrained(tmp_path)
    done = export(tmp_path, output=tmp_path, ctx=256)
    assert (done.manifest.recipe["name"], done.weights_check.verdict) == ("int8", "good")
    assert np.isfinite(last_logits(done.path, [5, 390, 391])).all()


def test_an_adapter_is_merged_into_the_text_half(tmp_path):
    (model := decoder("Gemma 4 E2B")).save_pretrained(tmp_path / "text")
    adapter = random_adapter(tmp_path / "tuned", tmp_path / "text")
    source = open_checkpoint(adapter, None, SILENT, base=save_whole(model, tmp_path / "whole"))
    with source.for_transformers(source.tensors(SILENT)) as folder:
        found = OriginalModel(folder).logits(TOKENS, 1)[0]
    np.testing.assert_allclose(found, peft_logits(adapter, tmp_path / "text", TOKENS)[-1], atol=1e-4)
