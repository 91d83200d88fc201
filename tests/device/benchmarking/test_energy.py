"""Energy, from meters whose true power is known."""

import csv
from pathlib import Path

import pytest
from google.protobuf import text_format
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TraceConfig

from mobilize.device import bench, compare
from mobilize.device.benchmarking import energy, meter
from mobilize.device.benchmarking.case import Action
from mobilize.device.benchmarking.timekeeper import Span, Trial
from mobilize.device.farms.budgets import apply_budgets
from mobilize.device.farms.suite import Suite
from mobilize.device.results.result import Series
from mobilize.device.targets.readings import parse_gauge
from mobilize.progress import SILENT
from tests.device.helpers import QUICK
from tests.rig import dumps, power

UNPLUGGED = dumps.battery(usb=False)
PREFILL_S, TOKEN_S = 2.0, 0.05
TRUE = pytest.approx((power.PREFILL_W * PREFILL_S, power.DECODE_W * TOKEN_S), rel=0.04)


def trial(start_s, prefill_s, tokens):
    """24 seconds of rest, and as many of runs with short gaps between them."""
    period_s = prefill_s + tokens * TOKEN_S + 0.03
    starts = [start_s + 24 + index * period_s for index in range(int(24 / period_s) + 1)]
    prefills = [Span(at, at + prefill_s) for at in starts]
    decodes = [Span(end, end + tokens * TOKEN_S) for _, end in prefills]
    return Trial(
        Span(start_s, start_s + 24), Span(start_s + 24, decodes[-1].end_s), prefills, decodes, 256, tokens * len(starts)
    )


def metered(result, source, battery=UNPLUGGED, disturbance=(), **options):
    trials = [trial(5, PREFILL_S, 1), trial(60, 0.2, 64)]
    work = [(*span, power.PREFILL_W) for each in trials for span in each.prefills]
    work += [(*span, power.DECODE_W) for each in trials for span in each.decodes]
    readings = meter.Readings(gauges=[parse_gauge(battery)] * 2)
    readings.add_trace(
        power.trace([(a + 900, b + 900, watts) for a, b, watts in (*work, *disturbance)], 900, 1015, **options)
    )
    result.timeline.origin_us = 900_000_000
    result.energy = energy.measure(source, readings, trials, result)
    return result.energy


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("rails", {"battery": dumps.battery(usb=True)}),
        ("battery", {"microamps": -1}),  # as Android documents it
        ("battery", {"microamps": 1}),  # Xiaomi Mi A1: github.com/community-code/amps/issues/1
        ("battery", {"microamps": -0.001}),  # Galaxy S21: github.com/home-assistant/android/issues/2846
        ("battery", {"gauge_s": 3}),
        ("battery", {"battery": UNPLUGGED.replace("4120", "4120000").replace("3240000", "3240")}),
    ],
)
def test_each_kind_of_meter_gives_the_true_joules(measured, source, options):
    found = metered(measured, source, **options)
    assert (found.prefill_j.median, found.token_j.median) == TRUE, found
    assert found.idle_w == pytest.approx(power.IDLE_W, rel=0.02)
    assert found.replies_per_percent == pytest.approx(4 * 3600 * 3.85 / 100 / (10 + 128 * 0.15), rel=0.04)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"battery": dumps.battery(usb=True)}, "on a charger"),
        ({"battery": f"{UNPLUGGED}  (UPDATES STOPPED -- use 'reset' to restart)"}, "dumpsys battery reset"),
        ({"battery": UNPLUGGED.replace("4120", "4")}, "voltage"),  # github.com/dijia1124/PlusPlusBattery/issues/5
        ({"battery": UNPLUGGED.replace("4120", "8240")}, "voltage of one cell"),
        ({"microamps": 0}, "neither µA nor mA"),
        ({"microamps": -0.5}, "0.5 times what its charge counter lost"),
        ({"gauge_s": 30}, "too seldom"),
        ({"disturbance": [(70, 75, -9)]}, "changed its direction"),
        ({"disturbance": [(60, 84, 2)]}, "idle draw went from"),
        ({"disturbance": [(104, 110, 3)]}, "varied by"),
    ],
)
def test_a_reading_that_cannot_be_trusted_is_unknown(measured, options, cause):
    found = metered(measured, "battery", **options)
    assert cause in found.unknown
    assert (found.token_j, found.replies_per_percent) == (None, None)


