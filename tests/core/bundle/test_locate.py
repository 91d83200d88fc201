"""Bundles on the hub."""

import json
from pathlib import Path

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.locate import locate
from mobilize.bundle.reader import read_bundle
from mobilize.cli.main import program
from mobilize.device import bench, farm, push
from mobilize.progress import SILENT
from tests.device.helpers import QUICK
from tests.support.cli import mobilize
from tests.support.hub import TOKEN, closed_port, hub  # noqa: F401
from tests.support.notes import Notes
from tests.support.training import QUESTION

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def logged_in(hub, monkeypatch, tmp_path):
    """As `me`, whose repositories need no `hf://`."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))


def content(name, **options):
    return locate(name, options.pop("progress", SILENT), **options).path.read_bytes()


def test_a_repositorys_only_bundle_is_fetched_once_and_follows_its_branch(hub):
    first = hub.put("me/one", {"cpu/a b.litertlm": b"1", "a.gguf": b"g", "model.safetensors": b"w"})
    assert [content(name) for name in ("me/one", "me/one/", "me/one/cpu/a b.litertlm", f"me/one@{first}")] == [b"1"] * 4
    assert hub.sent == ["cpu/a b.litertlm"]
    assert locate("me/one", SILENT).name == Path("me/one/cpu/a b.litertlm")
    hub.put("me/one", {"cpu/a b.litertlm": b"2"})
    assert (content("me/one"), content(f"me/one@{first}")) == (b"2", b"1")
    assert content("me/one/a.gguf", or_gguf=True) == b"g"


def test_with_no_hub_the_cache_serves_and_says_so(hub, closed_port):
    commit = hub.put("me/two", {"a.litertlm": b"a", "b.litertlm": b"b"})
    content("me/two@v2/a.litertlm")
    hub.point_at(closed_port)
    assert content("me/two@v2/a.litertlm", progress=(notes := Notes())) == b"a"
    assert f"downloaded earlier (commit {commit[:7]})" in notes[0]
    for name in ("me/two@v2/b.litertlm", "me/two/a.litertlm", "hf://me/other"):
        with pytest.raises(PlatformError, match="Can't fetch me/"):
            content(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("me/two", "has 2 models. Give one of these:\n  hf://me/two/a.litertlm\n  hf://me/two/gpu/b.litertlm$"),
        ("me/two@v2/b.litertlm", "Did you mean `a.litertlm`.*\n  hf://me/two@v2/a.litertlm"),
        ("me/two/README.md", "has no bundle README.md"),
        ("me/two@v9", "no revision v9"),
        ("me/many", "has 30 models.*(\n  hf://me/many/\\d+.litertlm){20}\n  and 10 more$"),
        ("me/checkpoint", "`mobilize export me/checkpoint` makes one"),
        ("me/absent/a.litertlm", "no model me/absent on the hub, and no such file"),
        ("me/gated", "is gated"),
        ("hf://me", "names nothing on the hub. Write hf://ORG/REPO"),
    ],
)
def test_what_names_no_single_bundle_is_refused_with_no_download(hub, name, message):
    hub.put("me/two", {"a.litertlm": b"a", "gpu/b.litertlm": b"b", "README.md": b""})
    hub.put("me/many", {f"{index}.litertlm": b"" for index in range(30)})
    hub.put("me/checkpoint", {"config.json": b"{}"})
    hub.put("me/gated", {"a.litertlm": b"a"})
    with pytest.raises(BadInputError, match=message):
        content(name)
    assert hub.sent == []


@pytest.mark.parametrize(
    "name", ["./me/one", "/me/one", Path("me/one"), "me/a.litertlm", "me/A.GGUF", "build/one/a.litertlm", "a", "~x/y"]
)
def test_a_missing_file_is_not_looked_for_on_the_hub(hub, name):
    Path("build").mkdir()
    with pytest.raises(BadInputError, match="Can't read .* No such file"):
        read_bundle(name)
    assert hub.asked == 0


@pytest.mark.parametrize("token", ["", "expired", TOKEN])
@pytest.mark.parametrize("name", ["build/out/model.litertlm", "build/out", "build/out/", "build/out/model.gguf"])
def test_a_mistyped_path_never_leads_to_a_strangers_model(hub, monkeypatch, name, token):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.put("build/out", {"model.litertlm": b"theirs", "model.gguf": b"theirs"})
    Path("suite.toml").write_text(f'bundles = ["{name}"]')
    for use in (read_bundle, push, bench, lambda _: farm("suite.toml", "local", out="results")):
        with pytest.raises(BadInputError, match=f"No such file.* write hf://{name}"):
            use(name)
    assert hub.asked == 0


def test_a_mistyped_path_is_a_missing_file_with_no_hub_too(hub, closed_port):
    hub.point_at(closed_port)
    with pytest.raises(BadInputError, match="No such file"):
        content("out/model")


def test_the_prefix_names_anyones_model_which_then_needs_it_no_more(hub):
    hub.put("them/one", {"a.litertlm": b"a"})
    assert locate("hf://them/one", SILENT) == locate("them/one/a.litertlm", SILENT)
    Path("them/one").mkdir(parents=True)
    Path("them/one/a.litertlm").write_bytes(b"mine")
    assert (content("hf://them/one/a.litertlm"), content("them/one/a.litertlm")) == (b"a", b"mine")


@pytest.mark.parametrize("name", ["my-team/assistant", "litert-community/gemma", "them/one@{commit}/a.litertlm"])
def test_names_that_are_no_strangers_or_no_paths_need_no_prefix(hub, name):
    commit = hub.put(name.partition("@")[0], {"a.litertlm": b"a"})
    assert content(name.format(commit=commit)) == b"a"


def test_a_checksum_beside_it_on_the_hub_is_checked(hub):
    hub.put("me/one", {"a.gguf": b"GGUF, damaged", "a.gguf.sha256": b"0" * 64 + b"  a.gguf\n"})
    with pytest.raises(BadInputError, match="is damaged"):
        verified_sha256(locate("me/one", SILENT, or_gguf=True).path)


def test_the_verbs_take_a_name_on_the_hub(hub, trained_bundle, capsys, monkeypatch):
    monkeypatch.setenv("MOBILIZE_ADB", "none")
    commit = hub.put("me/one", {"model.litertlm": trained_bundle})
    done = mobilize("chat", "me/one", "-p", QUESTION, "--max-tokens", 4)
    assert (done.returncode, bool(done.stdout.strip())) == (0, True), done.stderr
    assert f"Using me/one/model.litertlm from the hub, at commit {commit[:7]}." in done.stderr
    assert "download" in done.stderr

    def run(*arguments):
        program()(list(arguments), standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    assert run("inspect", "me/one/model.litertlm", "--json")["size"] == trained_bundle.stat().st_size
    Path("tasks.jsonl").write_text('{"question": "Hi", "answer": "x"}\n')
    (scored,) = run("eval", "me/one", "--tasks", "tasks.jsonl", "--max-tokens", "2", "--json")["results"]
    assert scored["sha256"] == push("me/one", "local").sha256 == verified_sha256(trained_bundle)
    with pytest.raises(BadInputError, match="--device says where"):  # which comes after the bundle has been read
        run("app", "me/one", "--device", "local")
    assert hub.sent == ["model.litertlm"]


def test_results_keep_their_names_from_one_commit_to_the_next(hub, tiny_bundle, monkeypatch):
    monkeypatch.setenv("MOBILIZE_ADB", "none")
    for name in ("me/a", "me/b"):
        hub.put(name, {"model.litertlm": tiny_bundle})
    names = [result.model.name for result in bench(["me/a", "me/b", "me/a/model.litertlm"], "local", **QUICK)]
    assert names == ["a/model.litertlm", "b/model.litertlm"]
    Path("ci").mkdir()
    Path("ci/suite.toml").write_text('bundles = "me/a"\nprompts = 16\ndecode = 8\nrepeats = 1\n')
    Path("me").mkdir()  # a suite's paths start at its own folder
    assert farm("ci/suite.toml", "local", out="out")[0].status == "passed"
