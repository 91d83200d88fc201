"""What Google Play does with an app bundle, done with bundletool."""

import json
import zipfile

from mobilize.android_demo.builder.toolchain import find_toolchain, run

PHONE = {"supportedAbis": ["arm64-v8a"], "supportedLocales": ["de-DE"], "screenDensity": 420, "sdkVersion": 35}


def bundletool(*arguments, cwd):
    return run("run", *find_toolchain(aab=True).bundletool, *map(str, arguments), cwd=cwd)


def apks_for_a_phone(aab, keystore, folder):
    """Returns the folder of what an arm64 phone installs: `splits` and `asset-slices`."""
    (folder / "phone.json").write_text(json.dumps(PHONE))
    options = [f"--aapt2={find_toolchain().aapt2}", "--device-spec=phone.json", "--output-format=DIRECTORY"]
    options += [f"--ks={keystore}", "--ks-pass=pass:android", "--ks-key-alias=androiddebugkey"]
    bundletool("build-apks", f"--bundle={aab}", "--output=apks", *options, cwd=folder)
    return folder / "apks"


def assets(apks):
    """The entry of each pack, in order, with the APK that holds it."""
    for file in sorted(apks.glob("asset-slices/*.apk")):
        with zipfile.ZipFile(file) as archive:
            (entry,) = (entry for entry in archive.infolist() if entry.filename.startswith("assets/"))
            yield archive, entry
