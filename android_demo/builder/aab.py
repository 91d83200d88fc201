"""An Android App Bundle for Google Play, with the model cut into install-time AI packs."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from mobilize.android_demo.builder import apk, packs
from mobilize.android_demo.builder.apk import App
from mobilize.android_demo.builder.toolchain import Toolchain, run
from mobilize.base.files import read_blocks
from mobilize.progress import Progress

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


def assemble(app: App, tools: Toolchain, runtimes: Mapping[str, Path], work: Path, progress: Progress) -> Path:
    """Builds the unsigned app bundle in the empty folder `work`, as `apk.assemble` builds an APK."""
    assert app.entry
    size = app.entry.size_bytes
    parts = packs.parts(size)
    resources = apk.compile_sources(app, tools, work, progress)
    with _module(work / "base.zip", resources) as base:
        for name, file in ({"dex/classes.dex": work / "classes.dex"} | apk.libraries(app, runtimes)).items():
            apk.store(base, name, file)
        base.writestr(f"assets/{packs.LISTING}", packs.listing(app.entry, parts))
    with progress.task("pack", size, "bytes") as advance:
        for pack, part in parts.items():
            (work / "pack.xml").write_text(PACK_MANIFEST.format(package=app.package, pack=pack), encoding="utf-8")
            link = ("--proto-format", "-I", tools.android_jar, "--manifest", "pack.xml", "-o", "pack.apk")
            run("write a pack's manifest", tools.aapt2, "link", *link, cwd=work)
            with (
                _module(work / f"{pack}.zip", work / "pack.apk", manifest_only=True) as module,
                module.open(f"assets/{packs.asset_of(pack)}", "w") as asset,
            ):
                for block in read_blocks(app.bundle, part.start, part.stop):
                    advance(asset.write(block))
    modules = [f"{name}.zip" for name in ("base", *parts)]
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
