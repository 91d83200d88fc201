"""`mobilize app --aab`, read back with bundletool. test_app.py runs the app from such a build."""

import json
import re
import shutil
import zipfile
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mobilize import BadInputError, PlatformError
from mobilize.android_demo import build_app
from mobilize.android_demo.builder import aab, packs, signing, toolchain
from mobilize.android_demo.builder.toolchain import find_toolchain
from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from mobilize.device.runner.library import SHA256, android_library
from mobilize.export import export
from tests.android_demo.conftest import PASSWORDS
from tests.android_demo.play import apks_for_a_phone, assets, bundletool
from tests.android_demo.test_apk import PAGE, data_offset, lay_out_sdk, only, tool
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize
from tests.support.notes import Notes

PLAY_PACK_BYTES, PLAY_APP_BYTES = 1_500_000_000, 4_000_000_000


@pytest.fixture(scope="module")
def built(debian, tiny_bundle, keystore, tmp_path_factory):
    """A release, by a user whose JDK speaks German."""
    out = tmp_path_factory.mktemp("play") / "out"
    options = ["--package", "org.bakery.chat", "--version-code", 7, "--abi", "arm64-v8a", "--abi", "x86_64"]
    options += ["--keystore", keystore, "--key-alias", "release"]
    options += ["--report-url", "https://example.com/report", "--privacy-url", "https://example.com/privacy"]
    env = PASSWORDS | {"JAVA_TOOL_OPTIONS": "-Duser.language=de"}
    done = mobilize("app", tiny_bundle, "--aab", "--out", out, *options, env=env)
    assert done.returncode == 0, done.stderr
    assert "with the bundle in 1 pack), signed" in done.stdout.replace("\n", "")
    assert "Google Play" not in done.stderr
    return out / "org.bakery.chat.aab"


def test_the_folder_has_the_app_bundle_and_no_copy_of_the_model(built, tiny_bundle):
    assert {file.name for file in built.parent.iterdir()} == {built.name, "README.txt", "manifest.json"}
    manifest = json.loads((built.parent / "manifest.json").read_text())
    assert (manifest["app"]["sha256"], manifest["app"]["version_code"]) == (sha256_file(built), 7)
    assert manifest["bundle"]["packs"] == [{"name": "model_1", "size_bytes": tiny_bundle.stat().st_size}]
    assert "--version-code 8" in (built.parent / "README.txt").read_text()


def test_bundletool_accepts_it_with_an_ai_pack(built, tmp_path):
    assert "Asset pack: model_1" in bundletool("validate", f"--bundle={built}", cwd=tmp_path)
    pack = bundletool("dump", "manifest", f"--bundle={built}", "--module=model_1", cwd=tmp_path)
    assert re.search(r'(?s)dist:type="ai-pack".*<dist:install-time/>', pack)


def test_it_is_signed_with_the_key_that_the_manifest_names(built):
    report = tool("jarsigner", "-verify", "-verbose", built)
    assert "jar verified" in report
    assert "unsigned entries" not in report
    stated = json.loads((built.parent / "manifest.json").read_text())["app"]["certificate_sha256"]
    certificate = tool("keytool", "-printcert", "-jarfile", built)
    assert "CN=release" in certificate
    assert stated.upper() in certificate.replace(":", "")


def test_an_arm64_phone_gets_its_libraries_aligned_and_the_model_uncompressed(built, debian, tiny_bundle, tmp_path):
    apks = apks_for_a_phone(built, signing.debug_key(find_toolchain()).store, tmp_path)
    assert {file.name for file in apks.glob("splits/*")} == {"base-master.apk", "base-arm64_v8a.apk"}
    badging = tool("aapt2", "dump", "badging", apks / "splits/base-master.apk")
    assert "name='org.bakery.chat' versionCode='7'" in badging
    assert "targetSdkVersion:'36'" in badging
    assert re.findall("uses-permission: name='(.*)'", badging) == ["android.permission.INTERNET"]
    with zipfile.ZipFile(split := apks / "splits/base-arm64_v8a.apk") as archive:
        libraries = [entry for entry in archive.infolist() if entry.filename.endswith(".so")]
    content = split.read_bytes()
    assert [(entry.compress_type, data_offset(content, entry) % PAGE) for entry in libraries] == [(0, 0)] * 2
    parts = [(entry.compress_type, archive.read(entry)) for archive, entry in assets(apks)]
    assert parts == [(zipfile.ZIP_STORED, tiny_bundle.read_bytes())]


