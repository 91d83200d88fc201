"""Prompt lookup: guess that the reply goes on as an earlier passage did."""

import numpy as np

from mobilize.export.model.guessing.source import Moment, Source
from mobilize.export.model.guessing.tree import DEPTH, NONE, Candidates

POINTS = (8, 4, 2, 2, 1, 1)  # a passage scores these for matching the last token, the one before it, and so on
PASSAGES = 3
SEARCHED = 16384  # the most recent tokens
# The log of the odds that a passage's next token is right is SLOPE * (score - EVEN_SCORE), and grows by GROWTH with
# each token that was. These were fitted to replies of SmolLM2-360M and 1.7B.
SLOPE, EVEN_SCORE, GROWTH = 0.45, 13, 0.5
HIGHEST_CHANCE = 0.95


class Lookup(Source):
    kind = "lookup"

    def propose(self, moment: Moment) -> Candidates:
        g = moment.history.graph
        length = min(moment.history.shape[0], SEARCHED)
        lags = len(POINTS)
        position = moment.new.start.cast("float32")
        skipped = (position - (length - 1)).clip(0)
        now = position - skipped  # the new token's place among those searched
        places = np.arange(length)
        recent = moment.history.narrow(0, skipped.cast("int32"), length)
        known = (recent - NONE) * ((now + 1) - places).clip(0, 1) + NONE
        ids = g.concat([g.constant([NONE] * (lags - 1)), known, g.constant([NONE] * DEPTH)], 0)

        # Row i has the ids that lie lags - 1 - i before each place. Of equal scores, the latest wins.
        before = g.concat([ids.narrow(0, row, length).reshape(1, -1) for row in range(lags)], 0)
        last = ids.narrow(0, now.cast("int32"), lags).reshape(-1, 1)
        lost = g.reduce("SUM", g.unary("ABS", before - last).clip(high=1) * np.array(POINTS[::-1])[:, None], 0)
        scores, ends = g.top(
            ((sum(POINTS) + places / (2 * length)) - lost.reshape(-1)) * (now - places).clip(0, 1), PASSAGES
        )
        chains = g.gather(ids, ends.reshape(-1, 1) + (lags + np.arange(DEPTH)))

        logs = (g.unary("FLOOR", scores).reshape(-1, 1) - EVEN_SCORE) * SLOPE
        odds = g.unary("EXP", logs)
        first = odds / (g.reduce("SUM", odds, 0) + 1)
        later = g.unary("LOGISTIC", logs + GROWTH * np.arange(1, DEPTH)).clip(high=HIGHEST_CHANCE)
        return Candidates.along(chains, g.concat([first, later], 1) * (chains - NONE).clip(high=1))
