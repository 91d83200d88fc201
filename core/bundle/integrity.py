"""Whether a model's file still has the bytes that it was written with."""

import hashlib
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mobilize.base.files import read_blocks, sha256_file
from mobilize.bundle.reader import Bundle, damaged
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress

# The header's author and time in a bundle that mobilize packed. Another tool that repacks it writes the real time.
AUTHOR, NO_TIME = "mobilize", "1970-01-01T00:00:00+00:00"


def content_uuid(bundle: Bundle) -> str:
    """A hash of everything from the first section to the last, which mobilize writes as the bundle's UUID."""
    start, end = bundle.sections[0].offset, max(section.offset + section.size for section in bundle.sections)
    digest = hashlib.sha256()
    for block in read_blocks(bundle.path, start, end):
        digest.update(block)
    return str(uuid.UUID(bytes=digest.digest()[:16], version=4))


def require_whole(bundle: Bundle) -> None:
    """Refuse a bundle that differs from the hash inside it or, if another tool made it, from its .sha256 file."""
    if _has_own_hash(bundle):
        if content_uuid(bundle) != bundle.items.get("uuid"):
            raise damaged(bundle.path, "its contents differ from the hash in its header")
    elif _checksum_file(bundle.path).exists():
        verified_sha256(bundle.path)


def verified_sha256(model: Bundle | Path, progress: Progress = SILENT) -> str:
    """The SHA-256 of a bundle or a GGUF, which is refused if it is damaged."""
    path = model.path if isinstance(model, Bundle) else model
    with progress.task("hash"), ThreadPoolExecutor(1) as thread:
        own = thread.submit(require_whole, model) if isinstance(model, Bundle) and _has_own_hash(model) else None
        sha256 = sha256_file(path)
    if own:
        own.result()
    if (file := _checksum_file(path)).exists() and sha256 not in _stated_hashes(file):
        if not own and not _stated_hashes(file):
            raise BadInputError(f"{file} holds no SHA-256. Write it again with sha256sum, or delete it.")
        if not own:
            raise BadInputError(
                f"{path} is damaged: its SHA-256 is not the one in {file.name}. Copy it again or, if you replaced "
                f"it on purpose, delete {file.name}."
            )
        progress.note(f"{file} doesn't have the SHA-256 of {path.name}, whose contents are whole. Don't hand it out.")
    return sha256


def is_verifiable(bundle: Bundle) -> bool:
    return _has_own_hash(bundle) or _checksum_file(bundle.path).exists()


def _has_own_hash(bundle: Bundle) -> bool:
    return (bundle.items.get("Authors"), bundle.items.get("creation_timestamp")) == (AUTHOR, NO_TIME)


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _stated_hashes(file: Path) -> list[str]:
    with file.open("rb") as opened:
        text = opened.read(1 << 16).replace(b"\0", b"")  # PowerShell's `>` writes UTF-16
    return re.findall(r"[0-9a-f]{64}", text.decode("latin-1").lower())
