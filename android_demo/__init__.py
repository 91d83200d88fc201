"""The Android library and a chat app, with the code that builds them. docs/library.md and app.md are the manuals."""

from mobilize.android_demo.builder.benchmark import benchmark_apk
from mobilize.android_demo.builder.delivery import build_app
from mobilize.android_demo.builder.library import build_library

__all__ = ["benchmark_apk", "build_app", "build_library"]
