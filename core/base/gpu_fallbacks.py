"""GPU work that LiteRT-LM has moved to the CPU or left undone, which it reports only in its log."""

import re

_FALLBACK = re.compile(
    r"falling back to CPU|\b[1-9]\d* operations will run on the CPU|adapterType=CPU"
    r"|with delegate \(TfLiteXNNPackDelegate\).*\((prefill|decode)",
    re.IGNORECASE,
)
FALLBACK_WARNING = "Part of the GPU's work runs on the CPU. The runtime logged: {}"


def fallback_lines(log: str) -> list[str]:
    lines = (line.rpartition("] ")[2].strip()[:200] for line in log.splitlines() if _FALLBACK.search(line))
    return list(dict.fromkeys(lines))


def broken_kernel(log: str) -> str | None:
    """WebGPU skips a kernel that it can't compile, and the model then answers garbage with no error.

    It also refuses to copy zeros into a narrow cache. That does no harm, since new memory holds zeros.
    """
    found = re.search(r"Validation error: (?!bytesPerRow|\[Invalid CommandBuffer)(.{1,200})", log)
    return found and f"a GPU kernel is invalid, so its answers would be wrong ({found[1]}). Use the CPU"
