"""Finding a checkpoint, in a folder or on the Hugging Face hub, and fetching only the files that export reads."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import BaseModel
from tqdm import tqdm

from mobilize.config import presets, read_json, read_toml, suggestion
from mobilize.errors import BadInputError, PlatformError
from mobilize.export.checkpoint import INDEX, TOKENIZER_FILES, weight_files
from mobilize.files import require_space
from mobilize.progress import Progress

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = ("generation_config.json", INDEX, *TOKENIZER_FILES)
_HUB_FAILURES = (httpx.HTTPError, hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError)


class _Preset(BaseModel, extra="forbid"):
    model: str
    revision: str


@dataclass(frozen=True)
class Source:
    name: str  # the hub id, or the folder's name
    revision: str | None  # the commit, for a model from the hub
    folder: Path
    files: frozenset[str]  # fetched or not

    def config(self) -> dict[str, Any]:
        config = read_json(self.folder / "config.json")
        if config.get("quantization_config") or config.get("quantization"):
            method = "MLX" if "quantization" in config else str(config["quantization_config"])[:60]
            raise BadInputError(
                f"{self.name} is already quantized ({method}). Export the original bf16, f16 or f32 model, and "
                "choose its quantization with --quant."
            )
        return config

    def fetch_weights(self, progress: Progress) -> None:
        self.fetch(weight_files(self.folder), progress)

    def fetch(self, names: Iterable[str], progress: Progress) -> None:
        missing = [name for name in names if name in self.files and not (self.folder / name).is_file()]
        if not missing:
            return
        with _hub_errors(self.name, self.revision):
            urls = (hub.hf_hub_url(self.name, name, revision=self.revision) for name in missing)
            total = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
        require_space(self.folder, total, f"downloading {self.name}", "or set HF_HOME to a folder on another disk")
        with _hub_errors(self.name, self.revision), progress.task("download", total, "bytes") as advance:

            class Bar(tqdm):  # type: ignore[misc]
                def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
                    super().__init__(file=io.StringIO())
                    advance(initial)

                def update(self, n: int = 1) -> None:
                    advance(n)

            for name in missing:
                hub.hf_hub_download(self.name, name, revision=self.revision, tqdm_class=Bar)


def open_source(model: str | Path, revision: str | None, progress: Progress) -> Source:
    """Resolve a folder, a preset or a hub id, and fetch everything but the weights."""
    place, revision = _resolve(model, revision)
    source = (
        Source(place.resolve().name, None, place, _list(place)) if isinstance(place, Path) else _on_hub(place, revision)
    )
    _check_files(str(model), source.files)
    source.fetch(
        [f for f in sorted(source.files) if any(fnmatchcase(f, pattern) for pattern in _SMALL_FILES)], progress
    )
    return source


def read_config(model: str | Path, revision: str | None) -> tuple[str, dict[str, Any]]:
    """A model's name and its config.json. Once that file is cached, the hub isn't asked again."""
    place, revision = _resolve(model, revision)
    if isinstance(place, Path):
        name, file = place.resolve().name, place / "config.json"
        if not file.is_file():
            raise BadInputError(f"{place} has no config.json. Give a checkpoint as save_pretrained writes it.")
    else:
        with _hub_errors(place, revision), disable_progress_bars():
            cached = hub.try_to_load_from_cache(place, "config.json", revision=revision)
            fetched = (
                cached if isinstance(cached, str) else hub.hf_hub_download(place, "config.json", revision=revision)
            )
        name, file = place, Path(fetched)
    return name, read_json(file)


def _resolve(model: str | Path, revision: str | None) -> tuple[Path | str, str | None]:
    """A folder, or a hub id with its revision."""
    path, name, shipped = Path(model).expanduser(), str(model), presets("models")
    if path.is_dir():
        if revision is not None:
            raise BadInputError(f"--revision applies to a model on the hub, and {path} is a folder. Leave it out.")
        return path, None
    if path.exists():
        if path.suffix.lower() == ".gguf":
            _check_files(name, [path.name])
        raise BadInputError(f"{path} is a file. Give the checkpoint's folder, which holds config.json.")
    if name.lower() in shipped:
        preset = read_toml(shipped[name.lower()], _Preset)
        return preset.model, revision or preset.revision
    if isinstance(model, str) and _HUB_ID.fullmatch(name) and not ("/" not in name and suggestion(name, shipped)):
        return name, revision
    raise BadInputError(
        f"There is no folder {name}, and it is neither a preset nor a hub id.{suggestion(name, shipped)} Give a "
        f"checkpoint's folder, an id such as HuggingFaceTB/SmolLM2-135M-Instruct, or one of {', '.join(shipped)}."
    )


def _list(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.iterdir() if path.is_file())


def _on_hub(name: str, revision: str | None) -> Source:
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    with _hub_errors(name, revision):
        try:
            info = hub.model_info(name, revision=revision, timeout=30)
        except _HUB_FAILURES:
            # What was fetched before still exports when the hub is out of reach.
            for weights in ("model.safetensors", INDEX):
                if isinstance(cached := hub.try_to_load_from_cache(name, weights, revision=revision), str):
                    return Source(name, Path(cached).parent.name, Path(cached).parent, _list(Path(cached).parent))
            raise
        source = Source(
            name,
            info.sha,
            repository / "snapshots" / str(info.sha),
            frozenset(file.rfilename for file in info.siblings or ()),
        )
        if "config.json" in source.files:
            # Asked for by its own name, a branch is recorded in the cache, and is then found offline too.
            with disable_progress_bars():
                hub.hf_hub_download(name, "config.json", revision=revision)
    return source


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    token = "set HF_TOKEN to a token that may read it"
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise BadInputError(f"{name} is gated. Accept its terms at huggingface.co/{name}, then {token}.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise BadInputError(
            f"There is no model {name} on the hub, and no such folder. Check the spelling; if it is private, {token}."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise BadInputError(f"{name} has no revision {revision}. Give one of its branches, tags or commits.") from error
    except _HUB_FAILURES as error:
        answer = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
        if isinstance(answer, hub_errors.HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
            raise BadInputError(
                f"The hub refused {name} (HTTP {answer.response.status_code}). Check the spelling, {token}, or "
                "export from a folder that holds the checkpoint."
            ) from error
        raise PlatformError(
            f"Can't fetch {name} from the hub: {str(error).strip().splitlines()[0]} Check the connection and run "
            "the command again, or export from a folder that holds the checkpoint."
        ) from error


def _check_files(name: str, files: Iterable[str]) -> None:
    """Name what a repository holds, when that isn't a checkpoint that can be exported."""
    names = set(files)
    suffixes = {Path(file).suffix.lower() for file in names}
    if not names & {"model.safetensors", INDEX}:
        if "adapter_config.json" in names:
            raise BadInputError(
                f"{name} is a LoRA adapter, not a whole model. Merge it into its base model (PEFT's "
                "merge_and_unload, then save_pretrained) and export the result."
            )
        if ".gguf" in suffixes:
            raise BadInputError(f"{name} is in GGUF format. Export the safetensors model that it was converted from.")
        if suffixes & {".bin", ".pt", ".pth", ".ckpt"}:
            raise BadInputError(
                f"{name} has its weights only in pickle files, which can run code when read. If you trust them, "
                "load the model in transformers and call save_pretrained, which writes safetensors."
            )
        raise BadInputError(f"{name} has neither model.safetensors nor {INDEX}. Give a whole checkpoint.")
    if "config.json" not in names:
        raise BadInputError(f"{name} has no config.json. Give a checkpoint as save_pretrained writes it.")
