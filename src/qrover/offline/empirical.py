"""A log counted by (state, action, next state), and the empirical MDP that any part of its rows makes."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.logs.log import Log
from qrover.offline.chains import Chain, Preconditioner, trapped
from qrover.offline.folds import FEWEST_CLUSTERS
from qrover.tables.codes import ranks

# A pair lacks overlap if enough rows show it to fall short of this share, by some standard errors.
FULL_OVERLAP, OVERLAP_ROWS, OVERLAP_ERRORS = 0.99, 20, 3.5


class Sums(NamedTuple):
    """Of some rows."""

    rows: Floats  # for each outcome
    reward: Floats
    square: Floats  # of the rewards, for each pair

    def less(self, other: "Sums") -> "Sums":
        return Sums(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


class Counts:
    """The pairs (state, action) that a log shows, in order, and the outcomes of each.

    Two places follow the states: `unknown`, where a row leads if the log does not say, and `end`.

    If `reweighted`, and the log's propensities vary within a state, each row counts by the inverse of its
    propensity, scaled to a mean of 1 in its pair (Hájek, 1971). The rows of every action then stand for the
    whole state, whatever else drove the decisions. That fails in a state where part of the rows could not
    take some action. With `whole_states`, such a state is left as logged, and none of its pairs has overlap.
    """

    def __init__(self, log: Log, reweighted: bool = False, whole_states: bool = False) -> None:
        self.log, self.states = log, len(log.states)
        self.unknown, self.end, self.places = self.states, self.states + 1, self.states + 2
        keys, pair = grouped(log.state, len(log.actions), log.action)
        self.owner, self.action = np.divmod(keys, len(log.actions))
        self.state_start = self.owner.searchsorted(np.arange(self.states + 1))
        reached = log.next_state.astype(np.int32)
        reached[reached < 0] = self.unknown
        reached[log.terminated] = self.end
        keys, self.outcome = grouped(pair, self.places, reached)  # for each row
        self.pair, self.reached = (part.astype(np.int32) for part in np.divmod(keys, self.places))
        self.pair_start = self.pair.searchsorted(np.arange(len(self.owner) + 1)).astype(np.int32)
        self.row_weight: Floats | None = None
        self.design_effect: Floats = np.ones(len(self.owner))  # by which the weights raise a pair's variance
        self.overlap: Floats = np.ones(len(self.owner))  # the share of its state's rows that could take it
        if reweighted and log.propensity is not None:
            self._reweight(pair, 1 / log.propensity, whole_states)
        self.rows = np.bincount(self.outcome, self.row_weight, len(keys))  # for each outcome
        self.weight = self._weights()
        # Whether some of its rows may lead to no end: a whole episode that links up always does.
        self.loose = log.cut_off > 0 or log.episodes < FEWEST_CLUSTERS or _has_breaks(log)
        self.mean_reward, self.ending_rate = float(log.reward.mean()), (log.episodes - log.cut_off) / len(log)

    def _reweight(self, pair: Indices, inverse: Floats, whole_states: bool) -> None:
        rows, total, square = (np.bincount(pair, x) for x in (None, inverse, inverse**2))
        # The inverse propensities of a pair add up to the rows of its state, if each of those could take it.
        in_state = self.by_state(rows)[self.owner]
        short = total + OVERLAP_ERRORS * np.sqrt(np.maximum(square - total, 0)) < FULL_OVERLAP * in_state
        self.overlap = np.where(short & (rows >= OVERLAP_ROWS), total / in_state, 1.0)
        if whole_states and (partial := self.by_state(self.overlap < 1)[self.owner] > 0).any():
            self.overlap, inverse = 1.0 * ~partial, np.where(partial[pair], 1.0, inverse)
            total, square = np.where(partial, rows, total), np.where(partial, rows, square)
        if (design_effect := rows * square / total**2).max() > 1 + 1e-9:
            self.row_weight, self.design_effect = inverse * (rows / total)[pair], design_effect

    def _weights(self) -> Floats:
        """A row that was cut off did not end. The rows of its pair that were seen to go on stand for it."""
        weight, cut = np.ones(len(self.rows)), self.reached == self.unknown
        if cut.any():
            going = self.reached < self.states
            seen, lost = (self.by_pair(self.rows * which)[self.pair] for which in (going, cut))
            weight[going] += lost[going] / seen[going]
            weight[cut & (seen > 0)] = 0
        return weight

    def sums(self, outcome: Indices, reward: Floats, rows: Indices | slice) -> Sums:
        """Of some `rows`, which have these outcomes and rewards."""
        weight = None if self.row_weight is None else self.row_weight[rows]
        paid = reward if weight is None else weight * reward
        count, total, square = (
            np.bincount(outcome, x, len(self.weight)) * self.weight for x in (weight, paid, paid * reward)
        )
        return Sums(count, total, self.by_pair(square))

    @functools.cached_property
    def total(self) -> Sums:
        return self.sums(self.outcome, self.log.reward, slice(None))

    @functools.cached_property
    def link(self) -> Indices:
        """For each outcome, a number shared by all actions' outcomes between the same two states."""
        return grouped(self.owner[self.pair], self.places, self.reached)[1]

    def by_pair(self, by_outcome: Array) -> Floats:
        return np.add.reduceat(by_outcome, self.pair_start[:-1], dtype=float)

    def by_state(self, by_pair: Array) -> Array:
        return np.bincount(self.owner, by_pair, self.states)

    def for_outcomes(self, by_pair: Floats) -> Floats:
        return np.repeat(by_pair, np.diff(self.pair_start))

    def matrix(self, by_outcome: Floats) -> sparse.csr_array:
        """Pairs by places."""
        return sparse.csr_array((by_outcome, self.reached, self.pair_start), (len(self.owner), self.places))


