"""The programs that build the app and the library: the Android SDK's, or else Debian's with Google's from Maven."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mobilize.base.files import cache_dir, replacing, sha256_file
from mobilize.device.targets.phone import MIN_API_LEVEL
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import SILENT, Progress

COMPILE_API = 33  # the newest level that the sources name, and the newest whose resources Debian 12's aapt2 reads
DEBIAN_PACKAGES = {"aapt2": "aapt", "zipalign": "zipalign", "apksigner": "apksigner", "mvn": "maven"}
JDK_PROGRAMS = ("java", "javac", "keytool", "jarsigner")

BUNDLETOOL_SETTING = "MOBILIZE_BUNDLETOOL"
MAVEN_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"

QUICK_START = "-XX:TieredStopAtLevel=1"  # the optimizing compiler only slows a JVM that runs for seconds

Command = tuple[str | Path, ...]
log = logging.getLogger(__name__)


class ToolError(PlatformError):
    """One of the programs failed."""


@dataclass(frozen=True)
class Toolchain:
    origin: str
    java: str
    javac: str
    keytool: str
    jarsigner: str
    aapt2: str
    zipalign: str
    apksigner: Command
    dex: Command  # turns the classes in the archive that follows into classes.dex
    android_jar: Path
    bundletool: Command = ()  # only if it was asked for, or is the source of `dex`


def run(what: str, *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    log.debug("%s", command)
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    log.debug("%s", done.stdout)
    if done.returncode:
        lines = [line for line in done.stdout.strip().splitlines() if not line.startswith("\t")]  # no Java stack trace
        raise ToolError(f"{Path(command[0]).name} could not {what}:\n" + "\n".join(lines)[:1500])
    return done.stdout


def find_toolchain(progress: Progress = SILENT, aab: bool = False) -> Toolchain:
    """Finds the programs, and fetches any jars that they need. One error names all the programs that are missing."""
    home = os.environ.get("JAVA_HOME")
    jdk = {name: (home and shutil.which(name, path=Path(home, "bin"))) or shutil.which(name) for name in JDK_PROGRAMS}
    sdk = _sdk_folder()
    parts = _sdk_parts(sdk)
    programs = jdk | ({} if parts else {name: shutil.which(name) for name in DEBIAN_PACKAGES})
    found = {name: path for name, path in programs.items() if path}
    if missing := [name for name in programs if name not in found]:
        raise _missing(missing, sdk)

    if home and not shutil.which("javac", path=Path(home, "bin")):
        progress.note(f"JAVA_HOME is {home}, which holds no JDK, so this uses {found['javac']}.")
    if os.environ.get("ANDROID_HOME") and not parts:
        progress.note(f"The Android SDK in {sdk} (ANDROID_HOME) {_sdk_fault(sdk)}, so this uses Debian's tools.")

    java, javac, keytool, jarsigner = (found[name] for name in JDK_PROGRAMS)
    jars = _bundletool_jars(progress) if aab or not parts else []
    with_jars: Command = (java, QUICK_START, "-cp", os.pathsep.join(map(str, jars)))
    if parts:
        tools, android_jar = parts
        origin = f"Android SDK {tools.name}"
        aapt2, zipalign = (shutil.which(name, path=tools) or str(tools / name) for name in ("aapt2", "zipalign"))
        # The jars, because their launchers on Windows are batch files, whose arguments a shell would read.
        signer: Command = (java, "-jar", tools / "lib/apksigner.jar")
        d8: Command = (java, QUICK_START, "-cp", tools / "lib/d8.jar", "com.android.tools.r8.D8")
    else:
        origin = "Debian"
        android_jar = _android_jar(progress)
        aapt2, zipalign = found["aapt2"], found["zipalign"]
        signer = (found["apksigner"],)
        d8 = (*with_jars, _d8_class(jars[0]))
    d8 += ("--release", "--min-api", str(MIN_API_LEVEL), "--lib", android_jar, "--output", ".")
    # bundletool writes its output to the temporary folder first. In its own folder, it then only renames it.
    main = (*with_jars, "-Djava.io.tmpdir=.", "com.android.tools.build.bundletool.BundleToolMain") if jars else ()
    return Toolchain(origin, java, javac, keytool, jarsigner, aapt2, zipalign, signer, d8, android_jar, main)


def _sdk_folder() -> Path:
    """ANDROID_HOME, or where Android Studio puts the SDK."""
    studio = {"darwin": "Library/Android/sdk", "win32": "AppData/Local/Android/Sdk"}.get(sys.platform, "Android/Sdk")
    return Path(os.environ.get("ANDROID_HOME") or Path.home() / studio).absolute()


def _sdk_parts(sdk: Path) -> tuple[Path, Path] | None:
    """Finds the newest build-tools and the oldest platform that will do, since aapt2 can't read a newer platform."""

    def version(folder: Path) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", folder.name.partition("-rc")[0])]

    tools = sorted((jar.parents[1] for jar in sdk.glob("build-tools/[0-9]*/lib/d8.jar")), key=version)
    platforms = sorted((jar.parent for jar in sdk.glob("platforms/android-[0-9]*/android.jar")), key=version)
    platforms = [platform for platform in platforms if version(platform)[0] >= COMPILE_API]
    if not tools or not platforms or version(tools[-1])[0] < version(platforms[0])[0]:
        return None
    return tools[-1], platforms[0] / "android.jar"


def _sdk_fault(sdk: Path) -> str:
    return f"lacks build-tools and a platform of level {COMPILE_API} or later" if sdk.is_dir() else "isn't there"


