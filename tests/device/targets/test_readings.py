"""The samples follow the `dump` methods of several Android versions, and of vendors that changed them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.device.results.report import tables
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


@pytest.mark.parametrize(
    ("text", "screen_on", "saver"),
    [
        ("  mWakefulness=Awake\n  mWakefulnessChanging=false\n  Battery Saver is currently: ON\n", True, True),
        ("  getWakefulnessLocked()=Dozing\r\n  Battery Saver is currently: ADAPTIVE\r\n", False, False),
        ("  mWakefulness=Asleep\n  mLowPowerModeEnabled=true\n", False, True),
        ("mWakefulness=1\n  mWakefulness=Dreaming\n", True, None),
        ("Can't find service: power\n", None, None),
    ],
)
def test_power(text, screen_on, saver):
    assert (readings.parse_screen_on(text), readings.parse_battery_saver(text)) == (screen_on, saver)


def test_adrenos_resident_pages():
    def mapping(name, kb):
        return f"7a00000000-7a10000000 rw-s 00010000 00:11 1234    {name}\nSize: 262144 kB\nRss:    {kb} kB\n"

    others = mapping("/dev/ashmem", 7)
    smaps = mapping("/dev/kgsl-3d0", 100) + others + mapping("/dev/kgsl-3d0", 20)
    assert readings.parse_adreno_resident_bytes(smaps) == 120 * 1024
    assert readings.parse_adreno_resident_bytes(others) is None


@given(st.sets(st.integers(0, 300), min_size=1))
def test_lists_of_cores(cores):
    assert readings.parse_cores(tables.core_list(sorted(cores))) == sorted(cores)
    assert tables.core_list([0, 1, 2, 3, 7]) == "0-3,7"


def test_a_crash_is_told_from_another_processs_at_the_same_time():
    def line(pid, tag, text):
        return f"03-17 16:13:38.859 {pid:5} {pid:5} F {tag:8}: {text}\r\n"

    log = "--------- beginning of crash\n" + line(41, "libc", "Fatal signal 6 (SIGABRT)")
    log += line(500, "DEBUG", "pid: 410, tid: 410, name: app") + line(501, "DEBUG", "pid: 41, tid: 44, name: runner")
    log += line(500, "DEBUG", "      #00 pc 1  app.so") + line(501, "DEBUG", "      #00 pc 2  ours.so (a::b+4)")
    expected = ["Fatal signal 6 (SIGABRT)", "pid: 41, tid: 44, name: runner", "      #00 pc 2  ours.so (a::b+4)"]
    assert readings.parse_crash(log, 41) == expected
    assert readings.parse_crash(log, 4) == []


def test_a_phone_from_before_android_12():
    props = readings.parse_props(
        "[persist.sys.boot.reason.history]: [reboot,1\nshutdown,2]\n[ro.board.platform]: [msmnile]\n"
        "[ro.product.model]: [Pixel [4]]\n[ro.build.version.sdk]: [29]\n[ro.soc.model]: []\n"
    )
    info = readings.describe("X", props, meminfo="MemTotal:        5603412 kB\nMemFree: 1 kB\n", battery="")
    assert (info.model, info.soc, info.api_level, info.ram_bytes) == ("Pixel [4]", "msmnile", 29, 5603412 * 1024)
    assert (info.os, info.battery, info.virtual) == (None, None, False)
    assert readings.describe("X", {"ro.hardware": "ranchu"}, meminfo="", battery="").virtual


@given(st.data())
def test_output_that_is_cut_or_garbled_never_raises(data):
    whole = dumps.props("A", "B") + dumps.battery() + dumps.thermal() + "Proc 1 total: 5\nMemTotal: 5 kB\n"
    start, end = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    text = whole[:start] + data.draw(st.text(max_size=5)) + whole[end:]
    assert readings.describe("X", readings.parse_props(text), text, text).serial == "X"
    assert readings.parse_thermal_status(text) in (None, *range(7))
    assert all(-40 < degrees < 200 for degrees in readings.parse_temperatures(text).values())
