"""Recipes, and how flags decide whether an export calibrates."""

import pytest

from mobilize.base.toml_files import presets
from mobilize.errors import BadInputError
from mobilize.export import plan
from mobilize.export.architecture.families import read_shape
from mobilize.export.settings import ExportSettings
from mobilize.export.weights.recipe import load_recipe
from tests.support.checkpoints import TINY
from tests.support.notes import Notes

OWN = """format = "int4"

[[rules]]
tensors = "model.layers.0.*"
format = "fp16"

[[rules]]
tensors = "*.down_proj"
format = "int8"
"""


def recipe(tmp_path, text):
    (tmp_path / "own.toml").write_bytes(text.encode())
    return load_recipe(tmp_path / "own.toml")


def chosen(recipe, **flags):
    settings = ExportSettings.read(flags)
    return recipe.choose_calibration(settings.wants_calibration)


def shape(**changes):
    return read_shape(TINY | changes, "tiny")


@pytest.mark.parametrize("tied", [False, True])
def test_every_preset_fits_tied_and_untied_models(tied):
    plans = {name: load_recipe(name.upper()).plan(shape(tie_word_embeddings=tied)) for name in presets("recipes")}
    embeddings = {name: plan["model.embed_tokens.weight"] for name, plan in plans.items()}
    assert embeddings == {
        "fp16": "fp16",
        "fp32": "fp32",
        "int4": "int8",
        "int4-mix": "int8",
        "int4-row": "int8" if tied else "int4",
        "int8": "int8",
        "int8-xl": "fp16",
    }
    heads = dict.fromkeys(plans) if tied else embeddings | {"int4-row": "int8"}
    assert {name: plan.get("lm_head.weight") for name, plan in plans.items()} == heads


def test_what_loses_most_in_int4_gets_more_calibration_text(tmp_path):
    recipes = [*map(load_recipe, ("int8", "int4", "int4-row")), recipe(tmp_path, "calibration_tokens = 2048\n" + OWN)]
    small, large = shape(), shape(intermediate_size=1 << 22)
    assert [each.sized_for(small).calibration_tokens for each in recipes] == [12288, 36864, 36864, 2048]
    assert [each.sized_for(large).calibration_tokens for each in recipes] == [12288, 12288, 36864, 2048]


@pytest.mark.parametrize("tied", [False, True])
def test_only_a_rule_that_is_wholly_hidden_has_no_effect(tmp_path, tied):
    model, hidden = shape(tie_word_embeddings=tied), recipe(tmp_path, OWN.replace("model.layers.0.*", "*.mlp.*"))
    assert list(hidden.without_effect(model)) == [
        "The rule for `*.down_proj` in the recipe own has no effect: earlier rules win."
    ]
    for each in (recipe(tmp_path, OWN), *map(load_recipe, presets("recipes"))):
        assert list(each.without_effect(model)) == []


@pytest.mark.parametrize(
    "text",
    [OWN, "\ufeff" + OWN.replace("\n", "\r\n"), OWN.upper(), OWN.replace("_proj", "_proj.weight ")],
    ids=["clean", "Windows", "capitals", "full names"],
)
def test_the_first_rule_that_matches_wins(tmp_path, text):
    formats = recipe(tmp_path, text).plan(shape())
    names = ("0.mlp.down_proj", "1.mlp.down_proj", "1.mlp.up_proj")
    assert [formats[f"model.layers.{name}.weight"] for name in names] == ["fp16", "int8", "int4"]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (OWN.replace("down_proj", "donw_proj"), {}, r"matches no matrix. Did you mean `\*.down_proj`"),
        (OWN.replace("*.down_proj", "lm_head"), {"tie_word_embeddings": True}, "they are one matrix"),
        (OWN, {"hidden_size": 80}, "has 80 columns; int4 needs a multiple of 32"),
        (OWN.replace("fp16", "int3"), {}, "`rules.0.format` is 'int3'"),
        ("formatt = 'int4'", {}, "Did you mean `format`"),
        ("version = 2\n" + OWN, {}, "`version` is 2"),
        ("calibration_tokens = 5\n" + OWN, {}, "greater than or equal to 1024"),
    ],
)
def test_a_recipe_that_would_not_do_what_it_says_is_refused(tmp_path, text, changes, message):
    with pytest.raises(BadInputError, match=message):
        recipe(tmp_path, text).plan(shape(**changes))


@pytest.mark.parametrize("line", ["shortlist = 64", "shortlist = 0", "SHORTLIST = 1024"])
def test_a_shortlist_in_a_stored_recipe_is_dropped_with_a_note(tiny_model, tmp_path, line):
    path, notes = tmp_path / "own.toml", Notes()
    assert recipe(tmp_path, OWN) == load_recipe(path, notes)
    rows = plan(tiny_model, quant=[path]).rows
    assert not notes

    assert recipe(tmp_path, OWN) == recipe(tmp_path, f"{line}\n{OWN}")
    assert plan(tiny_model, quant=[path], progress=notes).rows == rows
    assert [note.partition(" is ignored")[0] for note in notes] == [f"`shortlist` in {path}"]
    assert path.read_text("utf-8").startswith(line)


@pytest.mark.parametrize(
    ("name", "flags", "calibrates"),
    [
        ("int4", {}, True),
        ("int4-mix", {}, True),
        ("int4", {"calibrate": False}, False),
        ("int8", {}, False),
        ("int8-xl", {}, False),
        ("int8-xl", {"calibrate": True}, True),
        ("int8", {"calibration": "own.txt"}, True),
        ("fp16", {}, False),
    ],
)
def test_int4_calibrates_unless_told_not_to(name, flags, calibrates):
    assert chosen(load_recipe(name), **flags).calibrate is calibrates


def test_flags_win_over_the_recipe_and_the_config(tmp_path):
    never = recipe(tmp_path, "calibrate = false\n" + OWN)
    assert [chosen(never, calibrate=flag).calibrate for flag in (None, True)] == [False, True]
    (config := tmp_path / "export.toml").write_text('calibration = "own.txt"')
    assert ExportSettings.read({}, config).calibration == tmp_path / "own.txt"
    assert ExportSettings.read({"calibrate": False}, config).calibration is None


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("int4-mix", {"calibrate": False}, "by measurement"),
        ("fp16", {"calibrate": True}, "rounds nothing to integers"),
        ("int4", {"calibrate": False, "calibration": "own.txt"}, "Leave one out"),
        ("int4", {"kld_text": "own.txt"}, "the text for --max-kld"),
        ("int4", {"max_kld": float("nan")}, "finite"),
        *(("int4", {"max_size": size}, "a size with its unit") for size in ("105", "big", "-1GB", "1,5GB", "9Gbit")),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(name, flags, message):
    with pytest.raises(BadInputError, match=message):
        chosen(load_recipe(name), **flags)


@pytest.mark.parametrize(
    ("text", "size"), [("105MB", 105e6), (" 1.5 gb", 1.5e9), ("2GiB", 2**31), ("900M", 9e8), (93_000_000, 93e6)]
)
def test_sizes(text, size):
    assert ExportSettings.read({"max_size": text}).max_size == size
