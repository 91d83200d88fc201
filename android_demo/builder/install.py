"""Putting the app and its bundle on a phone, and starting it."""

from pathlib import Path

from mobilize.android_demo.builder.apk import ACTIVITY, App
from mobilize.catalog import Entry
from mobilize.device.targets import apps
from mobilize.device.targets.phone import Phone
from mobilize.progress import Progress


def install(phone: Phone, app: App, entry: Entry, apk: Path, apk_sha256: str, progress: Progress) -> str | None:
    """Installs and starts the app. Returns the bundle's path on the phone, or None if the bundle is inside the APK."""
    link = phone.transport
    # Android copies the APK, the app copies an embedded bundle out of it, and the first load writes a weight cache.
    needed = entry.size_bytes if app.embed else phone.room_to_place(app.bundle, entry.sha256)
    has_loaded_it = not needed and link.shell(f"pm path {app.package}").text.startswith("package:")
    needed += 2 * apk.stat().st_size + (0 if has_loaded_it else entry.cache_bytes)
    phone.require_room(needed, "the app with its bundle and its weight cache")

    apps.install(phone, app.package, apk, apk_sha256, progress)
    path = None
    if not app.embed:
        path = phone.place(app.bundle, entry.sha256, progress, take_name=True).path
        apps.let_apps_read(phone, path)
    apps.start(phone, app.package, ACTIVITY)
    return path
