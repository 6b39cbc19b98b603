"""Discount 1 in a model whose only cycles lead from a state to itself: one backward pass solves it.

Each value is kept as a sum of two numbers, with a bound of its own on the rounding. So neither a long chain
nor a huge value elsewhere costs a state any digits.
"""

import math

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.model.dynamics import Dynamics
from qrover.planning.running import run, size
from qrover.planning.steps import Plan
from qrover.planning.sweeps import EPSILON, advantage_of, expected, look_ahead, repeated

LARGEST = 1e290  # above this, an overflow could pass for a trap
TIE = 64 * EPSILON  # of a value: the most that rounding is taken to have put between equal actions


def solve_acyclic(dynamics: Dynamics, order: Indices) -> Plan | None:
    """Each state in `order` comes after those that it leads to. A state that cannot end is worth -inf.

    Gives None if a state can gain for ever, or a value is too large.
    """
    values, rest, error = (np.zeros(len(order)) for _ in range(3))
    rows, q = np.full(len(order), -1), np.empty(np.diff(dynamics.state_start).max())
    bound = run(_back_up, size(dynamics), dynamics, order, values, rest, error, rows, q)
    if not bound < math.inf:
        return None
    values += rest
    return Plan(values, rows, look_ahead(dynamics, 1.0, values), float(bound))


@kernel(allocates=False)
def _back_up(
    dynamics: Dynamics, order: Indices, values: Floats, rest: Floats, error: Floats, rows: Indices, q: Floats
) -> float:
    """The optimum and what `rows` earn are within `error` of `values + rest`. Gives the largest error."""
    state_start, _, reward, _, row_start, next_state, probability, terminal_value = dynamics
    bound, furthest, largest = 0.0, 0.0, 0.0
    for state in order:
        top, bottom = state_start[state], state_start[state + 1]
        best = -np.inf if top < bottom else terminal_value[state]
        for row in range(top, bottom):
            earned, leaving = repeated(dynamics, row, state, 1.0, values)
            value = earned / leaving if earned != 0 else 0.0
            if value == np.inf or (value == -np.inf and leaving > 0 and earned > -np.inf):
                return np.inf
            q[row - top], best = value, max(best, value)
        values[state], rows[state] = best, top if top < bottom else -1
        if best == -np.inf:
            continue
        largest = max(largest, abs(best))
        # Only a row within reach of the best needs a second look.
        reach = 2 * furthest + 8 * (row_start[bottom] - row_start[top] + 4) * EPSILON * largest
        chosen, chosen_error, highest = -np.inf, 0.0, -np.inf
        for row in range(top, bottom):
            if q[row - top] < best - reach:
                continue
            begin, end, leaving = (
                row_start[row],
                row_start[row + 1],
                repeated(dynamics, row, state, 1.0, rest)[1],
            )
            rise, noise = -best, 0.0  # staying for ever at no cost is worth 0
            if leaving > 0:
                rise, noise = advantage_of(dynamics, row, best, 1.0, values)
                rise = (rise + expected(begin, end, next_state, probability, rest)) / leaving
                noise = (noise + expected(begin, end, next_state, probability, error)) / leaving
                noise += 4 * (end - begin + 1) * EPSILON * (abs(rise) + noise)
            highest = max(highest, rise + noise)
            if rise > chosen + min(noise + chosen_error, TIE * (abs(best) + abs(reward[row]))):
                chosen, chosen_error, rows[state] = rise, noise, row
        if top < bottom:
            rest[state], error[state] = chosen, max(chosen_error, highest - chosen)
            bound = max(bound, error[state] + EPSILON * abs(best))
            furthest = max(furthest, error[state] + abs(chosen))
    return bound if largest < LARGEST else np.inf
