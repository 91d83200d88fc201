"""The samples follow the `dump` methods of several Android versions, and of vendors that changed them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.device.results.result import Battery
from mobilize.device.targets import readings
from tests.rig import dumps

OLD_BATTERY = """Current Battery Service state:
  (UPDATES STOPPED -- use 'reset' to restart)
  AC powered: false
  USB powered: false
  Wireless powered: true
  status: 2
  present: true
  level: 40
  scale: 50
  voltage:4120
"""


@pytest.mark.parametrize(
    ("text", "battery"),
    [
        (dumps.battery(81), Battery(percent=81, charging=True)),
        (dumps.battery(7, usb=False).replace("\n", "\r\n"), Battery(percent=7, charging=False)),
        (OLD_BATTERY, Battery(percent=80, charging=True)),
        (dumps.battery(usb=False) + "  Dock powered: true\n", Battery(percent=81, charging=True)),
        (dumps.battery(55) + "  present: false\n  level: 0\n", Battery(percent=55, charging=True)),
        (dumps.battery().replace("present: true", "present: false"), None),
        ("Can't find service: battery\n", None),
    ],
)
def test_battery(text, battery):
    assert readings.parse_battery(text) == battery


def test_thermal_status():
    assert readings.parse_thermal_status(dumps.thermal(3)) == 3
    assert readings.parse_thermal_status(dumps.thermal(0)) == 0
    assert readings.parse_thermal_status("Can't find service: thermalservice\n") is None
    no_hal = dumps.thermal(0).partition("HAL Ready")[0] + "HAL Ready: false\n"
    assert readings.parse_thermal_status(no_hal) is None


def test_temperatures_are_the_current_ones_and_only_real_ones():
    no_reading = "\tTemperature{mValue=-3.4028235E38, mType=9, mName=tpu, mStatus=0}\n"
    assert readings.parse_temperatures(dumps.thermal(skin=38.25) + no_reading) == {"cpu": 47, "skin": 38.25}


def test_gpu_memory_is_one_process_on_every_gpu():
    android_12 = "Memory snapshot for GPU 0:\nGlobal total: 9000\nProc 12 total: 100\nProc 123 total: 5000000000\n"
    later = "Memory snapshot for GPU 1:\nGlobal total: N/A, imported: N/A\nProc 123 total: 7, imported: 3\n"
    assert readings.parse_gpu_bytes(android_12 + later, 123) == 5_000_000_007
    assert readings.parse_gpu_bytes(android_12, 1) is None
    assert readings.parse_gpu_bytes("Failed to initialize GPU memory eBPF\n", 123) is None


def test_a_phone_from_before_android_12():
    props = readings.parse_props(
        "[persist.sys.boot.reason.history]: [reboot,1\nshutdown,2]\n[ro.board.platform]: [msmnile]\n"
        "[ro.product.model]: [Pixel [4]]\n[ro.build.version.sdk]: [29]\n[ro.soc.model]: []\n"
    )
    info = readings.describe("X", props, meminfo="MemTotal:        5603412 kB\nMemFree: 1 kB\n", battery="")
    assert (info.model, info.soc, info.api_level, info.ram_bytes) == ("Pixel [4]", "msmnile", 29, 5603412 * 1024)
    assert (info.os, info.battery) == (None, None)


@given(st.data())
def test_output_that_is_cut_or_garbled_never_raises(data):
    whole = dumps.props("A", "B") + dumps.battery() + dumps.thermal() + "Proc 1 total: 5\nMemTotal: 5 kB\n"
    start, end = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    text = whole[:start] + data.draw(st.text(max_size=5)) + whole[end:]
    assert readings.describe("X", readings.parse_props(text), text, text).serial == "X"
    assert readings.parse_thermal_status(text) in (None, *range(7))
    assert all(-40 < degrees < 200 for degrees in readings.parse_temperatures(text).values())
