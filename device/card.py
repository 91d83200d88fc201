"""A bundle's model card for the Hugging Face hub: `mobilize inspect --card`."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
from pydantic import BaseModel

from mobilize.base.estimate import Estimate
from mobilize.base.printable import printable
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.manifest import Adapter, Source
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.device.results.comparison import Results
from mobilize.device.results.files import read_results
from mobilize.device.results.report import tables
from mobilize.device.results.report.summary import escape
from mobilize.device.results.result import Result
from mobilize.errors import BadInputError, MobilizeError
from mobilize.progress import SILENT, Progress
from mobilize.tasks.answers import SCORING

MAX_EVALUATION_BYTES = 200_000_000
GALLERY_MAX_TOKENS = 4096  # the most that AI Edge Gallery's import dialog offers


class _Fidelity(BaseModel, allow_inf_nan=False):
    tokens: int
    perplexity_change: Estimate
    kld_mean: Estimate
    kld_p99: Estimate
    top1_agreement: Estimate


class _Tasks(BaseModel):
    tasks: int
    correct: int
    device: str = "local"
    backend: str = "cpu"
    scoring: int = 1


class _Scored(BaseModel):
    path: str
    size: int
    sha256: str | None = None  # version 0.1.0 wrote none
    fidelity: _Fidelity | None
    tasks: _Tasks | None


class _Method(BaseModel):
    reference: str
    text: str
    chunks: int
    chunk_size: int


class _Evaluation(BaseModel):
    """What the card takes from the document of `mobilize eval --json`."""

    method: _Method | None
    results: list[_Scored]


def model_card(
    bundle: str | os.PathLike[str],
    *,
    fidelity: str | os.PathLike[str] | None = None,
    speeds: Results | None = None,
    progress: Progress = SILENT,
) -> str:
    """The README.md of a repository that holds this bundle.

    `fidelity` is a file with the output of `mobilize eval --json`, and `speeds` is a run of `bench` or `farm`. Both
    must have measured this very bundle.
    """
    read = read_bundle(bundle, progress)
    sha256 = verified_sha256(read, progress)
    method, scored = _scores(Path(fidelity), read, sha256, progress) if fidelity is not None else (None, None)
    results = _own_results(speeds, read, sha256) if speeds is not None else []
    source = read.manifest.source if read.manifest else None
    origins: list[Source | Adapter] = [each for each in (source and source.adapter, source) if each]
    licences = {each.model: _licence(each, progress) for each in origins}
    if not origins:
        progress.note(f"Another tool made {read.path.name}. Add `base_model` and `license` to the card's header.")

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"md": escape, "name": lambda path: PureWindowsPath(path).name}
    card = environment.from_string(Path(__file__).with_name("card.md.jinja").read_text("utf-8")).render(
        header={key: json.dumps(value) for key, value in _metadata(origins, licences).items()},
        bundle=read,
        manifest=read.manifest,
        sha256=sha256,
        origins=origins,
        licences=licences,
        method=method,
        scored=scored,
        results=results,
        backends=[backend for backend in read.backends if backend in ("cpu", "gpu")],
        gallery_tokens=min(read.context or GALLERY_MAX_TOKENS, GALLERY_MAX_TOKENS),
        scoring=SCORING,
        t=tables,
    )
    return printable(re.sub(r"\n{3,}", "\n\n", card))


def _licence(origin: Source | Adapter, progress: Progress) -> dict[str, Any]:
    """Fetch the keys that state the licence from the card of a model or adapter on the hub."""
    from mobilize.base import hub

    if origin.revision is None:
        progress.note(f"{origin.model} was a folder, so check `base_model` and `license` in the card's header.")
        return {}
    try:
        stated = hub.licence(origin.model, origin.revision)
        problem = "Its card states none."
    except MobilizeError as error:
        stated = {}
        problem = str(error)
    if not stated:
        progress.note(f"The licence of {origin.model} is not known, so check `license` in the card's header. {problem}")
    return stated


def _metadata(origins: Sequence[Source | Adapter], licences: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The card's header for the hub.

    `origins` has the adapter first, if there is one. The licences of the adapter and of its base both apply.
    """
    header: dict[str, Any] = {"library_name": "litert-lm", "pipeline_tag": "text-generation"}
    if nearest := next((origin for origin in origins if origin.revision), None):
        relation = "quantized" if nearest is origins[0] else "finetune"
        header |= {"base_model": nearest.model, "base_model_relation": relation}
    if origins and licences[origins[-1].model]:
        names = list(dict.fromkeys(name for stated in licences.values() for name in stated.get("license", ())))
        for stated in licences.values():
            header |= stated | {"license": names if names[1:] else names[0]}
    return header | {"tags": ["litert", "litert-lm", "litertlm", "on-device", "android"]}


def _scores(file: Path, bundle: Bundle, sha256: str, progress: Progress) -> tuple[_Method | None, _Scored]:
    """Find this bundle's scores in an evaluation: by its SHA-256, or in a file without any by its name and size."""
    advice = f"Write it with `mobilize eval {bundle.path.name} --json`."
    try:
        if file.stat().st_size > MAX_EVALUATION_BYTES:
            raise BadInputError(f"{file} is larger than 200 MB, the limit for an evaluation. {advice}")
        evaluation = _Evaluation.model_validate(json.loads(file.read_bytes()))
    except OSError as error:
        raise BadInputError(f"Can't read {file}: {error.strerror}. {advice}") from error
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{file} is not an evaluation. {advice}") from error
    for scored in evaluation.results:
        if scored.sha256 == sha256:
            return evaluation.method, scored
    own = bundle.path.name, bundle.size
    alike = [s for s in evaluation.results if not s.sha256 and (PureWindowsPath(s.path).name, s.size) == own]
    if len(alike) != 1:
        raise BadInputError(f"{file} measured other bundles than {bundle.path}. {advice}")
    progress.note(f"{file} has no SHA-256, so only a name and a size say that it measured this bundle.")
    return evaluation.method, alike[0]


def _own_results(speeds: Results, bundle: Bundle, sha256: str) -> list[Result]:
    results = read_results(speeds) if isinstance(speeds, str | os.PathLike) else speeds
    own = [result for result in results if result.model.sha256 == sha256 and not result.skipped]
    if not any(result.runs and not result.error for result in own):
        problem = "None of these results of it finished" if own else "These results measured other bundles"
        raise BadInputError(f"There are no speeds for {bundle.path}. {problem}. Measure it with `mobilize bench`.")
    return own
