"""The empirical MDP of a log with labelled states.

`LogCounts` numbers the log's transitions once. An `EmpiricalModel` is the maximum-likelihood model of any of
its rows. All such models share one sparsity pattern, so that of the other folds costs a subtraction, and a
policy from one can be evaluated in another. `estimate_model` gives users the model of all rows, as an `MDP`.
"""

import functools
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.labels import Labels
from qrover.core.objective import signed
from qrover.logs.log import Log, check_log
from qrover.mdp.assemble import RawModel
from qrover.mdp.empirical import TransitionCounts, censoring_weights, safe_divide
from qrover.mdp.model import MDP
from qrover.offline.cross_fitting import FEWEST_CLUSTERS
from qrover.planning.linear import MarkovChain, Preconditioner, recurrent_states
from qrover.tables.codes import ranks

# A pair lacks overlap if enough rows show it to fall short of this fraction, by some standard errors.
FULL_OVERLAP, OVERLAP_ROWS, OVERLAP_ERRORS = 0.99, 20, 3.5


class DistinctPairs(NamedTuple):
    major: Indices  # for each distinct pair, in rising order
    minor: Indices
    code: Indices  # for each item: the position of its pair


def distinct_pairs(major: Indices, minor: Indices, minor_count: int) -> DistinctPairs:
    """The different (major, minor) among some items, where 0 <= minor < `minor_count`."""
    key = np.multiply(major, minor_count, dtype=np.int64)
    key += minor
    keys, (code,) = ranks([key])
    return DistinctPairs(keys // minor_count, keys % minor_count, code)


class RowSums(NamedTuple):
    """Weighted sums over some of a log's rows."""

    rows: Floats  # for each outcome
    reward: Floats  # for each outcome
    squared_reward: Floats  # for each pair

    def minus(self, other: "RowSums") -> "RowSums":
        return RowSums(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


class LogCounts:
    """The pairs (s, a) that a log shows, in order, and the outcomes (s, a, s') of each.

    Two sentinel states follow the log's own: `censored`, where a row leads if the log does not say, and
    `terminal`. Values and occupancies have a cell for each of those too, which `[counts.logged]` leaves out.

    If `reweighted`, and the log's propensities vary within a state, each row counts by the inverse of its
    propensity, scaled to a mean of 1 in its pair (Hájek, 1971). The rows of every action then stand for the
    whole state, whatever else drove the decisions. That fails in a state where part of the rows could not
    take some action. With `whole_states`, such a state is left as logged, and none of its pairs has overlap.
    """

    def __init__(self, log: Log, reweighted: bool = False, whole_states: bool = False) -> None:
        self.log, self.states = log, len(log.states)
        self.logged = slice(self.states)
        self.censored, self.terminal, self.size = self.states, self.states + 1, self.states + 2
        self.pair_state, self.pair_action, row_pair = distinct_pairs(log.state, log.action, len(log.actions))
        self.pairs = len(self.pair_state)
        self.state_start = self.pair_state.searchsorted(np.arange(self.states + 1))

        next_state = log.next_state.astype(np.int32)
        next_state[next_state < 0] = self.censored
        next_state[log.terminated] = self.terminal
        outcomes = distinct_pairs(row_pair, next_state, self.size)
        self.row_outcome = outcomes.code
        self.outcome_pair, self.next_state = outcomes.major.astype(np.int32), outcomes.minor.astype(np.int32)
        self.pair_start = self.outcome_pair.searchsorted(np.arange(self.pairs + 1)).astype(np.int32)

        self.row_weight: Floats | None = None
        self.design_effect: Floats = np.ones(self.pairs)  # by which the weights raise a pair's variance
        self.overlap: Floats = np.ones(self.pairs)  # the fraction of its state's rows that could take it
        if reweighted and log.propensity is not None:
            self._weight_by_propensity(row_pair, 1 / log.propensity, whole_states)
        self.outcome_rows = np.bincount(self.row_outcome, self.row_weight)
        self.censoring_weight = censoring_weights(
            self.outcome_pair,
            self.outcome_rows,
            self.next_state < self.states,
            self.next_state == self.censored,
        )
        # Whole, unbroken episodes lead from each of their states to an ending. Other rows may not.
        self.may_have_recurrent_states = log.cut_off > 0 or log.episodes < FEWEST_CLUSTERS or _has_breaks(log)
        self.mean_reward = float(log.reward.mean())
        self.termination_rate = (log.episodes - log.cut_off) / len(log)

    def _weight_by_propensity(self, row_pair: Indices, inverse: Floats, whole_states: bool) -> None:
        rows, total, square = (np.bincount(row_pair, x) for x in (None, inverse, inverse**2))
        # The inverse propensities of a pair add up to the rows of its state, if each of those could take it.
        state_rows = self.by_state(rows)[self.pair_state]
        short = total + OVERLAP_ERRORS * np.sqrt(np.maximum(square - total, 0)) < FULL_OVERLAP * state_rows
        self.overlap = np.where(short & (rows >= OVERLAP_ROWS), total / state_rows, 1.0)
        if whole_states and (partial := self.by_state(self.overlap < 1)[self.pair_state] > 0).any():
            self.overlap, inverse = 1.0 * ~partial, np.where(partial[row_pair], 1.0, inverse)
            total, square = np.where(partial, rows, total), np.where(partial, rows, square)
        if (design_effect := rows * square / total**2).max() > 1 + 1e-9:
            self.row_weight, self.design_effect = inverse * (rows / total)[row_pair], design_effect

    def weighted_count(self, rows: Indices | slice, outcome: Indices, term: Floats | None = None) -> Floats:
        """For each outcome, the weighted sum of `term`, or else of 1, over some `rows` and their outcomes."""
        if self.row_weight is not None:
            term = self.row_weight[rows] if term is None else self.row_weight[rows] * term
        return np.bincount(outcome, term, len(self.next_state)) * self.censoring_weight

    def sums(self, rows: Indices | slice, outcome: Indices, reward: Floats) -> RowSums:
        """Over some `rows`, which have these outcomes and rewards."""
        count, total, square = (self.weighted_count(rows, outcome, x) for x in (None, reward, reward**2))
        return RowSums(count, total, self.by_pair(square))

    def model(self, discount: float) -> "EmpiricalModel":
        """That of all rows."""
        return EmpiricalModel(self, self.sums(slice(None), self.row_outcome, self.log.reward), discount)

    @functools.cached_property
    def outcome_edge(self) -> Indices:
        """For each outcome, a number shared by all actions' outcomes between the same two states."""
        return distinct_pairs(self.pair_state[self.outcome_pair], self.next_state, self.size).code

    def with_sentinels(self, by_state: Array, censored: float, terminal: float) -> Array:
        return np.append(by_state, [censored, terminal])

    def by_pair(self, by_outcome: Array) -> Floats:
        return np.add.reduceat(by_outcome, self.pair_start[:-1], dtype=float)

    def by_state(self, by_pair: Array) -> Array:
        return np.bincount(self.pair_state, by_pair, self.states)

    def for_outcomes(self, by_pair: Floats) -> Floats:
        return np.repeat(by_pair, np.diff(self.pair_start))

    def matrix(self, by_outcome: Floats) -> sparse.csr_array:
        """Pairs by next states."""
        return sparse.csr_array((by_outcome, self.next_state, self.pair_start), (self.pairs, self.size))


def _has_breaks(log: Log) -> bool:
    return bool(((log.next_state[:-1] != log.state[1:]) & ~log.terminated[:-1]).any())


class EvaluatedTable(NamedTuple):
    policy: Floats  # the one that was evaluated, for each pair
    values: Floats
    q: Floats


class EmpiricalModel:
    """The maximum-likelihood model of some rows. A policy is a probability for each pair.

    A state is `known` if the rows show a decision in it. Any other is worth as much as an average state.
    """

    def __init__(self, counts: LogCounts, sums: RowSums, discount: float) -> None:
        self.counts, self.sums, self.discount = counts, sums, discount
        self.visits = counts.by_pair(sums.rows)
        self.visits[self.visits < 1e-9] = 0  # what rounding leaves of a pair whose rows were all subtracted
        self.state_visits = counts.by_state(self.visits)
        self.behaviour = safe_divide(self.visits, self.state_visits[counts.pair_state])
        self.statistics = TransitionCounts(
            visits=self.visits,
            reward_sum=counts.by_pair(sums.reward),
            row=counts.outcome_pair,
            next_state=counts.next_state,
            count=sums.rows,
        )
        self.reward = self.statistics.mean_reward()
        self.transition = counts.matrix(self.statistics.probability())
        self.known: Flags = self.state_visits > 0
        average = counts.mean_reward / (1 - discount * (1 - counts.termination_rate))
        # The values of the states that are not known, and 0 for those that are.
        self.boundary_values = counts.with_sentinels(np.where(self.known, 0.0, average), average, 0.0)
        self.preconditioner = Preconditioner()
        if discount == 1 and counts.may_have_recurrent_states:
            self._remove_recurrent_states(average)

    def _remove_recurrent_states(self, average: float) -> None:
        """A cycle in which a record is cut off looks endless. One that pays nothing is worth 0."""
        counts = self.counts
        if (
            recurrent := np.flatnonzero(recurrent_states(self.chain(self.behaviour).matrix)[counts.logged])
        ).size:
            self.known[recurrent] = False
            self.boundary_values[recurrent] = average * (counts.by_state(abs(self.reward))[recurrent] > 0)

    def chain(self, policy: Floats, probability: Floats | None = None) -> MarkovChain:
        """γ P(s' | s) under a policy. The `probability` of each outcome defaults to the model's."""
        counts = self.counts
        weight = self.discount * policy * self.known[counts.pair_state]
        data = (self.transition.data if probability is None else probability) * counts.for_outcomes(weight)
        first = np.pad(counts.pair_start[counts.state_start], (0, counts.size - counts.states), "edge")
        matrix = sparse.csr_array((data, counts.next_state, first), (counts.size, counts.size))
        return MarkovChain(matrix, self.preconditioner)

    def q(self, values: Floats) -> Floats:
        """Q(s, a) = R(s, a) + γ Σ P(s' | s, a) V(s')."""
        return self.reward + self.discount * (self.transition @ values)

    def values(self, policy: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        reward = self.boundary_values.copy()
        reward[self.counts.logged] += self.known * self.counts.by_state(policy * self.reward)
        return self.chain(policy).values(reward, guess, accuracy)

    def occupancy(
        self, policy: Floats, start: Floats, guess: Floats | None = None, accuracy: float = 1e-12
    ) -> Floats:
        """The discounted number of visits that an episode pays to each state."""
        return self.chain(policy).occupancy(start, guess, accuracy)

    def behaviour_mean(self, by_pair: Floats) -> Floats:
        """Σ β(a|s) x(s, a), for each state."""
        return self.counts.by_state(self.behaviour * by_pair)

    def overriding(self, chosen: Indices, fraction: Floats | None = None) -> Floats:
        """The behaviour policy, overridden by each state's `chosen` pair, if that is not -1.

        A pair overrides it always, or else for that pair's `fraction` of the time.
        """
        taken = (chosen >= 0) * (1.0 if fraction is None else fraction[chosen])
        policy = self.behaviour * (1 - taken)[self.counts.pair_state]
        policy[chosen[chosen >= 0]] += taken[chosen >= 0]
        return policy

    def within_support(self, target: Floats) -> Floats:
        """The target policy as far as the rows show its actions, and the behaviour policy for the rest."""
        supported = target * (self.visits > 0) * self.counts.overlap
        rest = (1 - self.counts.by_state(supported)).round(9).clip(0)
        return supported + rest[self.counts.pair_state] * self.behaviour

    def made_proper(self, policy: Floats) -> Floats:
        """At discount 1, the policy with a little of the behaviour policy wherever it would never end."""
        if self.discount < 1 or not (recurrent := recurrent_states(self.chain(policy).matrix)).any():
            return policy
        counts = self.counts
        mixing = (recurrent[counts.logged] / (1 + counts.by_state(policy * self.visits)))[counts.pair_state]
        return self.made_proper((1 - mixing) * policy + mixing * self.behaviour)

    def evaluate(self, target: Floats) -> EvaluatedTable:
        """The nearest policy that the model can evaluate. A pair with no rows gets its state's mean Q."""
        policy, state = self.made_proper(self.within_support(target)), self.counts.pair_state
        values = self.values(policy)
        q = self.q(values)
        mean_q = np.where(self.known, self.behaviour_mean(q), values[self.counts.logged])
        return EvaluatedTable(
            policy, values, np.where((self.visits > 0) & self.known[state], q, mean_q[state])
        )


def estimate_model(log: Log) -> "EstimatedMDP":
    """The maximum-likelihood model of a log. `fit` takes the counts less literally, and is usually right.

    A record that is cut off does not end: where the log does not show what followed, its pair goes on as it
    did at other times or, if there were none, stays where it is.
    """
    return EstimatedMDP(check_log(log, "estimate_model", labelled=True))


class EstimatedMDP(MDP):
    """An MDP of a log's averages. It has only the actions that the log shows."""

    def __init__(self, log: Log) -> None:
        self._logged = _LoggedOutcomes(log)
        draft, kept = self._logged.draft()
        start = np.bincount(log.starts, minlength=len(kept))[kept] / len(log.starts)
        super().__init__(draft, start, log.name)

    @functools.cached_property
    def counts(self) -> pl.DataFrame:
        """A row for each transition that the log shows, with its `count` and its mean reward or cost."""
        return self._logged.frame()


class _LoggedOutcomes:
    """Unlike `LogCounts`, this tells endings apart by the state that they reach, since users see those."""

    def __init__(self, log: Log) -> None:
        self.log, pairs = log, distinct_pairs(log.state, log.action, len(log.actions))
        key = 2 * (log.next_state.astype(np.int64) + 1) + log.terminated
        self.pair, result, outcome = distinct_pairs(pairs.code, key, 2 * (len(log.states) + 1))
        self.state, self.action = pairs.major[self.pair], pairs.minor[self.pair]
        self.next_state, self.terminated = result // 2 - 1, result % 2 == 1
        self.count = np.bincount(outcome)
        # Averaged as differences from one of them, so that a deterministic reward stays exactly as typed.
        reward = np.empty(len(self.pair))
        reward[outcome] = log.reward
        reward += np.bincount(outcome, log.reward - reward[outcome]) / self.count
        self.reward = signed(reward, log.cost)

    def frame(self) -> pl.DataFrame:
        log = self.log
        figures = {"count": self.count, "cost" if log.cost else "reward": self.reward}
        figures["terminated"] = self.terminated
        action = log.actions.to_columns("action", self.action, taken=[*figures])
        state, next_state = (
            log.states.to_columns("state", x, taken=[*action, *figures])
            for x in (self.state, self.next_state)
        )
        frame = pl.DataFrame(state | action | {f"next_{name}": x for name, x in next_state.items()} | figures)
        return frame.filter(self.terminated | (self.next_state >= 0))

    def draft(self) -> tuple[RawModel, Flags]:
        """Also tells which of the log's states the model has."""
        log = self.log
        has_rows = np.bincount(self.state, minlength=len(log.states)) > 0
        censored = ~self.terminated & ((self.next_state < 0) | ~has_rows[self.next_state])
        continued = ~self.terminated & ~censored
        weight = self.count * censoring_weights(self.pair, self.count, continued, censored)
        # A pair whose outcomes are all censored is dropped, unless its state has no other.
        unobserved = np.bincount(self.pair, ~censored)[self.pair] == 0
        weight[unobserved & (np.bincount(self.state, ~unobserved) > 0)[self.state]] = 0
        probability = safe_divide(weight, np.bincount(self.pair, weight)[self.pair])

        used = np.flatnonzero(weight)
        next_state = np.where(censored | (self.next_state < 0), self.state, self.next_state)[used]
        kept = has_rows | (np.bincount(next_state, minlength=len(log.states)) > 0)
        position = np.cumsum(kept) - 1
        first = np.flatnonzero(np.diff(self.pair[used], prepend=-1))
        draft = RawModel(
            states=log.states if kept.all() else Labels(log.states.take(np.flatnonzero(kept))),
            actions=log.actions,
            state=position[self.state[used[first]]],
            action=self.action[used[first]],
            row_start=np.append(first, len(used)),
            next_state=position[next_state],
            probability=probability[used],
            reward=self.reward[used],
            terminated=self.terminated[used],
            cost=log.cost,
        )
        return draft, kept