def _has_breaks(log: Log) -> bool:
    return bool(((log.next_state[:-1] != log.state[1:]) & ~log.terminated[:-1]).any())


def grouped(major: Indices, span: int, minor: Indices) -> tuple[Indices, Indices]:
    """The different values of `major * span + minor` in rising order, and each item's place among them."""
    key = np.multiply(major, span, dtype=np.int64)
    key += minor
    distinct, (place,) = ranks([key])
    return distinct, place


def divided(above: Array | float, below: Array) -> Floats:
    """0 where there is nothing to divide by."""
    return np.divide(above, below, out=np.zeros(np.shape(below)), where=below > 0)


class EmpiricalModel:
    """The model that some rows make. A policy is a chance for each pair; values are for each place.

    A state of which they show nothing is taken to be worth as much as an average one.
    """

    def __init__(self, counts: Counts, sums: Sums, discount: float) -> None:
        self.counts, self.sums, self.discount = counts, sums, discount
        typical = counts.mean_reward / (1 - discount * (1 - counts.ending_rate))  # the average step, repeated
        self.visits = counts.by_pair(sums.rows)
        self.visits[self.visits < 1e-9] = 0  # what rounding leaves of a pair that was taken out
        self.state_visits = counts.by_state(self.visits)
        self.behaviour = divided(self.visits, self.state_visits[counts.owner])
        self.reward = divided(counts.by_pair(sums.reward), self.visits)
        self.transition = counts.matrix(sums.rows * counts.for_outcomes(divided(1.0, self.visits)))
        self.known: Flags = self.state_visits > 0
        self.fixed = np.append(np.where(self.known, 0.0, typical), [typical, 0.0])  # of places with no rows
        self.preconditioner = Preconditioner()
        if discount == 1:
            self._cut_out_traps(typical)

    def _cut_out_traps(self, typical: float) -> None:
        """A loop in which a record is cut off looks endless. One that pays nothing is worth 0."""
        if self.counts.loose and (stuck := trapped(self.chain(self.behaviour).matrix)[:-2]).any():
            self.known &= ~stuck
            self.fixed[:-2][stuck] = typical * (self.counts.by_state(abs(self.reward))[stuck] > 0)

    def chain(self, policy: Floats) -> Chain:
        counts, chance = self.counts, self.discount * policy * self.known[self.counts.owner]
        first = np.append(counts.pair_start[counts.state_start], counts.pair_start[[-1, -1]])
        data = self.transition.data * counts.for_outcomes(chance)
        return Chain(
            sparse.csr_array((data, counts.reached, first), (counts.places, counts.places)),
            self.preconditioner,
        )

    def q(self, values: Floats) -> Floats:
        return self.reward + self.discount * (self.transition @ values)

    def following(self, chosen: Indices, share: Floats | None = None) -> Floats:
        """Each state's chosen pair, for that pair's `share` of the time, and otherwise past practice."""
        taken = (chosen >= 0) * (1.0 if share is None else share[chosen])
        policy = self.behaviour * (1 - taken)[self.counts.owner]
        policy[chosen[chosen >= 0]] += taken[chosen >= 0]
        return policy

    def values(self, policy: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        paid = self.fixed.copy()
        paid[:-2] += self.known * self.counts.by_state(policy * self.reward)
        return self.chain(policy).values(paid, guess, accuracy)

    def occupancy(
        self, policy: Floats, start: Floats, guess: Floats | None = None, accuracy: float = 1e-12
    ) -> Floats:
        """How often, discounted, an episode is in each place."""
        return self.chain(policy).occupancy(start, guess, accuracy)

    def covered(self, wanted: Floats) -> Floats:
        """A policy as far as the rows show its actions, and past practice for the rest."""
        shown = wanted * (self.visits > 0) * self.counts.overlap
        return shown + (1 - self.counts.by_state(shown)).round(9).clip(0)[self.counts.owner] * self.behaviour

    def evaluated(self, wanted: Floats) -> tuple[Floats, Floats, Floats]:
        """The same policy, made to end, with its values and its Q-values."""
        policy, owner = self.ending(self.covered(wanted)), self.counts.owner
        values = self.values(policy)
        q = self.q(values)
        usual = np.where(self.known, self.counts.by_state(self.behaviour * q), values[:-2])
        return policy, values, np.where((self.visits > 0) & self.known[owner], q, usual[owner])

    def ending(self, policy: Floats) -> Floats:
        """At discount 1, the policy with a trace of past practice where it would otherwise never end."""
        if self.discount < 1 or not (stuck := trapped(self.chain(policy).matrix)).any():
            return policy
        counts = self.counts
        trace = (stuck[:-2] / (1 + counts.by_state(policy * self.visits)))[counts.owner]
        return self.ending((1 - trace) * policy + trace * self.behaviour)
