"""The empirical MDP: the maximum-likelihood model of some observed transitions.

    P(s' | s, a) = N(s, a, s') / N(s, a)        R(s, a) = Σ r / N(s, a)

To plan in it as if it were true is called certainty equivalence (Sutton and Barto, 2018, section 6.3).
"""

from dataclasses import dataclass

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics

ROUNDING = 1e-12  # weighted counts that add up to their total may miss it by this fraction


@dataclass(frozen=True, kw_only=True, eq=False)
class TransitionCounts:
    """The sufficient statistics of an empirical MDP. Counts may be weighted.

    As in `Dynamics`, a row is a (state, action), and an outcome is one of its next states. The visits of a
    row that none of its outcomes accounts for ended the episode.
    """

    visits: Floats  # for each row: N(s, a)
    reward_sum: Floats  # for each row
    row: Indices  # for each outcome, in rising order
    next_state: Indices  # for each outcome
    count: Floats  # for each outcome: N(s, a, s')

    def mean_reward(self) -> Floats:
        """R(s, a) for each row, or 0 for one that was never visited."""
        return safe_divide(self.reward_sum, self.visits)

    def probability(self) -> Floats:
        """P(s' | s, a) for each outcome, or 0 for those of a row that was never visited."""
        return safe_divide(self.count, self.visits[self.row])

    def dynamics(
        self,
        state_start: Indices,
        kept: Flags,
        terminal_value: Floats | float = 0.0,
        action: Indices | None = None,
    ) -> Dynamics:
        """The model of the `kept` rows, which must all have been visited.

        `state_start` gives each state's rows, kept or not. A state that is left with none is terminal, and is
        worth `terminal_value`. Without an `action` for each row, the kept rows are numbered from 0.
        """
        rows, outcomes = np.flatnonzero(kept), kept[self.row] & (self.count > 0)
        counts = TransitionCounts(
            visits=self.visits[rows],
            reward_sum=self.reward_sum[rows],
            row=(kept.cumsum() - 1)[self.row[outcomes]],
            next_state=self.next_state[outcomes],
            count=self.count[outcomes],
        )
        ending = 1 - np.bincount(counts.row, counts.count, len(rows)) / counts.visits
        kept_start = rows.searchsorted(state_start)
        return Dynamics(
            state_start=kept_start,
            action=(np.arange(len(rows)) if action is None else action[rows]).astype(np.int32),
            reward=counts.mean_reward(),
            ending=np.where(ending > ROUNDING, ending, 0.0),
            row_start=counts.row.searchsorted(np.arange(len(rows) + 1)),
            next_state=counts.next_state.astype(np.int32),
            probability=counts.probability(),
            terminal_value=np.where(np.diff(kept_start) == 0, terminal_value, 0.0),
        )


def censoring_weights(row: Indices, count: Array, continued: Flags, censored: Flags) -> Floats:
    """The inverse-probability-of-censoring weight of each outcome. All arguments are for each outcome.

    A `censored` transition did not end the episode, but its next state was not recorded. To drop it would
    overstate the probability of ending. So its count moves to the outcomes of its row that are known to have
    `continued`, and its own weight is 0. In a row with no such outcome, it keeps a weight of 1.
    """
    if not censored.any():
        return np.ones(len(count))
    observed, missing = (np.bincount(row, count * which)[row] for which in (continued, censored))
    return np.where(censored & (observed > 0), 0.0, 1 + continued * safe_divide(missing, observed))


def safe_divide(numerator: Array | float, denominator: Array) -> Floats:
    """The quotient, or 0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(np.shape(denominator)), where=denominator > 0)
