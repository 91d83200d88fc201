"""Where models lie on a phone, so that several of one name can be there at once.

`models/NAME` is what the sample app runs, so only `push` and `app --install` replace it. Any other model of that name
is in `versions/`, under its hash. Files are moved between the two, because SELinux lets the shell make no hard link
and lets an app follow no symbolic one.
"""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from shlex import quote

from mobilize.bundle.locate import SUFFIX
from mobilize.device.targets.base import PushedFile
from mobilize.device.targets.phone_files import holds, keeping_hash, remote_sha256, remote_size
from mobilize.device.transport.android import AndroidTransport
from mobilize.progress import Progress

VERSIONS_LIMIT_BYTES = 8_000_000_000


class PhoneModels:
    """The folders `named` and `versions`. `forget` is called with each path whose file has changed."""

    def __init__(self, link: AndroidTransport, named: str, versions: str, forget: Callable[[str], None]) -> None:
        self.link, self.named, self.versions, self.forget = link, named, versions, forget
        self._wanted = ""  # the version that is being placed or was placed last, which is never deleted

    def _paths(self, file: Path, sha256: str) -> tuple[str, str]:
        """The two places where a file can be: under its own name, and under its hash."""
        name = os.fsencode(file.name).decode(errors="replace")  # adb-shell can send only names that are UTF-8
        return f"{self.named}/{name}", f"{self.versions}/{sha256[:16]}{SUFFIX if name.endswith(SUFFIX) else ''}"

    def seems_there(self, file: Path, sha256: str) -> bool:
        """Guess from sizes alone whether the file is on the phone."""
        own, self._wanted = self._paths(file, sha256)
        return file.stat().st_size in (remote_size(self.link, own), remote_size(self.link, self._wanted))

    def place(
        self, file: Path, sha256: str, take_name: bool, progress: Progress, send: Callable[[str], int]
    ) -> PushedFile:
        """Find this very file on the phone, or else have `send` put it at a path and return the bytes sent.

        It is looked for by hash, because a fine-tune can have the same name, size and date.
        """
        own, version = self._paths(file, sha256)
        self._wanted = version
        size = file.stat().st_size
        sent = 0
        with progress.task("look for it"):
            places = (own, version) if take_name else (version, own)
            path = next((path for path in places if holds(self.link, path, size, sha256)), None)
        if path is None:
            path = own if remote_size(self.link, own) is None else version
            sent = send(path)
            self.forget(path)
        if path == version:
            if take_name:
                self._give_name(file, version, own)
            else:
                # Mark it as used. The time of modification must stay, since the runtime names its cache after that.
                self.link.check(keeping_hash(version, f"touch -a {version}", version))
            self.prune()
        return PushedFile(self.link.serial, own if take_name else path, size, sha256, sent)

    def remove(self, file: Path, sha256: str) -> None:
        """Delete this very file from the phone, with its weight caches."""
        for path in self._paths(file, sha256):
            if holds(self.link, path, file.stat().st_size, sha256):
                self.link.remove(path)
                self.forget(path)

    def _give_name(self, file: Path, version: str, own: str) -> None:
        """Move a file from `version` to `own`. A model that had that name is kept under its hash."""
        steps = [f"mkdir -p {posixpath.dirname(own)}"]
        if (size := remote_size(self.link, own)) is not None:
            _, kept = self._paths(file, remote_sha256(self.link, own, size))
            move = keeping_hash(own, f"mv -f {quote(own)} {kept} && touch -a {kept}", kept)
            steps.append(f"{{ [ ! -e {quote(own)} ] || {move}; }}")
            self.forget(kept)
        self.forget(own)
        steps.append(keeping_hash(version, f"mv -f {version} {quote(own)}", own))
        self.link.check(f"if [ -e {version} ]; then {' && '.join(steps)}; fi")  # safe to retry

    def prune(self, freeing: int = 0) -> None:
        """Delete the versions that were used longest ago, to keep within the limit and to free `freeing` bytes."""
        listing = self.link.shell(f"stat -c '%X %s %n' {self.versions}/* 2>/dev/null").text
        rows = re.findall(rf"^(\d+) (\d+) ({re.escape(self.versions)}/[\w.]+)\s*$", listing, re.MULTILINE)
        sizes = {path: int(size) for _, size, path in sorted(rows, key=lambda row: int(row[0]))}
        excess = max(sum(sizes.values()) - VERSIONS_LIMIT_BYTES, freeing)
        for path, size in sizes.items():
            if excess > 0 and path != self._wanted:
                self.link.remove(path)
                self.forget(path)
                excess -= size
