"""What export refuses, and that it does so before the long work starts."""

import json
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mobilize.errors import BadInputError, PlatformError
from mobilize.export import export
from mobilize.export.child import in_child
from mobilize.progress import Progress
from tests.support.checkpoints import edit_json, tiny_checkpoint, write_json

UP = "model.layers.1.mlp.up_proj.weight"


class Recorder(Progress):
    def __init__(self):
        self.tasks, self.notes = [], []

    @contextmanager
    def task(self, label, total=None, unit="steps"):
        self.tasks.append(label)
        yield lambda amount: None

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def model(tmp_path):
    return tiny_checkpoint(tmp_path / "model", dtype="F32")


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights(change, **metadata):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", metadata or None)

    return damage


def renamed(name):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / name)

    return damage


def content(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def removed(name):
    return lambda folder: (folder / name).unlink()


def missing_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny_checkpoint(folder, shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()


def escaping_index(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": {UP: "../outside.safetensors"}})


def template(text):
    return content("chat_template.jinja", lambda _: text.encode())


DAMAGE = {
    "truncated": (content("model.safetensors", lambda data: data[:-100]), "truncated or damaged"),
    "empty file": (content("model.safetensors", lambda data: b""), "truncated or damaged"),
    "Git LFS pointer": (content("model.safetensors", lambda _: b"version https://git-lfs"), "git lfs pull"),
    "missing shard": (missing_shard, "model-00002-of-00002.safetensors is missing"),
    "index that leaves the folder": (escaping_index, "a file beside it"),
    "wrong width": (config(intermediate_size=128), r"gate_proj.weight is \[96, 64\], not \[128, 64\]"),
    "too many layers": (config(num_hidden_layers=3), "model.layers.2.self_attn.q_proj.weight is missing"),
    "too few layers": (config(num_hidden_layers=1), "no place for model.layers.1"),
    "a bias that the config denies": (weights(lambda t: t.update({f"{UP[:-7]}.bias": t[UP][0]})), "no place for"),
    "tokenizer of another model": (config(vocab_size=300), "need 384 ids"),
    "GGUF": (renamed("model-Q4_0.GGUF"), "GGUF"),
    "pickle": (renamed("pytorch_model.bin"), "pickle"),
    "MLX": (weights(lambda tensors: None, format="mlx"), "MLX"),
    "quantized MLX": (config(quantization={"bits": 4, "group_size": 64}), r"already quantized \(MLX"),
    "GPTQ": (config(quantization_config={"quant_method": "gptq"}), "already quantized.*gptq"),
    "int8 tensors": (weights(lambda t: t.update({UP: t[UP].astype(np.int8)})), "stored as I8"),
    "no config": (removed("config.json"), "no config.json"),
    "broken config": (content("config.json", lambda data: data[:-5]), "config.json is not valid JSON"),
    "a size that is no number": (config(hidden_size="wide"), "`hidden_size` is 'wide'"),
    "no tokenizer": (removed("tokenizer.json"), "no tokenizer.json"),
    "broken tokenizer": (content("tokenizer.json", lambda data: data[:99]), "tokenizer.json is not valid JSON"),
    "an unknown class": (config(architectures=["NewForCausalLM"], model_type="new"), r"[\d.]+ implements\. Export"),
    "a template that drops the text": (template("<|im_start|>"), "leaves the user's message out"),
    "a template with no counterpart": (template("\n{{ messages[0].content.zfill(9) }}"), "Line 2 of the chat template"),
    "a template that leaves the sandbox": (template("{{ ''.__class__.__mro__ }}"), "unsafe"),
    "a cap above the model's": (config(max_position_embeddings=4096), "at most 4096 tokens.*--ctx 4k"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_refused_before_the_weights_are_written(model, tmp_path, damage, cause):
    damage(model)
    progress, before = Recorder(), set(tmp_path.iterdir())
    with pytest.raises(BadInputError, match=f"(?is){cause}"):
        export(model, output=tmp_path / "out.litertlm", progress=progress)
    assert progress.tasks == []
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("name", "value"), [(UP, np.nan), (UP, -np.inf), ("model.norm.weight", np.nan)])
def test_a_weight_that_is_no_number_is_named(model, tmp_path, name, value):
    weights(lambda tensors: tensors[name].__setitem__(41, value))(model)
    with pytest.raises(BadInputError, match=f"{name} .* NaN or infinity in row 41"):
        export(model, output=tmp_path / "out.litertlm")
    assert list(tmp_path.iterdir()) == [model]


def test_a_full_disk_is_named_first(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1_000_000))
    progress = Recorder()
    with pytest.raises(PlatformError, match=r"has 1.0 MB free, and this export needs 30.\d MB"):
        export(model, output=tmp_path / "out.litertlm", progress=progress)
    assert progress.tasks == []


def test_a_checkpoints_own_code_is_never_run(model, tmp_path):
    ran, output, progress = tmp_path / "ran", tmp_path / "out.litertlm", Recorder()
    (model / "own.py").write_text(f"open({str(ran)!r}, 'w')\nclass Own: pass\n")
    edit_json(model / "config.json", auto_map={"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"})
    export(model, output=output, verify=False, progress=progress)
    assert "auto_map" in progress.notes[0]

    edit_json(model / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own"] * 2})
    with pytest.raises(BadInputError, match="needs the checkpoint's own code"):
        export(model, output=output)
    edit_json(model / "config.json", architectures=["OwnForCausalLM"], model_type="own")
    with pytest.raises(BadInputError, match="never runs a checkpoint's own code"):
        export(model, output=output)
    assert not ran.exists()


def test_a_template_that_never_ends_is_stopped(model, tmp_path, monkeypatch):
    template("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")(model)
    monkeypatch.setattr("mobilize.export.preparation.TEMPLATE_SECONDS", 3)
    monkeypatch.setattr("mobilize.export.preparation.in_child", in_child)
    with pytest.raises(BadInputError, match="took more than 3 seconds"):
        export(model, output=tmp_path / "out.litertlm")


def test_options_that_a_bundle_cannot_follow_are_reported(model, tmp_path):
    edit_json(model / "config.json", rope_interleaved=True)
    (model / "generation_config.json").write_text(json.dumps({"typical_p": 0.9}))
    progress = Recorder()
    export(model, output=tmp_path / "out.litertlm", verify=False, progress=progress)
    assert ["rope_interleaved" in progress.notes[0], "typical_p = 0.9" in progress.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ctx": "8 thousand"}, "such as 8192 or 8k"),
        ({"ctx": 16}, "from 32 to"),
        ({"backend": "npu"}, "'cpu' or 'gpu'"),
        ({"activations": "fp16"}, "--backend gpu"),
        ({"quant": "in8"}, "Did you mean `int8`"),
        ({"revision": "main"}, "is a folder"),
        ({"think": True}, "thinking switch"),
        ({"output": "model.bin"}, "end in .litertlm"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"chat_template": os.devnull}, "is empty"),
    ],
)
def test_bad_settings(tiny_model, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInputError, match=cause):
        export(tiny_model, **options)
