"""Prediction: the state values of a fixed policy, from its transitions in a simulator or a log.

Sections are those of Sutton and Barto (2018).
"""

from typing import NamedTuple

import numpy as np

from qrover.agents.tabular.model_based import TransitionCounter
from qrover.agents.tabular.settings import PredictionSettings, RateSchedule
from qrover.agents.tabular.table import (
    TransitionBatch,
    estimated_values,
    new_entries,
    step_size,
    update_entry,
)
from qrover.core.arrays import Array, Floats, Indices
from qrover.core.jit import borrowed, inner_kernel, kernel
from qrover.planning.solvers import policy_values
from qrover.rl.temporal_difference import td_target

TRACE_CUTOFF = 1e-9


class MonteCarloPrediction:
    """V(s) is the mean of the returns that followed s, at every visit or at the first. Section 5.1.

    The return of an episode that was cut off is unknown, so a visit counts only if the rewards that are
    missing weigh at most `most_missing` (1 takes a cut-off for an ending).
    """

    def __init__(
        self, states: int, discount: float, first_visit: bool = False, most_missing: float = 1e-3
    ) -> None:
        self.discount, self.first_visit, self.most_missing = float(discount), first_visit, most_missing
        self.totals, self.visits = np.zeros(states), np.zeros(states, np.int64)

    def learn(self, batch: TransitionBatch) -> None:
        """Add whole episodes."""
        returns, missing = np.empty((2, len(batch.state)))
        _fill_returns(batch, self.discount, returns, missing)
        counted = missing <= self.most_missing
        if self.first_visit:
            episode = batch.done.cumsum() - batch.done
            firsts = np.unique(episode * len(self.totals) + batch.state, return_index=True)[1]
            counted &= np.bincount(firsts, minlength=len(counted)) > 0
        self.totals += np.bincount(batch.state[counted], returns[counted], len(self.totals))
        self.visits += np.bincount(batch.state[counted], minlength=len(self.totals))

    @property
    def values(self) -> Floats:
        """NaN where no visit counted."""
        return self.totals / np.where(self.visits, self.visits, np.nan)


@kernel
def _fill_returns(batch: TransitionBatch, discount: float, returns: Floats, missing: Floats) -> None:
    """Gₜ = rₜ + γ Gₜ₊₁, and the weight that the rewards after a cut-off would have had in it."""
    later, weight = 0.0, 1.0
    for t in range(len(returns) - 1, -1, -1):
        if batch.done[t] or batch.terminated[t]:
            later, weight = 0.0, 0.0 if batch.terminated[t] else 1.0
        later, weight = batch.reward[t] + discount * later, discount * weight
        returns[t], missing[t] = later, weight


class TDUpdates(NamedTuple):
    """The working of TD, for each transition."""

    target: Floats
    error: Floats
    value: Floats  # of its state, after the update


class TDPrediction:
    """V(s) ← V(s) + α δ z(s), where δ = r + γ V(s') − V(s). Values start at 0. Sutton (1988).

    It is TD(0) or, with `trace_decay`, TD(λ) with replacing eligibility traces z (Singh and Sutton, 1996).
    """

    def __init__(self, states: int, discount: float, rate: RateSchedule, trace_decay: float = 0.0) -> None:
        self.discount, self.rate, self.decay = float(discount), rate, float(discount * trace_decay)
        self.entries = new_entries(states)

    def learn(self, batch: TransitionBatch, trace: bool = False) -> TDUpdates:
        """One pass, in order. The working is empty unless `trace` asks for it."""
        updates = TDUpdates._make(np.empty((3, len(batch.state) if trace else 0)))
        traces, eligible = np.zeros(len(self.entries)), np.empty(len(self.entries), np.int32)
        _td_lambda(self.entries, batch, self.discount, self.rate, self.decay, traces, eligible, updates)
        return updates

    @property
    def values(self) -> Floats:
        return estimated_values(self.entries, self.rate)

    @property
    def visits(self) -> Indices:
        return self.entries["visits"].astype(np.int64)


@kernel
def _td_lambda(
    entries: Array,
    batch: TransitionBatch,
    discount: float,
    rate: RateSchedule,
    decay: float,
    traces: Floats,
    eligible: Indices,
    updates: TDUpdates,
) -> None:
    """The first `count` of `eligible` are the states that have a trace, which includes their step size."""
    entries, traces, eligible, count = borrowed(entries), borrowed(traces), borrowed(eligible), 0
    for t in range(len(batch.state)):
        state, terminated = batch.state[t], batch.terminated[t]
        entry, next_value = entries[state], 0.0 if terminated else entries[batch.next_state[t]]["q"]
        target = td_target(batch.reward[t], next_value, discount, terminated)
        error, size = target - entry["q"], step_size(rate, entry["updates"])
        entry["visits"] += 1
        update_entry(entry, target, rate)
        if decay:
            if not traces[state]:
                eligible[count], count = state, count + 1
            traces[state] = size
            kept = 0.0 if terminated or batch.done[t] else decay
            count = _update_eligible(entries, traces, eligible, count, state, error, kept)
        if len(updates.target):
            updates.target[t], updates.error[t], updates.value[t] = target, error, entry["q"]


@inner_kernel
def _update_eligible(
    entries: Array, traces: Floats, eligible: Indices, count: int, current: int, error: float, decay: float
) -> int:
    """Share a TD error among the earlier states, and decay the traces. Gives how many are left."""
    left = 0
    for place in range(count):
        state = eligible[place]
        if state != current:
            entries[state]["q"] += traces[state] * error
        traces[state] *= decay
        if traces[state] < TRACE_CUTOFF:
            traces[state] = 0
        else:
            eligible[left], left = state, left + 1
    return left


class CertaintyEquivalencePrediction:
    """The exact values of the empirical Markov chain that the policy follows. Section 6.3."""

    def __init__(self, states: int, discount: float) -> None:
        self.states, self.discount, self.counter = states, discount, TransitionCounter()

    def learn(self, batch: TransitionBatch) -> None:
        """The next state of a transition that terminated must be TERMINATED."""
        self.counter.add(batch.state, batch.reward, batch.next_state, self.states)

    @property
    def visits(self) -> Indices:
        return self.counter.visits.astype(np.int64)

    @property
    def values(self) -> Floats:
        chain = self.counter.counts().dynamics(np.arange(self.states + 1), self.visits > 0)
        return policy_values(chain, np.ones(len(chain.reward)), self.discount)


def make_estimator(
    settings: PredictionSettings, states: int, discount: float
) -> MonteCarloPrediction | TDPrediction | CertaintyEquivalencePrediction:
    if settings.method == "direct":
        return MonteCarloPrediction(states, discount, settings.first_visit)
    if settings.method == "td":
        return TDPrediction(states, discount, settings.rate(discount), settings.trace_decay)
    return CertaintyEquivalencePrediction(states, discount)
