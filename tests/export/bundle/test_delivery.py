"""What ends up on disk: a whole, checked and reproducible bundle, or nothing."""

import hashlib
import json
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version

import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import export
from mobilize.progress import Progress
from tests.support import tokenizers
from tests.support.checkpoints import TINY, edit_json, tiny_checkpoint, write_json
from tests.support.cli import mobilize

OLDER = "LITERTLM, the start of an older bundle"

# Stops itself once it has written some weights, and waits there to be killed.
HALFWAY = """
import contextlib, sys
from mobilize.export import export
from mobilize.progress import Progress

class Halfway(Progress):
    @contextlib.contextmanager
    def task(self, label, total=None, unit="steps"):
        yield lambda amount: print("writing", flush=True) or sys.stdin.read()

export(sys.argv[1], output=sys.argv[2], progress=Halfway())
"""


def sections(path):
    """Everything but the manifest, which records the hashes of the source's files."""
    bundle = read_bundle(path)
    return [bundle.read(section) for section in bundle.sections if section.items.get("name") != "mobilize.manifest"]


def test_the_same_inputs_give_the_same_bytes_with_their_checksum_beside_them(tiny_model, tiny_bundle, tmp_path):
    done = export(tiny_model, output=tmp_path / "new folder" / "it's $here.litertlm", ctx=1024, verify=False)
    content = done.path.read_bytes()
    assert content == tiny_bundle.read_bytes()
    assert sorted(path.name for path in done.path.parent.iterdir()) == [done.path.name, f"{done.path.name}.sha256"]
    assert (done.sha256, done.size) == (hashlib.sha256(content).hexdigest(), len(content))
    assert done.path.with_suffix(".litertlm.sha256").read_text() == f"{done.sha256}  it's $here.litertlm\n"


def test_other_weights_give_another_uuid(tiny_bundle, tmp_path):
    other = export(tiny_checkpoint(tmp_path / "tiny", seed=1), output=tmp_path, ctx="1k", verify=False).path
    assert other == tmp_path / "tiny-int8-1k-cpu.litertlm"
    assert read_bundle(other).items["uuid"] != read_bundle(tiny_bundle).items["uuid"]


def test_the_manifest_says_what_the_bundle_was_made_from(tiny_model, tiny_bundle):
    manifest = read_bundle(tiny_bundle).manifest
    digest = hashlib.sha256((tiny_model / "model.safetensors").read_bytes()).hexdigest()
    assert manifest.source.model_dump() == {
        "model": "tiny",
        "revision": None,
        "architecture": "LlamaForCausalLM",
        "weights": {"model.safetensors": digest},
        "adapter": None,
    }
    assert (manifest.recipe["name"], manifest.context, manifest.backend, manifest.engine) == (
        "int8",
        1024,
        "cpu",
        "direct",
    )
    assert manifest.tools["litert-lm-builder"] == version("litert-lm-builder")


def as_transformers_4(folder):
    """The template inside tokenizer_config.json, merges as strings, and the tensors that it used to save."""
    template = folder / "chat_template.jinja"
    edit_json(folder / "tokenizer_config.json", chat_template=template.read_text())
    template.unlink()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]
    write_json(folder / "tokenizer.json", tokenizer)
    edit_json(
        folder / "config.json",
        torch_dtype="float32",
        transformers_version="4.31.0",
        rope_scaling={"type": "linear", "factor": 2},
    )
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = tensors["model.norm.weight"][:8]
    save_file(tensors, folder / "model.safetensors")


def as_transformers_5(folder):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16"),
    )
    for path in folder.iterdir():
        path.unlink()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="50KB")
    assert "rope_parameters" in json.loads((folder / "config.json").read_text())


