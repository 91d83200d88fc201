"""The download's bar, fed by huggingface_hub's own code."""

import logging
from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from mobilize.base.hub import open_snapshot
from mobilize.progress import Progress
from tests.support.hub import hub  # noqa: F401

# ruff: noqa: F811

FILES = {"a.safetensors": bytes(1000), "b.safetensors": bytes(500)}


class Positions(Progress, list):
    """Where the bar stood after each step that moved it."""

    @contextmanager
    def task(self, label, total=None, unit="steps"):
        self.total = total
        yield lambda amount: amount and self.append((self[-1] if self else 0) + amount)


def download(hub):
    hub.put("me/model", FILES)
    open_snapshot("me/model", None, (), bar := Positions()).download(list(FILES), bar)
    return bar


def test_a_plain_download_counts_each_byte_once(hub):
    assert (bar := download(hub), bar.total) == ([1000, 1500], 1500)


def test_a_download_through_xet_counts_each_byte_once_and_moves_before_any_is_written(hub, monkeypatch):
    def through_xet(repository, name, revision, tqdm_class):
        size = len(FILES[name])
        options = {"reconstruction_desc": name, "total": size, "log_level": logging.WARNING}
        with XetDownloadProgressReporter(tqdm_class=tqdm_class, **options) as reporter:
            for received, written in ((0.4, 0), (0.6, 0.5), (1.1, 0.5), (1.1, 1)):  # a retry receives bytes again
                reporter.update_progress(
                    SimpleNamespace(
                        total_bytes=size,
                        total_bytes_completed=int(written * size),
                        total_transfer_bytes_completed=int(received * size),
                        total_bytes_completion_rate=None,
                        total_transfer_bytes_completion_rate=None,
                    )
                )

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", through_xet)
    bar = download(hub)
    assert (bar[0], bar[-1], max(bar), bar.total) == (400, 1500, 1500, 1500)
