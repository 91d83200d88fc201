"""Budgets and baselines, and how the report shows them."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mobilize.device import read_results, write_report
from mobilize.device.farms.budgets import apply_budgets, figures
from mobilize.device.farms.suite import Budget, Suite
from mobilize.device.results.report import tables
from mobilize.device.results.report.summary import render_markdown
from mobilize.device.results.result import Timeline
from mobilize.progress import SILENT
from tests.support.farms import judged_farm
from tests.support.pages import Page


@pytest.fixture
def steady(measured):
    """A real result with round figures: 20 tok/s at 32 tokens and 10 at 1,004, in every run."""
    for run in measured.runs:
        run.decode_s, run.prefill_s = run.decode_tokens / (20 if run.prompt == 32 else 10), run.prompt_tokens / 100
        run.first_token_s = 0.5
    measured.load.cold_s, measured.load.warm_runs_s, measured.memory.peak_bytes = 4, [1, 1, 1], 2_000_000_000
    measured.model.size_bytes = 1_000_000_000
    return measured


def judge(result, old=None, **budget):
    suite = Suite(bundles=["a"], decode=16, budget=budget | ({"baseline": "main"} if old else {}))
    apply_budgets([result], suite, {Path("main"): [old]} if old else {}, SILENT)
    return result


def shown(folder):
    markdown = MarkdownIt().enable("table").render((folder / "summary.md").read_text("utf-8"))
    return Page(markdown), Page((folder / "report.html").read_text("utf-8"))


def test_each_budget_passes_at_its_figure_and_fails_past_it(steady):
    limits = {"min_decode_tps": 10, "min_prefill_tps": 100, "max_first_token_s": 0.5, "max_load_s": 1}
    limits |= {"max_cold_load_s": 4, "max_peak_memory": 2e9, "max_size": 1e9}
    for key, limit in limits.items():
        tighter = 1.000001 if key.startswith("min") else 0.999999
        missed = [
            any(figure.missed for figure in figures(steady, Budget.model_construct(**{key: each})))
            for each in (limit / tighter, limit * tighter)
        ]
        assert missed == [False, True], key
    assert judge(steady, max_cold_load_s=4, max_size="1 GB").failures == []
    assert judge(steady, max_cold_load_s=3.9999).failures == [
        "Cold load is 4.00 s; the budget is at most 3.9999 s (under 0.1% over)."
    ]


@pytest.mark.parametrize(
    ("budget", "override", "missed"),
    [
        (1, None, [1004]),
        (0.1, None, [32, 1004]),
        ({"32": 1}, None, []),
        ({"32": "100ms", "FULL": 9}, None, [32]),
        ({"1004": 1, "100%": 9}, None, [1004]),
        (0.1, {"full": 9}, [32]),
        ({"32": 0.1, "full": 1}, {"32": 1}, [1004]),
        ({"32": 0.1}, 1, [1004]),
    ],
)
def test_a_budget_holds_at_every_prompt_length_unless_it_names_some(steady, budget, override, missed):
    for run in steady.runs:
        run.first_token_s = 0.5 if run.prompt == 32 else 8
    overrides = [{"device": "*", "max_first_token_s": override}] if override else []
    suite = Suite(bundles=["a"], decode=16, budget={"max_first_token_s": budget}, override=overrides)
    apply_budgets([steady], suite, {}, SILENT)
    assert [figure.name for figure in steady.figures if figure.missed] == [f"first token after {n}" for n in missed]


def test_speeds_can_name_their_lengths_too(steady):
    assert judge(steady, min_decode_tps={"32": 15}, min_prefill_tps={"1004": 99}).failures == []
    assert judge(steady, min_decode_tps={"1004": 15}).failures[0].startswith("Decode at 1004 tokens is 10.0 tok/s")


def test_a_figure_that_is_unknown_misses_its_budget(steady):
    steady.memory.peak_bytes, steady.runs = None, []
    assert judge(steady, max_peak_memory="9 GB", min_decode_tps=1).failures == [
        "Decode at 32 tokens is unknown; the budget is at least 1 tok/s.",
        "Decode at 1004 tokens is unknown; the budget is at least 1 tok/s.",
        "Peak memory is unknown; the budget is at most 9.00 GB.",
    ]


def test_each_figure_stands_beside_its_budget_and_its_baseline_worst_first(steady, tmp_path):
    old = steady.model_copy(deep=True)
    old.model.size_bytes, old.load.warm_runs_s, old.memory.peak_bytes = 800_000_000, [2, 2, 2], 1_960_000_000
    for run in old.runs[:3]:
        run.decode_s *= 0.8
    write_report([judge(steady, old, min_decode_tps=16, max_peak_memory="3 GB")], tmp_path / "first")
    write_report(read_results(tmp_path / "first"), tmp_path)  # as `mobilize report` does
    for page in shown(tmp_path):
        assert page.rows[:5] == [
            ["Verdict", "Figure", "Value", "Budget", "Against the baseline"],
            ["missed", "decode at 1004 tokens", "10.0 tok/s", "at least 16 tok/s (38% short)", "the same"],
            [
                "regression",
                "decode at 32 tokens",
                "20.0 tok/s",
                "at least 16 tok/s (25% to spare)",
                "down 20% from 25.0 tok/s",
            ],
            ["not judged", "bundle size", "1.00 GB", "", "up 25% from 800.0 MB"],
            ["ok", "peak memory", "2.00 GB", "at most 3.00 GB (33% to spare)", "up 2.0% from 1.96 GB"],
        ]
        assert page.rows[10] == ["improvement", "warm load", "1.00 s", "", "down 50% from 2.00 s"]
    assert len(steady.failures) == 2


def test_a_baseline_with_other_settings_gives_a_reason_and_no_changes(steady, tmp_path):
    old = steady.model_copy(deep=True)
    old.setup.context = 512
    write_report([judge(steady, old, min_decode_tps=1)], tmp_path)
    for page in shown(tmp_path):
        assert page.text.index("Different context: 512 and 1024") < page.text.index("Verdict")
        assert page.rows[0] == ["Verdict", "Figure", "Value", "Budget"]


def test_the_reports_say_that_the_runtimes_differ(steady, tmp_path):
    old = steady.model_copy(deep=True)
    old.runtime.version, steady.runtime.version, old.device.serial = "1.0", "2.0", "R5CT1"
    write_report([judge(steady, old)], tmp_path / "against")
    assert (steady.status, steady.figures[0].change) == ("passed", "unchanged")
    for page in shown(tmp_path / "against"):
        assert "The runtimes differ: the old run had LiteRT-LM 1.0, and the new one LiteRT-LM 2.0." in page.text
    write_report([old, steady], tmp_path / "both")
    for page in shown(tmp_path / "both"):
        assert "The runtimes differ among these results: LiteRT-LM 1.0, LiteRT-LM 2.0." in page.text


def test_a_backend_that_the_baseline_skipped_is_new_and_no_failure(steady):
    skipped = steady.model_copy(update={"skipped": "It runs only on the GPU.", "runs": []})
    assert judge(steady, skipped).failures == []
    assert steady.warnings == ["The baseline in main has no finished run to compare with."]


def test_400_results_make_a_small_page_with_failures_first_and_every_trace(steady, tmp_path):
    for series in steady.timeline.series.values():  # fewer samples make the traces quick to write
        series.times_s, series.values = series.times_s[:40], series.values[:40]
    results = judged_farm(steady, 400)
    results[-1] = results[-1].model_copy(update={"error": "Lost it.", "figures": [], "timeline": Timeline()})
    results[-2].failures.append("It says what no figure shows.")
    file = write_report(results, tmp_path)
    summary, page = shown(tmp_path)
    assert file.stat().st_size < 5_000_000

    by_stem = dict(zip(tables.file_stems(results), results, strict=True))
    listed = [by_stem[stem] for stem in page.ids]
    assert re.fullmatch("ef{50,}p{50,}", "".join(result.status[0] for result in listed))
    assert (len(listed), listed[1] is results[-2]) == (400, True)
    assert {link[1:] for link in page.links if link.startswith("#")} == set(page.ids)
    traces = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("traces/*")}
    assert (len(traces), traces <= set(page.links)) == (399, True)

    for each in (summary, page):
        assert each.text.index("Lost it.") < each.text.index("no figure shows") < each.text.index("Verdict")
        assert each.rows[1][0] == "missed, regression"
    assert next(row[-1] for row in summary.rows if row[1] == "bundle size").endswith(", in 100 results")
    assert sum(row[1:2] == ["cold load"] for row in page.rows) >= 399


def test_the_summary_stays_within_githubs_limit(steady):
    results = judged_farm(steady, 200)
    for index, result in enumerate(results):
        result.warnings, result.error = [f"{index} " + "é" * 5000], f"{index} " + "*" * 5000
    summary = render_markdown(results)
    assert len(summary.encode()) < 1 << 20
    assert re.search(r"\n\d+ more reasons are in report.html", summary)
