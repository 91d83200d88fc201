"""Phones for tests: Debian's real adbd, Android's shell tools, and Google's Android library, all confined.

This adbd has no authentication, binds every interface and would also listen on vsock. It is only ever started by
`Phone`, inside the private network namespace of a `Rig`, with `adbd_preload.c` loaded. Speeds here say nothing
about phones.
"""
