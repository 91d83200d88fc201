"""Which tokenizer, template and generation settings apply: a fine-tune's own where it has them, or else its base's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobilize.export.checkpoint.json_files import read_json

VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one of them is enough
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_JSON_TEMPLATES = ("tokenizer_config.json", "chat_template.json")
_CONFIGS = ("config.json", "generation_config.json")
PATTERNS = (*VOCABULARY, "merges.txt", *_SETTINGS, *_TEMPLATES, *_JSON_TEMPLATES, *_CONFIGS)


@dataclass(frozen=True)
class ChatFiles:
    name: str  # of the model
    folders: tuple[Path, ...]  # each kind of file is taken from the first folder that has it
    completion: bool = False  # leave the template out

    @classmethod
    def of(cls, source: Path | ChatFiles) -> ChatFiles:
        return source if isinstance(source, ChatFiles) else cls(source.name, (source,))

    def holder(self, *names: str) -> Path | None:
        """The first folder that has one of these files."""
        return next((folder for folder in self.folders for name in names if _is_there(folder / name)), None)

    @property
    def template_holder(self) -> Path | None:
        return next((folder for folder in self.folders if _glob(folder, _TEMPLATES) or _in_json(folder)), None)

    @property
    def generation(self) -> Path:
        """The file of generation settings: generation_config.json or else, as in transformers, config.json."""
        name = "generation_config.json" if self.holder("generation_config.json") else "config.json"
        return (self.holder(name) or self.folders[0]) / name

    def for_transformers(self) -> dict[Path, Path]:
        """The files of one tokenizer, by their names in its folder."""
        kinds = (
            (self.holder(*VOCABULARY), (*VOCABULARY, "merges.txt")),
            (self.holder(*_SETTINGS[:1]) or self.holder(*_SETTINGS), _SETTINGS),
            (self.template_holder, _TEMPLATES),
            (self.holder("config.json"), ("config.json",)),
        )
        return {path.relative_to(home): path for home, patterns in kinds if home for path in _glob(home, patterns)}

    def json_template(self) -> str | dict[str, str] | None:
        """The template that a JSON file holds, or several by name. None if the template has files of its own."""
        folder = self.template_holder
        template = _in_json(folder) if folder and not _glob(folder, _TEMPLATES) else None
        return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template


def _is_there(path: Path) -> bool:
    """Whether a file exists. A broken link counts, so that it is reported and the base's file doesn't replace it."""
    return path.is_file() or path.is_symlink()


def _glob(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths = (path for name in patterns for path in (sorted(folder.glob(name)) if "*" in name else [folder / name]))
    return list(filter(_is_there, paths))


def _in_json(folder: Path) -> Any:
    return next(filter(None, (read_json(folder / name).get("chat_template") for name in _JSON_TEMPLATES)), None)
