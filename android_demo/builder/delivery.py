"""`mobilize app`: check what was asked, build and sign the APK or the app bundle, fill the folder, and install."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mobilize.android_demo.builder import aab as play
from mobilize.android_demo.builder import apk, folder, packs, signing
from mobilize.android_demo.builder.apk import App
from mobilize.android_demo.builder.bot import Bot, require_system_is_seen
from mobilize.android_demo.builder.install import install as install_on
from mobilize.android_demo.builder.instructions import instructions, play_obstacles
from mobilize.android_demo.builder.toolchain import Toolchain, find_toolchain
from mobilize.base.files import require_space, sha256_file
from mobilize.base.native import RUNTIME_VERSION
from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.units import format_bytes
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.catalog import Entry
from mobilize.chat.chat import penalties_for
from mobilize.device.runner.library import android_library
from mobilize.device.targets.base import Device
from mobilize.device.targets.discovery import using
from mobilize.device.targets.phone import MIN_API_LEVEL, Phone
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress

MAX_EMBEDDED_BYTES = (
    1_000_000_000  # a phone holds it in the downloaded APK, in the installed one, and as a weight cache
)
README = "README.txt"


@dataclass(frozen=True)
class BuiltApp:
    apk: Path  # or the app bundle
    bundle: Path | None  # beside the APK; None if it is inside
    manifest: dict[str, Any]  # as in manifest.json, without `written`
    serial: str | None = None  # the phone that it was installed on
    bundle_on_phone: str | None = None


def build_app(
    bundle: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    name: str = apk.DEFAULT_NAME,
    package: str = apk.JAVA_PACKAGE,
    abis: Sequence[str] = (),
    embed: bool = False,
    aab: bool = False,
    version_code: int = 1,
    system: str | None = None,
    tools: str | None = None,
    greedy: bool = False,
    repetition_penalty: float | None = None,
    report_url: str | None = None,
    privacy_url: str | None = None,
    keystore: str | os.PathLike[str] | None = None,
    key_alias: str | None = None,
    password: str | None = None,
    install: bool = False,
    device: Device | str | None = None,
    progress: Progress = SILENT,
) -> BuiltApp:
    """Write a signed APK of the chat app to the folder `out`, with the bundle and a manifest.

    With `aab`, it writes an Android App Bundle for Google Play instead, with the bundle in its packs.
    `system` is the system message of every chat, and `tools` is "calculator", the default, or "none".
    With `greedy`, replies ignore the bundle's sampling settings.
    `repetition_penalty` takes the place of the bundle's own; 1 is none.
    With `report_url`, a user can report a reply, which is posted there. The menu links to `privacy_url`.
    `abis` is arm64-v8a by default, and with `install` it includes the phone's own. The keystore's
    `password` is MOBILIZE_KEYSTORE_PASSWORD by default. Without a keystore, the user's debug key signs.
    """
    read = read_bundle(bundle, progress)
    out = Path(out)
    bot = Bot.read(system, tools, greedy, repetition_penalty)
    abis = tuple(dict.fromkeys(abis or ["arm64-v8a"]))
    urls = (report_url or "").strip(), (privacy_url or "").strip()
    app = App(name, package, abis, read.path, embed, aab, version_code, bot, report_url=urls[0], privacy_url=urls[1])
    _require_usable(app, read)
    penalties_for(read, repetition_penalty)  # refuses one that is out of range
    if device is not None and not install:
        raise BadInputError("--device says where to install the app. Add --install.")
    if aab and install:
        raise BadInputError(
            "A phone can't install an app bundle. Leave --aab out to install an APK, or leave --install out and use "
            "an internal test on Google Play."
        )
    if key_alias and keystore is None:
        raise BadInputError("--key-alias chooses a key of a keystore. Add --keystore.")
    if password and keystore is None:
        progress.note("A password was given with no keystore, so the debug key signs the app.")
    key = None if keystore is None else signing.own_key(Path(keystore), key_alias, password)
    if tools and bot.tools != "none" and not read.call_format:
        progress.note(f"{read.path} can't call tools, so the app will offer no tool.")
    with ExitStack() as stack:
        phone = _require_phone(stack.enter_context(using(device, progress)), read, progress) if install else None
        if phone:
            app = replace(app, abis=tuple(dict.fromkeys([*app.abis, phone.require_supported()])))
        entry = Entry.of(read, verified_sha256(read, progress))
        app = replace(app, entry=entry)
        built = _build(app, entry, read, key, out, progress)
        for obstacle in play_obstacles(app, debug_key=key is None) if aab else ():
            progress.note(obstacle)
        if phone is None:
            return built
        on_phone = install_on(phone, app, entry, built.apk, built.manifest["app"]["sha256"], progress)
        return replace(built, serial=phone.serial, bundle_on_phone=on_phone)


def _require_usable(app: App, bundle: Bundle) -> None:
    if app.aab and app.embed:
        raise BadInputError("--embed is for an APK. --aab puts the bundle in packs, so leave --embed out.")
    if app.aab:
        packs.require_fit(bundle)
    if app.embed and bundle.size > MAX_EMBEDDED_BYTES:
        raise BadInputError(
            f"{bundle.path} is {format_bytes(bundle.size)}, and --embed takes {format_bytes(MAX_EMBEDDED_BYTES)} at "
            "most. Leave --embed out, and the bundle goes beside the APK. For Google Play, use --aab."
        )
    if bundle.path.name.lower() in (folder.MANIFEST, README.lower(), app.file_name.lower()):
        raise BadInputError(f"{bundle.path} has the name of another file of the app's. Rename it to end in .litertlm.")
    if not app.holds_bundle:  # the app gives its own copy a name
        bundle.require_loadable_name()


def _require_phone(device: Device, bundle: Bundle, progress: Progress) -> Phone:
    if not isinstance(device, Phone):
        raise BadInputError("An Android app can't be installed on this computer. Give a phone as --device.")
    peak = bundle.manifest and bundle.manifest.predicted_peak_bytes
    ram = device.describe().ram_bytes
    if peak and ram and peak > ram * APP_RAM_SHARE:
        progress.note(
            f"The bundle needs about {format_bytes(peak)} of RAM, and on {device.serial} an app can count on about "
            f"{format_bytes(ram * APP_RAM_SHARE)}. The app will ask before it loads it."
        )
    return device


def _build(app: App, entry: Entry, bundle: Bundle, key: signing.Key | None, out: Path, progress: Progress) -> BuiltApp:
    beside = {} if app.holds_bundle else {bundle.path.name: entry.sha256}
    present = folder.require_replaceable(out, {app.file_name: None, README: None, **beside})
    copy = not app.holds_bundle and bundle.path.name not in present
    tools = find_toolchain(progress, app.aab)
    if app.bot.system:
        require_system_is_seen(app.bot.system, bundle, progress)
    runtimes = {abi: android_library(abi, progress) for abi in app.abis}
    app_bytes = sum(runtime.stat().st_size for runtime in runtimes.values()) + bundle.size * app.holds_bundle
    require_space(out, app_bytes + bundle.size * copy, "the app", "or give another --out")
    require_space(Path(tempfile.gettempdir()), 2 * app_bytes, "building the app", "or set TMPDIR")

    with tempfile.TemporaryDirectory(prefix="mobilize-") as work:
        file, certificate = _signed(app, tools, runtimes, key or signing.debug_key(tools), Path(work), progress)
        parts = packs.parts(bundle.size) if app.aab else {}
        document: dict[str, Any] = {
            "schema": folder.SCHEMA,
            "app": {
                "file": app.file_name,
                "size_bytes": file.stat().st_size,
                "sha256": sha256_file(file),
                "name": app.name,
                "package": app.package,
                "version_code": app.version_code,
                "abis": list(app.abis),
                "min_api_level": MIN_API_LEVEL,
                "target_api_level": apk.TARGET_API_LEVEL,
                "runtime": RUNTIME_VERSION,
                "certificate_sha256": certificate,
                "debug_key": key is None,
                "tools": tools.origin,
                "report_url": app.report_url or None,
                "privacy_url": app.privacy_url or None,
            },
            "bot": asdict(app.bot),
            "bundle": {
                "file": bundle.path.name,
                "size_bytes": bundle.size,
                "sha256": entry.sha256,
                "embedded": app.holds_bundle,
                "packs": [{"name": name, "size_bytes": len(part)} for name, part in parts.items()],
                "manifest": bundle.manifest.model_dump(mode="json") if bundle.manifest else None,
            },
        }
        with progress.task("write"), folder.staging(out) as staged:
            shutil.move(file, staged / app.file_name)
            (staged / README).write_text(instructions(app, entry, debug_key=key is None), encoding="utf-8")
            written = {app.file_name: document["app"]["sha256"], README: sha256_file(staged / README)}
            if copy:
                shutil.copyfile(bundle.path, staged / bundle.path.name)
                written |= beside
            folder.write_manifest(document, written, out, staged)
    return BuiltApp(out / app.file_name, None if app.holds_bundle else out / bundle.path.name, document)


def _signed(
    app: App, tools: Toolchain, runtimes: Mapping[str, Path], key: signing.Key, work: Path, progress: Progress
) -> tuple[Path, str]:
    """Builds and signs the app. Returns its file, and the SHA-256 of the certificate."""
    if not app.aab:
        file = apk.assemble(app, tools, runtimes, work, progress)
        with progress.task("sign"):
            return file, signing.sign(tools, key, file)
    alias, certificate = signing.find_certificate(tools, key)  # first, because packing gigabytes takes a while
    file = play.assemble(app, tools, runtimes, work, progress)
    with progress.task("sign"):
        signing.sign_aab(tools, key, file, alias)
    return file, certificate
