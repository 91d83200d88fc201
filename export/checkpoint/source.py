"""A checkpoint as export sees it: a whole model, with any adapter merged in and any missing files from its base."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mobilize.base.files import require_space
from mobilize.errors import BadInputError
from mobilize.export.checkpoint import adapter_config, configs
from mobilize.export.checkpoint.adapter import Adapter, read_adapter
from mobilize.export.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, named_base, quantized_base
from mobilize.export.checkpoint.chat_files import VOCABULARY, ChatFiles
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.checkpoint.kinds import require_text_generator
from mobilize.export.checkpoint.names import standard_names
from mobilize.export.checkpoint.repository import HUB_ID, Repository, open_configs, open_repository
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor, read_tensors, weight_files, write_tensors
from mobilize.export.checkpoint.text_half import decoder_config, text_config, text_tensors
from mobilize.progress import SILENT, Progress


@dataclass(frozen=True)
class Checkpoint:
    model: Repository  # the whole one, which is the base of any adapter
    adapter: Adapter | None
    chat_files: ChatFiles
    own_head: bool  # the config ties the head, but the weights have another. On the hub, only `fetched` can tell.

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else self.model.name

    @property
    def folder(self) -> Path:
        return self.model.folder

    def config(self) -> dict[str, Any]:
        config = self.model.config()
        if config.get("quantization_config") or config.get("quantization"):
            if self.adapter:
                raise quantized_base(self.adapter.name, self.model.name, config)
            method = "MLX" if "quantization" in config else str(config["quantization_config"])[:60]
            raise BadInputError(
                f"{self.name} is already quantized ({method}). Export the original bf16, f16 or f32 model, and "
                "choose its quantization with --quant."
            )
        return _exported_config(self.model, self.own_head, self.adapter)

    def fetched(self, progress: Progress) -> "Checkpoint":
        """Download the weights, and return the checkpoint with `own_head` set from them."""
        names = weight_files(self.folder)
        if all((self.folder / name).exists() for name in names):
            return self
        self.model.fetch(names, progress)
        return replace(self, own_head=_find_own_head(self.model, progress))

    def tensors(self, progress: Progress) -> dict[str, WeightTensor]:
        """Fetches the weights. The names are those of transformers' class, and the values are the merged model's."""
        config = self.model.config()
        tied = not self.fetched(progress).own_head and configs.is_tied(config)
        tensors = standard_names(read_tensors(self.folder), tied, self.model.name, progress)
        if not self.adapter:
            return text_tensors(config, tensors)
        merged = self.adapter.merge(tensors, tied, self.model.name)
        self.adapter.require_whole(text_tensors(config, tensors), self.model.name)
        return text_tensors(config, merged)

    @contextmanager
    def for_transformers(self, tensors: Tensors, parent: Path | None = None) -> Iterator[Path]:
        """Yield a folder from which transformers loads this very model: the model's own, or a temporary copy."""
        own = self.chat_files.folders == (self.folder,) and self.config() == self.model.config()
        if own and not self.adapter and tensors.keys() == read_tensors(self.folder).keys():
            yield self.folder
            return
        with tempfile.TemporaryDirectory(dir=parent, prefix="mobilize-") as name:
            folder = Path(name)
            needed = sum(tensor.stored_bytes for tensor in tensors.values() if tensor.is_float)
            elsewhere = "or give -o on another disk" if parent else "or set TMPDIR to a folder on another disk"
            require_space(folder, needed, f"a merged copy of {self.name}", elsewhere)
            for relative, path in self.chat_files.for_transformers().items():
                (folder / relative).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / relative)
            (folder / "config.json").write_text(json.dumps(self.config()), encoding="utf-8")
            write_tensors(folder / "model.safetensors", tensors)
            yield folder


def open_checkpoint(
    model: str | Path,
    revision: str | None,
    progress: Progress,
    base: str | Path | None = None,
    base_revision: str | None = None,
    completion: bool = False,
) -> Checkpoint:
    """Resolve a folder, a preset or a hub id, and fetch everything but the whole model's weights."""
    own = open_repository(model, revision, progress)
    other: Repository | None
    if own.has_adapter:
        adapter = _open_adapter(own, progress)
        whole = other = _open_base(own, adapter, base, base_revision, partial(_open_whole_model, progress=progress))
        _note_adapter(own, adapter, whole, progress)
    else:
        own.require_whole_model()
        if base is None and base_revision:
            raise BadInputError(f"--base-revision applies to a base, and {own.name} is no adapter. Add --base.")
        adapter = None
        whole = own
        other = open_repository(base, base_revision, progress, needs_weights=False) if base else None
    require_text_generator(whole, configs.with_usual_class(whole.config()))
    folders = (own.folder, other.folder) if other else (own.folder,)
    checkpoint = Checkpoint(whole, adapter, ChatFiles(own.name, folders, completion), _find_own_head(whole, progress))
    if other:
        _check_borrowed_files(checkpoint, other, progress)
    return checkpoint


def read_config(
    model: str | Path, revision: str | None, base: str | Path | None = None, base_revision: str | None = None
) -> tuple[str, dict[str, Any]]:
    """A model's name and its config.json. Once that file is cached, the hub isn't asked again."""
    own = whole = open_configs(model, revision)
    adapter = None
    if own.has_adapter:
        own = open_repository(model, revision, SILENT)
        adapter = _open_adapter(own, SILENT)
        whole = _open_base(own, adapter, base, base_revision, open_configs)
    whole.require_config()
    require_text_generator(whole, configs.with_usual_class(whole.config()))
    return own.name, _exported_config(whole, _find_own_head(whole, SILENT), adapter)


