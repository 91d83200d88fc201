"""The `device` and `bench` fixtures. A test that uses either runs once for each device.

With pytest-xdist, `-n N --dist loadgroup` gives each device a worker. Each test holds its device's lock, so any
other distribution is correct too, but slower.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from mobilize.progress import Progress

if TYPE_CHECKING:
    from mobilize.device import Device, Result

_SERIALS = pytest.StashKey[list[str]]()


class _Notes(Progress):
    """Prints notes to stderr, which pytest shows with the test's output."""

    def note(self, message: str) -> None:
        print(f"note: {message}", file=sys.stderr)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mobilize")
    group.addoption(
        "--mobilize-device",
        action="append",
        metavar="SERIAL",
        help="a serial, HOST:PORT or `local`; repeat it (default: ANDROID_SERIAL, or all that are attached)",
    )
    group.addoption("--mobilize-out", metavar="DIR", help="keep each `bench` call's results and report under DIR")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group(name): tests that pytest-xdist keeps on one worker")


def _serials(config: pytest.Config) -> list[str]:
    if _SERIALS not in config.stash:
        from mobilize.device.targets.discovery import default_serials

        # Sorted, because every xdist worker has to collect the same tests.
        config.stash[_SERIALS] = sorted(set(config.getoption("--mobilize-device") or default_serials()))
    return config.stash[_SERIALS]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project's own fixture named `device` doesn't ask for this one, and so is left alone.
    if "mobilize_serial" in metafunc.fixturenames and (serials := _serials(metafunc.config)):
        each = [pytest.param(serial, id=serial, marks=pytest.mark.xdist_group(serial)) for serial in serials]
        metafunc.parametrize("mobilize_serial", each)


@pytest.fixture
def mobilize_serial() -> str:
    """The serial of this test's device. With none attached the test is an error, so that CI notices."""
    from mobilize.device.targets.discovery import no_device

    pytest.fail(f"{no_device()} `--mobilize-device local` uses this computer.", pytrace=False)


@pytest.fixture
def device(mobilize_serial: str) -> Iterator[Device]:
    """A device, held for this test alone. Pass it to `mobilize.device.push` or `load`."""
    from mobilize.device import connect

    with connect(mobilize_serial) as held:
        yield held


@pytest.fixture
def bench(device: Device, request: pytest.FixtureRequest) -> Callable[..., Result]:
    """`bench(bundle, **settings)` measures one bundle on `device`, and fails the test unless that passes."""
    from mobilize import device as stage
    from mobilize.device.results.report import tables

    calls = 0

    def measure(bundle: str | os.PathLike[str], **settings: Any) -> Result:
        nonlocal calls
        calls += 1
        root = request.config.getoption("--mobilize-out")
        out = Path(root, tables.unique_slug(request.node.nodeid), str(calls)) if root else None
        result, *others = stage.bench(bundle, device, out=out, **{"progress": _Notes(), **settings})
        if others:
            pytest.fail("`bench` gives one result. Name one backend and one thread count.", pytrace=False)
        if result.status != "passed":
            pytest.fail(f"{result.name}: " + "\n".join(tables.reasons(result)), pytrace=False)
        return result

    return measure
