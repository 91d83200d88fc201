import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from mobilize import BadInputError
from mobilize.base.files import sha256_file
from mobilize.bundle.manifest import Adapter
from mobilize.bundle.reader import read_bundle
from mobilize.device import model_card
from mobilize.device.results.files import write_results
from tests.release.surface import RELEASE
from tests.support.cli import mobilize
from tests.support.hub import closed_port, hub  # noqa: F401
from tests.support.notes import Notes
from tests.support.pages import Page

# ruff: noqa: F811


def rendered(card):
    return Page(MarkdownIt().enable("table").render(ModelCard(card).text))


@pytest.fixture
def made_from(tiny_bundle, monkeypatch):
    """The card and the notes of the tiny bundle, as if its manifest named another source."""

    def card(**source):
        real = read_bundle(tiny_bundle)
        manifest = real.manifest.model_copy(update={"source": real.manifest.source.model_copy(update=source)})
        monkeypatch.setattr("mobilize.device.card.read_bundle", lambda *_: replace(real, manifest=manifest))
        return ModelCard(model_card(tiny_bundle, progress=(notes := Notes()))), notes

    return card


def test_the_header_has_the_base_model_and_its_licence(hub, made_from, closed_port):
    commit = hub.put("me/base", {"README.md": b"---\nlicense: other\nlicense_name: mine\nlicense_link: LICENSE\n---\n"})
    card, notes = made_from(model="me/base", revision=commit)
    assert notes == []
    assert (card.data.base_model, card.data.base_model_relation) == ("me/base", "quantized")
    assert (card.data.license, card.data.license_name, card.data.library_name) == ("other", "mine", "litert-lm")
    assert card.data.license_link == f"https://huggingface.co/me/base/blob/{commit}/LICENSE"

    lora = hub.put("me/lora", {"README.md": b"---\r\nlicense: cc-by-nc-4.0\r\n---\r\n"})
    card, _ = made_from(model="me/base", revision=commit, adapter=Adapter(model="me/lora", revision=lora, files={}))
    assert (card.data.base_model, card.data.license) == ("me/lora", ["cc-by-nc-4.0", "other"])

    hub.point_at(closed_port)
    card, notes = made_from(model="me/base", revision=commit, adapter=Adapter(model="own", revision=None, files={}))
    assert (card.data.base_model, card.data.base_model_relation, card.data.license) == ("me/base", "finetune", "other")
    assert "own was a folder" in notes[0]
    card, notes = made_from(model="me/other", revision=commit)
    assert (card.data.license, "Can't fetch me/other" in notes[0]) == (None, True)


@pytest.mark.parametrize("files", [{"a": b""}, {"README.md": b"No header"}, {"README.md": b"---\n[: a\n---\n"}])
def test_a_licence_that_is_not_stated_is_not_made_up(hub, made_from, files):
    card, notes = made_from(model="me/base", revision=hub.put("me/base", files))
    assert (card.data.license, "Its card states none." in notes[0]) == (None, True)


def test_the_card_shows_what_eval_and_bench_measured(tiny_bundle, tiny_model, measured, tmp_path):
    scores = mobilize("eval", tiny_bundle, "--reference", tiny_model, "--chunks", 1, "--chunk-size", 32, "--json")
    (tmp_path / "eval.json").write_text(scores.stdout, "utf-16")  # as PowerShell's `>` saves it
    wrong, other = measured.model_copy(deep=True), measured.model_copy(deep=True)
    wrong.setup.backend, wrong.check.verdict, other.model.sha256, other.device.model = "gpu", "failed", "0", "Other"
    write_results([measured, wrong, other], tmp_path)
    done = mobilize("inspect", tiny_bundle, "--card", "--fidelity", tmp_path / "eval.json", "--speeds", tmp_path)
    assert done.returncode == 0, done.stderr
    page = rendered(done.stdout)
    rows = {row[0]: row[1] for row in page.rows}
    kld = json.loads(scores.stdout)["results"][0]["fidelity"]["kld_mean"]["value"]
    assert float(rows["Mean KLD from the original"].split()[0]) == pytest.approx(kld, rel=0.051)
    assert rows["SHA-256"] == sha256_file(tiny_bundle)
    speeds = [row for row in page.rows if "Rig phone" in row[0]]
    assert [row[1:3] for row in speeds] == [[b, p] for b in ("cpu", "gpu: wrong answers") for p in ("32", "1,004")]
    assert float(speeds[0][4].split()[0].replace(",", "")) == pytest.approx(measured.speeds[0].decode_tps.median, 0.01)
    assert f'"{sha256_file(tiny_bundle)}", {tiny_bundle.stat().st_size})' in done.stdout
    assert not [private for private in (measured.device.serial, str(tiny_model), "Other") if private in done.stdout]


def test_a_peak_with_a_lower_cap_or_without_the_gpus_memory_is_marked(tiny_bundle, measured):
    measured.setup.backend, measured.setup.context, measured.memory.peak_bytes = "gpu", 512, 2_000_000_000
    row = rendered(model_card(tiny_bundle, speeds=[measured])).rows[-1]
    assert (row[1], row[-1]) == ("gpu, context of 512 tokens", "2.00 GB, without the GPU's")


def test_figures_of_another_bundle_are_refused(tiny_bundle, measured, tmp_path):
    scored = {"path": tiny_bundle.name, "size": tiny_bundle.stat().st_size, "fidelity": None}
    scored |= {"tasks": {"tasks": 4, "correct": 3}}

    def card(text):
        (tmp_path / "eval.json").write_text(text if isinstance(text, str) else json.dumps(text))
        return model_card(tiny_bundle, fidelity=tmp_path / "eval.json", progress=notes)

    notes = Notes()
    assert "| 3 of 4, by earlier, looser scoring |" in card(
        {"method": None, "results": [scored]}
    )  # as version 0.1.0 wrote it
    assert "has no SHA-256" in notes[0]
    with pytest.raises(BadInputError, match="measured other bundles"):
        card({"method": None, "results": [scored | {"sha256": "0" * 64}]})
    for text in ("recipe  int8", "[]", "[" * 100_000, '{"schema": 1, "results": [{}]}'):
        with pytest.raises(BadInputError, match="is not an evaluation"):
            card(text)
    with pytest.raises(BadInputError, match="measured other bundles"):
        model_card(tiny_bundle, speeds=RELEASE / "bench")
    measured.error = "Lost it."
    with pytest.raises(BadInputError, match="None of these results of it finished"):
        model_card(tiny_bundle, speeds=[measured])


def test_a_computers_figures_are_not_a_phones_and_names_stay_text(tiny_bundle, measured, tmp_path):
    name = 'a|b <script> `c` $d "e" [f](g).litertlm'
    measured.device.kind, measured.device.model = "host", "<b>|"
    card = model_card(shutil.copy(tiny_bundle, tmp_path / name), speeds=[measured])
    page = rendered(card)
    assert not {"script", "b"} & set(page.tags)
    assert page.rows[1][1].startswith(name)
    assert page.rows[-1][0].startswith("A computer, not a phone, <b>|")


def test_a_released_gpu_bundle():
    card = model_card(Path(RELEASE, "bundles/gpu-fp16.litertlm"))
    assert "GPU and CPU" in card
    assert ModelCard(card).data.base_model is None
