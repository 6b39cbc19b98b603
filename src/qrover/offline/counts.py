"""A log counted by (state, action, next state), and the model that any part of its rows makes."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.tables.codes import ranks
from qrover.logs.log import Log
from qrover.offline.chains import Chain, trapped
from qrover.offline.folds import FEWEST_CLUSTERS


class Sums(NamedTuple):
    """Of some rows."""

    rows: Floats  # for each outcome
    reward: Floats
    square: Floats  # of the rewards, for each pair

    def less(self, other: "Sums") -> "Sums":
        return Sums(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


class Tally:
    """The pairs (state, action) that a log shows, in order, and the outcomes of each.

    Two places follow the states: `unknown`, where a row leads if the log does not say, and `end`.
    """

    def __init__(self, log: Log) -> None:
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
        self.rows = np.bincount(self.outcome, minlength=len(keys))  # for each outcome
        self.weight = self._weights()
        # Whether some of its rows may lead to no end: a whole episode that links up always does.
        self.loose = log.cut_off > 0 or log.episodes < FEWEST_CLUSTERS or _has_breaks(log)
        self.mean_reward, self.ending_rate = float(log.reward.mean()), (log.episodes - log.cut_off) / len(log)

    def _weights(self) -> Floats:
        """A row that was cut off did not end. The rows of its pair that were seen to go on stand for it."""
        weight, cut = np.ones(len(self.rows)), self.reached == self.unknown
        if cut.any():
            going = self.reached < self.states
            seen, lost = (self.by_pair(self.rows * which)[self.pair] for which in (going, cut))
            weight[going] += lost[going] / seen[going]
            weight[cut & (seen > 0)] = 0
        return weight

    def sums(self, outcome: Indices, reward: Floats) -> Sums:
        size = len(self.weight)
        count, total, square = (
            np.bincount(outcome, x, size) * self.weight for x in (None, reward, reward**2)
        )
        return Sums(count, total, self.by_pair(square))

    @functools.cached_property
    def total(self) -> Sums:
        return self.sums(self.outcome, self.log.reward)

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


def ratio(above: Array | float, below: Array) -> Floats:
    """0 where there is nothing to divide by."""
    return np.divide(above, below, out=np.zeros(np.shape(below)), where=below > 0)


class Counted:
    """The model that some rows make. A policy is a chance for each pair; values are for each place.

    A state of which they show nothing is taken to be worth as much as an average one.
    """

    def __init__(self, tally: Tally, sums: Sums, discount: float) -> None:
        self.tally, self.sums, self.discount = tally, sums, discount
        typical = tally.mean_reward / (1 - discount * (1 - tally.ending_rate))  # the average step, repeated
        self.visits = tally.by_pair(sums.rows)
        self.visits[self.visits < 0.5] = 0  # what rounding leaves of a pair that was taken out
        self.state_visits = tally.by_state(self.visits)
        self.practice = ratio(self.visits, self.state_visits[tally.owner])
        self.reward = ratio(tally.by_pair(sums.reward), self.visits)
        self.transition = tally.matrix(sums.rows * tally.for_outcomes(ratio(1.0, self.visits)))
        self.known: Flags = self.state_visits > 0
        self.fixed = np.append(np.where(self.known, 0.0, typical), [typical, 0.0])  # of places with no rows
        self.stalls: list[bool] = []
        if discount == 1:
            self._cut_out_traps(typical)

    def _cut_out_traps(self, typical: float) -> None:
        """A loop in which a record is cut off looks endless. One that pays nothing is worth 0."""
        if self.tally.loose and (stuck := trapped(self.chain(self.practice).matrix)[:-2]).any():
            self.known &= ~stuck
            self.fixed[:-2][stuck] = typical * (self.tally.by_state(abs(self.reward))[stuck] > 0)

    def chain(self, policy: Floats) -> Chain:
        tally, chance = self.tally, self.discount * policy * self.known[self.tally.owner]
        first = np.append(tally.pair_start[tally.state_start], tally.pair_start[[-1, -1]])
        data = self.transition.data * tally.for_outcomes(chance)
        return Chain(
            sparse.csr_array((data, tally.reached, first), (tally.places, tally.places)), self.stalls
        )

    def q(self, values: Floats) -> Floats:
        return self.reward + self.discount * (self.transition @ values)

    def following(self, chosen: Indices, share: Floats | None = None) -> Floats:
        """Each state's chosen pair, for that pair's `share` of the time, and otherwise past practice."""
        taken = (chosen >= 0) * (1.0 if share is None else share[chosen])
        policy = self.practice * (1 - taken)[self.tally.owner]
        policy[chosen[chosen >= 0]] += taken[chosen >= 0]
        return policy

    def values(self, policy: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        paid = self.fixed.copy()
        paid[:-2] += self.known * self.tally.by_state(policy * self.reward)
        return self.chain(policy).values(paid, guess, accuracy)

    def occupancy(
        self, policy: Floats, start: Floats, guess: Floats | None = None, accuracy: float = 1e-12
    ) -> Floats:
        """How often, discounted, an episode is in each place."""
        return self.chain(policy).occupancy(start, guess, accuracy)

    def ending(self, policy: Floats) -> Floats:
        """At discount 1, the policy with a trace of past practice where it would otherwise never end."""
        if self.discount < 1 or not (stuck := trapped(self.chain(policy).matrix)).any():
            return policy
        tally = self.tally
        trace = (stuck[:-2] / (1 + tally.by_state(policy * self.visits)))[tally.owner]
        return self.ending((1 - trace) * policy + trace * self.practice)