def as_windows_saves_it(folder):
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def test_checkpoints_as_they_are_saved_give_the_same_bundle(tmp_path):
    config = {"tie_word_embeddings": True, "rope_theta": 777.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    bundles = {}
    for resave in (lambda folder: None, as_transformers_4, as_transformers_5, as_windows_saves_it):
        folder = tiny_checkpoint(tmp_path / resave.__name__, dtype="F32", **config)
        resave(folder)
        bundles[resave.__name__] = sections(export(folder, output=folder, ctx="1k", verify=False).path)
    assert [name for name, content in bundles.items() if content != bundles["<lambda>"]] == []


def test_a_bundle_that_fails_its_checks_is_not_delivered(tmp_path):
    # This template changes the first turn once there is a second, and the runtime can't go back.
    folder = tiny_checkpoint(tmp_path / "model", "{{ messages | length }} messages\n" + tokenizers.CHATML)
    output = tmp_path / "out.litertlm"
    output.write_text(OLDER)
    with pytest.raises(CheckFailedError, match="two turns: For the first turn, as the second sees it, token 0 differs"):
        export(folder, output=output)
    assert output.read_text() == OLDER
    assert set(tmp_path.iterdir()) == {folder, output}

    assert export(folder, output=output, verify=False).checks == ()
    corrected = tmp_path / "corrected.jinja"
    corrected.write_text("\ufeff" + tokenizers.CHATML, newline="\r\n")
    assert {check.outcome for check in export(folder, output=output, chat_template=corrected).checks} == {
        "passed",
        "skipped",
    }


def test_a_killed_export_leaves_the_older_bundle_and_the_next_one_clears_up(tiny_model, tmp_path):
    output = tmp_path / "out.litertlm"
    output.write_text(OLDER)
    command = [sys.executable, "-c", HALFWAY, tiny_model, output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "writing\n"
        second = mobilize("export", tiny_model, "-o", output)
        first.kill()
    assert (second.returncode, first.returncode) == (3, -signal.SIGKILL)
    assert "Another export is writing" in second.stderr
    assert output.read_text() == OLDER
    assert list(tmp_path.rglob("*.litertlm")) == [output]

    export(tiny_model, output=output, verify=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.litertlm", "out.litertlm.sha256"]


def test_a_write_that_fails_halfway_leaves_the_older_bundle(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", intermediate_size=TINY["intermediate_size"] * 64)
    output = tmp_path / "out.litertlm"
    output.write_text(OLDER)
    limit = (resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
    result = mobilize("export", folder, "-o", output, preexec_fn=lambda: resource.setrlimit(*limit))
    assert result.returncode == 3
    assert "out.litertlm was not written" in result.stderr
    assert output.read_text() == OLDER
    assert set(tmp_path.iterdir()) == {folder, output}


@pytest.mark.parametrize("during", [False, True], ids=["before", "during the export"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.litertlm", "My notes"),
        ("out.litertlm.sha256", "My notes"),
        ("out.litertlm.sha256", f"{'0' * 64}  out.litertlm\n{'1' * 64}  other.litertlm\n"),
    ],
)
def test_a_file_of_the_users_own_is_never_replaced(tiny_model, tmp_path, name, text, during):
    tasks, own = [], tmp_path / name

    class Writes(Progress):
        @contextmanager
        def task(self, label, total=None, unit="steps"):
            tasks.append(own.write_text(text))
            yield lambda amount: None

    if not during:
        own.write_text(text)
    with pytest.raises(BadInputError, match=f"{name} exists and isn't"):
        export(tiny_model, output=tmp_path / "out.litertlm", ctx=64, verify=False, progress=Writes())
    assert (own.read_text(), list(tmp_path.iterdir()), bool(tasks)) == (text, [own], during)


def test_an_empty_file_and_an_older_bundle_with_its_checksum_are_replaced(tiny_model, tmp_path):
    (output := tmp_path / "out.litertlm").touch()
    for cap in (64, 128):
        done = export(tiny_model, output=output, ctx=cap, verify=False)
    assert (read_bundle(output).context, (tmp_path / "out.litertlm.sha256").read_text()[:64]) == (128, done.sha256)
