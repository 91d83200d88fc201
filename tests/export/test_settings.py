from pathlib import Path

import pytest

from mobilize.errors import BadInputError
from mobilize.export.settings import read_settings


def test_the_defaults():
    settings = read_settings(None, {"ctx": None})
    assert (settings.model, settings.ctx, settings.quant, settings.backend) == ("minicpm5-2b", 8192, "int8", "cpu")
    assert (settings.think, settings.verify) == (False, True)


def test_flags_win_over_the_config_file(tmp_path):
    config = tmp_path / "export.toml"
    config.write_text(
        '\ufeffmodel = "me/mine"\nrevision = "v2"\nctx = "2K"\nbackend = "GPU"\nthink = "On"\n', newline="\r\n"
    )
    settings = read_settings(config, {"ctx": "4k", "backend": None})
    assert (settings.model, settings.revision, settings.ctx, settings.backend) == ("me/mine", "v2", 4096, "gpu")
    assert settings.think is True
    assert read_settings(config, {"model": "minicpm5-1b"}).revision is None


def test_paths_in_a_config_file_start_at_its_folder(tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "own.toml").touch()
    config = tmp_path / "export.toml"
    config.write_text('model = "tuned"\nquant = "own.toml"\noutput = "out/a.litertlm"\n')
    settings = read_settings(config, {"chat_template": "here.jinja"})
    assert (settings.model, settings.quant) == (tmp_path / "tuned", tmp_path / "own.toml")
    assert (settings.output, settings.chat_template) == (tmp_path / "out/a.litertlm", Path("here.jinja"))


def test_a_misspelled_key_suggests_the_right_one(tmp_path):
    (tmp_path / "export.toml").write_text('bakend = "gpu"\n')
    with pytest.raises(BadInputError, match="export.toml: unknown key `bakend`. Did you mean `backend`"):
        read_settings(tmp_path / "export.toml", {})


def test_a_flag_can_complete_the_config_file(tmp_path):
    config = tmp_path / "export.toml"
    config.write_text('ctx = "auto"\nactivations = "fp16"\nkld_text = "own.txt"\n')
    settings = read_settings(config, {"ram": "8GB", "backend": "gpu", "max_kld": 0.1})
    assert (settings.ctx, settings.activations, settings.kld_text) == ("auto", "fp16", tmp_path / "own.txt")
    with pytest.raises(BadInputError, match="Add its RAM"):
        read_settings(config, {"backend": "gpu", "max_kld": 0.1})
    with pytest.raises(BadInputError, match="^export: `ram` is 'lots'"):
        read_settings(config, {"ram": "lots"})
