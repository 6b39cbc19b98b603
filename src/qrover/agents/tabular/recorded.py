"""The learning rules on recorded transitions. Everything here is arrays of positions, and is maximised."""

from typing import NamedTuple

import numpy as np

from qrover.agents.tabular.rates import Rate
from qrover.agents.tabular.rules import best_value, estimates, move_towards, new_entries, step_size, td_target
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.jit import kernel

FAINTEST_TRACE = 1e-9


class Transitions(NamedTuple):
    """In order of time within each episode, one episode after another. Make them with `of`."""

    state: Indices
    reward: Floats
    next_state: Indices  # not read where `terminated`
    terminated: Flags
    ended: Flags  # the last of its episode, terminated or cut off

    @classmethod
    def of(
        cls, state: Indices, reward: Floats, next_state: Indices, terminated: Flags, ended: Flags
    ) -> "Transitions":
        """With the one set of types that the kernels are compiled for."""
        columns = (state, reward, next_state, terminated, ended)
        types = (np.int32, float, np.int32, bool, bool)
        return cls(*(np.require(x, kind, ["C", "W"]) for x, kind in zip(columns, types, strict=True)))


class Trace(NamedTuple):
    """The working of TD, for each transition."""

    target: Floats
    error: Floats
    value: Floats  # of its state, after the update


class Direct:
    """Direct evaluation: the mean of the returns that followed each state.

    The return of an episode that was cut off is unknown, so a visit counts only if the rewards that are
    missing weigh at most `most_missing` (1 takes a cut-off for an ending).
    """

    def __init__(
        self, states: int, discount: float, first_visit: bool = False, most_missing: float = 1e-3
    ) -> None:
        self.discount, self.first_visit, self.most_missing = float(discount), first_visit, most_missing
        self.totals, self.visits = np.zeros(states), np.zeros(states, np.int64)

    def learn(self, transitions: Transitions) -> None:
        """Add whole episodes."""
        returns, missing = np.empty((2, len(transitions.state)))
        _returns(transitions, self.discount, returns, missing)
        counted = missing <= self.most_missing
        if self.first_visit:
            episode = transitions.ended.cumsum() - transitions.ended
            firsts = np.unique(episode * len(self.totals) + transitions.state, return_index=True)[1]
            counted &= np.bincount(firsts, minlength=len(counted)) > 0
        self.totals += np.bincount(transitions.state[counted], returns[counted], len(self.totals))
        self.visits += np.bincount(transitions.state[counted], minlength=len(self.totals))

    @property
    def values(self) -> Floats:
        """NaN where no visit counted."""
        return self.totals / np.where(self.visits, self.visits, np.nan)


class TD:
    """TD(0) or, with `trace_decay`, TD(λ) with replacing traces. Values start at 0."""

    def __init__(self, states: int, discount: float, rate: Rate, trace_decay: float = 0.0) -> None:
        self.discount, self.rate, self.decay = float(discount), rate, float(discount * trace_decay)
        self.entries = new_entries(states)

    def learn(self, transitions: Transitions, trace: bool = False) -> Trace:
        """One pass, in order. The trace is empty unless it is asked for."""
        working = Trace(*np.empty((3, len(transitions.state) * trace)))
        traces, traced = np.zeros(len(self.entries)), np.empty(len(self.entries), np.int32)
        _td(self.entries, transitions, self.discount, self.rate, self.decay, traces, traced, working)
        return working

    @property
    def values(self) -> Floats:
        return estimates(self.entries, self.rate)

    @property
    def visits(self) -> Indices:
        return self.entries["visits"].astype(np.int64)


class ReplayedQ:
    """Q-learning over the pairs that were seen: those of state s are the rows from `state_start[s]`.

    No other action is in any maximum. A state without rows is worth its `leaf_values`, or 0.
    """

    def __init__(
        self, state_start: Indices, discount: float, rate: Rate, leaf_values: Floats | None = None
    ) -> None:
        self.state_start, self.discount, self.rate = np.array(state_start, np.int64), float(discount), rate
        self.leaves = np.zeros(len(state_start) - 1) if leaf_values is None else np.array(leaf_values, float)
        self.entries = new_entries(int(state_start[-1]))

    def learn(self, row: Indices, transitions: Transitions, order: Indices | None = None) -> None:
        """One pass, in `order` or as recorded. `row` is the pair that each transition took."""
        row, order = (
            np.require(x, np.int64, ["C", "W"])
            for x in (row, np.arange(len(row)) if order is None else order)
        )
        _replay(
            self.entries, self.state_start, self.leaves, row, transitions, order, self.discount, self.rate
        )

    @property
    def q(self) -> Floats:
        return estimates(self.entries, self.rate)


@kernel(inline=True)
def _returns(transitions: Transitions, discount: float, returns: Floats, missing: Floats) -> None:
    later, weight = 0.0, 1.0
    for t in range(len(returns) - 1, -1, -1):
        if transitions.ended[t] or transitions.terminated[t]:
            later, weight = 0.0, 0.0 if transitions.terminated[t] else 1.0
        later, weight = transitions.reward[t] + discount * later, discount * weight
        returns[t], missing[t] = later, weight


@kernel(inline=True)
def _td(
    entries: Array,
    transitions: Transitions,
    discount: float,
    rate: Rate,
    decay: float,
    traces: Floats,
    traced: Indices,
    working: Trace,
) -> None:
    """The first `count` of `traced` are the states that have a trace, which includes their step size."""
    count = 0
    for t in range(len(transitions.state)):
        state, terminated = transitions.state[t], transitions.terminated[t]
        entry, ahead = entries[state], 0.0 if terminated else entries[transitions.next_state[t]]["q"]
        target = td_target(transitions.reward[t], ahead, discount, terminated)
        error, size = target - entry["q"], step_size(rate, entry["age"])
        entry["visits"] += 1
        move_towards(entry, target, rate)
        if decay:
            if not traces[state]:
                traced[count], count = state, count + 1
            traces[state] = size
            left = 0.0 if terminated or transitions.ended[t] else decay
            count = _pass_back(entries, traces, traced, count, state, error, left)
        if len(working.target):
            working.target[t], working.error[t], working.value[t] = target, error, entry["q"]


@kernel(inline=True)
def _pass_back(
    entries: Array, traces: Floats, traced: Indices, count: int, current: int, error: float, decay: float
) -> int:
    """Share an error among the earlier states, and fade the traces. Gives how many are left."""
    kept = 0
    for k in range(count):
        state = traced[k]
        if state != current:
            entries[state]["q"] += traces[state] * error
        traces[state] *= decay
        if traces[state] < FAINTEST_TRACE:
            traces[state] = 0
        else:
            traced[kept], kept = state, kept + 1
    return kept


@kernel(inline=True)
def _replay(
    entries: Array,
    state_start: Indices,
    leaves: Floats,
    row: Indices,
    transitions: Transitions,
    order: Indices,
    discount: float,
    rate: Rate,
) -> None:
    for t in order:
        terminated, ahead = transitions.terminated[t], 0.0
        if not terminated:
            state = transitions.next_state[t]
            first, last = state_start[state], state_start[state + 1]
            ahead = best_value(entries, first, last) if last > first else leaves[state]
        move_towards(entries[row[t]], td_target(transitions.reward[t], ahead, discount, terminated), rate)
