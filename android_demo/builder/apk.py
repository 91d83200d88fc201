"""From the app's sources to an aligned APK that only lacks its signature."""

import re
import shutil
import unicodedata
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from mobilize.android_demo.builder import packs
from mobilize.android_demo.builder.bot import Bot
from mobilize.android_demo.builder.java import ANDROID, LIBRARY_MANIFEST, compile_java, copy_sources
from mobilize.android_demo.builder.jni import ABIS, APP, benchmark_library, jni_library
from mobilize.android_demo.builder.toolchain import Toolchain, run
from mobilize.catalog import Entry
from mobilize.device.runner.build import PAGE_BYTES
from mobilize.device.targets.phone import MIN_API_LEVEL, MODELS
from mobilize.errors import BadInputError
from mobilize.progress import Progress

SOURCES = APP / "main"
BENCHMARK_SOURCES = APP / "benchmark"
JAVA_PACKAGE = "mobilize.chat"
ACTIVITY = f"{JAVA_PACKAGE}.ChatActivity"
DEFAULT_NAME = "Mobilize Chat"
TARGET_API_LEVEL = 36
MAX_NAME_LENGTH = 50
MAX_PACKAGE_LENGTH = 150
MAX_VERSION_CODE = 2_100_000_000  # Google Play's
MAX_URL_LENGTH = 2000
EMBEDDED = "model"  # the name of the one pack, as it were, of a bundle inside an APK
STEPS = 3


@dataclass(frozen=True)
class App:
    name: str
    package: str
    abis: tuple[str, ...]
    bundle: Path
    embed: bool
    aab: bool = False
    version_code: int = 1
    bot: Bot = field(default_factory=Bot)
    benchmark: bool = False  # never in a build for users, because any app on the phone could start that mode
    report_url: str = ""
    privacy_url: str = ""
    entry: Entry | None = None  # the bundle's hash and sizes, once it has been read

    @property
    def holds_bundle(self) -> bool:
        return self.embed or self.aab

    @property
    def file_name(self) -> str:
        return f"{self.package}.{'aab' if self.aab else 'apk'}"

    def __post_init__(self) -> None:
        if not self.name.strip() or len(self.name) > MAX_NAME_LENGTH or not _is_plain(self.name):
            raise BadInputError(
                f"{self.name!a:.80} can't name an app. Give 1 to {MAX_NAME_LENGTH} characters on a line."
            )
        if not _is_plain(self.bundle.name):
            raise BadInputError(f"The file name {self.bundle.name!a} has a character that isn't text. Rename it.")
        if len(self.package) > MAX_PACKAGE_LENGTH or not re.fullmatch(
            r"[A-Za-z]\w*(\.[A-Za-z]\w*)+", self.package, re.ASCII
        ):
            raise BadInputError(
                f"{self.package!r:.200} is not a package name. Write one like com.example.chat: two or more words of "
                f"letters, digits and _ that each start with a letter, {MAX_PACKAGE_LENGTH} characters at most."
            )
        if not 1 <= self.version_code <= MAX_VERSION_CODE:
            raise BadInputError(f"--version-code is {self.version_code}. Give 1 to {MAX_VERSION_CODE}.")
        if unknown := [abi for abi in self.abis if abi not in ABIS]:
            raise BadInputError(f"LiteRT-LM has no build for the ABI {unknown[0]!r}. Choose {' or '.join(ABIS)}.")
        for flag, url in (("--report-url", self.report_url), ("--privacy-url", self.privacy_url)):
            if url and not re.fullmatch(
                rf"(?=.{{,{MAX_URL_LENGTH}}}$)(?i:https)://[\w.:\[\]-]+([/?#][!-~]*)?", url, re.ASCII
            ):
                raise BadInputError(
                    f"{flag} is {url!a:.200}. Give an https:// address, with any space or other script percent-encoded."
                )


def _is_plain(text: str) -> bool:
    return not any(unicodedata.category(char) in ("Cc", "Cs") or char in "\ufffe\uffff" for char in text)


def assemble(app: App, tools: Toolchain, runtimes: Mapping[str, Path], work: Path, progress: Progress) -> Path:
    """Builds the unsigned APK in the empty folder `work`. The tools run there, so their paths are short and ASCII."""
    linked = compile_sources(app, tools, work, progress)
    # Stored, not compressed: Android maps the libraries straight from the APK, and weights don't shrink.
    files = {"classes.dex": work / "classes.dex"}
    files |= {f"assets/{packs.asset_of(EMBEDDED)}": app.bundle} if app.embed else {}
    with progress.task("pack"):
        with zipfile.ZipFile(linked, "a") as archive:
            for name, file in (files | libraries(app, runtimes)).items():
                store(archive, name, file)
            if app.embed and app.entry:
                archive.writestr(zipfile.ZipInfo(f"assets/{packs.LISTING}"), packs.listing(app.entry, [EMBEDDED]))
        run("align the APK", tools.zipalign, str(PAGE_BYTES), linked.name, "app.apk", cwd=work)
        linked.unlink()
    return work / "app.apk"


