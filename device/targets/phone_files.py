"""The size and the hash of a file on a phone. Hashing a model takes many seconds, so the phone remembers each hash.

A hash counts while the file's inode has not changed, which any write does, and until the phone restarts: a loss of
power can damage a file and leave its inode alone.
"""

import re
from shlex import quote

from mobilize.device.transport.android import COMMAND_TIMEOUT_S, STORAGE, AndroidTransport

HOME = f"{STORAGE}/mobilize"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
SLOWEST_HASH_BYTES_PER_S = 10_000_000
_HASHES = f"{HOME}/hashes"  # a record for each inode: the hash, a space, and the inode's state


def remote_size(link: AndroidTransport, path: str) -> int | None:
    output = link.shell(f"stat -c %s {quote(path)}")
    return None if output.code else int(output.text)


def remote_sha256(link: AndroidTransport, path: str, size: int, afresh: bool = False) -> str:
    recall = f'{_read_record(path)}; [ "${{known#* }}" = "$state" ] && {str(not afresh).lower()}'
    compute = f"known=$(sha256sum < {quote(path)}) && {_write_record('$state')}"
    command = f'if {recall}; then true; else {compute}; fi && echo "$known"'
    output = link.check(command, COMMAND_TIMEOUT_S + size / SLOWEST_HASH_BYTES_PER_S)
    return re.sub(r"[^0-9a-f]", "0", output[:64])


def holds(link: AndroidTransport, path: str, size: int, sha256: str, afresh: bool = False) -> bool:
    return remote_size(link, path) == size and remote_sha256(link, path, size, afresh) == sha256


def keeping_hash(path: str, command: str, new_path: str) -> str:
    """Wrap a command that changes only a file's name, dates or mode."""
    renew = f'[ "${{known#* }}" != "$state" ] || {_write_record(_state(new_path))}'
    return f"{{ {_read_record(path)}; {command} && {{ {renew}; }}; }}"


def _state(path: str) -> str:
    return f"$(stat -c '%d %i %s %y %z' {quote(path)})$(cat {BOOT_ID} 2>/dev/null)"


def _read_record(path: str) -> str:
    return f"state={_state(path)}; record={_HASHES}/$(stat -c %i {quote(path)}); known=$(cat $record 2>/dev/null)"


def _write_record(state: str) -> str:
    """On a full disk, the hash is just not remembered."""
    return f'{{ {{ mkdir -p {_HASHES} && echo "${{known%% *}} {state}" > $record; }} 2>/dev/null || true; }}'
