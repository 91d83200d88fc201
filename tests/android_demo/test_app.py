"""The app's Java and JNI code, run. Most cases are JUnit tests under java/; the calculator's are here."""

import os
import re
import shutil
import socket
import subprocess
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mobilize.android_demo import build_app
from mobilize.android_demo.builder import jni, packs
from mobilize.export import export
from tests.android_demo.bundles import SYSTEM, write_bundles
from tests.android_demo.jvm import junit_tests
from tests.android_demo.play import apks_for_a_phone, assets, bundletool
from tests.conftest import SMOL
from tests.support.checkpoints import minicpm5_checkpoint


@pytest.fixture(scope="module")
def calculate(desktop):
    with desktop.shell("mobilize.chat.CalculatorShell") as shell:

        def ask(expression):
            answer = shell(expression=expression)
            return answer.get("value") or answer["error"].replace("IllegalArgumentException", "refused")

        ask.declaration = shell()
        yield ask


@pytest.fixture(scope="module")
def app(desktop, calculate, smol_bundle):
    write_bundles(desktop.bundles, calculate.declaration)
    (desktop.bundles / "smol.litertlm").symlink_to(smol_bundle)
    yield desktop
    if screenshots := os.environ.get("MOBILIZE_SCREENSHOTS"):
        Path(screenshots).mkdir(parents=True, exist_ok=True)
        for picture in desktop.folder.glob("*Test/*.png"):
            shutil.copy(picture, screenshots)


@pytest.mark.parametrize("test", junit_tests("ChatTest", "LoadTest", "PacksTest", "DownloadTest", "CatalogTest"))
def test_the_library(app, test):
    app.check(test)


@pytest.mark.parametrize("test", junit_tests("GpuTest"))
def test_the_gpu(app, vulkan, test):
    app.check(test, vulkan)


@pytest.mark.parametrize("test", junit_tests("ControllerTest", "ActivityTest"))
def test_the_app(app, test):
    app.check(test)


@pytest.mark.parametrize("test", junit_tests("OldestAndroidTest"))
def test_android_8(app, test):
    app.check(test, classes=lambda: app.assemble("embedded", embed=True) / "classes")


@pytest.mark.slow
@pytest.mark.parametrize("test", junit_tests("RealGuessingTest"))
def test_a_real_model_that_guesses(app, test):
    for draft in ("none", "lookup"):
        export(SMOL, output=app.bundles / f"smol {draft}.litertlm", draft=draft, verify=False)
    app.check(test)


def from_play(desktop, debian, bundle, name, **options):
    """Build an app bundle and install it as Google Play would. Returns what `Desktop.check` needs, and the parts."""
    folder = desktop.folder / name
    built = build_app(bundle, folder, aab=True, **options)
    bundletool("validate", f"--bundle={built.apk}", cwd=folder)
    apks = apks_for_a_phone(built.apk, debian / "debug.keystore", folder)
    built.apk.unlink()
    classes = desktop.installed(apks / "splits/base-master.apk", f"{name}-classes")
    return {"PACKS": str(apks / "asset-slices")}, lambda: classes, [entry.file_size for _, entry in assets(apks)]


