"""Graphs from litert-torch, for the architectures that the direct writer doesn't cover."""
