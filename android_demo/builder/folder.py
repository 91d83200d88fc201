"""The folder of an app or of the library. Only the files that its manifest lists are ever replaced."""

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
    written = written_in(folder)
    there = {name: file.is_file() and sha256_file(file) for name in names if (file := folder / name).exists()}
    for name, sha256 in there.items():
        if sha256 not in (names[name], written.get(name)):
            raise _in_the_way(folder / name)
    return {name for name, sha256 in there.items() if sha256 == names[name]}


def written_in(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file that mobilize has written there, by its name."""
    manifest = folder / MANIFEST
    if not manifest.exists():
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        if manifest.stat().st_size <= MAX_MANIFEST_BYTES:
            document = json.loads(manifest.read_bytes())
            built = document.get("library") or document["app"]
            if document["schema"] > SCHEMA and built:
                raise BadInputError(f"{manifest} was written by a newer mobilize. Upgrade, or give another --out.")
            if built["package"]:
                return dict(document["written"])
    raise _in_the_way(manifest)


def _in_the_way(file: Path) -> BadInputError:
    return BadInputError(f"{file} is in the way, and mobilize didn't write it. Move it, or give another --out.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a folder to write in. Its files move to `folder` only if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".mobilize-") as temporary:
        yield Path(temporary)
        files = [file.relative_to(temporary) for file in Path(temporary).rglob("*") if file.is_file()]
        for name in sorted(files, key=lambda name: name == Path(MANIFEST)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).replace(folder / name)


def write_manifest(document: Mapping[str, Any], written: Mapping[str, str], folder: Path, staged: Path) -> None:
    earlier = {name: sha256 for name, sha256 in written_in(folder).items() if (folder / name).exists()}
    text = json.dumps({**document, "written": earlier | dict(written)}, indent=2)
    (staged / MANIFEST).write_text(text + "\n", encoding="utf-8")
