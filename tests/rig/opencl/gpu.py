"""One phone's GPU: what it claims to be, and what it has been made to do."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

CLAIMS = {
    "adreno": ["QUALCOMM Adreno(TM) 750", "QUALCOMM", "OpenCL 3.0 Adreno(TM) 750", "OpenCL C 3.0 Adreno(TM) 750"],
    "mali": ["Mali-G715 r0p0", "ARM", "OpenCL 3.0 v1.r44p0", "OpenCL C 3.0 v1.r44p0"],
}


@dataclass(frozen=True)
class Launch:
    source: str
    written: int  # the bytes of the memory that it has as outputs, apart from a cache that it writes in place
    after_wait: bool  # whether the runtime had waited for all earlier launches


class Gpu:
    """`driver.c` describes the files."""

    def __init__(self, folder: Path):
        self.folder = folder

    def pose_as(self, maker):
        (self.folder / "device").write_text("".join(f"{line}\n" for line in CLAIMS[maker]))

    def run_nothing(self):
        (self.folder / "dry").touch()

    def force(self, tokens, vocabulary):
        """From the next load on, make the steps choose these tokens, and keep the logits that they gave."""
        np.array([vocabulary, *tokens], np.int32).tofile(self.folder / "forced")

    def logits(self):
        vocabulary = np.fromfile(self.folder / "forced", np.int32)[0]
        return np.fromfile(self.folder / "logits", np.float32).reshape(-1, vocabulary)

    def held_bytes(self):
        """The memory that was held after each allocation or release, since the last load."""
        return list(accumulate(int(amount) for (amount,) in self._events("hold")))

    def steps(self):
        """The launches from each step's logits to the next one's. Those before the first logits are left out.

        Kernels that came from the weight cache have no source, so only a phone's first load can be told apart.
        """
        found, kernel = [[]], cache(self._kernel)
        ranking = {number for (number,) in self._events("ranks")}
        for before, (kind, *rest) in pairwise(self._lines()):
            if kind != "launch":
                continue
            number, *arguments = rest
            source, outputs = kernel(number)
            sizes = [size for index, size in (map(int, each.split(":")) for each in arguments) if index in outputs]
            found[-1].append(Launch(source, sum(sizes), before == ["wait"]))
            if number in ranking:
                found.append([])
        return found[1:-1]

    def _kernel(self, number):
        source = (self.folder / f"{number}.cl").read_text()
        parameters = re.search(r"MAIN_FUNCTION\((.*?)\)\s*\{", source, re.DOTALL)[1].split(",")
        return source, {index for index, each in enumerate(parameters) if "dst" in each or "write_only" in each}

    def _events(self, kind):
        return [rest for first, *rest in self._lines() if first == kind]

    def _lines(self):
        return map(str.split, (self.folder / "trace").read_text().splitlines())
