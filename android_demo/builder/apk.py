"""From the app's sources to an aligned APK that only lacks its signature."""

import re
import shutil
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from mobilize.android_demo.builder.bot import Bot
from mobilize.android_demo.builder.jni import ABIS, APP, LIBRARY, benchmark_library, jni_library
from mobilize.android_demo.builder.toolchain import QUICK_START, Toolchain, run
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
EMBEDDED = "model.litertlm"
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
    # The bundle's hash and its weight cache's size, which an app that holds the bundle needs to set it up.
    sha256: str = ""
    cache_bytes: int = 0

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


def _is_plain(text: str) -> bool:
    return not any(unicodedata.category(char) in ("Cc", "Cs") or char in "\ufffe\uffff" for char in text)


def assemble(app: App, tools: Toolchain, runtimes: Mapping[str, Path], work: Path, progress: Progress) -> Path:
    """Builds the unsigned APK in the empty folder `work`. The tools run there, so their paths are short and ASCII."""
    linked = compile_sources(app, [EMBEDDED] * app.embed, tools, work, progress)
    # Stored, not compressed: Android maps the libraries straight from the APK, and weights don't shrink.
    files = {"classes.dex": work / "classes.dex"} | ({f"assets/{EMBEDDED}": app.bundle} if app.embed else {})
    with progress.task("pack"):
        with zipfile.ZipFile(linked, "a") as archive:
            for name, file in (files | libraries(app, runtimes)).items():
                store(archive, name, file)
        run("align the APK", tools.zipalign, str(PAGE_BYTES), linked.name, "app.apk", cwd=work)
        linked.unlink()
    return work / "app.apk"


def compile_sources(app: App, assets: Sequence[str], tools: Toolchain, work: Path, progress: Progress) -> Path:
    """Write classes.dex in `work`, and return the archive of the resources. `assets` are the bundle's parts."""
    with progress.task("build", STEPS) as advance:
        copy = partial(shutil.copytree, dirs_exist_ok=True, copy_function=shutil.copyfile)
        copy(SOURCES, work)
        copy(LIBRARY / "main/java", work / "java")
        if app.benchmark:
            copy(BENCHMARK_SOURCES / "java", work / "java")
        _write_values(app, assets, work)
        _link_resources(app, tools, work)
        advance(1)
        _compile_java(tools, work)
        advance(1)
        shutil.make_archive(str(work / "classes"), "zip", work / "classes")
        run("make the dex", *tools.dex, "classes.zip", cwd=work)
        advance(1)
    return work / "linked.apk"


def libraries(app: App, runtimes: Mapping[str, Path]) -> dict[str, Path]:
    files = {f"lib/{abi}/liblitert-lm.so": runtimes[abi] for abi in app.abis}
    files |= {f"lib/{abi}/libbenchmark_jni.so": benchmark_library(abi) for abi in app.abis if app.benchmark}
    return files | {f"lib/{abi}/libchat_jni.so": jni_library(abi) for abi in app.abis}


def store(archive: zipfile.ZipFile, name: str, file: Path) -> None:
    with file.open("rb") as source, archive.open(zipfile.ZipInfo(name), "w") as target:
        shutil.copyfileobj(source, target, 1 << 20)


def _write_values(app: App, assets: Sequence[str], work: Path) -> None:
    texts = {"app_name": app.name, "bundle_name": app.bundle.name, "pushed_folder": MODELS, "bundle_sha256": app.sha256}
    texts |= {
        "bundle_bytes": str(app.bundle.stat().st_size if assets else 0),
        "weight_cache_bytes": str(app.cache_bytes),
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
    array = ElementTree.SubElement(values, "string-array", name="bundle_assets")
    for asset in assets:
        ElementTree.SubElement(array, "item").text = asset
    ElementTree.ElementTree(values).write(work / "res/values/app.xml", encoding="utf-8")
    if app.bot.system:  # aapt2 would replace a string of more than 32 kB by the words STRING_TOO_LARGE
        (work / "res/raw/system_message.txt").write_bytes(app.bot.system.encode())


def _link_resources(app: App, tools: Toolchain, work: Path) -> None:
    manifest = ElementTree.parse(work / "AndroidManifest.xml")  # Gradle would refuse these two attributes there
    manifest.getroot().set("package", app.package)
    for application in manifest.iter("application"):
        application.set("{http://schemas.android.com/apk/res/android}extractNativeLibs", "false")
        if app.benchmark:
            application.extend(ElementTree.parse(BENCHMARK_SOURCES / "AndroidManifest.xml").findall("application/*"))
    manifest.write(work / "AndroidManifest.xml", encoding="utf-8")

    run("compile the resources", tools.aapt2, "compile", "--dir", "res", "-o", "res.zip", cwd=work)
    link = ["-I", str(tools.android_jar), "--manifest", "AndroidManifest.xml", *["--proto-format"] * app.aab]
    link += ["--version-code", str(app.version_code), "--version-name", str(app.version_code)]
    link += ["--min-sdk-version", str(MIN_API_LEVEL), "--target-sdk-version", str(TARGET_API_LEVEL)]
    link += ["--java", "java", "--custom-package", JAVA_PACKAGE, "-0", "arsc"]
    link += ["--warn-manifest-validation"]  # Debian's aapt2 doesn't know <uses-native-library>
    run("link the resources", tools.aapt2, "link", *link, "res.zip", "-o", "linked.apk", cwd=work)


def _compile_java(tools: Toolchain, work: Path) -> None:
    (work / "classes").mkdir()
    sources = sorted(source.relative_to(work) for source in (work / "java").rglob("*.java"))
    # Without -parameters, JDK 21 and later write parameters with no names, which crash an older d8.
    options = ["--release", "8", "-encoding", "UTF-8", "-parameters", "-nowarn", "-cp", str(tools.android_jar)]
    run("compile the app", tools.javac, f"-J{QUICK_START}", *options, "-d", "classes", *sources, cwd=work)
