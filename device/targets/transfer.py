"""Sending a file to a phone so that an interrupted push resumes. The file gets its name only when it is complete.

adb can't append, so a push resumes in pieces that the phone checks and joins. That costs a copy on each side, so with
the adb program the first attempt is one ordinary push.
"""

import hashlib
import posixpath
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from shlex import quote

from mobilize.device.targets.phone_files import holds, keeping_hash, remote_size
from mobilize.device.transport.adb import Adb
from mobilize.device.transport.android import AndroidTransport
from mobilize.errors import PlatformError
from mobilize.progress import Advance, Progress

PIECE_BYTES = 64 << 20  # each costs two round trips, and a dropped link loses one at most
ATTEMPTS = 3
STREAM_ABOVE_BYTES = 64 << 20
STREAM_POLL_S = 0.25
STREAM_STALL_S = 30.0


class Transfer:
    """One push. The bytes that have arrived are kept in `staging`, under the file's hash.

    `runner` installs the runner and gives its path. Only a file of several pieces needs it.
    """

    def __init__(
        self, link: AndroidTransport, source: Path, sha256: str, staging: str, runner: Callable[[], str]
    ) -> None:
        self.link, self.source, self.sha256, self.runner = link, source, sha256, runner
        self.size = source.stat().st_size
        self.folder = f"{staging}/{sha256[:16]}"
        self.partial = f"{self.folder}/partial"
        self.kept = min(remote_size(link, self.partial) or 0, self.size) // PIECE_BYTES * PIECE_BYTES

    @property
    def room_bytes(self) -> int:
        """The free space that the rest of the push needs, with the two pieces that can be on their way."""
        return self.size - self.kept + (2 * PIECE_BYTES if self.size > PIECE_BYTES else 0)

    def finish(self, target: str, progress: Progress) -> int:
        """Send the rest, check the whole, and give it its name. Returns the bytes sent."""
        link = self.link
        sent = 0
        for start in (self.kept, 0):  # once more from the start, in case what was kept has been damaged
            with progress.task("push", self.size, "bytes") as advance:
                advance(start)
                offset = start
                if isinstance(link, Adb) and self.size > STREAM_ABOVE_BYTES and not (start or sent):
                    offset = self._stream(link, advance)
                if offset < self.size:
                    self._send_from(offset, advance)
            sent += self.size - start
            with progress.task("verify"):
                whole = holds(link, self.partial, self.size, self.sha256, afresh=True)
            if whole:
                move = f"mkdir -p {quote(posixpath.dirname(target))} && mv -f {self.partial} {quote(target)}"
                # The runtime tells bundles apart only by name, size and date, and adb keeps the source's date. So the
                # file gets a new one.
                ready = f"touch {self.partial} && chmod 755 {self.partial}"
                named = keeping_hash(self.partial, f"{ready} && {move}", target)
                link.check(f"if [ -e {self.partial} ]; then {named}; fi")
                link.remove(self.folder)
                return sent
        link.remove(self.folder)
        raise self._damaged()

    def _stream(self, link: Adb, advance: Advance) -> int:
        """Push the whole file. Returns the offset from which to resume in pieces, which is the size on success."""
        # adbd deletes the file of a push that fails, by its name. So the file is renamed while adbd is writing it.
        opened = f"{self.folder}/opened"
        keep = f"mv {opened} {self.partial} 2>/dev/null; stat -c %s {self.partial} 2>/dev/null || echo 0"
        link.remove(self.folder)
        arrived = 0
        grew = time.monotonic()
        going = True
        with link.sending(self.source, opened) as is_going:
            while going and time.monotonic() - grew < STREAM_STALL_S:
                link.pause(STREAM_POLL_S)
                going = is_going()
                if (size := min(int(link.check(keep)), self.size)) > arrived:
                    advance(size - arrived)
                    arrived = size
                    grew = time.monotonic()
        offset = arrived if arrived == self.size else arrived // PIECE_BYTES * PIECE_BYTES
        advance(offset - arrived)
        return offset

    def _send_from(self, start: int, advance: Advance) -> None:
        if self.size <= PIECE_BYTES:
            self.link.write(self.partial, self.source.read_bytes())
            advance(self.size)
            return
        runner = self.runner()
        buffers = [memoryview(bytearray(PIECE_BYTES)) for _ in range(2)]
        # The phone checks and appends one piece while the next is on the wire.
        with self.source.open("rb") as file, ThreadPoolExecutor(1) as appender:
            file.seek(start)
            previous: Future[None] | None = None
            for offset in range(start, self.size, PIECE_BYTES):
                self.link.pause(0)
                slot = offset // PIECE_BYTES % 2
                data = buffers[slot][: file.readinto(buffers[slot])]
                piece = f"{self.folder}/piece{slot}"
                self.link.write(piece, data)
                if previous:
                    previous.result()
                previous = appender.submit(self._append, runner, piece, data, offset)
                advance(len(data))
            if previous:
                previous.result()

    def _append(self, runner: str, piece: str, data: memoryview, offset: int) -> None:
        """Check a piece on the phone and append it at `offset`. A piece that arrived damaged is sent again."""
        sha256 = hashlib.sha256(data).hexdigest()
        append = f"truncate -s {offset} {self.partial} && {runner} append {piece} {self.partial} && echo appended"
        for _ in range(ATTEMPTS):
            if "appended" in self.link.check(f"case $(sha256sum < {piece}) in {sha256}*) {append};; esac"):
                return
            self.link.write(piece, data)
        raise self._damaged()

    def _damaged(self) -> PlatformError:
        return PlatformError(
            f"{self.source} keeps arriving on {self.link.serial} with the wrong SHA-256. "
            "Make sure that nothing is writing to it, and try another cable or port."
        )
