"""The folder that goes to a tester. Only the files that its manifest lists are ever replaced."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mobilize.base.files import sha256_file
from mobilize.errors import BadInputError

SCHEMA = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 16 << 20


def require_replaceable(folder: Path, names: Mapping[str, str | None]) -> set[str]:
    """Refuses a folder in which writing the files in `names` would overwrite a file of the user's.

    `names` maps each file to its SHA-256, if that is known. Returns the names that are there with that content.
    """
    blocker = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not blocker.is_dir():
        raise BadInputError(f"{blocker} is not a folder. Give another --out.")
    written = _written(folder / MANIFEST)
    there = {name: file.is_file() and sha256_file(file) for name in names if (file := folder / name).exists()}
    for name, sha256 in there.items():
        if sha256 not in (names[name], written.get(name)):
            raise _in_the_way(folder / name)
    return {name for name, sha256 in there.items() if sha256 == names[name]}


def _written(manifest: Path) -> dict[str, str]:
    if not manifest.exists():
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if manifest.stat().st_size <= MAX_MANIFEST_BYTES:
            document = json.loads(manifest.read_bytes())
            if document["schema"] > SCHEMA and document["app"]:
                raise BadInputError(f"{manifest} was written by a newer mobilize. Upgrade, or give another --out.")
            if document["app"]["package"]:
                return dict(document["written"])
    raise _in_the_way(manifest)


def _in_the_way(file: Path) -> BadInputError:
    return BadInputError(f"{file} is in the way, and `mobilize app` didn't write it. Move it, or give another --out.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a folder to write in. Its files move to `folder` only if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".mobilize-") as temporary:
        yield Path(temporary)
        for file in sorted(Path(temporary).iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)


def write_manifest(document: Mapping[str, Any], written: Mapping[str, str], folder: Path, staged: Path) -> None:
    earlier = {name: sha256 for name, sha256 in _written(folder / MANIFEST).items() if (folder / name).exists()}
    text = json.dumps({**document, "written": earlier | dict(written)}, indent=2)
    (staged / MANIFEST).write_text(text + "\n", encoding="utf-8")
