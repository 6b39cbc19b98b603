"""Discount 1 in a model whose only cycles lead from a state to itself: one backward pass solves it.

Each value is kept as a sum of two numbers, with a bound of its own on the rounding. So neither a long chain
nor a huge value elsewhere costs a state any digits.
"""

import math

import numpy as np
from numba.extending import register_jitable

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.running import run, size
from qrover.planning.steps import Plan
from qrover.planning.sweeps import EPSILON, ONE, advantage_of, expected, repeated

LARGEST = 1e290  # above this, an overflow could pass for a trap
BATCH = 64  # states
TIE = 64 * EPSILON  # of a value: the most that rounding is taken to have put between equal actions


def solve_acyclic(dynamics: Dynamics, order: Indices) -> Plan | None:
    """Each state in `order` comes after those that it leads to. A state that cannot end is worth -inf.

    Gives None if a state can gain for ever, or a value is too large.
    """
    plan = Plan(np.zeros(len(order)), np.empty(len(order), np.int64), np.empty(len(dynamics.reward)), 0.0)
    rest, error, leaving = *np.zeros((2, len(order))), np.empty(np.diff(dynamics.state_start).max())
    bound = run(_back_up, size(dynamics), dynamics, order, *plan[:3], rest, error, leaving)
    if not bound < math.inf:
        return None
    np.add(plan.values, rest, out=plan.values)
    return plan._replace(error_bound=float(bound))


@kernel(inline=True)
def _back_up(
    dynamics: Dynamics,
    order: Indices,
    values: Floats,
    rows: Indices,
    q: Floats,
    rest: Floats,
    error: Floats,
    leaving: Floats,
) -> float:
    """The optimum and what `rows` earn are within `error` of `values + rest`. Gives the largest error."""
    state_start, _, reward, _, row_start, next_state, probability, terminal_value = dynamics
    bound, furthest, largest = 0.0, 0.0, 0.0
    for place in range(len(order)):
        # States that are numbered in their order need no help to be read quickly.
        if place % BATCH == 0 and abs(order[min(place + 1, len(order) - 1)] - order[place]) > 1:
            _load(dynamics, order[place : place + BATCH], values, rows, q, rest, error)
        state = np.uint32(order[place])
        top, bottom = np.uint64(state_start[state]), np.uint64(state_start[state + ONE])
        best = -np.inf if top < bottom else terminal_value[state]
        for row in range(top, bottom):
            q[row], leaving[row - top] = repeated(dynamics, row, state, 1.0, values)
            value = q[row] / leaving[row - top] if q[row] != 0 else 0.0
            if value == np.inf or (value == -np.inf and leaving[row - top] > 0 and q[row] > -np.inf):
                return np.inf
            best = max(best, value)
        values[state], rows[state] = best, np.int64(top) if top < bottom else -1
        largest = max(largest, abs(best) if best > -np.inf else 0.0)
        # Only a row within reach of the best needs a second look.
        reach = 2 * furthest + 8 * (row_start[bottom] - row_start[top] + 4) * EPSILON * largest
        chosen, chosen_error, highest = -np.inf, 0.0, -np.inf
        for row in range(top, bottom):
            earned, away = q[row], leaving[row - top]
            q[row] = earned + (1 - away) * best if best > -np.inf else best
            if best == -np.inf or (earned / away if earned != 0 else 0.0) < best - reach:
                continue
            rise, noise = -best, 0.0  # staying for ever at no cost is worth 0
            if away > 0:
                begin, end = row_start[row], row_start[row + ONE]
                rise, noise = advantage_of(dynamics, row, best, 1.0, values)
                rise = (rise + expected(begin, end, next_state, probability, rest)) / away
                noise = (noise + expected(begin, end, next_state, probability, error)) / away
                noise += 4 * (end - begin + 1) * EPSILON * (abs(rise) + noise)
            highest = max(highest, rise + noise)
            if rise > chosen + min(noise + chosen_error, TIE * (abs(best) + abs(reward[row]))):
                chosen, chosen_error, rows[state] = rise, noise, row
        if chosen > -np.inf:
            rest[state], error[state] = chosen, max(chosen_error, highest - chosen)
            bound = max(bound, error[state] + EPSILON * abs(best))
            furthest = max(furthest, error[state] + abs(chosen))
    return bound if largest < LARGEST else np.inf


@register_jitable(forceinline=True)
def _load(
    dynamics: Dynamics, states: Indices, values: Floats, rows: Indices, q: Floats, rest: Floats, error: Floats
) -> None:
    """Touch the memory of some states, so that the processor waits for it all at once and not in turn.

    What this writes to `rows` and `q` means nothing, and is written over.
    """
    for i in range(len(states)):
        state = states[i]
        values[state], rows[state], rest[state], error[state] = 0.0, dynamics.state_start[state], 0.0, 0.0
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
