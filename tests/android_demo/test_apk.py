"""What `mobilize app` writes, read back with Android's own tools."""

import json
import os
import re
import shutil
import struct
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.android_demo import build_app
from mobilize.android_demo.builder import apk, delivery, jni, shared, signing, toolchain
from mobilize.android_demo.builder.toolchain import find_toolchain, run
from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from mobilize.device.runner.library import SHA256
from mobilize.device.targets.phone import MIN_API_LEVEL, MODELS
from tests.android_demo.conftest import PASSWORDS
from tests.device.conftest import wheel  # noqa: F401
from tests.rig.phones import wait_until
from tests.support.cli import mobilize
from tests.support.needs import ROOT
from tests.support.notes import Notes

NAME = """@Bob's  "<聊天>" & 100%s \\n $(id) 😊?"""
FILE_NAME = "it's a <模型> & $HOME 50%.litertlm"
PAGE = 16384


def tool(*command, **options):
    return run("run", *command, **options)


@pytest.fixture(scope="module")
def from_debian(debian, tiny_bundle, wheel, tmp_path_factory):  # noqa: F811
    """The defaults, from a wheel, away from the checkout, and with no compiler."""
    folder = tmp_path_factory.mktemp("debian")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    (folder / "site/ziglang.py").write_text("raise SystemExit('a user has no compiler')")
    env = {"PYTHONPATH": str(folder / "site")}
    where = tool(sys.executable, "-c", "import mobilize.android_demo as it; print(it.__file__)", cwd=folder, env=env)
    assert where.startswith(str(folder))
    done = mobilize("app", tiny_bundle, "--out", "for tester", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("for tester/mobilize.chat.apk (")
    return folder / "for tester"


def lay_out_sdk(sdk, tools, versions=("34.0.0",), levels=(33,)):
    """The SDK's layout and its real d8. The other programs in it are Debian's builds."""
    for version in versions:
        folder = sdk / "build-tools" / version
        (folder / "lib").mkdir(parents=True)
        (folder / "lib/d8.jar").symlink_to(next(tools.glob("other/r8-*.jar")))
        for name in ("aapt2", "zipalign"):
            (folder / name).symlink_to(tools / "bin" / name)
        with zipfile.ZipFile(folder / "lib/apksigner.jar", "w") as jar:
            parts = "\n  ".join(f"{name}.part" for name in ("apksigner", "apksig"))
            jar.writestr(
                "META-INF/MANIFEST.MF", f"Main-Class: com.android.apksigner.ApkSignerTool\nClass-Path: {parts}\n"
            )
        for name in ("apksigner", "apksig"):
            shutil.copy(tools / f"debian/usr/share/java/{name}.jar", folder / f"lib/{name}.part")
    for level in levels:
        (sdk / f"platforms/android-{level}").mkdir(parents=True)
        (sdk / f"platforms/android-{level}/android.jar").symlink_to(next(tools.glob("cache/android/android-*.jar")))
    return sdk


def only(folder, *programs):
    """A PATH that has only these programs."""
    (folder / "path").mkdir()
    for program in programs:
        (folder / "path" / program).symlink_to(shutil.which(program))
    return str(folder / "path")


@contextmanager
def typing_password(password):
    """A terminal at which the password is typed, once what is typed there is no longer shown."""
    import termios  # Windows has none

    def type_it():
        wait_until(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO, "the question")
        os.write(keyboard, f"{password}\n".encode())

    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard), os.fdopen(terminal), ThreadPoolExecutor(1) as typist:
        typed = typist.submit(type_it)
        yield terminal
        typed.result()