@pytest.fixture(scope="module")
def bot_from_play(app, debian):
    bundle = app.bundles / "hot puppet.litertlm"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    urls = {"report_url": f"https://127.0.0.1:{port}/report", "privacy_url": "https://example.com/p?a=1&b=%20"}
    with mock.patch.object(packs, "MAX_PART_BYTES", bundle.stat().st_size // 3 + 1):
        env, classes, parts = from_play(app, debian, bundle, "play", system=SYSTEM, tools="none", greedy=True, **urls)
    assert len(parts) == 3
    return env | {"REPORT_PORT": str(port)}, classes


@pytest.mark.parametrize("test", junit_tests("PlayTest"))
def test_from_google_play(app, bot_from_play, test):
    app.check(test, *bot_from_play)


@pytest.mark.slow
@pytest.mark.parametrize("test", junit_tests("FullSizeTest"))
def test_the_2b_shape_from_google_play(desktop, debian, tmp_path, test):
    bundle = export(minicpm5_checkpoint(tmp_path / "2B", "2B"), output=tmp_path, verify=False).path
    shutil.rmtree(tmp_path / "2B")
    env, classes, parts = from_play(desktop, debian, bundle, "2b")
    assert sum(parts) == bundle.stat().st_size > 2**31
    assert len(parts) == 2
    desktop.check(test, env | {"JAVA_TOOL_OPTIONS": "-Xmx8g"}, classes)  # Robolectric reads an asset whole


def test_the_app_uses_only_the_librarys_public_package():
    sources = list(jni.APP.rglob("*.java"))
    assert any("import mobilize.android.Model;" in source.read_text("utf-8") for source in sources)
    assert [source.name for source in sources if "android.internal" in source.read_text("utf-8")] == []


def test_only_the_guarded_class_needs_more_than_android_8(desktop, tools):
    """Against the public API of level 26, so a hidden API or one of the desktop JDK's fails too."""
    checker = desktop.java("mobilize.support.ApiCheck")
    report = subprocess.run(
        [*checker, *tools.glob("other/*.signature"), desktop.classes], capture_output=True, text=True
    )
    assert report.returncode == 0, report.stderr
    assert set(re.findall(r"(\w+)(?:\$\w+)?\.(?:class|java)\b", report.stdout)) == {"EdgeToEdge"}, report.stdout


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2 + 3 * 4 - 6 / 3", "12"),
        ("8 / 4 / 2 - 1 - 1", "-1"),
        ("-2^2", "-4"),
        ("2**3**2", "512"),
        ("2 ^ -2", "0.25"),
        ("1/3", "0.333333333333"),
        ("1/3*3", "1"),
        ("1/3*3 - 1", "0"),
        ("0 + 1e-200", "1E-200"),
        ("2^64", "18446744073709551616"),
        ("123456789012345.678 + 0", "123456789012345.68"),
        ("10^100 / 3", "3.33333333333E+99"),
        ("\n sqrt( 2 ) × sqrt(2) ÷ 4 − .5e0 ", "0"),
        ("sqrt(144)", "12"),
        (12, "12"),
        ("0^0 + 0e-9999", "1"),
        ("(" * 32 + "1" + ")" * 32, "1"),
        ("(" * 33 + "1" + ")" * 33, "refused: the expression is nested more than 32 deep"),
        ("-" * 499 + "1", "refused: the expression is nested more than 32 deep"),
        ("1+" * 250 + "1", "refused: the expression is longer than 500 characters"),
        ("1 / (2 - 2)", "refused: division by zero"),
        ("0 ^ -1", "refused: division by zero"),
        ("sqrt(-1)", "refused: a negative number has no real root"),
        ("9^9^9", "refused: a number is beyond 1e300 or 1e-300"),
        ("1e300^100000", "refused: a number is beyond 1e300 or 1e-300"),
        ("1e-9999 + 1", "refused: a number is beyond 1e300 or 1e-300"),
        ("15% * 80", 'refused: expected one of + - * / ^ before "% * 80"'),
        ("1,000", 'refused: expected one of + - * / ^ before ",000"'),
        ("(1", "refused: expected ) at the end"),
        ("", "refused: expected a number at the end"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_calculator(calculate, expression, result):
    assert calculate(expression) == result


def terms(inner):
    """Text with only the parentheses that were drawn, which is Python's too once its numbers are fractions."""
    return st.one_of(
        st.tuples(inner, st.sampled_from([" + ", "-", "*", " / "]), inner).map("".join),
        inner.map("({})".format),
        inner.map("-{}".format),
        st.builds("(({})**{})".format, inner, st.integers(-2, 3)),
    )


@settings(max_examples=400)
@given(st.recursive(st.decimals(0, 999, places=2).map(str), terms, max_leaves=8))
def test_the_calculator_agrees_with_exact_fractions(calculate, text):
    try:
        exact = eval(re.sub(r"\d+\.\d+", r"F('\g<0>')", text), {"F": Fraction})
    except ZeroDivisionError:
        assume(False)
    assert abs(Fraction(Decimal(calculate(text))) - exact) <= abs(exact) / 10**11 + Fraction(1, 10**40)


@settings(max_examples=600)
@given(st.lists(st.sampled_from([*"0199.e+-*/^() ,x😊", "sqrt(", "**", "1e300", "0.5"]), max_size=14).map("".join))
def test_the_calculator_answers_or_refuses_any_text(calculate, text):
    assert re.fullmatch(r"-?[\d.]+(E[+-]\d+)?|refused: .+", calculate(text))
