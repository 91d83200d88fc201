import pytest
from pydantic import BaseModel

from mobilize.base.toml_files import MAX_TOML_BYTES, presets, read_toml
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.json_files import read_json


class Budget(BaseModel, extra="forbid"):
    min_speed: float = 0


class Rule(BaseModel, extra="forbid"):
    pattern: str = ""


class Suite(BaseModel, extra="forbid"):
    name: str
    budget: Budget = Budget()
    rules: tuple[Rule, ...] = ()


def test_a_bom_crlf_and_empty_lines_change_nothing(tmp_path):
    (tmp_path / "a.toml").write_bytes('\ufeff\r\nname = "é"\r\n\r\n[budget]\r\nmin_speed = 2'.encode())
    assert read_toml(tmp_path / "a.toml", Suite) == Suite(name="é", budget=Budget(min_speed=2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'name = "a"\n[budget]\nMin_Sped = 2', "unknown key `budget.Min_Sped`. Did you mean `min_speed`"),
        (b'name = "a"\nbudget.min_speed = "fast"', "`budget.min_speed` is 'fast'"),
        (b'name = "a"\nmin_speed = 2', "unknown key `min_speed`. It belongs in the table `budget`"),
        (b'[budget]\nname = "a"', "unknown key `budget.name`. It belongs above the first table"),
        (b'name = "a"\n[budget]\nnmae = 1', r"unknown key `budget.nmae`\.$"),
        (b'name = "a"\n[[rules]]\n[[rules]]\npatern = "*"', "unknown key `rules.1.patern`. Did you mean `pattern`"),
        (b"", "`name` is missing"),
        (b"\nname = a", "not valid TOML.*line 2"),
        ('name = "a"'.encode("utf-16"), "Save it as UTF-8"),
        (b"name = " + b"[" * 100_000, "not valid TOML"),
        (b"#" * (MAX_TOML_BYTES + 1), "larger than 1 MB"),
    ],
    ids=[
        "misspelled",
        "type",
        "too high",
        "too low",
        "no hint",
        "in a list",
        "missing",
        "syntax",
        "UTF-16",
        "deep",
        "large",
    ],
)
def test_a_fault_names_the_file_and_its_cause(tmp_path, content, cause):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(BadInputError, match=f"a.toml.*{cause}"):
        read_toml(tmp_path / "a.toml", Suite)


def test_presets_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(presets("models")) == ["minicpm5-1b", "minicpm5-2b"]


def test_a_link_to_a_file_that_is_gone_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "config.json").symlink_to("../blobs/1234")
    with pytest.raises(BadInputError, match="config.json is a link to a file that is gone"):
        read_json(tmp_path / "config.json")
    assert read_json(tmp_path / "absent.json") == {}