@pytest.fixture(scope="module")
def from_sdk(debian, tools, tiny_bundle, keystore, tmp_path_factory):
    """Every option, with awkward text, and none of Debian's tools on PATH."""
    folder, before = tmp_path_factory.mktemp("sdk"), keystore.read_bytes()
    env = {"ANDROID_HOME": str(lay_out_sdk(folder / "Android Sdk", tools)), **PASSWORDS}
    env["PATH"] = only(folder, *toolchain.JDK_PROGRAMS, "dirname", "readlink")
    options = ["--embed", "--name", NAME, "--package", "com.example.My_chat", "--abi", "x86_64", "--abi", "arm64-v8a"]
    options += ["--keystore", keystore, "--key-alias", "release", "--json", "--verbose"]
    options += ["--greedy", "--repetition-penalty", "1.1"]
    arguments = ["app", shutil.copy(tiny_bundle, folder / FILE_NAME), "--out", folder / "out", *options]
    with typing_password(env.pop(signing.STORE_PASSWORD)) as terminal:
        done = mobilize(*arguments, env=env, stdin=terminal, start_new_session=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["app"] == manifest_of(folder / "out")["app"]
    bot = {"system": None, "tools": "calculator", "greedy": True, "repetition_penalty": 1.1}
    assert manifest_of(folder / "out")["bot"] == bot
    assert "--ks-pass" in done.stderr  # --verbose shows every command line
    assert not any(password in done.stderr + done.stdout for password in PASSWORDS.values())
    assert keystore.read_bytes() == before
    return folder / "out"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.fixture(scope="module", params=["from_debian", "from_sdk"])
def built(request):
    return next(request.getfixturevalue(request.param).glob("*.apk"))


def test_the_folder_has_what_a_tester_needs(from_debian, tiny_bundle):
    names = {"mobilize.chat.apk", "tiny.litertlm", "README.txt"}
    assert {file.name for file in from_debian.iterdir()} == names | {"manifest.json"}
    manifest = manifest_of(from_debian)
    assert manifest["written"] == {name: sha256_file(from_debian / name) for name in names}
    assert (manifest["schema"], manifest["app"]["tools"], manifest["app"]["abis"]) == (1, "Debian", ["arm64-v8a"])
    assert manifest["bundle"]["sha256"] == sha256_file(tiny_bundle) == manifest["written"]["tiny.litertlm"]
    assert manifest["bundle"]["manifest"] == read_bundle(tiny_bundle).manifest.model_dump(mode="json")
    assert re.search("(?s)Copy tiny.litertlm to the phone.*earlier version", (from_debian / "README.txt").read_text())


def test_the_options_make_it_the_users_own(from_sdk, tiny_bundle):
    file = from_sdk / "com.example.My_chat.apk"
    assert {each.name for each in from_sdk.iterdir()} == {file.name, "README.txt", "manifest.json"}
    assert manifest_of(from_sdk)["app"]["tools"] == "Android SDK 34.0.0"
    assert "DN: CN=release" in tool("apksigner", "verify", "--print-certs", file)
    assert "package: name='com.example.My_chat'" in tool("aapt2", "dump", "badging", file)
    with zipfile.ZipFile(file) as archive:
        assert archive.read("assets/model.litertlm") == tiny_bundle.read_bytes()
        table = archive.read("resources.arsc")
    # aapt2 writes a character beyond 16 bits as two surrogates.
    pair = "".join(map(chr, struct.unpack("<2H", "😊".encode("utf-16-le"))))
    for text in (NAME.replace("😊", pair), FILE_NAME, MODELS):
        assert text.encode(errors="surrogatepass") + b"\0" in table


def test_the_signature_holds_and_notices_a_changed_byte(built, tmp_path):
    report = tool("apksigner", "verify", "--verbose", "--print-certs", built)
    assert "(APK Signature Scheme v2): true" in report
    assert f"SHA-256 digest: {manifest_of(built.parent)['app']['certificate_sha256']}" in report
    content = bytearray(built.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "changed.apk").write_bytes(content)
    with pytest.raises(PlatformError, match="DOES NOT VERIFY"):
        tool("apksigner", "verify", tmp_path / "changed.apk")


def data_offset(content, entry):
    return entry.header_offset + 30 + sum(struct.unpack_from("<2H", content, entry.header_offset + 26))


def test_the_libraries_can_be_mapped_from_the_apk_on_16_kb_pages(built, tmp_path):
    content = built.read_bytes()
    with zipfile.ZipFile(built) as archive:
        mapped = [each for each in archive.infolist() if each.filename.endswith((".so", ".arsc", ".litertlm"))]
        abis = manifest_of(built.parent)["app"]["abis"]
        archive.extractall(tmp_path)
    libraries = {f"lib/{abi}/lib{name}.so" for abi in abis for name in ("mobilize_jni", "litert-lm")}
    assert {entry.filename for entry in mapped} - {"assets/model.litertlm"} == libraries | {"resources.arsc"}
    for entry in mapped:
        start = data_offset(content, entry)
        assert (entry.compress_type, start % (PAGE if entry.filename in libraries else 4)) == (zipfile.ZIP_STORED, 0)
    for name in libraries:
        segments = tool("readelf", "-hlW", tmp_path / name)
        assert ("AArch64" if "arm64" in name else "X86-64") in segments
        assert min(int(align, 16) for align in re.findall(r"^ +LOAD .* (\w+)$", segments, re.MULTILINE)) >= PAGE
    assert all(sha256_file(tmp_path / f"lib/{abi}/liblitert-lm.so") == SHA256[abi] for abi in abis)


def test_the_manifest(built):
    badging = tool("aapt2", "dump", "badging", built)
    assert "sdkVersion:'26'\ntargetSdkVersion:'36'" in badging
    assert "launchable-activity: name='mobilize.chat.ChatActivity'" in badging
    tree = tool("aapt2", "dump", "xmltree", "--file", "AndroidManifest.xml", built)
    assert "uses-permission" not in tree
    assert "debuggable" not in tree
    # No other app can start the benchmark: only the chat is exported, and the dex has only the main sources.
    assert re.findall(r"E: (activity|activity-alias|service|receiver|provider) ", tree) == ["activity", "service"]
    assert re.findall(r"exported\S*=(\w+)", tree) == ["true", "false"]
    assert not re.search("TEST_LOOP|benchmark", tree + str(zipfile.ZipFile(built).namelist()))
    assert re.search(r"extractNativeLibs\S*=false", tree)
    optional = re.findall(r'E: uses-native-library.*\n.*name\S*="(\S+?)".*\n.*required\S*=false', tree)
    assert {"libOpenCL.so", "libvndksupport.so"} <= set(optional)


def test_the_dex_is_whole_and_every_native_method_has_its_symbol(built, tmp_path):
    with zipfile.ZipFile(built) as archive:
        archive.extractall(tmp_path)
    dump = tool("dexdump", "-d", tmp_path / "classes.dex")  # which verifies it first
    assert "DEX version '038'" in dump  # that of Android 8
    assert "invoke-custom" not in dump  # a lambda that was not made into a class, which Android can't run
    classes = set(re.findall(r"Class descriptor +: 'L(\S+);'", dump))
    roots = apk.SOURCES / "java", jni.LIBRARY / "main/java"
    sources = {file.relative_to(root).with_suffix("").as_posix() for root in roots for file in root.rglob("*.java")}
    outer = {re.split(r"-IA$|-?\$", name)[0] for name in classes}  # D8 adds classes such as Name-IA
    assert outer == sources | {"mobilize/chat/R", shared.PATH.removesuffix(".java")}

    natives = re.findall(r"\(in L(\S+);\)\n +name +: '(\w+)'\n.*\n +access .*NATIVE", dump)
    wanted = {f"Java_{owner.replace('/', '_')}_{name}" for owner, name in natives}
    assert len(wanted) == 12

    def symbols(library, defined):
        lines = re.findall(
            r"^ +\d+: .* (?:GLOBAL|WEAK) +\w+ +(\w+) (\w+)", tool("readelf", "--dyn-syms", "-W", library), re.M
        )
        return {name for section, name in lines if (section != "UND") == defined}

    for folder in (tmp_path / "lib").iterdir():
        assert symbols(folder / "libmobilize_jni.so", True) == wanted | {"JNI_OnLoad"}
        from_libc = symbols(folder / "libmobilize_jni.so", False) - symbols(folder / "liblitert-lm.so", True)
        assert from_libc == {"pthread_key_create", "pthread_setspecific"}
        assert re.findall(r"NEEDED.*\[(.+)\]", tool("readelf", "-d", folder / "libmobilize_jni.so")) == [
            "liblitert-lm.so",
            "libc.so",
        ]


def test_the_jni_layer_compiles_with_a_real_jni_header():
    include = Path(shutil.which("javac")).resolve().parents[1] / "include"
    folders = (f"-I{folder}" for folder in (include, include / "linux", jni.HEADER.parent))
    assert not tool("cc", "-fsyntax-only", "-Wall", "-Werror", *folders, jni.JNI_SOURCE)


def test_gradle_and_the_sources_state_what_the_builder_does():
    gradle = (ROOT / "android_demo/app/build.gradle.kts").read_text()
    for line in (
        f"minSdk = {MIN_API_LEVEL}",
        f"targetSdk = {apk.TARGET_API_LEVEL}",
        f'namespace = "{apk.JAVA_PACKAGE}"',
    ):
        assert line in gradle
    values = (apk.SOURCES / "res/values/app.xml").read_text()
    assert f">{MODELS}<" in values
    assert f">{apk.DEFAULT_NAME}<" in values
    assert set(jni.ABIS) == set(SHA256)


def test_building_again_replaces_only_its_own_files_and_keeps_the_key(from_debian, tiny_bundle, tmp_path):
    out = Path(shutil.copytree(from_debian, tmp_path / "out"))
    (out / "notes.txt").write_text("mine")
    (tmp_path / "tiny.litertlm").write_bytes(tiny_bundle.read_bytes() + b"newer")
    again = build_app(tmp_path / "tiny.litertlm", out, name="Second")
    assert again.bundle.read_bytes().endswith(b"newer")
    assert "application-label:'Second'" in tool("aapt2", "dump", "badging", again.apk)
    assert again.manifest["app"]["certificate_sha256"] == manifest_of(from_debian)["app"]["certificate_sha256"]
    assert {file.name for file in out.iterdir()} == {file.name for file in from_debian.iterdir()} | {"notes.txt"}


def snapshot(folder):
    return {file: file.is_file() and sha256_file(file) for file in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", '{"name": "my web app"}', "in the way"),
        ("manifest.json", "[" * 100_000, "in the way"),
        ("manifest.json", '{"schema": 2, "app": {"id": 1}}', "newer mobilize"),
        ("README.txt", "my notes", "in the way"),
        ("tiny.litertlm", "another model", "in the way"),
        ("mobilize.chat.apk", "signed for the store", "in the way"),
    ],
    ids=lambda value: value[:14],
)
def test_a_file_that_it_did_not_write_is_never_replaced(from_debian, tiny_bundle, tmp_path, name, content, message):
    out = Path(shutil.copytree(from_debian, tmp_path / "out"))
    (out / name).write_text(content)
    before = snapshot(out)
    with pytest.raises(BadInputError, match=f"{name} .*{message}"):
        build_app(tiny_bundle, out)
    assert snapshot(out) == before