def _exported_config(whole: Repository, own_head: bool, adapter: Adapter | None) -> dict[str, Any]:
    config = configs.with_usual_class(whole.config())
    if own_head:
        config = configs.untied(config)
    if adapter:
        config = configs.adapted(config, adapter, read_json(adapter.folder / "config.json"))
    return text_config(config)


def _find_own_head(whole: Repository, progress: Progress) -> bool:
    if found := configs.has_own_head(whole.folder, whole.config()):
        progress.note(
            f"config.json of {whole.name} ties the head to the embedding, and its weights hold a head with other "
            "values. As in transformers, both are used."
        )
    return found


def _open_adapter(own: Repository, progress: Progress) -> Adapter:
    own.require_adapter_file(ADAPTER_CONFIG)
    config = adapter_config.read_adapter_config(own.folder, own.name)
    own.require_adapter_file(ADAPTER_WEIGHTS)
    own.fetch([ADAPTER_WEIGHTS], progress)
    adapter = read_adapter(own.name, own.folder, own.revision, config)
    adapter.require_trained()
    return adapter


def _choose_base(
    own: Repository, adapter: Adapter, base: str | Path | None, revision: str | None
) -> tuple[str | Path, str | None]:
    if base:
        return base, revision
    if own.has_whole_model:
        raise _ambiguous(own, adapter)
    name, named_revision = named_base(adapter.config, adapter.name)
    # A path in an adapter from the hub is one on the computer that trained it.
    if not HUB_ID.fullmatch(name) and (own.snapshot or not Path(name).is_dir()):
        raise BadInputError(
            f"{adapter.name} was trained on the model in {name}, which isn't here. Give that model as --base."
        )
    return name, revision or named_revision


def _ambiguous(own: Repository, adapter: Adapter) -> BadInputError:
    """The error for a model beside an adapter. It may be the base or the merged result, and no file says which."""
    itself = f"{own.name} --base-revision {own.revision}" if own.snapshot else str(own.folder)
    named = f" (it names {name})" if (name := adapter.config.base_model_name_or_path) else ""
    return BadInputError(
        f"{own.name} holds both an adapter and a whole model, which may have the adapter merged in already.\n"
        f"  If it has, export {'a download of it' if own.snapshot else 'it'} without {ADAPTER_CONFIG} and "
        f"{ADAPTER_WEIGHTS}, or give the model from before training as --base{named}.\n"
        f"  If it hasn't, apply the adapter to it with --base {itself}"
    )


def _open_whole_model(model: str | Path, revision: str | None, progress: Progress) -> Repository:
    found = open_repository(model, revision, progress)
    if not found.has_adapter:  # for a base that is an adapter, `_open_base` has a better error
        found.require_whole_model()
    return found


def _open_base(
    own: Repository,
    adapter: Adapter,
    base: str | Path | None,
    revision: str | None,
    open_model: Callable[[str | Path, str | None], Repository],
) -> Repository:
    chosen = _choose_base(own, adapter, base, revision)
    try:
        found = open_model(*chosen)
        if found.folder.samefile(own.folder) and own.has_whole_model:
            own.require_whole_model()
            return own
        if found.has_adapter:
            raise BadInputError(f"{found.name} holds an adapter too, and mobilize merges only one.")
    except BadInputError as error:
        raise BadInputError(f"The base of {adapter.name} can't be used. {error} --base gives another.") from error
    return found


def _note_adapter(own: Repository, adapter: Adapter, whole: Repository, progress: Progress) -> None:
    config = whole.config()
    if own.has_whole_model and whole is not own:
        progress.note(f"The adapter of {own.name} is merged into {whole.name}, and the model beside it isn't used.")
    if changed := configs.changed_in_training(config, own.config()):
        progress.note(f"The bundle takes {', '.join(changed)} from the config.json beside {own.name}, not the base's.")
    if adapter.unties() and configs.is_tied(config):
        progress.note(f"{own.name} makes the head differ from the embedding, so the bundle holds both, and is larger.")


def _check_borrowed_files(checkpoint: Checkpoint, base: Repository, progress: Progress) -> None:
    """Refuse a tokenizer from the base that can't be this model's. No later check would notice that."""
    files = checkpoint.chat_files
    config, original = checkpoint.config(), text_config(base.config())
    if files.holder(*VOCABULARY) == base.folder != files.folders[0]:
        if original.get("model_type", config.get("model_type")) != config.get("model_type"):
            raise BadInputError(
                f"{checkpoint.name} is a {config.get('model_type')} model and {base.name} a {original['model_type']} "
                "one, so that tokenizer isn't its own. Give the model that it was trained from as --base."
            )
        size, before = (decoder_config(each).get("vocab_size") for each in (config, original))
        if isinstance(size, int) and isinstance(before, int) and size > before:
            raise BadInputError(
                f"{checkpoint.name} has {size} tokens and no tokenizer, and {base.name} has {before}, so the bundle "
                "couldn't read or write the added ones. Save the tokenizer that it was trained with beside it."
            )
    used = {*files.for_transformers().values(), files.generation}
    if not checkpoint.adapter and base.folder not in {files.template_holder, *(path.parent for path in used)}:
        progress.note(f"{checkpoint.name} is a whole model with all its own files, so --base has no effect.")
