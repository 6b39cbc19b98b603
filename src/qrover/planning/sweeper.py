"""Sweeps: the Bellman backup in every state at once, with the residual that the error bounds need."""

import math
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import (
    MACHINE_EPSILON,
    bellman_backup,
    expected_value,
    first_row_reaching,
    index_range,
)
from qrover.planning.dispatch import run_over_states


class SweepArrays(NamedTuple):
    """The arrays of a sweep. The next sweep writes over them."""

    values: Floats  # V, which went in
    new_values: Floats  # T V
    q: Floats  # for each row
    rows: Indices  # the greedy policy


class SweepStatistics(NamedTuple):
    min_change: float  # of T V - V, over the states
    max_change: float
    magnitude: float  # the largest absolute value, before or after
    changed_actions: int


class _PackedPolicy(NamedTuple):
    """A policy's rows, copied side by side, because scattered rows take five times as long to read."""

    rows: Indices  # the rows that have been copied here
    reward: Floats
    begin: Indices  # each state has room for its longest row
    end: Indices
    next_state: Indices
    probability: Floats


class Sweeper:
    """Holds values V and a policy for one model, and sweeps it again and again.

    Where nothing ever terminates, a change that all states share moves every value alike, and can be added
    on at the end. With `use_span`, the `residual` then leaves it out (Puterman, section 6.6).
    """

    prefers_sweeps = False  # whether sweeps are so quick that a linear solve would not pay

    def __init__(
        self,
        dynamics: Dynamics,
        discount: float,
        values: Floats | None = None,
        rows: Indices | None = None,
        use_span: bool = False,
    ) -> None:
        self.dynamics, self.discount, self.state_count = dynamics, float(discount), dynamics.state_count
        self.use_span = use_span and discount < 1 and not dynamics.can_terminate()
        self.min_change, self.max_change, self.magnitude, self.changed_actions = -math.inf, math.inf, 0.0, 0
        self._longest_row = int((dynamics.row_start[1:] - dynamics.row_start[:-1]).max(initial=0))
        self._all_zero = True  # whether V is 0, so that a sweep need not read the transitions
        self._packed: _PackedPolicy | None = None
        self._arrays = self._allocate()
        self.load(values, rows)

    @property
    def largest_change(self) -> float:
        """‖T V - V‖ in the maximum norm."""
        return max(self.max_change, -self.min_change)

    @property
    def residual(self) -> float:
        """The Bellman residual of the last sweep: the norm of T V - V or, with `use_span`, half its span."""
        return self._norm(self.min_change, self.max_change)

    @property
    def rounding(self) -> float:
        """The most that rounding can have added to the change in any state."""
        return self.rounding_at(self.magnitude)

    def rounding_at(self, magnitude: float) -> float:
        # For each outcome, a row may miss a sum of 1 by 2 epsilon, and adding it up costs 1 more.
        # A huge penalty does not count, as its row is never near the best.
        return (3 * self._longest_row + 6) * MACHINE_EPSILON * magnitude

    def converged(self, target: float) -> bool:
        """Whether the residual is within the target or lost in rounding, or the values have overflowed."""
        return not self.residual > max(target, self.rounding)

    def extrapolated_values(self) -> Floats:
        """V + midrange(T V - V) / (1 - γ): V plus the change that all states will share in later sweeps."""
        shift = (self.min_change + self.max_change) / 2 / (1 - self.discount) if self.use_span else 0.0
        return self.arrays().values + shift

    def sweep(self) -> None:
        """Find T V and the greedy policy. A state keeps its row unless another beats it beyond rounding."""
        found = self._sweep(0.0 if self._all_zero else self.discount, margin=self.rounding / 2)
        self.min_change, self.max_change, self.magnitude, self.changed_actions = found
        self._all_zero = False
        if not math.isfinite(self.magnitude):
            self.min_change, self.max_change = -math.inf, math.inf

    def advance(self) -> None:
        """V ← T V: make the last sweep's result the next one's start."""
        values, new_values, q, rows = self._arrays
        self._arrays = SweepArrays(new_values, values, q, rows)

    def evaluation_sweep(self) -> float:
        """V ← r_π + γ P_π V, the Bellman expectation backup for the greedy policy π. Gives its residual."""
        min_change, max_change = self._evaluation_sweep()
        self.advance()
        return self._norm(min_change, max_change)

    def release_evaluation_memory(self) -> None:
        self._packed = None

    def arrays(self) -> SweepArrays:
        return self._arrays

    def load(self, values: Floats | None = None, rows: Indices | None = None) -> None:
        """Set the next sweep's start, or the policy, or both."""
        if values is not None:
            self._arrays.values[:], self._all_zero = values, False
        if rows is not None:
            self._arrays.rows[:] = rows

    def _norm(self, min_change: float, max_change: float) -> float:
        return (max_change - min_change) / 2 if self.use_span else max(max_change, -min_change)

    def _allocate(self) -> SweepArrays:
        states, rows = self.state_count, self.dynamics.row_count
        return SweepArrays(np.zeros(states), np.empty(states), np.empty(rows), np.full(states, -1, np.int64))

    def _sweep(self, discount: float, margin: float) -> SweepStatistics:
        steps = self.dynamics.size - (0 if discount else len(self.dynamics.next_state))
        parts = run_over_states(_sweep, steps, self.dynamics, discount, margin, *self._arrays)
        low, high, magnitude, changed = zip(*parts, strict=True)
        return SweepStatistics(float(min(low)), float(max(high)), float(max(magnitude)), int(sum(changed)))

    def _evaluation_sweep(self) -> tuple[float, float]:
        dynamics, (values, new_values, _, rows) = self.dynamics, self._arrays
        steps = self.state_count * (2 + len(dynamics.next_state) // max(dynamics.row_count, 1))
        packed = self._packed = self._packed or self._allocate_packed()
        parts = run_over_states(
            _evaluation_sweep, steps, dynamics, self.discount, values, new_values, rows, packed
        )
        low, high = zip(*parts, strict=True)
        return float(min(low)), float(max(high))

    def _allocate_packed(self) -> _PackedPolicy:
        dynamics, acting = self.dynamics, self._arrays.rows >= 0
        begin = np.zeros(self.state_count + 1, np.int64)
        if self._longest_row * dynamics.row_count <= 1.2 * len(dynamics.next_state):  # rows are much alike
            begin[1:] = self._longest_row * acting
        else:
            lengths = np.diff(dynamics.row_start)
            begin[1:][acting] = np.maximum.reduceat(lengths, dynamics.state_start[:-1][acting])
        np.cumsum(begin, out=begin)
        return _PackedPolicy(
            rows=np.full(self.state_count, -1),
            reward=dynamics.terminal_value.copy(),
            begin=begin,
            end=begin.copy(),
            next_state=np.empty(begin[-1], np.int32),
            probability=np.empty(begin[-1]),
        )


@kernel
def _sweep(
    first: int,
    last: int,
    dynamics: Dynamics,
    discount: float,
    margin: float,
    values: Floats,
    new_values: Floats,
    q: Floats,
    rows: Indices,
) -> tuple[float, float, float, int]:
    """Back up a range of states. Gives the fields of `SweepStatistics` for it."""
    low, high, magnitude, changed = np.inf, -np.inf, 0.0, 0
    for state in range(np.uint64(first), np.uint64(last)):
        new_values[state] = best = bellman_backup(dynamics, state, discount, values, q)
        begin, end = index_range(dynamics.state_start, state)
        if begin < end and (rows[state] < 0 or q[rows[state]] < best - margin):
            rows[state] = first_row_reaching(q, dynamics.state_start[state], best - margin)
            changed += 1
        change = best - values[state]
        low, high = min(low, change), max(high, change)
        magnitude = np.inf if change != change else max(magnitude, max(abs(best), abs(values[state])))
    return low, high, magnitude, changed


@kernel
def _evaluation_sweep(
    first: int,
    last: int,
    dynamics: Dynamics,
    discount: float,
    values: Floats,
    new_values: Floats,
    rows: Indices,
    packed: _PackedPolicy,
) -> tuple[float, float]:
    """Pack the rows that have changed, and back up some states under them. Gives the range of change."""
    next_state, probability = packed.next_state, packed.probability
    for state in range(np.uint64(first), np.uint64(last)):
        row = rows[state]
        if row != packed.rows[state]:
            begin, end = index_range(dynamics.row_start, row)
            slot = np.uint64(packed.begin[state])
            packed.rows[state], packed.reward[state] = row, dynamics.reward[row]
            packed.end[state] = slot + (end - begin)
            for k in range(end - begin):
                next_state[slot + k] = dynamics.next_state[begin + k]
                probability[slot + k] = dynamics.probability[begin + k]
    low, high = np.inf, -np.inf
    for state in range(np.uint64(first), np.uint64(last)):
        next_value = expected_value(packed.begin[state], packed.end[state], next_state, probability, values)
        new_values[state] = packed.reward[state] + discount * next_value
        change = new_values[state] - values[state]
        low, high = min(low, change), max(high, change)
    return low, high
