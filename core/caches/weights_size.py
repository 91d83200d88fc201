"""How large a bundle's weight cache will be, from its graphs."""

from mobilize.bundle.graphs import constants
from mobilize.bundle.reader import Bundle

# A share of the weights and a number of bytes, added for padding, the index and a GPU's compiled programs.
_MARGINS = {"cpu": (0.01, 100_000), "gpu": (0.05, 16_000_000)}


def cache_bytes(bundle: Bundle, backend: str) -> int:
    """Estimates the weight cache's size, a little above what the runtime writes at the first load.

    The CPU's cache holds every matrix that is multiplied, with 16-bit ones widened to 32 bits.
    """
    weights = sum(section.size for section in bundle.sections if section.kind in ("TFLiteModel", "TFLiteWeights"))
    if backend == "cpu":
        for constant in constants(bundle):
            # Takes away a table that is only looked up, and counts a float16 matrix twice.
            weights += constant.size_bytes * (-1 if constant.only_looked_up else constant.is_float16)
    share, least = _MARGINS[backend]
    return int(weights * (1 + share)) + least


def largest_cache_bytes(bundle: Bundle) -> int:
    """On any of the bundle's backends, since an app may fall back to each."""
    return max((cache_bytes(bundle, backend) for backend in bundle.backends if backend in _MARGINS), default=0)
