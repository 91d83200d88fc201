"""The README.txt of the app's folder: for a tester or, with an app bundle, for whoever uploads it."""

from mobilize.android_demo.builder.apk import JAVA_PACKAGE, App
from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.units import format_bytes
from mobilize.catalog import Entry

UNVERIFIED = (
    'If the phone says "App developer unverified", it enforces developer verification. Ask whoever sent you this to\n'
    "register the app, or to install it with adb.\n"
)


def instructions(app: App, entry: Entry, debug_key: bool) -> str:
    ram = f", {format_bytes(entry.ram_bytes / APP_RAM_SHARE)} of RAM,"
    # The download, which Android copies if it is an APK, then the app's copy and the cache.
    storage = format_bytes((3 if app.embed else 2) * entry.size_bytes + entry.cache_bytes)
    steps = [*play_obstacles(app, debug_key), *_play_steps(app)] if app.aab else _tester_steps(app)
    return (
        f"{app.name}: a chat with a language model that runs on the phone, with no network.\n"
        f"It needs Android 8 or later{ram} and {storage} of free storage to set the model up.\n\n"
        + "".join(f"{number}. {step}\n" for number, step in enumerate(steps, 1))
        + f"\n{_try_first(app) if app.aab else UNVERIFIED}"
    )


def play_obstacles(app: App, debug_key: bool) -> list[str]:
    """Why Google Play would refuse an app bundle that a phone would take."""
    borrowed_name = app.package == JAVA_PACKAGE or app.package.startswith("com.example.")
    obstacles = {
        "Google Play refuses the debug key. To upload the app, build it with --keystore.": debug_key,
        f"Google Play needs a name of your own in place of {app.package}. Give it as --package.": borrowed_name,
        "Google Play requires a way to report a reply in the app. Give --report-url.": not app.report_url,
        "Google Play requires a privacy policy in the app. Give its address as --privacy-url.": not app.privacy_url,
    }
    return [text for text, applies in obstacles.items() if applies]


def _tester_steps(app: App) -> list[str]:
    install = f"Copy {app.file_name} to the phone, open it there, and allow the install."
    if app.embed:
        return [install, f"Open {app.name}."]
    return [
        install,
        f"Copy {app.bundle.name} to the phone's Download folder.",
        f'Open {app.name}, tap "Choose a bundle", and choose that file. Once it has loaded, you can delete it.',
        'If you had an earlier version, the app starts with its model. "Choose a bundle" is then in the menu.',
    ]


def _play_steps(app: App) -> list[str]:
    return [
        f"In the Play Console, create a release for internal testing, and upload {app.file_name}.",
        "In the device catalog, exclude phones that have too little RAM.",
        f"Build the next release with the same key and --version-code {app.version_code + 1}.",
    ]


def _try_first(app: App) -> str:
    return (
        "To try it on an attached phone first, with Google's bundletool:\n"
        f"  bundletool build-apks --connected-device --bundle={app.file_name} --output=app.apks\n"
        "  bundletool install-apks --apks=app.apks\n"
    )
