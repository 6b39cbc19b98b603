"""Correcting a fitted Q-function by its errors on rows that it has not seen.

As for a table, each error is weighted by how much more often the policy would meet its row than the log did.
The weights come from a coarse model, whose states are cells of nearby points.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import vq

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.labels import Labels
from qrover.logs.log import Log
from qrover.offline.counts import Counted, Sums, Tally, ratio
from qrover.offline.folds import Folds

ROWS_A_CELL, MOST_CELLS = 300, 200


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
        coarse = replace(
            log,
            states=Labels.of(count),
            state=self.cell,
            next_state=cell[log.next_state],
            action=log.action * 0,
        )
        self.tally = Tally(coarse)

    def weights(self, odds: Floats) -> Floats:
        """For each row. Its `odds` are the chance of its action under the policy, over that under past practice."""
        tally, size = self.tally, self.tally.states
        odds = (
            odds
            * ratio(np.bincount(self.cell, minlength=size), np.bincount(self.cell, odds, size))[self.cell]
        )
        count = np.bincount(tally.outcome, odds) * tally.weight
        model = Counted(tally, Sums(count, count * 0, np.zeros(len(tally.owner))), self.discount)
        occupancy = model.occupancy(model.practice, self.start)[:-2] * model.known
        return ratio(occupancy, model.state_visits)[self.cell] * odds * tally.weight[tally.outcome]

    def correct(
        self, folds: Folds, held: Indices, weight: Floats, values: Floats, expected: Floats
    ) -> Corrected:
        """By the `held` pieces. `values` are for each point, and `expected` is the Q-value of each row."""
        log, first = self.log, folds.piece_start[:-1]
        ahead = np.where(log.next_state < 0, values[log.state], values[log.next_state]) * ~log.terminated
        errors = np.add.reduceat(weight * (log.reward + self.discount * ahead - expected), first)[held]
        start = (
            values[log.state[first[held]]] if folds.whole else np.full(len(held), values[log.starts].mean())
        )
        errors *= len(first) / len(held)
        return Corrected(
            float(start.mean()),
            float(start.mean() + errors.sum()),
            errors + (start - start.mean()) / len(held),
        )
