"""Finding a model's files, in a folder or on the Hugging Face hub, and fetching only those that export reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mobilize.base import hub
from mobilize.base.toml_files import presets, read_toml
from mobilize.base.validation import suggestion
from mobilize.bundle.locate import HUB_PREFIX
from mobilize.errors import BadInputError
from mobilize.export.checkpoint import chat_files
from mobilize.export.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.checkpoint.tensors import INDEX
from mobilize.progress import SILENT, Progress

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WHOLE = ("model.safetensors", INDEX)
_SMALL_FILES = (INDEX, ADAPTER_CONFIG, *chat_files.PATTERNS)


class _Preset(BaseModel, extra="forbid"):
    model: str
    revision: str


@dataclass(frozen=True)
class Repository:
    name: str  # the hub id, or the folder's name
    folder: Path
    files: frozenset[str]  # fetched or not
    snapshot: hub.Snapshot | None

    @property
    def revision(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    @property
    def has_whole_model(self) -> bool:
        return not self.files.isdisjoint(_WHOLE)

    @property
    def has_adapter(self) -> bool:
        return not self.files.isdisjoint((ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"))

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        if self.snapshot and (listed := [name for name in names if name in self.files]):
            self.snapshot.fetch(listed, progress)

    def require_whole_model(self) -> None:
        """Refuse a repository without safetensors weights and a config, and say what it holds instead."""
        if not self.has_whole_model:
            suffixes = {Path(file).suffix.lower() for file in self.files}
            if ".gguf" in suffixes:
                raise _gguf(self.name)
            if suffixes & {".bin", ".pt", ".pth", ".ckpt"}:
                raise _pickled(self.name, "the model in transformers")
            raise BadInputError(f"{self.name} has neither model.safetensors nor {INDEX}. Give a whole checkpoint.")
        self.require_config()

    def require_config(self) -> None:
        if "config.json" not in self.files:
            raise BadInputError(f"{self.name} has no config.json. Give a checkpoint as save_pretrained writes it.")

    def require_adapter_file(self, name: str) -> None:
        if name in self.files:
            return
        if name == ADAPTER_WEIGHTS and "adapter_model.bin" in self.files:
            raise _pickled(self.name, "the adapter in peft")
        otherwise = ", or move the adapter's files away if the model has it merged in" * self.has_whole_model
        raise BadInputError(f"{self.name} holds a part of a LoRA adapter, and no {name}. Copy that in{otherwise}.")


def open_repository(
    model: str | Path, revision: str | None, progress: Progress, needs_weights: bool = True
) -> Repository:
    """Resolve a folder, a preset or a hub id, and fetch everything but the weights."""
    place, revision = resolve(model, revision)
    if isinstance(place, Path):
        files = frozenset(path.name for path in place.iterdir() if not path.is_dir())
        return Repository(place.resolve().name, place, files, None)
    needed = (*_WHOLE, ADAPTER_WEIGHTS) if needs_weights else chat_files.VOCABULARY
    snapshot = hub.open_snapshot(place, revision, needed, progress)
    small = [name for name in sorted(snapshot.files) if any(fnmatchcase(name, pattern) for pattern in _SMALL_FILES)]
    if not small:
        Repository(place, Path(), snapshot.files, snapshot).require_whole_model()
    return Repository(place, snapshot.fetch(small, progress), snapshot.files, snapshot)


def open_configs(model: str | Path, revision: str | None) -> Repository:
    """Like `open_repository`, but fetches only the configs, and doesn't ask the hub again once they are cached."""
    place, revision = resolve(model, revision)
    if isinstance(place, Path):
        return open_repository(place, None, SILENT)
    config = ADAPTER_CONFIG if hub.has_file(place, ADAPTER_CONFIG, revision) else "config.json"
    return replace(open_repository(hub.small_file(place, config, revision).parent, None, SILENT), name=place)


def resolve(model: str | Path, revision: str | None) -> tuple[Path | str, str | None]:
    """A folder, or a hub id with its revision."""
    name = str(model)
    path = Path(model).expanduser()
    shipped = presets("models")
    if path.is_dir():
        if revision is not None:
            raise BadInputError(f"A revision applies to a model on the hub, and {path} is a folder. Leave it out.")
        return path, None
    if path.exists():
        if path.suffix.lower() == ".gguf":
            raise _gguf(name)
        raise BadInputError(f"{path} is a file. Give the checkpoint's folder, which holds config.json.")
    if name.lower() in shipped:
        preset = read_toml(shipped[name.lower()], _Preset)
        return preset.model, revision or preset.revision
    if name.startswith(HUB_PREFIX) and HUB_ID.fullmatch(named := name.removeprefix(HUB_PREFIX)):
        return named, revision
    if HUB_ID.fullmatch(name) and "/" in name and path.parent.is_dir():  # anyone may own that name on the hub
        raise BadInputError(
            f"There is no folder {name} in {path.parent}. Check the path. For a model on the hub, write "
            f"{HUB_PREFIX}{name}."
        )
    if isinstance(model, str) and HUB_ID.fullmatch(name) and not ("/" not in name and suggestion(name, shipped)):
        return name, revision
    raise BadInputError(
        f"There is no folder {name}, and it is neither a preset nor a hub id.{suggestion(name, shipped)} Give a "
        f"checkpoint's folder, an id such as HuggingFaceTB/SmolLM2-135M-Instruct, or one of {', '.join(shipped)}."
    )


def _gguf(name: str) -> BadInputError:
    return BadInputError(f"{name} is in GGUF format. Export the safetensors model that it was converted from.")


def _pickled(name: str, how: str) -> BadInputError:
    return BadInputError(
        f"{name} has its weights only in pickle files, which can run code when read. If you trust them, load {how} "
        "and call save_pretrained, which writes safetensors."
    )
