"""Discount 1 in a model whose only cycles lead from a state to itself: one backward pass solves it.

Each value is kept as the sum of two numbers, with a running bound of its own on the rounding error. So
neither a long chain nor a huge value elsewhere costs a state any digits.
"""

import math

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import inner_kernel, kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import (
    MACHINE_EPSILON,
    ONE,
    advantage,
    expected_value,
    index_range,
    without_self_loop,
)
from qrover.planning.dispatch import run_kernel
from qrover.planning.plan import Plan

LARGEST_VALUE = 1e290  # above this, an overflow could pass for a true infinity
PREFETCHED_STATES = 64
TIE = 64 * MACHINE_EPSILON  # of a value: the most that rounding is taken to have put between equal actions


def solve_acyclic(dynamics: Dynamics, order: Indices) -> Plan | None:
    """Back up each state once, in reverse topological `order`. One that cannot terminate is worth -inf.

    Gives None if a state can gain for ever, or a value is too large.
    """
    values, correction, error = np.zeros(len(order)), np.zeros(len(order)), np.zeros(len(order))
    rows, q = np.empty(len(order), np.int64), np.empty(dynamics.row_count)
    leaving = np.empty(dynamics.action_counts().max())
    bound = run_kernel(
        _backward_pass, dynamics.size, dynamics, order, values, rows, q, correction, error, leaving
    )
    if not bound < math.inf:
        return None
    values += correction
    return Plan(values, rows, q, float(bound))


@kernel
def _backward_pass(
    dynamics: Dynamics,
    order: Indices,
    values: Floats,
    rows: Indices,
    q: Floats,
    correction: Floats,
    error: Floats,
    leaving: Floats,
) -> float:
    """The optimum and what `rows` earn are within `error` of `values + correction`. Gives the largest."""
    row_start, next_state, probability = dynamics.row_start, dynamics.next_state, dynamics.probability
    bound, largest_miss, magnitude = 0.0, 0.0, 0.0
    for place in range(len(order)):
        # States that are numbered in their order need no help to be read quickly.
        if place % PREFETCHED_STATES == 0 and abs(order[min(place + 1, len(order) - 1)] - order[place]) > 1:
            _prefetch(dynamics, order[place : place + PREFETCHED_STATES], values, rows, q, correction, error)
        state = np.uint32(order[place])
        first, last = index_range(dynamics.state_start, state)
        best = -np.inf if first < last else dynamics.terminal_value[state]
        for row in range(first, last):
            q[row], leaving[row - first] = without_self_loop(dynamics, row, state, 1.0, values)
            value = q[row] / leaving[row - first] if q[row] != 0 else 0.0
            if value == np.inf or (value == -np.inf and leaving[row - first] > 0 and q[row] > -np.inf):
                return np.inf
            best = max(best, value)
        values[state], rows[state] = best, np.int64(first) if first < last else -1
        magnitude = max(magnitude, abs(best) if best > -np.inf else 0.0)

        # The rows within this margin of the best are compared again, by their advantages.
        margin = 2 * largest_miss + 8 * (row_start[last] - row_start[first] + 4) * MACHINE_EPSILON * magnitude
        chosen_rise, chosen_error, highest_rise = -np.inf, 0.0, -np.inf
        for row in range(first, last):
            earned, leaves = q[row], leaving[row - first]
            q[row] = earned + (1 - leaves) * best if best > -np.inf else best
            if best == -np.inf or (earned / leaves if earned != 0 else 0.0) < best - margin:
                continue
            expected_change, rounding = -best, 0.0  # staying for ever at no cost is worth 0
            if leaves > 0:
                begin, end = row_start[row], row_start[row + ONE]
                expected_change, rounding = advantage(dynamics, row, best, 1.0, values)
                expected_change = (
                    expected_change + expected_value(begin, end, next_state, probability, correction)
                ) / leaves
                rounding = (rounding + expected_value(begin, end, next_state, probability, error)) / leaves
                rounding += 4 * (end - begin + 1) * MACHINE_EPSILON * (abs(expected_change) + rounding)
            highest_rise = max(highest_rise, expected_change + rounding)
            if expected_change > chosen_rise + min(
                rounding + chosen_error, TIE * (abs(best) + abs(dynamics.reward[row]))
            ):
                chosen_rise, chosen_error, rows[state] = expected_change, rounding, row
        if chosen_rise > -np.inf:
            correction[state], error[state] = chosen_rise, max(chosen_error, highest_rise - chosen_rise)
            bound = max(bound, error[state] + MACHINE_EPSILON * abs(best))
            largest_miss = max(largest_miss, error[state] + abs(chosen_rise))
    return bound if magnitude < LARGEST_VALUE else np.inf


@inner_kernel
def _prefetch(
    dynamics: Dynamics,
    states: Indices,
    values: Floats,
    rows: Indices,
    q: Floats,
    correction: Floats,
    error: Floats,
) -> None:
    """Touch the memory of some states, so that the processor waits for it all at once and not in turn.

    What this writes to `rows` and `q` means nothing, and is written over.
    """
    for i in range(len(states)):
        state = states[i]
        values[state], correction[state], error[state] = 0.0, 0.0, 0.0
        rows[state] = dynamics.state_start[state]
    for i in range(len(states)):
        state = states[i]
        row = dynamics.state_start[state]
        if row < dynamics.state_start[state + 1]:
            q[row] = dynamics.reward[row] + dynamics.ending[row] + dynamics.row_start[row]
    for i in range(len(states)):
        state = states[i]
        last = dynamics.row_start[dynamics.state_start[state + 1]] - 1
        for k in range(last, dynamics.row_start[rows[state]] - 1, -8):
            rows[state] = dynamics.next_state[k] + (dynamics.probability[k] > 0)
