"""`mobilize library`: a Maven folder with the Android library and, if asked for, a model's packs or a catalog."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobilize.android_demo.builder import aar, folder
from mobilize.android_demo.builder import packs as play
from mobilize.android_demo.builder.jni import ABIS
from mobilize.android_demo.builder.toolchain import find_toolchain
from mobilize.base.files import read_blocks, require_space, sha256_file
from mobilize.base.native import RUNTIME_VERSION
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.catalog import FILE as CATALOG
from mobilize.catalog import Entry, catalog_text
from mobilize.device.targets.phone import MIN_API_LEVEL
from mobilize.progress import SILENT, Progress

PACKS = "packs"
LIBRARY_BYTES = 50_000_000  # more than the AAR takes

PACK_MODULE = """\
plugins {{
    id("com.android.ai-pack")
}}

aiPack {{
    packName = "{}"
    dynamicDelivery {{
        deliveryType = "install-time"
    }}
}}
"""

BundlePath = str | os.PathLike[str]


@dataclass(frozen=True)
class BuiltLibrary:
    aar: Path
    dependency: str  # as Gradle names it
    packs: list[Path]  # the folder of each Gradle module
    catalog: Path | None
    manifest: dict[str, Any]  # as in manifest.json, without `written`


def build_library(
    out: BundlePath,
    *,
    packs: BundlePath | None = None,
    catalog: Sequence[BundlePath] = (),
    progress: Progress = SILENT,
) -> BuiltLibrary:
    """Write the Android library to the folder `out`, which is then a Maven repository.

    With `packs`, it also writes that bundle as Gradle modules for Google Play. With `catalog`, it writes a catalog of
    those bundles, best first, to publish beside them.
    """
    out = Path(out)
    packed = None if packs is None else read_bundle(packs, progress)
    listed = [
        read_bundle(each, progress) for each in ([catalog] if isinstance(catalog, str | os.PathLike) else catalog)
    ]
    if packed:
        play.require_fit(packed)
    parts = play.parts(packed.size) if packed else {}
    texts = {f"{PACKS}/{pack}/build.gradle.kts": PACK_MODULE.format(pack) for pack in parts}
    pieces = {_asset(pack, play.asset_of(pack)): part for pack, part in parts.items()}
    if packed:
        texts[_asset(min(parts), play.LISTING)] = play.listing(_entry(packed, progress), parts)
    if listed:
        texts[CATALOG] = catalog_text([_entry(bundle, progress) for bundle in listed])
    names = [*aar.file_names(), *texts, *pieces]
    # The packs of an earlier, larger model would go to Google Play too.
    stale = [name for name in folder.written_in(out) if packed and _is_of_a_pack(name) and name not in names]
    folder.require_replaceable(out, dict.fromkeys([*names, *stale]))
    tools = find_toolchain(progress)
    require_space(out, LIBRARY_BYTES + (packed.size if packed else 0), "the library", "or give another --out")

    facts = {"runtime": RUNTIME_VERSION, "abis": list(ABIS), "min_api_level": MIN_API_LEVEL, "tools": tools.origin}
    document = {"schema": folder.SCHEMA, "library": {"package": aar.coordinates(), "file": names[0], **facts}}
    with tempfile.TemporaryDirectory(prefix="mobilize-") as work, folder.staging(out) as staged:
        aar.assemble(tools, Path(work), staged, progress)
        for name in names:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (staged / name).write_bytes(text.encode())
        if packed:
            _write_pieces(packed, pieces, staged, progress)
        _delete(out, stale)
        folder.write_manifest(document, {name: sha256_file(staged / name) for name in names}, out, staged)
    modules = [out / PACKS / pack for pack in parts]
    return BuiltLibrary(out / names[0], aar.coordinates(), modules, out / CATALOG if listed else None, document)


def _entry(bundle: Bundle, progress: Progress) -> Entry:
    return Entry.of(bundle, verified_sha256(bundle, progress))


def _asset(pack: str, name: str) -> str:
    return f"{PACKS}/{pack}/src/main/assets/{name}"


def _is_of_a_pack(name: str) -> bool:
    return name.startswith(f"{PACKS}/") and ".." not in name


def _write_pieces(bundle: Bundle, pieces: Mapping[str, range], staged: Path, progress: Progress) -> None:
    with progress.task("pack", bundle.size, "bytes") as advance:
        for name, part in pieces.items():
            with (staged / name).open("wb") as file:
                for block in read_blocks(bundle.path, part.start, part.stop):
                    advance(file.write(block))


def _delete(out: Path, names: Sequence[str]) -> None:
    """Deletes files, and the folders that this leaves empty."""
    for name in names:
        (out / name).unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs((out / name).parent)
