"""GPU work that LiteRT-LM has moved to the CPU, which it reports only in its log."""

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
