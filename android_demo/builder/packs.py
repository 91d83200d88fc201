"""A bundle in Google Play's install-time AI packs, and the asset that tells the library how to join them."""

import json
import math
from collections.abc import Iterable

from mobilize.base.units import format_bytes
from mobilize.bundle.graphs import constants
from mobilize.bundle.reader import Bundle
from mobilize.catalog import Entry
from mobilize.errors import BadInputError

SCHEMA = 1
LISTING = "mobilize-packs.json"

# Play takes 1.5 GB in a pack, and 4 GB in all that one phone installs. It counts compressed bytes, by a method that it
# doesn't publish. These limits count plain bytes, and leave room for a pack's other files and for the app.
MAX_PART_BYTES = 1_490_000_000
MAX_BUNDLE_BYTES = 3_950_000_000

# The bytes of a weight with its share of the scales and of the graph.
INT8_BYTES, INT4_BYTES = 1.005, 0.57


def listing(entry: Entry, packs: Iterable[str]) -> str:
    facts = entry.model_dump(include={"size_bytes", "sha256", "cache_bytes", "ram_bytes"})
    return json.dumps({"schema": SCHEMA, **facts, "parts": list(map(asset_of, packs))}, indent=2) + "\n"


def asset_of(pack: str) -> str:
    return f"{pack}.litertlm"


def parts(size: int) -> dict[str, range]:
    """Cuts a bundle into the fewest packs of equal size. Returns each pack's name and its range of bytes."""
    count = -(-size // MAX_PART_BYTES)
    return {f"model_{n + 1}": range(size * n // count, size * (n + 1) // count) for n in range(count)}


def require_fit(bundle: Bundle) -> None:
    if bundle.size <= MAX_BUNDLE_BYTES:
        return
    limit = format_bytes(MAX_BUNDLE_BYTES)
    sizes = estimate_sizes(bundle)
    advice = "No recipe would fit. Use a smaller model, or let your app download this one at its first run."
    if sizes["int8"] <= MAX_BUNDLE_BYTES:
        advice = f"Export it with --quant int8, which takes about {format_bytes(sizes['int8'])}."
    elif sizes["int4"] <= MAX_BUNDLE_BYTES:
        advice = (
            f"Export it with --quant int4, which takes about {format_bytes(sizes['int4'])}, or fill the room with "
            f"--quant int4-mix --max-size {limit.replace(' ', '')}."
        )
    raise BadInputError(
        f"{bundle.path} is {format_bytes(bundle.size)}. Google Play installs 4 GB at most, which leaves {limit} for "
        f"the bundle.\n{advice}"
    )


def estimate_sizes(bundle: Bundle) -> dict[str, float]:
    """Estimates the bundle's size as int8, and as int4 with the embedding and the head kept in int8."""
    matrices = [constant for constant in constants(bundle) if len(constant.shape) == 2]
    if not matrices:
        return {"int8": bundle.size, "int4": bundle.size}
    looked_up = {matrix.shape for matrix in matrices if matrix.only_looked_up}
    largest = max((matrix.shape for matrix in matrices), key=math.prod)  # a head that is also the embedding
    tables = sum(math.prod(matrix.shape) for matrix in matrices if matrix.shape in looked_up | {largest})
    layers = sum(math.prod(matrix.shape) for matrix in matrices) - tables
    rest = bundle.size - sum(part.size for part in bundle.sections if part.kind == "TFLiteModel") + tables * INT8_BYTES
    return {"int8": rest + layers * INT8_BYTES, "int4": rest + layers * INT4_BYTES}
