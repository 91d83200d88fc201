"""Weight caches on a phone. As on this computer, each is built in a folder of its own.

A finished cache gets a *seal*: a file with the checksums of the runtime's files. A cache is used only while it matches
its seal. One run holds a phone at a time, so no other process is building or using a cache.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from shlex import quote

from mobilize.caches.weights import FULL_DISK_BYTES
from mobilize.device.targets.phone_files import SLOWEST_HASH_BYTES_PER_S
from mobilize.device.transport.android import COMMAND_TIMEOUT_S, AndroidTransport
from mobilize.errors import PlatformError

LIMIT_BYTES = 8_000_000_000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


class PhoneCaches:
    """The folder of all caches. Each has the runtime's `files`, a `seal`, and a link to its `bundle`."""

    def __init__(self, link: AndroidTransport, folder: str) -> None:
        self.link, self.folder = link, folder
        self.in_use: set[str] = set()

    def prefix(self, bundle: str, identity: str) -> str:
        return f"{self.folder}/{_digest(bundle)}-{_digest(identity)}-"

    def forget(self, bundle: str) -> None:
        """Delete the caches of the file at this path, which has been replaced."""
        self.link.check(f"rm -rf {self.folder}/{_digest(bundle)}-*")

    def sizes(self) -> dict[str, int]:
        """List each cache's bytes, least recently used first.

        This also deletes the idle caches that have no seal, or whose bundle is gone.
        """
        keep = "".join(f' || [ "$d" = {entry} ]' for entry in self.in_use)
        listing = self.link.check(
            f'for d in {self.folder}/*; do if [ -f "$d/seal" -a -f "$d/bundle" ]{keep}; '
            'then stat -c %Y "$d" && du -sk "$d"; else rm -rf "$d"; fi; done'
        )
        rows = sorted(re.findall(r"(\d+)\s+(\d+)\s+(\S+)", listing), key=lambda row: int(row[0]))
        return {entry: int(size) * 1024 for _, size, entry in rows}

    def prune(self, adding: int, freeing: int = 0) -> None:
        """Delete idle caches, least recently used first, to stay within the limit once `adding` bytes are written.

        If deleting idle caches can free `freeing` bytes, at least that much is deleted.
        """
        sizes = self.sizes()
        idle = {entry: size for entry, size in sizes.items() if entry not in self.in_use}
        excess = max(sum(sizes.values()) + adding - LIMIT_BYTES, freeing if freeing <= sum(idle.values()) else 0)
        for entry, size in idle.items():
            if excess > 0:
                self.link.remove(entry)
                excess -= size


class PhoneCache(ExitStack):
    """One bundle's cache. `identity` is all that the cache depends on, and `make_room` is called before a build."""

    def __init__(
        self, caches: PhoneCaches, runner: str, bundle: str, identity: str, size: int, make_room: Callable[[], None]
    ) -> None:
        super().__init__()
        self.caches, self.link, self.bundle, self.make_room = caches, caches.link, bundle, make_room
        self.prefix = caches.prefix(bundle, identity)
        self.checksum = f"{runner} checksum files/*"
        self.timeout_s = COMMAND_TIMEOUT_S + size / SLOWEST_HASH_BYTES_PER_S

    @contextmanager
    def loading(self) -> Iterator[str]:
        """Yield the folder for the runtime, which must load the bundle inside the block."""
        if entry := self._find_sealed():
            self._hold(entry)
            yield f"{entry}/files"
            return
        self.make_room()
        self._hold(entry := self.prefix + secrets.token_hex(4))
        self.link.check(f"mkdir -p {entry}/files && ln -sf {quote(self.bundle)} {entry}/bundle")
        try:
            yield f"{entry}/files"
        except BaseException:
            with suppress(PlatformError):  # if this fails, a later run deletes the cache for its lack of a seal
                self.link.remove(entry)
            raise
        if self.link.free_bytes() >= FULL_DISK_BYTES:  # on a full disk, the runtime may have written only a part
            self.link.shell(f"cd {entry} && {self.checksum} >partial && mv partial seal", self.timeout_s)

    def _find_sealed(self) -> str | None:
        for entry in (entry for entry in self.caches.sizes() if entry.startswith(self.prefix)):
            now = self.link.shell(f"cd {entry} && touch . && {self.checksum}", self.timeout_s)
            if now.code == 0 and now.data == self.link.read(f"{entry}/seal"):
                return entry
            self.link.check(f"rm -f {entry}/seal")
        return None

    def _hold(self, entry: str) -> None:
        if entry not in self.caches.in_use:
            self.caches.in_use.add(entry)
            self.callback(self.caches.in_use.discard, entry)
