"""The phone's own Perfetto trace of scheduling, frequencies and memory, on the same clock as the timeline."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from shlex import quote

from mobilize.device.results.result import Result
from mobilize.device.targets.base import Device
from mobilize.device.targets.phone import Phone
from mobilize.errors import PlatformError

FOLDER = "/data/misc/perfetto-traces"  # the only one that the tracing service may write
PULL_TIMEOUT_S = 600.0  # the largest trace over slow Wi-Fi
CONFIG = """
buffers { size_kb: 32768 }
data_sources { config { name: "linux.ftrace" ftrace_config {
  ftrace_events: "sched/sched_switch" ftrace_events: "power/cpu_frequency" ftrace_events: "power/cpu_idle"
  ftrace_events: "power/gpu_frequency" ftrace_events: "gpu_mem/gpu_mem_total" } } }
data_sources { config { name: "linux.process_stats" process_stats_config { scan_all_processes_on_start: true } } }
data_sources { config { name: "linux.sys_stats" sys_stats_config { meminfo_period_ms: 500 } } }
write_into_file: true
max_file_size_bytes: 268435456
duration_ms: 7200000
"""


@dataclass
class Tracing:
    content: bytes = b""
    problem: str | None = None


@contextmanager
def tracing(device: Device, config: str, name: str) -> Iterator[Tracing]:
    """Trace the block. What this yields gets the trace when the block has ended, or the reason that there is none."""
    phone = device.transport if isinstance(device, Phone) else None
    file = f"{FOLDER}/mobilize-{name}.pftrace"
    started = phone and phone.shell(f"echo {quote(config)} | perfetto --background --txt -c - -o {file}")
    pid = started and started.code == 0 and re.search(r"^(\d+)\s*$", started.text, re.MULTILINE)
    if not (phone and pid):
        said = f" The phone said: {started.text.strip()[-200:]}" if started else ""
        yield Tracing(problem=f"it needs Perfetto, which Android has from version 11.{said}")
        return
    trace = Tracing()
    try:
        yield trace
    finally:
        try:
            # Perfetto completes the file as it exits, so wait for that.
            ending = f"for i in $(seq 150); do [ -e /proc/{pid[1]} ] || break; sleep 0.1; done"
            phone.shell(f"kill {pid[1]}; {ending}")
            trace.content = phone.read(file, timeout_s=PULL_TIMEOUT_S)
            phone.remove(file)
            trace.problem = None if trace.content else "Perfetto started, but left no file."
        except PlatformError as error:
            trace.problem = str(error)


@contextmanager
def system_trace(device: Device, result: Result) -> Iterator[None]:
    """Trace the block into `result.system_trace`. A device that can't trace gets a warning."""
    trace = Tracing()
    try:
        with tracing(device, CONFIG, "system") as trace:
            yield
    finally:
        result.system_trace = trace.content
        result.warnings += [f"No system trace: {trace.problem}"] * bool(trace.problem)
