from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from mobilize.base.units import format_bytes
from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json, print_table
from mobilize.cli.device_console import DeviceOption
from mobilize.errors import BadInputError


def clean(
    device: DeviceOption = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Remove this computer's weight caches and calibrations instead.")
    ] = False,
    only_list: Annotated[bool, typer.Option("--list", help="List this computer's, and remove nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove mobilize's files from a device, and no others, or empty this computer's cache."""
    if cache or only_list:
        if device is not None and device.lower() != "local":
            raise BadInputError(f"--{'list' if only_list else 'cache'} is for this computer. Leave out --device.")
        (_list_cache if only_list else _empty_cache)(as_json)
        return
    from mobilize.device import clean, connect

    with connect(device, progress=TerminalProgress()) as held:
        freed = clean(held)
    if as_json:
        print_json({"schema": 1, "serial": held.serial, "freed_bytes": freed})
    else:
        out.print(f"Freed {format_bytes(freed)} on {held.serial}." if freed else f"Nothing to remove on {held.serial}.")


def _entries() -> list[dict[str, Any]]:
    from mobilize.base.files import cache_root
    from mobilize.caches.folder import KINDS, entries
    from mobilize.caches.weights import bundle_of, read_seal

    return [
        {
            "kind": kind,
            "path": str(entry.path),
            "size_bytes": entry.size_bytes,
            "last_used": datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds"),
            "in_use": entry.in_use,
            "bundle": str(bundle_of(seal)) if (seal := read_seal(entry.path)) else None,
        }
        for kind in KINDS
        for entry in entries(cache_root() / kind)
    ]


def _list_cache(as_json: bool) -> None:
    from mobilize.base.files import cache_root
    from mobilize.caches.folder import limit_bytes

    entries = _entries()
    limit = limit_bytes()
    if as_json:
        print_json({"schema": 1, "folder": str(cache_root()), "limit_bytes": limit, "entries": entries})
        return
    rows = [
        (
            entry["kind"],
            format_bytes(entry["size_bytes"]),
            "now" if entry["in_use"] else f"{datetime.fromisoformat(entry['last_used']).astimezone():%Y-%m-%d %H:%M}",
            entry["bundle"] or entry["path"],
        )
        for entry in entries
    ]
    if rows:
        print_table([("Kind", "Size", "Last used", "Bundle or folder"), *rows])
    total = format_bytes(sum(entry["size_bytes"] for entry in entries))
    out.print(f"{total} in {cache_root()}. The limit for each kind is {format_bytes(limit)}.")


def _empty_cache(as_json: bool) -> None:
    from mobilize.base.files import cache_root
    from mobilize.caches.folder import KINDS, empty

    freed = sum(empty(cache_root() / kind) for kind in KINDS)
    kept = sum(entry["size_bytes"] for entry in _entries())
    if as_json:
        print_json({"schema": 1, "serial": "local", "freed_bytes": freed, "in_use_bytes": kept})
    else:
        busy = f" {format_bytes(kept)} is in use, and was kept." * bool(kept)
        out.print(f"Freed {format_bytes(freed)} in {cache_root()}.{busy}")
