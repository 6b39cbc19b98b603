"""Correcting a fitted Q-function by its errors on rows that it has not seen.

As for a table, each error is weighted by how much more often the policy would meet its row than the log did.
The weights come from a coarse model, whose states are cells of nearby points.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import vq

from qrover.core.arrays import Array, Arrays, Floats, Indices
from qrover.core.labels import Labels
from qrover.logs.log import Log
from qrover.offline.counts import Counted, Sums, Tally, ratio
from qrover.offline.folds import RECENT_STEPS, Folds

ROWS_A_CELL, MOST_CELLS = 300, 200
HIGHEST_ODDS = 3.0  # of each of the recent steps


class Corrected(NamedTuple):
    fitted: float  # what the Q-function itself says
    mean: float
    parts: Floats  # of the error, for each piece


class Cells:
    def __init__(self, log: Log, scaled: Array, discount: float, rng: np.random.Generator) -> None:
        self.log, self.discount = log, discount
        count = int(np.clip(len(log) // ROWS_A_CELL, 1, MOST_CELLS))
        cell = np.append(vq(scaled, scaled[rng.choice(log.state, count, replace=False)])[0], -1)
        self.cell = cell[log.state]
        self.start = np.bincount(cell[log.starts], minlength=count + 2) / len(log.starts)
        coarse: Arrays = {"state": self.cell, "next_state": cell[log.next_state], "action": log.action * 0}
        self.tally = Tally(replace(log, states=Labels.of(count), **coarse))  # type: ignore[arg-type]

    def weights(self, odds: Floats) -> Floats:
        """For each row. Its `odds` are the chance of its action under the policy, over that in the log."""
        tally, odds = self.tally, self._like(np.ones(len(odds)), odds)
        count = np.bincount(tally.outcome, odds) * tally.weight
        model = Counted(tally, Sums(count, count * 0, np.zeros(len(tally.owner))), self.discount)
        occupancy = model.occupancy(model.practice, self.start)[:-2] * model.known
        weight = ratio(occupancy, model.state_visits)[self.cell] * odds * tally.weight[tally.outcome]
        recent, step = np.ones(len(odds)), self.log.step
        for back in range(1, RECENT_STEPS + 1):
            recent *= np.where(step >= back, np.minimum(np.roll(odds, back), HIGHEST_ODDS), 1)
        return (weight + self._like(weight, weight * recent)) / 2

    def correct(self, folds: Folds, held: Indices, weight: Floats, values: Floats, q: Floats) -> Corrected:
        """By the `held` pieces. `values` are for each point, and `q` is what was expected of each row."""
        log, first = self.log, folds.piece_start[:-1]
        errors = np.add.reduceat(weight * (log.reward + self.ahead(values) - q), first)[held]
        errors *= len(first) / len(held)
        start = (
            values[log.state[first[held]]] if folds.whole else np.full(len(held), values[log.starts].mean())
        )
        fitted = float(start.mean())
        return Corrected(fitted, fitted + float(errors.sum()), errors + (start - fitted) / len(held))

    def ahead(self, values: Floats) -> Floats:
        """The discounted value of where each row led. If that is unknown, it is taken to have stayed."""
        log = self.log
        return (
            self.discount * values[np.where(log.next_state < 0, log.state, log.next_state)] * ~log.terminated
        )

    def _like(self, model: Floats, weight: Floats) -> Floats:
        """`weight`, scaled so that in each cell it adds up as `model` does."""
        return weight * ratio(np.bincount(self.cell, model), np.bincount(self.cell, weight))[self.cell]