def _missing(programs: list[str], sdk: Path) -> PlatformError:
    lines = [f"Building the app needs {', '.join(programs)}, which can't be found."]
    packages = list(dict.fromkeys(DEBIAN_PACKAGES.get(name, "default-jdk-headless") for name in programs))
    lines.append(f"On Debian or Ubuntu:  sudo apt install {' '.join(packages)}")
    if set(programs) & set(JDK_PROGRAMS):
        lines.append("Elsewhere, install a JDK, 17 or later, and set JAVA_HOME. Android Studio has one in `jbr`.")
    if set(programs) & set(DEBIAN_PACKAGES):
        lines.append(f"Or use the Android SDK. The one in {sdk} (ANDROID_HOME) {_sdk_fault(sdk)}:")
        lines.append('  sdkmanager "build-tools;36.0.0" "platforms;android-36"')
    return PlatformError("\n".join(lines))


def _bundletool_jars(progress: Progress) -> list[Path]:
    """bundletool's own jar, then those that it needs."""
    if setting := os.environ.get(BUNDLETOOL_SETTING):
        _d8_class(jar := Path(setting).expanduser().absolute())
        return [jar]
    advice = (
        "It comes from Google's Maven repository, so add that to Maven's settings. Or download bundletool-all.jar "
        f"from the releases of google/bundletool on GitHub, and set {BUNDLETOOL_SETTING} to its path."
    )
    return list(cached_jars("bundletool", advice, progress).values())


def cached_jars(name: str, advice: str, progress: Progress) -> dict[str, Path]:
    """The file of each artifact in a table of jars.toml, fetched at its first use."""
    folder = cache_dir("android")
    jars = {
        artifact: folder / f"{artifact.split(':')[1]}-{sha256[:12]}.jar" for artifact, sha256 in _pins(name).items()
    }
    with FileLock(folder / "maven.lock"):
        if not all(jar.exists() for jar in jars.values()):
            with progress.task("fetch tools"), _fetched(name, advice) as files:
                for artifact, file in files.items():
                    with replacing(jars[artifact]) as partial:
                        shutil.copyfile(file, partial)
    return jars


def _d8_class(bundletool: Path) -> str:
    """Finds the dex compiler's class in bundletool's jar. In Maven's jar, its package has a prefix."""
    with suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(bundletool) as archive:
        name = next(name for name in archive.namelist() if name.endswith("com/android/tools/r8/D8.class"))
        return name.removesuffix(".class").replace("/", ".")
    raise BadInputError(f"{bundletool} is not bundletool's jar. Set {BUNDLETOOL_SETTING} to bundletool-all.jar.")


def _android_jar(progress: Progress) -> Path:
    ((artifact, sha256),) = _pins("framework").items()
    android_jar = cache_dir("android") / f"android-{sha256[:12]}.jar"
    advice = "Check the network and Maven's settings, or set ANDROID_HOME."
    with FileLock(android_jar.with_name("maven.lock")):
        if not android_jar.exists():
            with progress.task("fetch API"), _fetched("framework", advice) as files, replacing(android_jar) as partial:
                _keep_api(files[artifact], partial)
    return android_jar


def _pins(name: str) -> dict[str, str]:
    return dict(tomllib.loads(Path(__file__).with_name("jars.toml").read_text("utf-8"))[name])


@contextmanager
def _fetched(name: str, advice: str) -> Iterator[dict[str, Path]]:
    """The file of each artifact in a table of jars.toml, checked against its hash."""
    pins = _pins(name)
    if not (mvn := shutil.which("mvn")):
        raise PlatformError(f"Fetching {name} needs Maven, and `mvn` can't be found. Install Maven.\n{advice}")
    coordinates = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    items = "".join(f"<artifactItem>{coordinates.format(*artifact.split(':'))}</artifactItem>" for artifact in pins)
    plugin = coordinates.format(*MAVEN_PLUGIN.split(":"))
    with tempfile.TemporaryDirectory(prefix="mobilize-") as folder:
        Path(folder, "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{coordinates.format('mobilize', name, 1)}<build><plugins>"
            f"<plugin>{plugin}<configuration><artifactItems>{items}</artifactItems></configuration></plugin>"
            "</plugins></build></project>"
        )
        copy = (f"{MAVEN_PLUGIN}:copy", f"-DoutputDirectory={folder}", "-Dmdep.stripVersion")
        try:
            run(f"fetch {name}", mvn, "--batch-mode", "--quiet", *copy, cwd=Path(folder))
        except ToolError as error:
            raise PlatformError(f"{error}\n{advice}") from error
        files = {artifact: Path(folder, f"{artifact.split(':')[1]}.jar") for artifact in pins}
        if wrong := next((artifact for artifact, file in files.items() if sha256_file(file) != pins[artifact]), None):
            raise PlatformError(f"{wrong} has the wrong SHA-256. Delete it from Maven's repository, and try again.")
        yield files


def _keep_api(framework: Path, android_jar: Path) -> None:
    """Keep only the API. The full jar has so many files that it is a ZIP64, which Debian's aapt2 can't open."""
    with zipfile.ZipFile(framework) as source, zipfile.ZipFile(android_jar, "w") as target:
        for name in source.namelist():
            if re.fullmatch(
                r"(android|com/android/internal|org/json)/.+\.class|resources\.arsc|\w+Manifest\.xml", name
            ):
                target.writestr(name, source.read(name))
