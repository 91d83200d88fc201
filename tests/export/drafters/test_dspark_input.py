"""Finding, planning and refusing a published drafter."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import export, plan
from mobilize.export.architecture.families import read_shape
from mobilize.export.drafters.dspark_config import read_dspark_config
from tests.support.checkpoints import TINY, tiny_checkpoint, write_json
from tests.support.drafters import (
    MINICPM5_DSPARK,
    TINY_DSPARK,
    as_liquid,
    as_specforge,
    as_speculators,
    random_weights,
    save_drafter,
)
from tests.support.hub import hub  # noqa: F401
from tests.support.notes import Notes

MINICPM5 = TINY | {"hidden_size": 2048, "vocab_size": 130560, "num_hidden_layers": 42}
UP = "layers.1.mlp.up_proj.weight"
QUICK = {"ctx": 128, "verify": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "four", num_hidden_layers=4, dtype="F32")


def files(folder):
    return {path.name: path for path in folder.iterdir()}


def card(base):
    return {"README.md": f"---\nbase_model: {base}\n---\n".encode()}


@pytest.mark.parametrize("layout", [dict, as_specforge, as_liquid, as_speculators])
def test_openbmbs_drafter_has_its_published_count_of_parameters(layout):
    shape = read_dspark_config(layout(MINICPM5_DSPARK), "it").drafter_shape(read_shape(MINICPM5, "the model"))
    assert shape.parameters == 323_776_001
    assert shape.taps == (3, 21, 41, 61, 79)


CONFIGS = {
    "another width": ({"hidden_size": 128}, "drafter for another model: it needs a hidden size of 128, not 64"),
    "another vocabulary": ({"vocab_size": 512}, "a vocabulary of 512, not 384"),
    "another depth": ({"num_target_layers": 42}, "42 layers, not 4"),
    "a tap past the model": ({"num_target_layers": None, "target_layer_ids": [1, 9]}, "at least 10 layers, not 4"),
    "the last layer": ({"target_layer_ids": [0, 3]}, r"reads the layers \[0, 3\].* only 0 to 2"),
    "the embedding": ({"target_layer_ids": [-1, 2]}, "not the embedding"),
    "no taps": ({"target_layer_ids": []}, "`target_layer_ids` is"),
    "a gated head": ({"markov_head_type": "gated"}, "markov_head_type = 'gated'.*--draft lookup"),
    "no Markov head": ({"markov_rank": 0}, "markov_rank = 0"),
    "Domino": ({"projector_type": "domino"}, "projector_type = 'domino'"),
    "a causal block": ({"dflash_config": {"causal": True}}, "causal = True"),
    "DFlash": ({"architectures": ["DFlashDraftModel"]}, "is a DFlashDraftModel, and --draft takes only a DSpark"),
    "Gemma's layers": ({"architectures": ["Gemma4DSparkModel"]}, "is a Gemma4DSparkModel"),
    "other layers": (as_specforge(TINY_DSPARK | {"model_type": "deepseek_v4"}), "model_type = 'deepseek_v4'"),
    "EAGLE": ({"speculators_model_type": "eagle3"}, "eagle3"),
    "a whole model": (TINY, "is a LlamaForCausalLM"),
    "quantized": ({"quantization_config": {"bits": 4}}, "already quantized"),
    "a mask past the vocabulary": ({"mask_token_id": 384}, "`mask_token_id`"),
    "a huge block": ({"block_size": 10**9}, "`block_size` is"),
    "a table that is a list": ({"dflash_config": [1]}, "`dflash_config` is"),
    "a named model": (
        as_speculators(TINY_DSPARK | {"hidden_size": 32}, "Qwen/Qwen3-8B"),
        "for Qwen/Qwen3-8B: it needs",
    ),
}


@pytest.mark.parametrize(("changes", "message"), CONFIGS.values(), ids=CONFIGS)
def test_export_and_plan_refuse_a_config_without_reading_weights(model, tmp_path, changes, message):
    write_json(tmp_path / "config.json", TINY_DSPARK | changes)
    (tmp_path / "model.safetensors").touch()
    for verb in (export, plan):
        with pytest.raises(BadInputError, match=message):
            verb(model, draft=tmp_path)


SHORT = TINY_DSPARK | {"draft_vocab_size": 3}
SHORT_HEAD = random_weights(SHORT) | {"lm_head.weight": np.ones((3, 64), np.float32)}
WEIGHTS = {
    "missing": (TINY_DSPARK, {UP: None}, f"{UP} is missing"),
    "extra": (TINY_DSPARK, {"markov_head.gate_proj.weight": np.ones((2, 2), np.float32)}, "no place for .*gate_proj"),
    "another size": (TINY_DSPARK, {"fc.weight": np.ones((64, 64), np.float32)}, r"is \[64, 64\], not \[64, 128\]"),
    "a head of another size": (TINY_DSPARK, {"lm_head.weight": np.ones((9, 64), np.float32)}, r"not \[384, 64\]"),
    "NaN": (TINY_DSPARK, {UP: np.full((96, 64), np.nan, np.float32)}, f"{UP} .* holds NaN"),
    "quantized": (TINY_DSPARK, {UP: np.ones((96, 64), np.int8)}, "already quantized"),
    "no ids for a shortened head": (SHORT, SHORT_HEAD, "d2t is missing"),
    "ids past the vocabulary": (SHORT, SHORT_HEAD | {"d2t": np.array([0, 0, 382])}, "d2t .* lead into its vocabulary"),
}


@pytest.mark.parametrize(("config", "changes", "message"), WEIGHTS.values(), ids=WEIGHTS)
def test_faulty_weights_are_refused(model, tmp_path, config, changes, message):
    weights = {name: values for name, values in (random_weights(config) | changes).items() if values is not None}
    with pytest.raises(BadInputError, match=message):
        export(model, draft=save_drafter(tmp_path / "drafter", config, weights), output=tmp_path, **QUICK)
    assert not list(tmp_path.glob("*.litertlm"))


def test_a_git_lfs_pointer_is_named(model, tmp_path):
    (save_drafter(tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BadInputError, match="git lfs pull"):
        export(model, draft=tmp_path, output=tmp_path, **QUICK)


@pytest.mark.parametrize("verb", [export, plan])
def test_a_mistyped_word_gets_the_choices(model, verb):
    with pytest.raises(BadInputError, match=r"Did you mean `lookup`\? Choose from none, lookup, train, or"):
        verb(model, draft="lokup")


def test_a_drafter_from_the_hub_is_planned_from_its_config_and_recorded(hub, model, tmp_path):  # noqa: F811
    folder = save_drafter(tmp_path / "drafter")
    commit = hub.put("org/drafter", files(folder))
    plan(model, draft="org/drafter")
    assert hub.sent == ["config.json"]
    for draft in ("org/drafter", f"hf://org/drafter@{commit}"):
        manifest = read_bundle(export(model, draft=draft, output=tmp_path, **QUICK).path).manifest
        hashes = {name: sha256_file(path) for name, path in files(folder).items()}
        assert manifest.draft == "dspark"
        assert manifest.drafter.model_dump() == {"model": "org/drafter", "revision": commit, "files": hashes}
    with pytest.raises(BadInputError, match="no revision v9"):
        export(model, draft="org/drafter@v9")


@pytest.mark.parametrize("stated_in", ["card", "config"])
def test_a_drafter_that_names_another_model_is_refused_before_any_weights(hub, model, tmp_path, stated_in):  # noqa: F811
    config = as_speculators(TINY_DSPARK, "org/Right-FP8" if stated_in == "config" else "/mnt/runs/final")
    drafter = files(save_drafter(tmp_path / "drafter", config))
    hub.put("org/drafter", drafter | card("[org/Right]" if stated_in == "card" else "org/Earlier-DSpark"))
    hub.put("org/Right-Base", files(model))
    with pytest.raises(BadInputError, match=r"org/drafter is a drafter for org/Right\S*, not for org/Right-Base"):
        export("org/Right-Base", draft="org/drafter")
    assert "model.safetensors" not in hub.sent


def test_copies_and_fine_tunes_of_the_named_model_are_taken(hub, model, tmp_path):  # noqa: F811
    hub.put("org/drafter", files(save_drafter(tmp_path / "drafter")) | card("org/Right"))
    for name, more in {"org/Right": {}, "copier/right": {}, "me/tuned": card("org/Right"), "me/silent": {}}.items():
        hub.put(name, files(model) | more)
    right = shutil.copytree(model, tmp_path / "Right")
    for name, base in [("copier/right", None), ("me/tuned", None), ("me/silent", "org/Right"), (right, None)]:
        export(name, base=base, draft="org/drafter", progress=(notes := Notes()), **QUICK)
        assert not any("drafter" in note for note in notes)
    export(model, draft="org/drafter", progress=(notes := Notes()), **QUICK)
    assert any("Unless four is that model or a fine-tune" in note for note in notes)


@pytest.mark.parametrize("quant", ["int8", "fp16"])
def test_plan_counts_the_drafter(model, tmp_path, quant):
    config = TINY_DSPARK | {"intermediate_size": 8192}
    drafts = ("lookup", save_drafter(tmp_path / "drafter", config, random_weights(config)))
    sizes = [export(model, draft=draft, quant=quant, output=tmp_path, ctx="8k", verify=False).size for draft in drafts]
    without, planned = (plan(model, draft=draft, quant=[quant], ctx=["8k"]).rows[0] for draft in drafts)
    added = sizes[1] - sizes[0]
    assert planned.bundle_bytes - without.bundle_bytes == pytest.approx(added, rel=0.05)
    cache = 2 * 2 * 2 * 32 * 8192 * {"int8": 1, "fp16": 4}[quant]
    weights = added * {"int8": 1, "fp16": 3}[quant]
    assert planned.peak_bytes - without.peak_bytes == pytest.approx(weights + cache, rel=0.05)


def test_copies_of_the_models_tables_are_left_out_and_others_are_counted(model, tmp_path):
    tensors = load_file(model / "model.safetensors")
    copies = {"embed_tokens.weight": tensors["model.embed_tokens.weight"], "lm_head.weight": tensors["lm_head.weight"]}

    def exported(tables, **options):
        drafter = save_drafter(tmp_path / "drafter", weights=random_weights(TINY_DSPARK) | tables)
        done = export(model, draft=drafter, output=tmp_path, progress=(notes := Notes()), **QUICK, **options)
        return done.manifest.predicted_peak_bytes, any("differs from the model's" in note for note in notes)

    peak, _ = exported({})
    assert exported(copies) == (peak, False)
    trained = copies | {"lm_head.weight": copies["lm_head.weight"] * 2}
    assert exported(trained) == (peak + 384 * (64 + 4), True)
    with pytest.raises(CheckFailedError, match="drafter's own embedding or head"):
        exported(trained, ram=peak, ram_share=1)