@pytest.fixture
def no_compiling(from_debian, monkeypatch):
    """For tests of what comes after the build: an APK that was built before."""
    monkeypatch.setattr(apk, "assemble", lambda *given: Path(shutil.copy(from_debian / "mobilize.chat.apk", given[3])))


def test_a_bundle_that_the_user_keeps_in_the_folder_stays_theirs(tiny_bundle, tmp_path, no_compiling):
    own = Path(shutil.copy(tiny_bundle, tmp_path))
    assert build_app(own, tmp_path).bundle == own
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / own.name).write_bytes(own.read_bytes() + b"newer")
    with pytest.raises(BadInputError, match="in the way"):
        build_app(tmp_path / "other" / own.name, tmp_path)
    assert own.read_bytes() == tiny_bundle.read_bytes()


@pytest.mark.parametrize(
    ("alias", "password", "reason"),
    [("release", "wrong one", "password was incorrect"), (None, None, "multiple key entries"), ("x", None, '"x"')],
)
def test_a_key_that_cannot_sign_is_bad_input(
    keystore, from_debian, tiny_bundle, tmp_path, no_compiling, monkeypatch, alias, password, reason
):
    for name, value in PASSWORDS.items():
        monkeypatch.setenv(name, value)
    out = Path(shutil.copytree(from_debian, tmp_path / "out"))
    before = snapshot(out)
    with pytest.raises(BadInputError, match=f"Can't sign with .*my keys.jks: .*{reason}"):
        build_app(tiny_bundle, out, keystore=keystore, key_alias=alias, password=password)
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "can't name an app") for name in ("", "  ", "a\nb", "x" * 51, "\udcff")),
        *(({"package": name}, "not a package name") for name in ("chat", "a.1b", "a.b; id", "a.b\n", "a.é", "a." * 80)),
        ({"abis": ["armeabi-v7a"]}, "Choose arm64-v8a or x86_64"),
        ({"keystore": "absent.jks"}, "no keystore at absent.jks.*\n.* -keystore absent.jks "),
        ({"keystore": __file__}, "MOBILIZE_KEYSTORE_PASSWORD"),
        ({"key_alias": "release"}, "Add --keystore"),
        ({"device": "R5CT1"}, "Add --install"),
        ({"device": "local", "install": True}, "can't be installed on this computer"),
        ({"aab": True, "embed": True}, "leave --embed out"),
        ({"aab": True, "install": True}, "can't install an app bundle"),
        *(({"version_code": code}, "Give 1 to 2100000000") for code in (0, 2**31)),
        *(({"system": text}, "--system takes a text") for text in (" ", "a\0b", "x" * 100_001)),
        ({"system": "caf\udce9"}, "not valid UTF-8"),
        *(
            ({"report_url": url}, "--report-url is .* https://")
            for url in ("http://a.b/", "a.b", "https://", "https://a/ b")
        ),
        ({"privacy_url": "https://a.b/" + "c" * 2000}, "--privacy-url is"),
        ({"tools": "search"}, "Give --tools calculator or none"),
        ({"embed": True}, "--embed takes 1.0 kB at most"),
        ({"out": __file__}, "is not a folder"),
        ({"bundle": __file__}, "not a LiteRT-LM bundle"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_refused_before_anything_is_written(tiny_bundle, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(delivery, "MAX_EMBEDDED_BYTES", 1000)
    with pytest.raises(BadInputError, match=message):
        build_app(**{"bundle": tiny_bundle, "out": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())


def test_every_missing_tool_is_named_at_once(tiny_bundle, tmp_path):
    done = mobilize("app", tiny_bundle, cwd=tmp_path, env={"PATH": only(tmp_path, "java", "zipalign"), "JAVA_HOME": ""})
    assert done.returncode == 3
    assert "needs javac, keytool, jarsigner, aapt2, apksigner, mvn, which" in done.stderr
    assert "sudo apt install default-jdk-headless aapt apksigner maven\n" in done.stderr
    assert "no-sdk (ANDROID_HOME) isn't there" in done.stderr
    assert not (tmp_path / "app").exists()


@pytest.mark.parametrize(
    ("versions", "levels", "chosen"),
    [
        (["9.0.0", "35.0.1", "34.0.0"], [30, 36, "34-ext8"], ("Android SDK 35.0.1", "android-34-ext8")),
        (["36.0.0"], ["36.1"], ("Android SDK 36.0.0", "android-36.1")),
        (["34.0.0"], [30], None),
        (["33.0.2"], [35], None),
        ([], [], None),  # only platform-tools, for adb
    ],
)
def test_an_sdk_is_used_if_it_can_build_the_app(tools, tmp_path, monkeypatch, versions, levels, chosen):
    monkeypatch.setenv("ANDROID_HOME", str(lay_out_sdk(tmp_path, tools, versions, levels)))
    found = find_toolchain(notes := Notes())
    assert any("(ANDROID_HOME) " in note for note in notes) == (chosen is None)
    assert (found.origin, found.android_jar.parent.name) == (chosen or ("Debian", "android"))


def test_a_jar_with_the_wrong_hash_is_not_kept(tmp_path, monkeypatch):
    (tmp_path / "mvn").write_text('#!/bin/sh\necho "not it" > bundletool.jar\n')
    (tmp_path / "mvn").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(PlatformError, match="bundletool:1.18.1 has the wrong SHA-256"):
        find_toolchain()
    assert not list((tmp_path / "cache").rglob("*.jar"))
