"""junit.xml: a suite for each device and a case for each result. A missed budget fails; a lost device is an error.

After a choice, each device has one case, which fails only if there is nothing to ship to it.
"""

import io
from collections.abc import Sequence

import junitparser

from mobilize.base.printable import printable
from mobilize.device.results.report import tables
from mobilize.device.results.report.choices import choices
from mobilize.device.results.result import Result

OUTCOMES = {"failed": junitparser.Failure, "error": junitparser.Error, "skipped": junitparser.Skipped}


def _conclude(case: junitparser.TestCase, status: str, reasons: Sequence[str]) -> None:
    if status in OUTCOMES:
        text = printable("\n".join(reasons))
        outcome = OUTCOMES[status](text.partition("\n")[0])
        outcome.text = text
        case.result = [outcome]


def render_junit(results: Sequence[Result]) -> bytes:
    suites: dict[str, junitparser.TestSuite] = {}
    for choice in (made := choices(results)):
        serial = printable(choice.first.device.serial)
        case = junitparser.TestCase("choice", serial)
        _conclude(case, choice.status, choice.sentences)
        case.system_out = printable("\n".join([choice.headline, *choice.sentences, *map("; ".join, choice.rows)]))
        suites.setdefault(serial, junitparser.TestSuite(serial)).add_testcase(case)
    for result in () if made else results:
        # CI tools follow a test by its names, so those hold nothing that is unknown when a device is absent.
        serial = printable(result.device.serial)
        seconds = max((p.end_s for p in result.timeline.phases), default=0)
        case = junitparser.TestCase(printable(result.candidate), serial, round(seconds, 3))
        _conclude(case, result.status, tables.reasons(result))
        speeds = [zip(tables.SPEED_COLUMNS, row, strict=True) for row in tables.speed_rows(result)]
        lines = ["; ".join(f"{title}: {value}" for title, value in row) for row in speeds]
        lines += [f"{title}: {fact}" for title, fact in tables.facts(result)]
        heading = f"{result.device.name}: {tables.device_facts(result.device)}"
        case.system_out = printable("\n".join([heading, *lines, *result.warnings]))
        suites.setdefault(serial, junitparser.TestSuite(serial)).add_testcase(case)
    document = junitparser.JUnitXml("mobilize")
    for suite in suites.values():
        document.add_testsuite(suite)
    document.update_statistics()  # type: ignore[no-untyped-call]
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue()
