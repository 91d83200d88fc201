"""How large a bundle's weight cache will be, from its graphs. The app has the same arithmetic, in CacheSize.java."""

from mobilize.bundle.graphs import constants
from mobilize.bundle.reader import Bundle

# Of the weights, and in bytes: padding and the index and, on a GPU, the compiled programs.
_MARGINS = {"cpu": (0.01, 100_000), "gpu": (0.05, 16_000_000)}


def cache_bytes(bundle: Bundle, backend: str) -> int:
    """A little more than the runtime writes at the first load.

    The CPU's cache holds every matrix that is multiplied, with 16-bit ones widened to 32 bits.
    """
    weights = sum(section.size for section in bundle.sections if section.kind in ("TFLiteModel", "TFLiteWeights"))
    if backend == "cpu":
        for constant in constants(bundle):
            weights += constant.size_bytes * (-1 if constant.only_looked_up else constant.is_float16)
    share, least = _MARGINS[backend]
    return int(weights * (1 + share)) + least
