"""Rare, large losses, for which an allowance in standard deviations is not enough."""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.offline.empirical import EmpiricalModel, divided
from qrover.offline.ranges import residual_range

TAIL_FROM = 4.0  # standard deviations


def tail_losses(errors: Floats) -> Floats:
    """By how much each TD error falls short of what ordinary noise explains. Nearly all are 0."""
    return np.maximum(errors.mean() - TAIL_FROM * errors.std() - errors, 0)


class TailLosses:
    """Those of the rows of a counted log, by the TD errors of a policy with these `values`.

    `residuals` is the range of a row's luck: of its error within its pair, or of a tail loss.
    """

    def __init__(self, model: EmpiricalModel, values: Floats) -> None:
        counts = self.counts = model.counts
        reward, seen = counts.log.reward, counts.weight > 0
        ahead, q = model.discount * values[counts.reached], counts.for_outcomes(model.q(values))
        ahead = np.where(seen, ahead, q - counts.for_outcomes(model.reward))
        losses = tail_losses(reward + (ahead - values[counts.owner[counts.pair]])[counts.outcome])
        self.rows = np.flatnonzero(losses)
        self.loss, self.pair = losses[self.rows], counts.pair[counts.outcome[self.rows]]
        self.residuals = residual_range(counts.log, reward + (ahead - q)[counts.outcome], -self.loss)

    def hidden(self, model: EmpiricalModel, left_out: Indices) -> Floats:
        """For each pair: the mean loss that its rows may have missed, beyond that of its rivals.

        An action's rate of losses is taken over all states, with one more loss as large as the worst of any
        action. That rate is the prior of each of its pairs, and weighs as much as one loss does.
        """
        counts, loss = self.counts, self.loss * ~np.isin(self.rows, left_out)
        if not (worst := loss.max(initial=0)):
            return np.zeros(len(counts.owner))
        seen = np.bincount(self.pair, loss, len(counts.owner))
        rate = (np.bincount(counts.action, seen) + worst) / (np.bincount(counts.action, model.visits) + 1)
        expected = (seen + worst) / (model.visits + worst / rate[counts.action])
        missed = np.maximum(expected - divided(seen, model.visits), 0)
        return np.maximum(missed - counts.by_state(model.behaviour * missed)[counts.owner], 0)
