"""Builds, signs and installs the app, with neither Gradle nor the NDK."""
