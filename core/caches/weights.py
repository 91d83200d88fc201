"""The runtime's weight cache on this computer, which is used only when it is known to be right.

At a bundle's first load, LiteRT-LM repacks the weights into files, and from then on computes from those files. It
writes them in place, with no lock and no checksum, and tells bundles apart only by name, size and date. A damaged or
stale cache then gives wrong answers with no error.

As a workaround, each cache is built in a new entry (see folder.py) that no other process uses. After the load, the
entry gets a *seal*: a file with the cache's checksums. Later loads use only a cache that matches its seal. Nothing is
repaired in place: a cache in doubt loses its seal, and another is built.
"""

import hashlib
import os
import platform
import secrets
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote_to_bytes

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from mobilize.base.files import cache_root, read_blocks, require_space
from mobilize.base.units import format_bytes
from mobilize.bundle.integrity import require_whole
from mobilize.bundle.reader import Bundle
from mobilize.caches.folder import WEIGHTS, Claim, prune
from mobilize.caches.weights_size import cache_bytes
from mobilize.errors import PlatformError

SEAL, FILES = "seal.json", "files"
PIECE_BYTES = 64 << 20  # each piece of a file has its own CRC-32, so that several threads can check one file
FULL_DISK_BYTES = 64 << 10  # with less than this free after a build, a write may have failed

Checksums = dict[str, list[int]]


class Seal(BaseModel):
    version: Literal[1] = 1
    bundle: str  # the bundle's path, percent-encoded, since a name may hold any bytes
    stamp: list[int]  # the bundle's `_stamp` when the cache was built
    files: Checksums


class WeightCache(ExitStack):
    """One bundle's cache. It is never deleted between `loading` and `close`.

    `runtime` is LiteRT-LM's library. `folder` replaces the usual folder of all caches. `label` is what the runtime
    will name the files after, if that isn't `file_label`.
    """

    def __init__(
        self,
        bundle: Bundle,
        runtime: Path,
        backend: str,
        context: int | None,
        folder: Path | None = None,
        label: str = "",
    ) -> None:
        super().__init__()
        self.bundle, self.backend = bundle, backend
        self.stamp = _stamp(bundle.path)
        self.folder = cache_root() / WEIGHTS if folder is None else Path(folder).absolute() / "mobilize-weights"
        self.elsewhere = "set MOBILIZE_CACHE to" if folder is None else "choose"
        # The header has the hash of the contents, or another tool's UUID. The stamp changes with any write.
        contents = bundle.items, bundle.sections, self.stamp, label or file_label(bundle.path)
        # The packing depends on the processor, and a home folder can be shared by several computers.
        build = _stamp(runtime)[:2], platform.node(), platform.machine()
        identity = contents, build, variant(backend, context)
        self.key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]

    @contextmanager
    def loading(self) -> Iterator[str]:
        """Yields a sealed cache's folder, or a new one that is sealed after the block. Load the bundle in the block."""
        with ExitStack() as building:
            with self._naming_the_folder():
                (self.folder / ".builds").mkdir(parents=True, exist_ok=True)
                building.enter_context(FileLock(self.folder / ".builds" / self.key[:2]))  # one build at a time
                whole = self._claim_sealed()
                if whole:
                    building.close()  # other processes may load from a sealed cache at the same time
                    prune(self.folder, is_useless=is_useless)
                entry = whole or self._claim_new()
            try:
                yield str(entry / FILES)
                if _stamp(self.bundle.path) != self.stamp:
                    raise PlatformError(f"{self.bundle.path} changed while it was being loaded. Load it again.")
                if not whole:
                    with self._naming_the_folder():
                        self._seal(entry)
            except BaseException:
                if not whole:
                    shutil.rmtree(entry / FILES, ignore_errors=True)
                raise

    def _claim_sealed(self) -> Path | None:
        """Claims a cache of this bundle that matches its seal, if there is one. Unseals any that doesn't match."""
        for file in self.folder.glob(f"{self.key}-*/{SEAL}"):
            with ExitStack() as stack:
                entry = stack.enter_context(Claim(file.parent)).path
                with suppress(OSError):  # a cache that can't be read doesn't match
                    if (seal := read_seal(entry)) and _checksums(entry) == seal.files:
                        self.push(stack.pop_all())
                        return entry
                file.unlink(missing_ok=True)
        return None

    def _claim_new(self) -> Path:
        """Checks the bundle for damage, makes room, and claims an empty entry for the runtime to build a cache in."""
        require_whole(self.bundle)
        needed = cache_bytes(self.bundle, self.backend)
        prune(self.folder, needed, is_useless)
        purpose = f"the weight cache of {self.bundle.path.name}"
        require_space(self.folder, needed, purpose, f"or {self.elsewhere} a folder on another disk")
        entry = self.enter_context(Claim(self.folder / f"{self.key}-{secrets.token_hex(4)}")).path
        (entry / FILES).mkdir()
        return entry

    def _seal(self, entry: Path) -> None:
        files = _checksums(entry)
        if files and shutil.disk_usage(entry).free >= FULL_DISK_BYTES:
            seal = Seal(bundle=quote(bytes(self.bundle.path.absolute())), stamp=self.stamp, files=files)
            (entry / SEAL).write_text(seal.model_dump_json(), encoding="utf-8")

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlatformError(
                f"Can't write the weight cache of {self.bundle.path.name} in {self.folder}: {error.strerror}. Fix "
                f"that, or {self.elsewhere} a folder with {format_bytes(cache_bytes(self.bundle, self.backend))} free."
            ) from error


def variant(backend: str, context: int | None) -> str:
    """Names the settings of a load that need their own cache. On a GPU, each cap would add a copy to shared files."""
    return f"gpu{context or 0}" if backend == "gpu" else backend


def file_label(path: Path) -> str:
    """Returns the name by which the runtime knows a bundle's cache files. If it finds none, it writes them."""
    status = path.stat()
    return f"{path.name}_{int(status.st_mtime)}_{status.st_size}"


def read_seal(entry: Path) -> Seal | None:
    try:
        return Seal.model_validate_json((entry / SEAL).read_bytes())
    except (OSError, ValidationError):
        return None


def bundle_of(seal: Seal) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(seal.bundle)))


def is_useless(entry: Path) -> bool:
    """Whether a cache can never be used again: it has no seal, or its bundle has changed or gone."""
    try:
        return (seal := read_seal(entry)) is None or _stamp(bundle_of(seal)) != seal.stamp
    except OSError:
        return True


def _stamp(path: Path) -> list[int]:
    """Returns a file's size, times and inode. No ordinary program can change or replace a file and keep all four."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _checksums(entry: Path) -> Checksums:
    """Each file's size, then the CRC-32 of each piece."""

    def crc(file: Path, start: int) -> int:
        value = 0
        for block in read_blocks(file, start, start + PIECE_BYTES):
            value = zlib.crc32(block, value)
        return value

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        found: Checksums = {}
        for file in sorted((entry / FILES).iterdir()):
            starts = range(0, size := file.stat().st_size, PIECE_BYTES)
            found[ascii(file.name)] = [size, *threads.map(crc, [file] * len(starts), starts)]
        return found
