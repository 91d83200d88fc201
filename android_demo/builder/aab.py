"""An Android App Bundle for Google Play, with the model cut into install-time AI packs."""

import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

from mobilize.android_demo.builder import apk
from mobilize.android_demo.builder.apk import App
from mobilize.android_demo.builder.toolchain import Toolchain, run
from mobilize.base.files import read_blocks
from mobilize.base.units import format_bytes
from mobilize.bundle.graphs import constants
from mobilize.bundle.reader import Bundle
from mobilize.errors import BadInputError
from mobilize.progress import Progress

# Play takes 1.5 GB in a pack, and 4 GB in all that one phone installs. It counts compressed bytes, by a method that it
# doesn't publish. These limits count plain bytes, and leave room for a pack's other files and for the app.
MAX_PART_BYTES = 1_490_000_000
MAX_BUNDLE_BYTES = 3_950_000_000

# The bytes of a weight with its share of the scales and of the graph.
INT8_BYTES, INT4_BYTES = 1.005, 0.57

PACK_MANIFEST = """\
<manifest xmlns:dist="http://schemas.android.com/apk/distribution" package="{package}" split="{pack}">
    <dist:module dist:type="ai-pack">
        <dist:fusing dist:include="true" />
        <dist:delivery><dist:install-time /></dist:delivery>
    </dist:module>
</manifest>
"""

CONFIG = {
    "optimizations": {
        # The pictures are vectors and there is one language, so only the libraries are worth splitting.
        "splitsConfig": {
            "splitDimension": [{"value": name, "negate": True} for name in ("SCREEN_DENSITY", "LANGUAGE")]
        },
        "uncompressNativeLibraries": {"enabled": True, "alignment": "PAGE_ALIGNMENT_16K"},
    },
    "compression": {"installTimeAssetModuleDefaultCompression": "UNCOMPRESSED"},
}


def parts(size: int) -> dict[str, range]:
    """Cuts a bundle into the fewest packs of equal size. Returns each pack's name and its range of bytes."""
    count = -(-size // MAX_PART_BYTES)
    return {f"model_{n + 1}": range(size * n // count, size * (n + 1) // count) for n in range(count)}


def require_fit(bundle: Bundle) -> None:
    if bundle.size <= MAX_BUNDLE_BYTES:
        return
    limit = format_bytes(MAX_BUNDLE_BYTES)
    sizes = estimate_sizes(bundle)
    advice = "No recipe would fit. Use a smaller model, or let your app download this one at its first run."
    if sizes["int8"] <= MAX_BUNDLE_BYTES:
        advice = f"Export it with --quant int8, which takes about {format_bytes(sizes['int8'])}."
    elif sizes["int4"] <= MAX_BUNDLE_BYTES:
        advice = (
            f"Export it with --quant int4, which takes about {format_bytes(sizes['int4'])}, or fill the room with "
            f"--quant int4-mix --max-size {limit.replace(' ', '')}."
        )
    raise BadInputError(
        f"{bundle.path} is {format_bytes(bundle.size)}. Google Play installs 4 GB at most, which leaves {limit} for "
        f"the bundle.\n{advice}"
    )


def estimate_sizes(bundle: Bundle) -> dict[str, float]:
    """Estimates the bundle's size as int8, and as int4 with the embedding and the head kept in int8."""
    matrices = [constant for constant in constants(bundle) if len(constant.shape) == 2]
    if not matrices:
        return {"int8": bundle.size, "int4": bundle.size}
    looked_up = {matrix.shape for matrix in matrices if matrix.only_looked_up}
    largest = max((matrix.shape for matrix in matrices), key=math.prod)  # a head that is also the embedding
    tables = sum(math.prod(matrix.shape) for matrix in matrices if matrix.shape in looked_up | {largest})
    layers = sum(math.prod(matrix.shape) for matrix in matrices) - tables
    rest = bundle.size - sum(part.size for part in bundle.sections if part.kind == "TFLiteModel") + tables * INT8_BYTES
    return {"int8": rest + layers * INT8_BYTES, "int4": rest + layers * INT4_BYTES}


def assemble(app: App, tools: Toolchain, runtimes: Mapping[str, Path], work: Path, progress: Progress) -> Path:
    """Builds the unsigned app bundle in the empty folder `work`, as `apk.assemble` builds an APK."""
    size = app.bundle.stat().st_size
    packs = parts(size)
    resources = apk.compile_sources(app, [f"{pack}.litertlm" for pack in packs], tools, work, progress)
    with _module(work / "base.zip", resources) as base:
        for name, file in ({"dex/classes.dex": work / "classes.dex"} | apk.libraries(app, runtimes)).items():
            apk.store(base, name, file)
    with progress.task("pack", size, "bytes") as advance:
        for pack, part in packs.items():
            (work / "pack.xml").write_text(PACK_MANIFEST.format(package=app.package, pack=pack), encoding="utf-8")
            link = ("--proto-format", "-I", tools.android_jar, "--manifest", "pack.xml", "-o", "pack.apk")
            run("write a pack's manifest", tools.aapt2, "link", *link, cwd=work)
            with (
                _module(work / f"{pack}.zip", work / "pack.apk", manifest_only=True) as module,
                module.open(f"assets/{pack}.litertlm", "w") as asset,
            ):
                for block in read_blocks(app.bundle, part.start, part.stop):
                    advance(asset.write(block))
    modules = [f"{name}.zip" for name in ("base", *packs)]
    (work / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8")
    # Play compresses what it delivers. Compressing here would take minutes, and weights hardly shrink.
    options = (f"--modules={','.join(modules)}", "--config=config.json", "--uncompressed", "--output=app.aab")
    with progress.task("bundle"):
        run("make the app bundle", *tools.bundletool, "build-bundle", *options, cwd=work)
    for module_file in modules:
        (work / module_file).unlink()
    return work / "app.aab"


def _module(path: Path, linked: Path, manifest_only: bool = False) -> zipfile.ZipFile:
    """Start a module of the app bundle with what aapt2 has linked."""
    module = zipfile.ZipFile(path, "w")
    with zipfile.ZipFile(linked) as archive:
        module.writestr("manifest/AndroidManifest.xml", archive.read("AndroidManifest.xml"))
        for name in () if manifest_only else archive.namelist():
            if name != "AndroidManifest.xml":
                module.writestr(name, archive.read(name))
    return module
