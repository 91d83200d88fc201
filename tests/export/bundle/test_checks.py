"""Each check fails on a bundle that has the fault it looks for."""

import dataclasses
import json

import pytest
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from mobilize import PlatformError
from mobilize.bundle.reader import DECODER, read_bundle
from mobilize.export import check, export
from mobilize.export.bundle.checks import run_checks
from mobilize.export.bundle.pack import pack
from mobilize.export.template.chat_format import read_chat_format
from mobilize.progress import SILENT
from tests.support.checkpoints import tiny_minicpm5


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tiny_minicpm5(tmp_path_factory.mktemp("checks") / "model")
    return folder, export(folder, output=folder.parent, ctx="1k")


def in_template(old, new):
    def fault(metadata, tokenizer, folder):
        assert old in metadata.jinja_prompt_template
        metadata.jinja_prompt_template = metadata.jinja_prompt_template.replace(old, new)

    return fault


def unadapted(metadata, tokenizer, folder):
    metadata.jinja_prompt_template = (folder / "chat_template.jinja").read_text()
    metadata.llm_model_type.generic_model.SetInParent()


FAULTS = {
    "the checkpoint's template as it is": (unadapted, "first prompt", "The user's text doesn't reach the model"),
    "a lost start token": (lambda metadata, *_: metadata.ClearField("start_token"), "first prompt", "token 0 differs"),
    "a doubled start token": (in_template('start="<s>"', 'start=""'), "first prompt", "token 1 differs"),
    "the wrong default for thinking": (in_template("think=false", "think=true"), "first prompt", "differs"),
    "no stop at the end of a turn": (lambda metadata, *_: metadata.stop_tokens.pop(), "stop token", "<|im_end|>"),
    "a lost newline between turns": (in_template('stop="<|im_end|>"', 'stop=""'), "two turns", "the second turn"),
    "tools printed otherwise": (in_template('": "]', '":"]'), "tools", "differs"),
    "earlier replies changed": (in_template("content=text,", "content=text | upper,"), "history", "differs"),
    "control tokens that aren't kept text": (in_template("replace(old, new)", "string"), "control tokens", "becomes a"),
    "another tokenizer": (lambda _, tokenizer, __: tokenizer["model"]["merges"].clear(), "tokenizer", "differs"),
}


def test_a_good_bundle_passes_all_with_and_without_its_checkpoint(good):
    _, done = good
    assert [result.outcome for result in done.checks] == ["passed"] * 8
    assert check(done.path) == list(done.checks)


@pytest.mark.parametrize(("fault", "name", "detail"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(good, tmp_path, fault, name, detail):
    folder, done = good
    bundle, (chat,) = read_bundle(done.path), read_chat_format(folder, None, False, 1024)
    metadata, tokenizer = llm_metadata_pb2.LlmMetadata.FromString(chat.metadata), json.loads(chat.tokenizer)
    fault(metadata, tokenizer, folder)
    chat = dataclasses.replace(chat, metadata=metadata.SerializeToString(), tokenizer=json.dumps(tokenizer).encode())
    (tmp_path / "graph").write_bytes(bundle.read(bundle.decoder))
    pack(tmp_path / "bad.litertlm", {DECODER: tmp_path / "graph"}, chat, done.manifest)
    result = next(
        result for result in run_checks(tmp_path / "bad.litertlm", folder, None, SILENT) if result.name == name
    )
    assert result.outcome == "failed"
    assert detail in result.detail


def test_a_damaged_graph_is_caught(good, tmp_path):
    _, done = good
    content, at = bytearray(done.path.read_bytes()), read_bundle(done.path).decoder.offset
    content[at : at + 4096] = bytes(4096)
    (tmp_path / "bad.litertlm").write_bytes(content)
    (tmp_path / "other.litertlm").write_bytes(content.replace(b"1970-01-01", b"2026-01-01"))  # as another tool's
    for name, failing in (("bad", "contents"), ("other", "loads")):
        assert [(r.name, r.outcome) for r in check(tmp_path / f"{name}.litertlm")] == [(failing, "failed")]


def test_a_cache_folder_that_cannot_be_written_is_no_fault_of_the_bundle(good, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "file"))
    with pytest.raises(PlatformError, match="Can't write the weight cache"):
        check(good[1].path)