def test_a_maker_of_two_cell_phones_needs_its_counter_to_confirm_one_cell(measured):
    measured.device.manufacturer = "OnePlus"
    assert metered(measured, "battery").source == "battery"
    assert "two cells" in metered(measured, "battery", counts=0).unknown
    half = UNPLUGGED.replace("3240000", "1800000")
    assert "two cells" in metered(measured, "battery", battery=half, counts=1.8).unknown


def test_without_perfetto_the_runners_samples_of_the_current_serve(measured, monkeypatch):
    def as_the_runner_samples(readings, content):
        packets = [packet for packet in Trace.FromString(content).packet if packet.HasField("battery")]
        times, values = [p.timestamp / 1e9 - 900 for p in packets], [p.battery.current_ua / 1e3 for p in packets]
        measured.timeline.series[meter.CURRENT] = Series(unit="mA", times_s=times, values=values)

    monkeypatch.setattr(meter.Readings, "add_trace", as_the_runner_samples)
    found = metered(measured, "battery", period_s=0.5)
    assert (found.prefill_j.median, found.token_j.median) == TRUE


def test_budgets_and_compare_hold_energy(measured):
    def judged(result, **budget):
        apply_budgets([result], Suite(bundles=["a"], budget=budget), {}, SILENT)
        return result.failures

    assert "on a charger" in judged(measured, max_token_j=1)[-1]
    old, other = measured.model_copy(deep=True), measured.model_copy(deep=True)
    metered(old, "rails"), metered(other, "battery")
    metered(measured, "rails", rails={"CPU": 1.2, "GPU": 0})
    assert judged(old, max_token_j=0.16, max_prefill_j=11, min_replies_per_percent=18) == []
    assert judged(measured, max_token_j=0.15) == [
        "Energy of a token is 0.180 J; the budget is at most 0.15 J (20% over)."
    ]
    assert [(c.figure, c.verdict) for c in compare([old], [measured])[0].changes if c.unit == "J"] == [
        ("energy of a prefill", "regression"),
        ("energy of a token", "regression"),
    ]
    assert "energy isn't compared" in compare([old], [other])[0].notes[0]


def test_the_config_is_perfettos():
    assert (
        text_format.Parse(meter.CONFIG, TraceConfig()).data_sources[0].config.android_power_config.collect_power_rails
    )


@pytest.mark.parametrize("source", ["rails", "battery"])
def test_bench_meters_a_phone(smol_bundle, rig, tmp_path, source):
    phone = rig.phone()
    phone.service("battery", dumps.battery(usb=source == "rails"))
    with power.meter(phone, period_s=0.02, rails=power.RAILS if source == "rails" else {}):
        (result,) = bench(
            smol_bundle, phone.serial, out=tmp_path, energy="1.5s", **QUICK | {"prompts": 256, "decode": 32}
        )
    assert result.energy.source == source, result.energy or result.error
    assert result.energy.idle_w == pytest.approx(power.IDLE_W, rel=0.02)
    drains = [phase for phase in result.timeline.phases if phase.name == "decodes for energy"]
    series = result.timeline.series["energy.power"]
    drawn = [watts for at, watts in zip(series.times_s, series.values, strict=True) if at > drains[0].start_s]
    assert sorted(drawn)[len(drawn) // 2] == pytest.approx(power.IDLE_W + power.DECODE_W, rel=0.02)
    assert "J for a prefill of 256 tokens" in (tmp_path / "report.html").read_text("utf-8")
    assert b"energy.power" in next(Path(tmp_path).glob("traces/*.pftrace")).read_bytes()
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["token_j"]) == result.energy.token_j.median
    assert list(phone.path("/data/misc/perfetto-traces").iterdir()) == []


@pytest.mark.parametrize(("act", "cause"), [("suspend", "kept sleeping"), ("press_power", "screen went off")])
def test_a_phone_that_sleeps_in_a_rest_loses_only_its_energy(tiny_bundle, rig, monkeypatch, act, cause):
    phone, step = rig.phone(), Action.step

    def sleep_first(action, bundle):
        if action.name == "drain":
            getattr(phone, act)(*[1] * (act == "suspend"))
        return step(action, bundle)

    monkeypatch.setattr(Action, "step", sleep_first)
    with power.meter(phone, period_s=0.02, rails=power.RAILS):
        (result,) = bench(tiny_bundle, phone.serial, energy="0.2s", **QUICK)
    assert (result.status, cause in result.energy.unknown) == ("passed", True), result.error or result.energy


def test_a_phone_on_a_charger_spends_no_time_on_it(measured):
    assert "Unplug it" in measured.energy.unknown
    assert "rest" not in [phase.name for phase in measured.timeline.phases]
