import json

import pytest

from tests.support.checkpoints import edit_json, tiny_checkpoint
from tests.support.cli import mobilize


def test_bars_go_to_stderr_and_the_summary_names_the_next_command(tiny_model, tmp_path):
    result = mobilize("export", tiny_model, "--ctx", "1K", "-o", "[my] model.litertlm", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["basis", "weights", "logits", "pack", "checks"]
    assert result.stdout.startswith("Wrote [my] model.litertlm (")
    assert "Next: mobilize chat '[my] model.litertlm'" in result.stdout
    assert "Weights: good, with mean KLD " in result.stdout


@pytest.mark.parametrize(("folder", "name"), [("=1+1 model", "1-1-model"), (".hidden", "hidden"), ("+", "model")])
def test_a_default_name_is_one_that_a_command_can_take(tmp_path, folder, name):
    result = mobilize("export", tiny_checkpoint(tmp_path / folder), "--ctx", 64, "--no-verify", cwd=tmp_path)
    assert f"Next: mobilize chat {name}-int8-64-cpu.litertlm" in result.stdout


def test_json_and_a_config_file(tiny_model, tmp_path):
    (tmp_path / "export.toml").write_text(f'model = {json.dumps(str(tiny_model))}\nctx = "2k"\nbackend = "gpu"\n')
    result = mobilize("export", "--config", "export.toml", "--ctx", "512", "--json", cwd=tmp_path)
    document = json.loads(result.stdout)
    assert (document["schema"], document["path"]) == (1, "tiny-int8-512-gpu.litertlm")
    assert document["size"] == (tmp_path / document["path"]).stat().st_size
    assert document["checks"][0] == {"name": "loads", "outcome": "passed", "detail": ""}


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        (None, [], "There is no folder"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, [], "has an encoder"),
        ({}, ["--ctx", "16k"], "at most 8192 tokens"),
    ],
)
def test_bad_input_exits_2_with_a_traceback_only_if_asked(tmp_path, config, arguments, cause):
    if config is not None:
        edit_json(tiny_checkpoint(tmp_path / "model") / "config.json", **config)
    command = ("export", tmp_path / "model", *arguments)
    plain, verbose = mobilize(*command, cwd=tmp_path), mobilize(*command, "--verbose", cwd=tmp_path)
    assert (plain.returncode, plain.stdout, len(plain.stderr.splitlines())) == (2, "", 1)
    assert plain.stderr.startswith("error: ")
    assert cause in plain.stderr
    assert (verbose.returncode, "Traceback" in verbose.stderr) == (2, True)


def test_calibration_tokens_without_calibration_get_a_note(tiny_model, tmp_path):
    (tmp_path / "own.toml").write_text('format = "int8"\ncalibration_tokens = 4096\n')
    result = mobilize("export", tiny_model, "--ctx", 64, "--no-verify", "--quant", "own.toml", cwd=tmp_path)
    assert "note: `calibration_tokens` in the recipe own has no effect without --calibrate." in result.stderr


def test_a_share_of_no_ram_gets_a_note(tiny_model, tmp_path):
    result = mobilize("export", tiny_model, "--ctx", 64, "--no-verify", "--ram-share", "30%", cwd=tmp_path)
    assert "note: --ram-share has no effect without --ram." in result.stderr
    stderr = mobilize("plan", tiny_model, "--app-ram", "1GB").stderr
    assert stderr == "note: --app-ram has no effect without --ram or --device.\n"