def compile_sources(app: App, tools: Toolchain, work: Path, progress: Progress) -> Path:
    """Write classes.dex in `work`, and return the archive of the resources."""
    with progress.task("build", STEPS) as advance:
        copy_sources(SOURCES, work)
        if app.benchmark:
            copy_sources(BENCHMARK_SOURCES / "java", work / "java")
        _write_values(app, work)
        _link_resources(app, tools, work)
        advance(1)
        compile_java(tools, work)
        advance(1)
        shutil.make_archive(str(work / "classes"), "zip", work / "classes")
        run("make the dex", *tools.dex, "classes.zip", cwd=work)
        advance(1)
    return work / "linked.apk"


def libraries(app: App, runtimes: Mapping[str, Path]) -> dict[str, Path]:
    files = {f"lib/{abi}/liblitert-lm.so": runtimes[abi] for abi in app.abis}
    files |= {f"lib/{abi}/libbenchmark_jni.so": benchmark_library(abi) for abi in app.abis if app.benchmark}
    return files | {f"lib/{abi}/libmobilize_jni.so": jni_library(abi) for abi in app.abis}


def store(archive: zipfile.ZipFile, name: str, file: Path) -> None:
    with file.open("rb") as source, archive.open(zipfile.ZipInfo(name), "w") as target:
        shutil.copyfileobj(source, target, 1 << 20)


def _write_values(app: App, work: Path) -> None:
    texts = {"app_name": app.name, "bundle_name": app.bundle.name, "pushed_folder": MODELS}
    texts |= {
        "setup_bytes": str(app.entry.size_bytes + app.entry.cache_bytes if app.entry and app.holds_bundle else 0),
        "report_url": app.report_url,
        "privacy_url": app.privacy_url,
        "repetition_penalty": str(app.bot.repetition_penalty or 0),
    }
    values = ElementTree.Element("resources")
    for name, text in texts.items():
        # In quotes, aapt2 keeps spaces and apostrophes. It takes a leading @ or ? for a reference unless escaped.
        quoted = '"' + re.sub(r"""[\\"@?]""", r"\\\g<0>", text) + '"'
        ElementTree.SubElement(values, "string", name=name, formatted="false").text = quoted
    switches = {"offers_tools": app.bot.tools != "none", "offers_picker": not app.aab, "greedy": app.bot.greedy}
    for name, value in switches.items():
        ElementTree.SubElement(values, "bool", name=name).text = str(value).lower()
    ElementTree.ElementTree(values).write(work / "res/values/app.xml", encoding="utf-8")
    if app.bot.system:  # aapt2 would replace a string of more than 32 kB by the words STRING_TOO_LARGE
        (work / "res/raw/system_message.txt").write_bytes(app.bot.system.encode())


def _link_resources(app: App, tools: Toolchain, work: Path) -> None:
    manifest = ElementTree.parse(work / "AndroidManifest.xml")  # Gradle would refuse these two attributes there
    manifest.getroot().set("package", app.package)
    for application in manifest.iter("application"):
        application.set(f"{ANDROID}extractNativeLibs", "false")
        application.extend(ElementTree.parse(LIBRARY_MANIFEST).findall("application/*"))
        if app.benchmark:
            application.extend(ElementTree.parse(BENCHMARK_SOURCES / "AndroidManifest.xml").findall("application/*"))
    if app.report_url:
        internet = {f"{ANDROID}name": "android.permission.INTERNET"}
        manifest.getroot().insert(0, ElementTree.Element("uses-permission", internet))
    manifest.write(work / "AndroidManifest.xml", encoding="utf-8")

    run("compile the resources", tools.aapt2, "compile", "--dir", "res", "-o", "res.zip", cwd=work)
    link = ["-I", str(tools.android_jar), "--manifest", "AndroidManifest.xml", *["--proto-format"] * app.aab]
    link += ["--version-code", str(app.version_code), "--version-name", str(app.version_code)]
    link += ["--min-sdk-version", str(MIN_API_LEVEL), "--target-sdk-version", str(TARGET_API_LEVEL)]
    link += ["--java", "java", "--custom-package", JAVA_PACKAGE, "-0", "arsc"]
    link += ["--warn-manifest-validation"]  # Debian's aapt2 doesn't know <uses-native-library>
    run("link the resources", tools.aapt2, "link", *link, "res.zip", "-o", "linked.apk", cwd=work)
