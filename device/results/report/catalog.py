"""catalog.json: the chosen bundles, for the Android library."""

from collections.abc import Sequence
from urllib.parse import quote

from mobilize.base.native import RUNTIME_VERSION
from mobilize.catalog import Entry, catalog_text
from mobilize.device.results.result import Result

ORIGIN = "mobilize --choose"


def render_catalog(chosen: Sequence[Result]) -> bytes:
    """A phone that isn't named takes the first entry that it fits, so those that need the most memory come first."""
    entries: dict[object, Entry] = {}
    for result in chosen:
        model, setup = result.model, result.setup
        entry = entries.setdefault(
            (model.sha256, result.variant, setup.context),
            Entry(
                url=quote(model.name.lstrip("/")),
                size_bytes=model.size_bytes,
                sha256=model.sha256,
                cache_bytes=model.cache_bytes or model.size_bytes,
                ram_bytes=0,
                runtime=(result.runtime and result.runtime.version) or RUNTIME_VERSION,
                backend=setup.backend,
                threads=setup.threads,
                context=setup.context,
            ),
        )
        needed = max(model.predicted_peak_bytes or 0, result.memory.total_bytes or 0)
        entry.ram_bytes = min(entry.ram_bytes or needed, needed)  # so that each phone fits what it was chosen for
        if result.device.kind == "android" and result.device.model:
            entry.phones = sorted({*(entry.phones or ()), result.device.model})
    return catalog_text(sorted(entries.values(), key=lambda entry: -entry.ram_bytes), ORIGIN).encode()