@given(st.integers(1, packs.MAX_BUNDLE_BYTES))
@example(packs.MAX_PART_BYTES)
@example(packs.MAX_PART_BYTES + 1)
@example(packs.MAX_BUNDLE_BYTES)
def test_the_parts_cover_the_bundle_and_each_fits_a_pack(size):
    parts = list(packs.parts(size).values())
    assert (parts[0].start, parts[-1].stop) == (0, size)
    assert all(before.stop == after.start for before, after in pairwise(parts))
    assert all(0 < len(part) * 1.001 < PLAY_PACK_BYTES for part in parts)  # deflating can add 0.03%
    assert size > (len(parts) - 1) * packs.MAX_PART_BYTES


def test_the_largest_bundle_leaves_room_for_the_app():
    largest_library = max(android_library(abi).stat().st_size for abi in SHA256)
    assert packs.MAX_BUNDLE_BYTES * 1.0004 + largest_library + 1_000_000 < PLAY_APP_BYTES


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def recipes(request, tmp_path_factory):
    """One model in each recipe. It is wide enough for its weights to outweigh its graph."""
    folder = tmp_path_factory.mktemp("recipes")
    shape = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 8192, "tie_word_embeddings": request.param}
    model, options = tiny_checkpoint(folder / "model", **shape), {"ctx": 256, "verify": False, "calibrate": False}
    paths = {name: folder / f"{name}.litertlm" for name in ("fp16", "int8", "int4")}
    return {name: read_bundle(export(model, output=path, quant=name, **options).path) for name, path in paths.items()}


def test_the_sizes_in_the_advice_are_those_that_export_gives(recipes):
    for source in recipes.values():
        estimates = packs.estimate_sizes(source)
        assert estimates == pytest.approx({name: recipes[name].size for name in ("int8", "int4")}, rel=0.04)


def test_a_bundle_past_the_limit_is_refused_with_the_recipe_that_fits(recipes, tmp_path, monkeypatch):
    for limit, advice in (
        (recipes["fp16"].size - 1, "--quant int8, which takes about 1.* MB"),
        (recipes["int4"].size * 1.1, r"--quant int4, .* --quant int4-mix --max-size [\d.]+MB"),
        (recipes["int4"].size * 0.9, "No recipe would fit"),
    ):
        monkeypatch.setattr(packs, "MAX_BUNDLE_BYTES", limit)
        with pytest.raises(BadInputError, match=f"Google Play installs 4 GB at most.*\n.*{advice}"):
            build_app(recipes["fp16"].path, tmp_path / "out", aab=True)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def no_compiling(monkeypatch):
    def assemble(app, tools, runtimes, work, progress):
        with zipfile.ZipFile(work / "app.aab", "w") as archive:
            archive.writestr("BundleConfig.pb", "")
        return work / "app.aab"

    monkeypatch.setattr(aab, "assemble", assemble)


def test_the_defaults_build_and_say_why_play_would_refuse_them(tiny_bundle, tmp_path, no_compiling):
    build_app(tiny_bundle, tmp_path, aab=True, progress=(notes := Notes()))
    key, package, report, privacy = (note for note in notes if "ANDROID_HOME" not in note)
    assert "--keystore" in key
    assert "--package" in package
    assert re.match("Google Play requires .* --report-url", report)
    assert re.match("Google Play requires .* --privacy-url", privacy)


@pytest.mark.parametrize(
    ("alias", "wrong", "reason"),
    [
        ("release", signing.STORE_PASSWORD, "password was incorrect"),
        ("release", signing.KEY_PASSWORD, "key"),
        (None, "", "multiple key entries"),
        ("x", "", "<x> does not exist"),
    ],
)
def test_a_key_that_cannot_sign_is_bad_input(
    keystore, tiny_bundle, tmp_path, no_compiling, monkeypatch, alias, wrong, reason
):
    for name, value in PASSWORDS.items():
        monkeypatch.setenv(name, "wrong one" if name == wrong else value)
    with pytest.raises(BadInputError, match=f"Can't sign with .*my keys.jks: .*{reason}"):
        build_app(tiny_bundle, tmp_path / "out", aab=True, keystore=keystore, key_alias=alias)
    assert not list(tmp_path.iterdir())


def test_without_maven_an_sdk_builds_an_apk_and_takes_bundletool_from_a_file(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("ANDROID_HOME", str(lay_out_sdk(tmp_path / "sdk", tools)))
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", only(tmp_path, *toolchain.JDK_PROGRAMS))
    assert find_toolchain().bundletool == ()
    with pytest.raises(PlatformError, match="(?s)needs Maven.*MOBILIZE_BUNDLETOOL"):
        find_toolchain(aab=True)
    monkeypatch.setenv("MOBILIZE_BUNDLETOOL", __file__)
    with pytest.raises(BadInputError, match="is not bundletool's jar"):
        find_toolchain(aab=True)
    own = shutil.copy(next(tools.glob("cache/android/bundletool-*.jar")), tmp_path)
    monkeypatch.setenv("MOBILIZE_BUNDLETOOL", own)
    assert own in find_toolchain(aab=True).bundletool
