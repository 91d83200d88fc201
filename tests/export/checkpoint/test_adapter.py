"""A merged adapter against peft, and the adapters that are refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from mobilize import BadInputError
from mobilize.export.architecture.families import read_shape
from mobilize.export.checkpoint.source import open_checkpoint, read_config
from mobilize.export.checkpoint.tensors import check_tensors, decoder_tensors
from mobilize.export.fidelity.checkpoint_logits import CheckpointPass
from mobilize.progress import SILENT
from tests.export.model.test_logits import GEMMA, MODELS
from tests.support.adapters import ALL_LAYERS, peft_logits, random_adapter
from tests.support.checkpoints import TINY, edit_json, tiny_checkpoint
from tests.support.notes import Notes

EMBEDDING, HEAD = "embed_tokens", "lm_head"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"

# peft's options, and whether a tied head stays tied.
KINDS = {
    "plain": ({}, True),
    "rsLoRA": ({"use_rslora": True}, True),
    "DoRA": ({"use_dora": True}, True),
    "patterns": ({"rank_pattern": {"up_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.*0.*v_proj": 40}}, True),
    "patterns with rsLoRA": ({"rank_pattern": {"q_proj": 9}, "alpha_pattern": {"proj": 99}, "use_rslora": True}, True),
    "one layer": ({"layers_to_transform": 1}, True),
    "embedding": ({"target_modules": [EMBEDDING]}, False),
    "head": ({"target_modules": [HEAD]}, False),
    "both, with DoRA": ({"target_modules": [EMBEDDING, HEAD], "use_dora": True}, False),
    "both, kept tied": ({"target_modules": [EMBEDDING], "ensure_weight_tying": True}, True),
    "saved norms": ({"modules_to_save": ["input_layernorm", "model.norm"]}, True),
    "saved MLPs": ({"modules_to_save": ["mlp"], "target_modules": ["q_proj"]}, True),
    "saved embedding": ({"modules_to_save": [EMBEDDING]}, False),
    "saved head": ({"modules_to_save": [HEAD], "target_modules": [EMBEDDING]}, False),
    "saved both, kept tied": ({"modules_to_save": [EMBEDDING], "ensure_weight_tying": True}, True),
    "trained tokens": ({"trainable_token_indices": [370, 9]}, True),
    "other tokens in the head": ({"trainable_token_indices": {EMBEDDING: [9], HEAD: [11, 9]}}, False),
    "added tokens": ({"vocabulary": 387}, True),
    "added and saved": ({"vocabulary": 387, "modules_to_save": [EMBEDDING, HEAD]}, False),
    "added, with one table saved": ({"vocabulary": 387, "modules_to_save": [EMBEDDING]}, False),
    "added and adapted": ({"vocabulary": 387, "target_modules": [EMBEDDING, HEAD]}, False),
    "added and trained": ({"vocabulary": 387, "trainable_token_indices": [385, 9]}, True),
    "added, with only their rows saved": (
        {
            "vocabulary": 386,
            "trainable_token_indices": {EMBEDDING: [384, 385], HEAD: [385, 384]},
            "save_embedding_layers": False,
        },
        False,
    ),
    "fewer tokens": ({"vocabulary": 380}, True),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {tied: tiny_checkpoint(tmp_path_factory.mktemp("base"), tie_word_embeddings=tied) for tied in (False, True)}


@pytest.fixture(scope="module")
def saved(bases, tmp_path_factory):
    return random_adapter(tmp_path_factory.mktemp("saved"), bases[False])


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "tuned")


def merged(adapter, progress=SILENT, **options):
    source = open_checkpoint(adapter, None, progress, **options)
    shape, tensors = read_shape(source.config(), source.name), source.tensors(progress)
    check_tensors(tensors := decoder_tensors(tensors, shape), shape, source.name)
    return shape, tensors


def logits(shape, tensors, tokens):
    run = CheckpointPass(shape, tensors, [tokens])
    return run.logits(run.final_states()[0])


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("options", "stays_tied"), KINDS.values(), ids=KINDS)
def test_the_logits_are_pefts(bases, tmp_path, tied, options, stays_tied):
    base, size = bases[tied], options.get("vocabulary")
    tokens = [5, 9, 11, 370, (size or 384) - 1, (size or 384) - 2, 40]
    shutil.copy(base / "tokenizer.json", tmp_path)  # an adapter that adds tokens needs its own
    shape, tensors = merged(random_adapter(tmp_path, base, **options))
    found = logits(shape, tensors, tokens)
    assert np.abs(found - peft_logits(tmp_path, base, tokens, size)).max() < 1e-4
    assert np.abs(found[:3, :380] - logits(*merged(base), tokens[:3])[:, :380]).max() > 1e-2
    assert (shape.tied, shape.vocabulary) == (tied and stays_tied, size or 384)
    assert read_shape(read_config(tmp_path, None)[1], tmp_path.name) == shape
    for tensor in tensors.values():
        assert np.allclose(np.concatenate(list(tensor.slices(300))), tensor.read(), atol=1e-6)


@pytest.mark.parametrize("options", [{"bias": "all"}, {"bias": "lora_only", "use_dora": True}, {"lora_bias": True}])
def test_biases(tmp_path, options):
    base, tokens = tiny_checkpoint(tmp_path / "base", attention_bias=True), [5, 9, 11]
    adapter = random_adapter(tmp_path / "tuned", base, target_modules=["q_proj", "v_proj"], **options)
    assert np.abs(logits(*merged(adapter), tokens) - peft_logits(adapter, base, tokens)).max() < 1e-4


@pytest.mark.parametrize("name", ["Granite 4", "SmolLM3", "Gemma 3", "Phi-4-mini", "LFM2"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": [EMBEDDING]},
        {"trainable_token_indices": [9]},
    ],
    ids=["DoRA", "embedding", "tokens"],
)
def test_other_families(tmp_path, name, options):
    """Their fused matrices, scaled embeddings and keys for a tied head."""
    tie = "tie_embedding" if name == "LFM2" else "tie_word_embeddings"
    base, tokens = tiny_checkpoint(tmp_path / "base", **MODELS[name] | {tie: True}), [5, 9, 11]
    adapter = random_adapter(tmp_path / "tuned", base, **options)
    assert np.abs(logits(*merged(adapter), tokens) - peft_logits(adapter, base, tokens)).max() < 1e-4


def test_an_adapter_that_also_covers_the_vision_tower(tmp_path):
    text = {key: value for key, value in TINY.items() if isinstance(value, int)} | GEMMA | {"initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision)).save_pretrained(tmp_path / "b")
    adapter, tokens = random_adapter(tmp_path / "tuned", tmp_path / "b", trainable_token_indices=[9]), [5, 9, 11]
    assert np.abs(logits(*merged(adapter), tokens) - peft_logits(adapter, tmp_path / "b", tokens)).max() < 1e-4
    edit_json(tmp_path / "b/config.json", text_config={key: text[key] for key in text if key != "vocab_size"})
    assert read_shape(read_config(adapter, None)[1], "tuned").vocabulary == 262208  # the default, as in Gemma 3 4B


def change_tensors(change):
    def damage(folder):
        save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)

    return damage


def rename(old, new):
    return change_tensors(lambda tensors: {name.replace(old, new): value for name, value in tensors.items()})


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


@pytest.mark.parametrize(
    "change",
    [
        rename("base_model.", "_orig_mod.base_model."),
        rename(".weight", ".default.weight"),
        rename("model.layers", "model.language_model.layers"),
        config(revision="unsloth", unsloth_training_method="qlora", rank_pattern=None, task_type="CAUSAL_LM"),
        lambda folder: (folder / CONFIG).write_text((folder / CONFIG).read_text(), "utf-8-sig", newline="\r\n"),
    ],
    ids=["compiled", "with the adapter's name", "of a model with images", "by Unsloth", "saved on Windows"],
)
def test_other_ways_to_save_the_same_adapter(adapter, change):
    expected = logits(*merged(adapter), [5, 9])
    change(adapter)
    assert np.array_equal(logits(*merged(adapter, notes := Notes()), [5, 9]), expected)
    assert notes == []


def test_dora_keeps_a_row_of_zeros(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", dtype="F32")
    weights = load_file(base / "model.safetensors")
    weights[name := "model.layers.0.self_attn.q_proj.weight"][3] = 0
    save_file(weights, base / "model.safetensors")
    adapter = random_adapter(tmp_path / "tuned", base, use_dora=True)
    change_tensors(lambda t: t | {f"{Q}.lora_B.weight": t[f"{Q}.lora_B.weight"] * 0})(adapter)
    rows = merged(adapter)[1][name].read()
    assert (rows[3].any(), rows[4].any(), np.isfinite(rows).all()) == (False, True, True)


def only_queries(**settings):
    def change(folder):
        config(**settings)(folder)
        change_tensors(lambda tensors: {name: tensors[name] for name in tensors if "q_proj" in name})(folder)

    return change


REFUSED = {
    "IA3": (config(peft_type="IA3"), "is a IA3 adapter.*merge_and_unload"),
    "prompt tuning": (config(peft_type="PROMPT_TUNING", num_virtual_tokens=8), "PROMPT_TUNING.*Train a LoRA"),
    "MLX": (config(lora_parameters={"rank": 8}), "MLX adapter"),
    "a classifier": (config(task_type="SEQ_CLS"), "task SEQ_CLS"),
    **{
        start: (config(init_lora_weights=start), f"init_lora_weights = '{start}'")
        for start in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")
    },
    **{
        key: (config(**{key: value}), f"sets {key} = .*doesn't implement")
        for key, value in {
            "alora_invocation_tokens": [1],
            "layer_replication": [[0, 1]],
            "target_parameters": ["experts"],
            "fan_in_fan_out": True,
            "use_qalora": True,
            "use_something_new": True,
        }.items()
    },
    "another rank": (config(r=8), "has the rank 4, not 8"),
    "DoRA in the config only": (config(use_dora=True), "use_dora is True"),
    "a broken pattern": (config(rank_pattern={"(": 2}), "pattern that can't be read"),
    "an alpha that is no number": (config(lora_alpha="high"), "`lora_alpha` is 'high'"),
    "no base": (config(base_model_name_or_path=None), "doesn't name the model.*--base"),
    "a base on another computer": (config(base_model_name_or_path="/content/model"), "/content/model.*--base"),
    "Unsloth's 4-bit base": (
        config(base_model_name_or_path="unsloth/Qwen3-1.7B-unsloth-bnb-4bit"),
        "quantized copy.* --base unsloth/Qwen3-1.7B$",
    ),
    "a GPTQ base": (config(base_model_name_or_path="Qwen/Qwen2.5-3B-GPTQ-Int4"), "--base Qwen/Qwen2.5-3B$"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), f"no {WEIGHTS}"),
    "no config": (lambda folder: (folder / CONFIG).unlink(), f"no {CONFIG}"),
    "pickle": (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickle"),
    "Git LFS pointer": (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "git lfs pull"),
    "a layer left out": (
        change_tensors(lambda t: {k: t[k] for k in t if "layers.1" not in k}),
        f"no weights for {len(ALL_LAYERS)} of",
    ),
    "a module of a pattern left out": (only_queries(target_modules=r".*\.[qv]_proj"), "no weights for 2 of"),
    "one of chosen layers": (only_queries(layers_to_transform=[0], exclude_modules=".*mlp.*"), "no weights for 3 of"),
    "a saved module left out": (config(modules_to_save=["lm_head"]), "no weights for 1 of .* such as lm_head"),
    "never trained": (change_tensors(lambda t: {k: t[k] * ("lora_A" in k) for k in t}), "all zero"),
    "no tensors": (change_tensors(lambda tensors: {}), "holds no tensors"),
    "one shard": (change_tensors(lambda t: t | {f"{Q}.lora_A.weight": np.zeros(0, np.float32)}), "is empty"),
    "half a pair": (change_tensors(lambda t: {k: t[k] for k in t if k != f"{Q}.lora_A.weight"}), "lacks one of"),
    "an unknown tensor": (rename(f"{Q}.lora_A", f"{Q}.lora_E"), "lora_E.weight, which mobilize can't merge"),
    "a deeper model": (rename("layers.1", "layers.7"), "changes layers.7.*has no such tensor"),
    "a wider model": (
        change_tensors(lambda t: t | {f"{Q}.lora_A.weight": np.ones((4, 80), np.float32)}),
        r"q_proj.weight is \[64, 80\], and in \w+ it is \[64, 64\]",
    ),
    "a bias with nowhere to go": (
        change_tensors(lambda t: t | {f"{Q}.lora_B.bias": np.ones(64, np.float32)}),
        "q_proj.bias, and .* has no such tensor",
    ),
}


@pytest.mark.parametrize(("damage", "cause"), REFUSED.values(), ids=REFUSED)
def test_refused_by_name(adapter, damage, cause):
    damage(adapter)
    with pytest.raises(BadInputError, match=cause):
        merged(adapter)


def test_nan_in_an_adapter_is_named(adapter):
    change_tensors(lambda t: t | {f"{Q}.lora_B.weight": t[f"{Q}.lora_B.weight"] * np.nan})(adapter)
    with pytest.raises(BadInputError, match=f"lora_B.weight in .*{WEIGHTS} holds NaN"):
        logits(*merged(adapter), [5])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [EMBEDDING]},
        {"target_modules": [EMBEDDING], "save_embedding_layers": False},
        {"trainable_token_indices": [385], "save_embedding_layers": False},
        {"trainable_token_indices": [384, 385], "save_embedding_layers": False},
    ],
)
def test_new_rows_that_were_not_saved_are_not_made_up(bases, tmp_path, options):
    shutil.copy(bases[False] / "tokenizer.json", tmp_path)
    with pytest.raises(BadInputError, match="resized vocabulary.*save_embedding_layers=True"):
        merged(random_adapter(tmp_path, bases[False], vocabulary=386, **options))


def test_a_quantized_base_is_known_by_its_config_too_and_another_can_be_given(adapter, bases, tmp_path):
    base = shutil.copytree(bases[False], tmp_path / "small")
    edit_json(base / "config.json", quantization_config={"load_in_4bit": True}, _name_or_path="me/original")
    config(base_model_name_or_path=str(base))(adapter)
    with pytest.raises(BadInputError, match="trained on small, which is a quantized copy.*--base me/original"):
        merged(adapter)
    assert merged(adapter, base=bases[False])
    with pytest.raises(BadInputError, match="holds an adapter too"):
        merged(adapter, base=adapter)


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 50.0}, {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}}]
)
def test_a_config_that_was_saved_beside_an_adapter_gives_the_rope_that_it_was_trained_with(adapter, tmp_path, rope):
    changes = rope | {"max_position_embeddings": 32768}
    expected = logits(*merged(adapter, base=tiny_checkpoint(tmp_path / "trained", **changes)), [5, 9, 11])
    base = tiny_checkpoint(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    (adapter / "config.json").write_text(json.dumps(TINY | changes))
    shape, tensors = merged(adapter, notes := Notes(), base=base)
    assert (np.array_equal(logits(shape, tensors, [5, 9, 11]), expected), shape.max_context) == (True, 32768)
    assert ["takes max_position_embeddings, rope_" in note for note in notes] == [True]
