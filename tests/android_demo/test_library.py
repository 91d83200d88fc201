"""What `mobilize library` writes. test_gradle.py builds an app with it."""

import io
import json
import re
import shutil
import zipfile
from xml.etree import ElementTree

import pytest

from mobilize import BadInputError
from mobilize.android_demo import build_library
from mobilize.android_demo.builder import aar, packs
from mobilize.android_demo.builder.jni import ABIS
from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from tests.android_demo.test_apk import snapshot, tool
from tests.release.surface import RELEASES
from tests.support.cli import mobilize
from tests.support.needs import ROOT


@pytest.fixture(scope="module")
def built(debian, tiny_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    other = shutil.copy(RELEASES[1] / "bundles/gpu-fp16.litertlm", folder / "it's 模型 #1.litertlm")
    options = "--packs", tiny_bundle, "--catalog", other, "--catalog", tiny_bundle
    done = mobilize("library", "--out", "my $library", *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert f'maven(url = file("{folder}/my \\$library"))\n    include(":model_1")\n' in done.stdout
    return folder / "my $library"


def test_the_aar_has_all_that_an_app_needs_and_no_permission(built):
    with zipfile.ZipFile(built / aar.file_names()[0]) as archive:
        native = {f"jni/{abi}/lib{name}.so" for abi in ABIS for name in ("litert-lm", "mobilize_jni")}
        assert set(archive.namelist()) == {"AndroidManifest.xml", "R.txt", "classes.jar", "proguard.txt", *native}
        manifest = archive.read("AndroidManifest.xml").decode()
        classes = zipfile.ZipFile(io.BytesIO(archive.read("classes.jar"))).namelist()
    assert "uses-permission" not in manifest
    assert all(text in manifest for text in ('android:minSdkVersion="26"', "libOpenCL.so", "DownloadJob"))
    assert [name for name in classes if not name.startswith("mobilize/android/")] == [
        "META-INF/mobilize-android.kotlin_module"
    ]
    assert {"mobilize/android/Coroutines.class", "mobilize/android/package-info.class"} < set(classes)


def test_the_sources_and_the_pom(built):
    _, sources, pom = (built / name for name in aar.file_names())
    assert {"mobilize/android/Model.java", "mobilize/android/Coroutines.kt"} < set(zipfile.ZipFile(sources).namelist())
    project = ElementTree.parse(pom).getroot()
    named = [":".join(part.text for part in each[-3:]) for each in (project[1:4], *project.findall(".//{*}dependency"))]
    assert named == [aar.coordinates(), *aar.DEPENDENCIES]


def test_the_public_api_names_no_internal_class(built, tmp_path):
    with zipfile.ZipFile(built / aar.file_names()[0]) as archive:
        jar = archive.extract("classes.jar", tmp_path)
    names = [name for name in zipfile.ZipFile(jar).namelist() if re.fullmatch(r"mobilize/android/\w+\.class", name)]
    api = tool("javap", "-public", "-cp", jar, *(name.removesuffix(".class") for name in names))
    assert "Model> load(android.content.Context" in api
    assert ".internal." not in api


def test_every_version_that_is_written_out_is_this_one():
    files = [ROOT / "android_demo/app/build.gradle.kts", *ROOT.glob("docs/*.md")]
    named = [
        each for file in files for each in re.findall(r"mobilize:mobilize-android:[\w.]+", file.read_text("utf-8"))
    ]
    assert named == [aar.coordinates()] * 2


def test_the_catalog_lists_each_bundle_in_the_order_given(built, tiny_bundle):
    first, second = json.loads((built / "catalog.json").read_bytes())["bundles"]
    assert (first["url"], first["backend"]) == ("it%27s%20%E6%A8%A1%E5%9E%8B%20%231.litertlm", "gpu")
    assert (second["sha256"], second["size_bytes"]) == (sha256_file(tiny_bundle), tiny_bundle.stat().st_size)
    assert (second["ram_bytes"], second["runtime"]) == (
        read_bundle(tiny_bundle).manifest.predicted_peak_bytes,
        "0.20.1",
    )


@pytest.fixture
def no_compiling(monkeypatch):
    def assemble(tools, work, repository, progress):
        for name in aar.file_names():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(name)

    monkeypatch.setattr(aar, "assemble", assemble)


def test_the_packs_add_up_and_those_of_a_larger_model_go(tiny_bundle, tmp_path, monkeypatch, no_compiling):
    for count in (3, 2):
        monkeypatch.setattr(packs, "MAX_PART_BYTES", tiny_bundle.stat().st_size // count + 1)
        modules = build_library(tmp_path, packs=tiny_bundle).packs
        assert (sorted((tmp_path / "packs").iterdir()), len(modules)) == (modules, count)
        listing = json.loads((modules[0] / "src/main/assets" / packs.LISTING).read_bytes())
        parts = (module / "src/main/assets" / name for module, name in zip(modules, listing["parts"], strict=True))
        assert b"".join(part.read_bytes() for part in parts) == tiny_bundle.read_bytes()
    before = snapshot(tmp_path / "packs")
    build_library(tmp_path)
    assert snapshot(tmp_path / "packs") == before


def test_a_file_of_the_users_is_never_replaced(tiny_bundle, tmp_path, no_compiling):
    catalog = build_library(tmp_path, catalog=[tiny_bundle]).catalog
    catalog.write_text(catalog.read_text().replace('"cpu"', '"cpu", "threads": 2'))
    before = snapshot(tmp_path)
    with pytest.raises(BadInputError, match="catalog.json is in the way"):
        build_library(tmp_path, catalog=[tiny_bundle])
    assert snapshot(tmp_path) == before


def test_bad_input_is_refused_before_anything_is_written(tiny_bundle, tmp_path, monkeypatch):
    namesake = shutil.copy(RELEASES[1] / "bundles/cpu-int8.litertlm", tmp_path / tiny_bundle.name)
    monkeypatch.setattr(packs, "MAX_BUNDLE_BYTES", 1000)
    for options, message in (
        ({"catalog": [tiny_bundle, namesake]}, "Two different bundles are named"),
        ({"catalog": [__file__]}, "not a LiteRT-LM bundle"),
        ({"packs": tiny_bundle}, "Google Play installs 4 GB at most"),
        ({"out": namesake}, "is not a folder"),
    ):
        with pytest.raises(BadInputError, match=message):
            build_library(**{"out": tmp_path / "out", **options})
    assert not (tmp_path / "out").exists()
