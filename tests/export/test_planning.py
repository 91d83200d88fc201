import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import export, plan
from mobilize.export.fidelity.verdict import USUAL_KLD
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.preparation import prepare
from mobilize.export.settings import ExportSettings
from mobilize.progress import SILENT
from tests.conftest import SMOL
from tests.export.model.test_logits import MODELS, PHI, long_rope
from tests.support.checkpoints import TINY, edit_json, tiny_checkpoint, write_json
from tests.support.cli import mobilize
from tests.support.needs import shared_file
from tests.support.notes import Notes
from tests.support.tokenizers import CHATML


@pytest.fixture(scope="module")
def two_b():
    return shared_file("minicpm5/2B/config.json").parent


def test_the_known_figures_of_the_2b(two_b):
    found = plan(two_b, kv="f16", ctx=["128k"], quant=["int8"], bandwidth="45GB")
    (row,) = found.rows
    assert (row.kv_bytes_per_token, row.kv_bytes) == (43_008, 5.25 * 2**30)
    assert (found.parameters, found.embedding_parameters) == (2_516_756_480, 534_773_760)
    assert row.read_bytes == pytest.approx(2.25e9, rel=0.005)
    assert row.head_bytes == 130_560 * (2048 + 4)
    assert (row.ceiling_tps, row.full_ceiling_tps) == pytest.approx((20, 5.7), rel=0.005)
    assert (row.fits, found.recommended, found.estimate) == (None, None, False)


@pytest.mark.parametrize("kv", ["f32", "f16", "int8"])
def test_the_cache_is_counted_as_the_graph_stores_it(tiny_model, tmp_path, kv):
    done = export(tiny_model, output=tmp_path, ctx=256, kv=kv, verify=False)
    decoder = GraphRunner(read_bundle(done.path))
    details = [d for name, d in decoder._inputs["decode"].items() if name.startswith("kv_cache")]
    stored = sum(np.prod(d["shape"]) * np.dtype(d["dtype"]).itemsize for d in details)
    found = plan(tiny_model, kv=kv, ctx=[256], quant=["int8"])
    assert found.rows[0].kv_bytes_per_token * decoder.slots == stored
    assert (done.manifest.kv, done.manifest.predicted_peak_bytes) == (kv, found.rows[0].peak_bytes)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, {}, "int8"),
        ({}, {"quant": "fp16"}, "f32"),
        ({"attention_bias": True}, {}, "f16"),
        ({"attention_bias": True}, {"kv": "INT8"}, "int8"),
        ({}, {"backend": "gpu"}, "f32"),
        ({}, {"backend": "gpu", "activations": "fp16"}, "f16"),
    ],
)
def test_the_default_cache(tmp_path, config, options, expected):
    done = export(tiny_checkpoint(tmp_path, **config), output=tmp_path, ctx=256, verify=False, **options)
    assert done.manifest.kv == expected


def test_smollm2s_size_is_within_one_percent(smol_bundle):
    (row,) = plan(SMOL, ctx=["8k"], quant=["int8"]).rows
    assert row.bundle_bytes == pytest.approx(smol_bundle.stat().st_size, rel=0.01)


@pytest.mark.parametrize(
    ("ram", "expected"), [("12GB", ("int8", 131072)), ("8GB", ("int8", 32768)), ("5GB", ("int4", 16384))]
)
def test_a_recommendation_gives_up_precision_before_an_8k_context(two_b, ram, expected):
    best = plan(two_b, ram=ram).recommended
    assert (best.recipe, best.context) == expected


@settings(max_examples=20)
@given(st.integers(1, 64), st.integers(10, 100))
def test_what_is_recommended_leaves_room_for_the_app_and_twice_its_cap_does_not(two_b, gigabytes, percent):
    options = {"ram": f"{gigabytes}GB", "ram_share": f"{percent}%"}
    found = plan(two_b, **options)
    assert all(row.fits == (row.peak_bytes <= gigabytes * 1e7 * percent) for row in found.rows)
    if (best := found.recommended) is None:
        assert not any(row.fits for row in found.rows)
    elif best.context < 131072:
        rows = plan(two_b, quant=[best.recipe], ctx=[best.context, 2 * best.context], **options).rows
        left = [gigabytes * 1e7 * percent - row.peak_bytes for row in rows]
        assert left[0] >= (300e6 if best.context > 512 else 0)
        assert left[1] < 300e6


