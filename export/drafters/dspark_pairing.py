"""Telling by name that a drafter was trained for another model of the same size."""

import re
from collections.abc import Iterable

import yaml
from huggingface_hub import metadata_load

from mobilize.errors import BadInputError
from mobilize.export.checkpoint.repository import HUB_ID, Repository
from mobilize.progress import SILENT, Progress

CARD = "README.md"
_PRECISION = re.compile(r"[-_.](bf16|fp16|fp8|nvfp4|awq|gptq|int[48]|gguf)\b.*")
_DRAFTER = re.compile("dspark|dflash|speculator", re.IGNORECASE)


def require_paired(
    drafter: Repository, stated: str | None, model: Repository, base: object, progress: Progress
) -> None:
    """Refuse a drafter that names a model which is neither this one nor one that it was trained from.

    `stated` is the name in the drafter's config, and `base` is --base.
    """
    named = [name for name in (stated, *_bases(drafter)) if name and "/" in name and HUB_ID.fullmatch(name)]
    targets = [name for name in named if not _DRAFTER.search(name)]  # a drafter's base may be an earlier drafter
    if not targets or _any_same(targets, [model.name, base, model.config().get("_name_or_path")]):
        return
    if _any_same(targets, _bases(model)):
        return
    if model.snapshot:
        raise BadInputError(
            f"{drafter.name} is a drafter for {targets[0]}, not for {model.name}. Give one that was trained for this "
            f"model, or use --draft lookup or --draft train. If this model is a fine-tune, add --base {targets[0]}."
        )
    progress.note(  # a folder can have any name
        f"{drafter.name} is a drafter for {targets[0]}. Unless {model.name} is that model or a fine-tune of it, few "
        "guesses will be right."
    )


def _bases(repository: Repository) -> list[str]:
    """The models that a repository's card gives as `base_model`."""
    repository.fetch([CARD], SILENT)
    try:
        bases = (metadata_load(repository.folder / CARD) or {}).get("base_model")
    except (OSError, ValueError, yaml.YAMLError):
        return []
    return [name for name in (bases if isinstance(bases, list) else [bases]) if isinstance(name, str)]


def _any_same(these: Iterable[object], those: Iterable[object]) -> bool:
    return not {*map(_plain, these)}.isdisjoint(map(_plain, those))


def _plain(name: object) -> str:
    """A model's name without its owner and its precision, which differ among copies of one model."""
    return _PRECISION.sub("", str(name).lower().rstrip("/").rpartition("/")[2])
