"""A chat app for Android, and the code that builds and installs it. docs/app.md is the manual."""

from mobilize.android_demo.builder.benchmark import benchmark_apk
from mobilize.android_demo.builder.delivery import build_app

__all__ = ["benchmark_apk", "build_app"]