def test_export_picks_the_cap_that_plan_recommends(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", max_position_embeddings=131072)
    best = plan(folder, ram="800MB", quant=["int8"]).recommended
    assert 8192 < best.context < 131072
    done = export(folder, output=tmp_path, ctx="Auto", ram="800MB", verify=False)
    assert (read_bundle(done.path).context, done.path.name) == (
        best.context,
        f"model-int8-{best.context // 1024}k-cpu.litertlm",
    )
    with pytest.raises(CheckFailedError, match="an app can count on 100.0 MB"):
        export(folder, output=tmp_path, ctx=2 * best.context, ram="200MB")


def test_a_recipe_that_fills_max_size_must_fit_the_phone_at_that_size(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", max_position_embeddings=131072)
    edit_json(folder / "config.json", hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    (usual,) = plan(folder, quant=["int4-mix"], ctx=["8k"]).rows
    options = {"model": folder, "quant": "int4-mix", "ram": f"{usual.peak_bytes // 10**6 + 20}MB", "ram_share": "100%"}
    assert prepare(ExportSettings.read(options), SILENT).context == 8192
    with pytest.raises(CheckFailedError, match="grows to fill --max-size"):
        prepare(ExportSettings.read(options | {"max_size": f"{usual.bundle_bytes // 10**6 + 40}MB"}), SILENT)


def test_a_model_with_thoughts_is_planned_with_every_token_kept(tmp_path):
    config = MODELS["LFM2"] | {"max_position_embeddings": 131072}
    folder = tiny_checkpoint(
        tmp_path, template=CHATML + "{{ '<think></think>' if enable_thinking is false }}", **config
    )
    options = {"ram": "115MB", "ram_share": "100%", "app_ram": "1MB"}
    plain, best = (plan(folder, rewind=rewind, **options).recommended for rewind in (128, None))
    assert (plain.rewind, best.rewind, best.context < plain.context) == (128, None, True)
    done = export(folder, output=tmp_path, ctx="auto", verify=False, **options)
    assert done.manifest.context == read_bundle(done.path).metadata.max_num_tokens == best.context
    assert f"-{best.context // 1024}k-" in done.path.name
    (folder / "chat_template.jinja").write_text(CHATML)
    assert plan(folder, **options).recommended == plain
    (folder / "tokenizer.json").unlink()
    assert plan(folder, progress=(notes := Notes()), **options).recommended == best
    assert "add --rewind 128" in notes.pop()


@pytest.fixture
def smollm2_1_7b(tmp_path):
    """Its config, beside weights that `prepare` doesn't read."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    edit_json(tiny_checkpoint(tmp_path) / "config.json", tie_word_embeddings=True, **sizes, **heads)
    return tmp_path


def auto(model, progress=SILENT, **options):
    prepared = prepare(ExportSettings.read({"model": model, "ctx": "auto", **options}), progress)
    assert f"-{prepared.recipe.name}-" in prepared.output.name
    return prepared.recipe.name, prepared.context, prepared.recipe.calibrate


@pytest.mark.parametrize(("ram", "recipe"), [("4GB", "int4"), ("5GB", "int4"), ("8GB", "int8")])
def test_ctx_auto_takes_the_recipe_that_plan_recommends(smollm2_1_7b, ram, recipe):
    best = plan(smollm2_1_7b, ram=ram).recommended
    assert auto(smollm2_1_7b, notes := Notes(), ram=ram) == (best.recipe, best.context, recipe == "int4")
    assert (best.recipe, "int4 suits this phone" in "".join(notes)) == (recipe, recipe == "int4")


def test_ctx_auto_keeps_a_recipe_that_was_given_but_never_takes_a_useless_cap(smollm2_1_7b):
    with pytest.raises(CheckFailedError, match="only 512 tokens.*recommends --quant int4 --ctx 4k.*give --ctx 512"):
        auto(smollm2_1_7b, ram="4GB", quant="int8")
    with pytest.raises(CheckFailedError, match="As int4.*only 512 tokens. A smaller model"):
        auto(smollm2_1_7b, ram="2.7GB")
    assert auto(smollm2_1_7b, notes := Notes(), ram="5GB", quant="int8")[0] == "int8"
    assert "recommends --quant int4" in notes.pop()
    assert auto(smollm2_1_7b, ram="4GB", calibrate=False) == ("int4", 4096, False)


def test_no_cap_that_mobilize_chooses_changes_a_longrope_models_short_chats(tmp_path):
    folder = tiny_checkpoint(tmp_path, **PHI | long_rope(8, 4096) | {"max_position_embeddings": 131072})
    assert prepare(ExportSettings.read({"model": folder}), SILENT).context == 4096
    assert auto(folder, ram="8GB")[1] == plan(folder, ram="8GB").recommended.context == 4096
    assert prepare(ExportSettings.read({"model": folder, "ctx": "8k"}), SILENT).context == 8192


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("my-int8.toml", 'format = "int4"', "int8"),
        ("mine.toml", 'name = "exact"\nformat = "fp32"', "mine.toml"),
        ("int8.toml", 'format = "int4"', "int8"),
        ("int8.toml", 'format = "fp32"', "int8.toml"),
    ],
)
def test_the_command_that_is_recommended_has_the_recipe_that_was_chosen(tiny_model, tmp_path, file, text, expected):
    (tmp_path / file).write_text(text)
    run = mobilize("plan", tiny_model, "--ram", "4GB", "--quant", file, "--quant", "int8", cwd=tmp_path)
    assert run.stdout.endswith(f" --quant {expected} --ctx 8k\n")


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        (export, {"ctx": "auto"}, "--ram 8GB"),
        (export, {"kv": "int8", "backend": "gpu"}, "--kv is for the CPU"),
        (export, {"kv": "int8", "engine": "litert-torch"}, "need the direct writer"),
        (plan, {"ram": "8"}, "with its unit"),
        (plan, {"ram": "8GB", "ram_share": "50"}, "less than or equal to 1"),
        (plan, {"ctx": ["16k"]}, "at most 8192"),
    ],
)
def test_bad_input(tiny_model, call, options, cause):
    with pytest.raises(BadInputError, match=cause):
        call(tiny_model, **options)


def test_each_recipe_has_its_usual_kld_and_int4_mix_its_size(two_b):
    rows = {row.recipe: row for row in plan(two_b, ctx=["8k"]).rows}
    assert [rows[name].usual_kld for name in ("fp16", "int8", "int4")] == [0, 0.003, USUAL_KLD["int4"][True]]
    assert 0.003 < rows["int4-mix"].usual_kld < rows["int4"].usual_kld
    assert rows["int4-mix"].bundle_bytes / rows["int4"].bundle_bytes == pytest.approx(1.15, abs=0.005)


def test_export_says_when_little_is_left_for_the_app(tiny_model, tmp_path):
    result = mobilize("export", tiny_model, "--ram", "200MB", "--ctx", "1k", "--no-verify", "-o", tmp_path)
    assert (result.returncode, "leaves only 11." in result.stderr) == (0, True)


def test_the_command_needs_only_a_config(tmp_path):
    write_json(tmp_path / "config.json", TINY | {"intermediate_size": 100})  # which int4 can't take
    table = mobilize("plan", tmp_path, "--ram", "4GB", "--kv", "int8")
    assert table.stdout.splitlines()[-1] == f"  mobilize export {tmp_path} --quant int8 --ctx 8k --kv int8"
    assert "int4" not in table.stdout
    document = json.loads(mobilize("plan", tmp_path, "--device", "local", "--backend", "gpu", "--json").stdout)
    assert (document["schema"], document["estimate"], document["ram_bytes"] > 1e9) == (1, True, True)
    nothing = mobilize("plan", tmp_path, "--ram", "100MB")
    assert (nothing.returncode, "Nothing fits in 50.0 MB" in nothing.stderr) == (1, True)
