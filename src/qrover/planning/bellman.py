"""The Bellman backup, and what follows from it: Q-values, greedy policies and advantages.

Indices are unsigned in the hot loops, which spares Numba its check for negative ones.
"""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import inner_kernel, kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.dispatch import run_over_states

Index = int | np.integer

MACHINE_EPSILON = float(np.finfo(float).eps)
ONE = np.uint64(1)  # adding a plain 1 would make an unsigned index signed


@inner_kernel
def bellman_backup(dynamics: Dynamics, state: int, discount: float, values: Floats, q: Floats) -> float:
    """(T V)(s) = max over a of Q(s, a), the Bellman optimality backup (Bellman, 1957).

    Here Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s'). The state's Q-values are left in its rows of `q`.
    """
    first, last = index_range(dynamics.state_start, state)
    best = -np.inf if first < last else dynamics.terminal_value[state]
    for row in range(first, last):
        q[row] = value = q_value(dynamics, row, discount, values)
        best = value if value > best else best
    return best


@inner_kernel
def q_value(dynamics: Dynamics, row: int, discount: float, values: Floats) -> float:
    """Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s'), for the row of (s, a)."""
    if discount == 0:
        return dynamics.reward[row]
    begin, end = index_range(dynamics.row_start, row)
    next_value = expected_value(begin, end, dynamics.next_state, dynamics.probability, values)
    return dynamics.reward[row] + discount * next_value


@inner_kernel
def expected_value(
    begin: Index, end: Index, next_state: Indices, probability: Floats, values: Floats
) -> float:
    """Σ P(s') V(s'), over a range of outcomes."""
    total = 0.0
    for k in range(np.uint64(begin), np.uint64(end)):
        total += probability[k] * values[np.uint32(next_state[k])]
    return total


@inner_kernel
def first_row_reaching(q: Floats, row: int, least: float) -> int:
    """The first row from this one on whose Q-value is at least `least`. There must be one."""
    while q[np.uint64(row)] < least:
        row += 1
    return row


@inner_kernel
def advantage(
    dynamics: Dynamics, row: int, value: float, discount: float, values: Floats
) -> tuple[float, float]:
    """A(s, a) = Q(s, a) - V(s) for a row whose state has this `value`, and a bound on its rounding error.

    It adds up differences between values, so that the error follows those and not the values' size.
    """
    begin, end = index_range(dynamics.row_start, row)
    expected_change, absolute_change = 0.0, 0.0
    for k in range(begin, end):
        term = dynamics.probability[k] * (values[np.uint32(dynamics.next_state[k])] - value)
        expected_change += term
        absolute_change += abs(term)
    reward, decay = dynamics.reward[row], ((1 - discount) + discount * dynamics.ending[row]) * value
    sum_error = (3 * np.int64(end - begin) + 4) * MACHINE_EPSILON * absolute_change
    return reward + (discount * expected_change - decay), sum_error + 4 * MACHINE_EPSILON * abs(
        decay
    ) + 4 * MACHINE_EPSILON * abs(reward)


@inner_kernel
def without_self_loop(
    dynamics: Dynamics, row: int, state: np.uint32, discount: float, values: Floats
) -> tuple[float, float]:
    """r(s, a) + γ Σ P(s' | s, a) V(s') over s' ≠ s, and the chance of leaving, 1 - γ P(s | s, a).

    To repeat the row until it leaves is worth the first divided by the second, which is the Jacobi form of
    the backup (Puterman, section 6.3).
    """
    begin, end = index_range(dynamics.row_start, row)
    total, leaving = 0.0, dynamics.ending[row]
    for k in range(begin, end):
        next_state = np.uint32(dynamics.next_state[k])
        chance = dynamics.probability[k] if next_state != state else 0.0
        total += chance * values[next_state]
        leaving += chance
    return dynamics.reward[row] + discount * total, (1 - discount) + discount * leaving


@inner_kernel
def index_range(start: Indices, item: Index) -> tuple[np.uint64, np.uint64]:
    """Where the rows of a state, or the outcomes of a row, begin and end."""
    return np.uint64(start[np.uint64(item)]), np.uint64(start[np.uint64(item) + ONE])


def q_values(dynamics: Dynamics, discount: float, values: Floats) -> Floats:
    """Q = r + γ P V, for every row."""
    q, values = np.empty(dynamics.row_count), np.require(values, np.float64, ["C", "W"])
    run_over_states(_fill_q_values, dynamics.size, dynamics, float(discount), values, q)
    return q


def greedy_values(dynamics: Dynamics, q: Floats) -> Floats:
    """V(s) = max over a of Q(s, a). A terminal state keeps its own value."""
    best, acting = dynamics.terminal_value.copy(), ~dynamics.is_terminal()
    best[acting] = np.maximum.reduceat(q, dynamics.state_start[:-1][acting])
    return best


def greedy_rows(dynamics: Dynamics, q: Floats, margin: Floats | float = 0.0) -> Indices:
    """π(s) = argmax over a of Q(s, a). Of the rows within `margin` of the best, the first wins."""
    rows, margins = np.empty(dynamics.state_count, np.int64), np.full(dynamics.state_count, margin, float)
    run_over_states(_fill_greedy_rows, len(rows) + len(q), dynamics, q, margins, rows)
    return rows


def chosen_values(dynamics: Dynamics, q: Floats, rows: Indices) -> Floats:
    """V(s) = Q(s, π(s)). A terminal state keeps its own value."""
    return np.where(rows >= 0, q[rows], dynamics.terminal_value) if len(q) else dynamics.terminal_value.copy()


def residual_mdp(dynamics: Dynamics, discount: float, values: Floats) -> tuple[Dynamics, Floats]:
    """The model whose optimal values are V* - V, and a bound on the rounding error in each of its rewards.

    Its rewards are the advantages Q - V, as in reward shaping with the potential V (Ng, Harada and Russell,
    1999). They are tiny near the optimum, so solving it finds the digits that were lost in adding up large
    values. `values` must be exact in the terminal states.
    """
    reward, rounding = np.empty(dynamics.row_count), np.empty(dynamics.row_count)
    run_over_states(_fill_advantages, dynamics.size, dynamics, float(discount), values, reward, rounding)
    return dynamics._replace(reward=reward, terminal_value=np.zeros(len(values))), rounding


@kernel
def _fill_q_values(
    first: int, last: int, dynamics: Dynamics, discount: float, values: Floats, q: Floats
) -> None:
    for row in range(np.uint64(dynamics.state_start[first]), np.uint64(dynamics.state_start[last])):
        q[row] = q_value(dynamics, row, discount, values)


@kernel
def _fill_greedy_rows(
    first: int, last: int, dynamics: Dynamics, q: Floats, margins: Floats, rows: Indices
) -> None:
    state_start = dynamics.state_start
    for state in range(np.uint64(first), np.uint64(last)):
        begin, end = index_range(state_start, state)
        best = -np.inf
        for row in range(begin, end):
            best = q[row] if q[row] > best else best
        rows[state] = first_row_reaching(q, state_start[state], best - margins[state]) if begin < end else -1


@kernel
def _fill_advantages(
    first: int, last: int, dynamics: Dynamics, discount: float, values: Floats, out: Floats, rounding: Floats
) -> None:
    for state in range(first, last):
        for row in range(dynamics.state_start[state], dynamics.state_start[state + 1]):
            out[row], rounding[row] = advantage(dynamics, row, values[state], discount, values)
