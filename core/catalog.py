"""The catalog from which the Android library downloads and updates a model. docs/formats.md lists the keys."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Self
from urllib.parse import quote

from pydantic import BaseModel

from mobilize.base.native import RUNTIME_VERSION
from mobilize.bundle.reader import BACKENDS, Bundle
from mobilize.caches.weights_size import largest_cache_bytes
from mobilize.errors import BadInputError

SCHEMA = 1
FILE = "catalog.json"


class Entry(BaseModel):
    url: str
    size_bytes: int
    sha256: str
    cache_bytes: int
    ram_bytes: int
    runtime: str
    backend: str
    threads: int | None = None
    context: int | None = None
    phones: list[str] | None = None

    @classmethod
    def of(cls, bundle: Bundle, sha256: str) -> Self:
        """The entry of a bundle that is published beside the catalog, from what it says of itself."""
        if not (backends := [name for name in bundle.backends if name in BACKENDS]):
            raise BadInputError(
                f"{bundle.path} runs only on the {bundle.backends[0]}. An app needs a CPU or GPU bundle."
            )
        return cls(
            url=quote(bundle.path.name, errors="surrogateescape"),
            size_bytes=bundle.size,
            sha256=sha256,
            cache_bytes=largest_cache_bytes(bundle),
            ram_bytes=(bundle.manifest and bundle.manifest.predicted_peak_bytes) or bundle.size,
            runtime=bundle.metadata.min_runtime_version or RUNTIME_VERSION,
            backend=backends[0],
        )


def catalog_text(entries: Sequence[Entry], origin: str | None = None) -> str:
    """The catalog of these entries, best first."""
    files = Counter(url for url, _ in {(entry.url, entry.sha256) for entry in entries})
    if clash := next((url for url, count in files.items() if count > 1), None):
        raise BadInputError(
            f"Two different bundles are named {clash}, and a catalog needs a name for each. Rename one."
        )
    listed = [entry.model_dump(exclude_none=True) for entry in entries]
    return json.dumps({"schema": SCHEMA, **({"origin": origin} if origin else {}), "bundles": listed}, indent=2) + "\n"
