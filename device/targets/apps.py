"""Installing an app on a phone, and starting it."""

import posixpath
import re
from pathlib import Path
from shlex import quote

from mobilize.device.targets.phone import Phone
from mobilize.errors import PlatformError
from mobilize.progress import Progress

INSTALL_TIMEOUT_S = 600.0  # the phone may be waiting for a tap

# What to do about each refusal of Android's package manager.
ADVICE = {
    "UPDATE_INCOMPATIBLE": "It has {package} signed with another key. Sign with that key, give another --package, "
    "or run `adb uninstall {package}`, which deletes the app's chat.",
    "VERSION_DOWNGRADE": "It has a later version of {package}. Give a higher --version-code or another --package, "
    "or run `adb uninstall {package}`.",
    "INSUFFICIENT_STORAGE": "Free some storage on it.",
    "USER_RESTRICTED": "Allow “Install via USB” in its Developer options, and accept the prompt on its screen.",
    "VERIFICATION_FAILURE": "Turn off “Verify apps over USB” in its Developer options.",
}


def install(phone: Phone, package: str, apk: Path, sha256: str, progress: Progress) -> None:
    link = phone.transport
    staged = phone.push(apk, sha256, f"{phone.home}/apps/{apk.name}", progress)
    with progress.task("install"):
        answer = link.shell(f"pm install -r {quote(staged)}", INSTALL_TIMEOUT_S).text.strip()
    link.remove(posixpath.dirname(staged))
    if not re.search(r"^(Success|Completed with warning)", answer, re.MULTILINE):  # its exit code is unreliable
        advice = next((text for code, text in ADVICE.items() if code in answer), "Try the APK with `adb install`.")
        raise PlatformError(f"{phone.serial} refused {apk.name}: {answer}\n{advice.format(package=package)}")


def let_apps_read(phone: Phone, path: str) -> None:
    """Make a file in one of mobilize's folders readable by apps."""
    phone.transport.check(f"chmod a+x {phone.home} {quote(posixpath.dirname(path))} && chmod a+r {quote(path)}")


def start(phone: Phone, package: str, activity: str) -> None:
    """Start an app's activity. If the app is running, it is ended first."""
    started = phone.transport.shell(f"am start -S -n {package}/{activity}")
    if started.code or any(line.startswith("Error") for line in started.text.splitlines()):
        raise PlatformError(
            f"{package} is installed on {phone.serial}, but did not start: {started.text.strip()}\n"
            "Unlock the phone and try again."
        )
