"""The library in a user's own Gradle project, with the Kotlin samples of the docs and the model card."""

import re
import shutil
import zipfile

import pytest

from mobilize.android_demo import build_library
from mobilize.android_demo.builder import signing
from mobilize.android_demo.builder.toolchain import find_toolchain
from mobilize.device import model_card
from tests.android_demo.gradle import Gradle
from tests.android_demo.jvm import point_at
from tests.android_demo.play import apks_for_a_phone
from tests.android_demo.test_apk import tool
from tests.support.needs import ROOT

pytestmark = pytest.mark.slow

FILES = {
    "settings.gradle.kts": """
        pluginManagement.repositories { mavenCentral(); google() }
        dependencyResolutionManagement.repositories.mavenCentral()
        include(":app")
    """,
    "build.gradle.kts": """
        plugins {
            id("com.android.application") version "8.13.0" apply false
            id("org.jetbrains.kotlin.android") version "2.2.21" apply false
        }
    """,
    "app/build.gradle.kts": """
        plugins { id("com.android.application"); id("org.jetbrains.kotlin.android") }
        android {
            namespace = "org.bakery"
            compileSdk = 36
            defaultConfig { minSdk = 26; versionCode = 1 }
            lint.checkReleaseBuilds = false
            buildTypes.getByName("release") {
                isMinifyEnabled = true
                proguardFiles(getDefaultProguardFile("proguard-android-optimize.txt"), "desktop.pro")
            }
        }
        kotlin.compilerOptions.jvmTarget = org.jetbrains.kotlin.gradle.dsl.JvmTarget.JVM_1_8
    """,
    # Only the stand-in for android.jar refers to these.
    "app/desktop.pro": "-dontwarn jdk.internal.**, sun.nio.**, sun.reflect.**, sun.util.**, org.xmlpull.**",
    "app/src/main/AndroidManifest.xml": """<manifest xmlns:android="http://schemas.android.com/apk/res/android">
        <application><activity android:name=".MainActivity" android:exported="true" /></application></manifest>""",
}
SOURCE = """
package org.bakery

import android.content.Context
import java.io.File
import kotlinx.coroutines.flow.take
import kotlinx.coroutines.runBlocking
import mobilize.android.*

val shown = StringBuilder()

fun show(text: String) {{ shown.append(text) }}

{functions}

class MainActivity : android.app.Activity() {{
    override fun onCreate(saved: android.os.Bundle?) = runBlocking {{
        super.onCreate(saved)
        val context = this@MainActivity
        loadModel(context, Source.packs()).use {{ model ->
            {calls}
            val chat = model.chat(ChatOptions().temperature(0.0))
            chat.stream("Count from 1 to 500.").take(3).collect {{}}
            val full = runCatching {{ chat.reply("7 ".repeat(9000)) }}.exceptionOrNull() as MobilizeException
            show("|${{full.kind == MobilizeException.Kind.CONTEXT_FULL}} ${{chat.history()[1].text.length < 200}}")
        }}
        title = shown
    }}
}}
"""


@pytest.fixture(scope="module")
def gradle(debian):
    return Gradle()


def kotlin_samples(bundle):
    pages = [
        file.read_text("utf-8") for file in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("skills/*/*.md"))
    ]
    return [code for page in (*pages, model_card(bundle)) for code in re.findall(r"```kotlin\n(.*?)```", page, re.S)]


@pytest.fixture(scope="module")
def project(debian, smol_bundle, tmp_path_factory):
    """A sample that begins with the name of a Gradle file is added to that. Each of the others becomes a function."""
    folder, files, functions, calls = tmp_path_factory.mktemp("bakery"), dict(FILES), [], []
    for number, code in enumerate(kotlin_samples(smol_bundle)):
        if named := re.match(r"// (\S+\.kts)\n", code):
            files[named[1]] += code if code not in files[named[1]] and "model_1" in code else ""
            continue
        body = code.replace("import mobilize.android.*\n", "")
        functions.append(f"suspend fun sample{number}(context: Context, model: Model) {{\n{body}}}")
        calls += [f"sample{number}(context, model)"] * ("capital of France" in code)
    files["app/src/main/kotlin/Main.kt"] = SOURCE.format(functions="\n\n".join(functions), calls="; ".join(calls))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    build_library(folder / "library", packs=smol_bundle)
    return folder


def test_a_kotlin_app_that_r8_has_minified_chats_with_the_model_in_its_packs(gradle, project, desktop, tmp_path):
    done = gradle.run(project, ":app:bundleRelease")
    assert done.returncode == 0, done.stdout[-6000:]
    mapping = (project / "app/build/outputs/mapping/release/mapping.txt").read_text("utf-8")
    assert not re.search(r"^(mobilize.android.Chat) -> \1:", mapping, re.M)
    (aab,) = project.glob("app/build/outputs/bundle/release/*.aab")
    apks = apks_for_a_phone(aab, signing.debug_key(find_toolchain()).store, tmp_path)
    base = apks / "splits/base-master.apk"
    tree = tool("aapt2", "dump", "xmltree", "--file", "AndroidManifest.xml", base)
    assert ("libOpenCL.so" in tree, "uses-permission" in tree) == (True, False)
    assert "lib/arm64-v8a/libmobilize_jni.so" in zipfile.ZipFile(apks / "splits/base-arm64_v8a.apk").namelist()

    classes = gradle.classes_of(base, tmp_path / "classes")
    point_at(base, next(project.glob("app/build/intermediates/merged_manifests/**/AndroidManifest.xml")), classes)
    # dex2jar writes no stack maps, which a JVM's verifier needs.
    env = {"JAVA_TOOL_OPTIONS": "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"}
    desktop.check("OwnAppTest.itsChatRuns", env | {"PACKS": str(apks / "asset-slices")}, lambda: classes)


def test_kotlin_knows_what_may_be_null(gradle, project):
    mistake = project / "app/src/main/kotlin/Mistake.kt"
    mistake.write_text("fun f(m: mobilize.android.Model) {\nm.gpuFailure.length\nm.chat(null)\nm.info.name.length\n}")
    done = gradle.run(project, ":app:compileReleaseKotlin")
    mistake.unlink()
    assert re.findall(r"^e: .*Mistake.kt:(\d+)", done.stdout, re.M) == ["2", "3"], done.stdout[-6000:]


def test_the_sample_apps_own_gradle_files(gradle, tmp_path):
    folder = shutil.copytree(ROOT / "android_demo", tmp_path / "sample", ignore=shutil.ignore_patterns("bin", "maven"))
    build_library(folder / "maven")
    done = gradle.run(folder, ":app:assembleDebug")
    assert done.returncode == 0, done.stdout[-6000:]
    (built,) = folder.glob("app/build/outputs/apk/debug/*.apk")
    assert "launchable-activity: name='mobilize.chat.ChatActivity'" in tool("aapt2", "dump", "badging", built)
