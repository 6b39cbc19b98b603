"""Solving (I - discount P) x = b for one policy's transitions P.

Nothing here is trusted: each solution is put through a sweep, and only the sweep gives a bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.model.dynamics import Dynamics
from qrover.planning.graph import owners, search, take_rows
from qrover.planning.running import run
from qrover.planning.sweeps import expected

DENSE_UP_TO = 150  # states
FACTORISED_UP_TO = 10_000_000  # transitions; the fill of a larger factorisation could exhaust memory
PATIENCE = 60  # iterations that may pass without halving the residual
PARTNERS = 6  # how far to look for a transition that leads straight back
STATS = {"its": 0, "solves": 0, "lu": 0, "dfs": 0}
MODE = ["both"]


class Factors(NamedTuple):
    """An incomplete LU factorisation that changes only the diagonal, with the states in a new order.

    Each row is divided by its pivot. Transitions to earlier states fill the arrays from the front, and
    those to later states from the back.
    """

    earlier: Indices  # states + 1, rising
    later: Indices  # states + 1, falling
    column: Indices
    weight: Floats
    pivot: Floats
    excess: Floats  # 2 - diagonal / pivot


class LinearSolver:
    """Dense elimination for a small model, and otherwise BiCGSTAB; where that stalls, a sparse LU."""

    def __init__(self, dynamics: Dynamics, discount: float) -> None:
        self.dynamics, self.discount = dynamics, discount
        self._stalled = False

    def solve(self, rows: Indices, b: Floats, accuracy: float, values: Floats) -> Floats:
        """An x that misses b by about `accuracy` at most. `values` hint at the way that the policy flows."""
        if len(rows) <= DENSE_UP_TO:
            return self._dense(rows, b)
        if not self._stalled:
            begin = np.where(rows >= 0, self.dynamics.row_start[rows], 0)
            end = self.dynamics.row_start[rows + 1]
            x, done = self._iterative(begin, end, b, accuracy, values)
            if done or (end - begin).sum() > FACTORISED_UP_TO:
                return x
            self._stalled = True
        return self._sparse(rows, b)

    def _entries(self, rows: Indices) -> tuple[Floats, Indices, Indices]:
        chain = take_rows(self.dynamics, rows[rows >= 0])
        state = owners(chain).repeat(chain.row_start[1:] - chain.row_start[:-1])
        return -self.discount * chain.probability, state, chain.next_state

    def _dense(self, rows: Indices, b: Floats) -> Floats:
        weight, state, next_state = self._entries(rows)
        matrix = np.bincount(state * len(b) + next_state, weight, len(b) ** 2).reshape(len(b), -1)
        try:
            return np.linalg.solve(matrix + np.eye(len(b)), b)
        except np.linalg.LinAlgError:  # a chance of ending that is lost in rounding
            return b

    def _sparse(self, rows: Indices, b: Floats) -> Floats:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        STATS["lu"] += 1
        weight, *places = self._entries(rows)
        matrix = sparse.csc_array((weight, places), (len(b), len(b))) + sparse.eye_array(len(b), format="csc")
        try:
            return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(b)
        except RuntimeError:  # singular, as above
            return b

    def _iterative(
        self, begin: Indices, end: Indices, b: Floats, accuracy: float, values: Floats
    ) -> tuple[Floats, bool]:
        STATS["solves"] += 1
        states, outcomes = len(b), int((end - begin).sum())
        steps = states + outcomes
        order, position = self._order(begin, end, values, steps)
        ends = np.zeros(states + 1, np.int64), np.full(states + 1, outcomes, np.int64)
        factors = Factors(*ends, np.empty(outcomes, np.int32), np.empty(outcomes), *np.empty((2, states)))
        run(_factorise, steps, self.dynamics, self.discount, begin, end, order, position, factors)

        def multiply(y: Floats, out: Floats) -> None:
            run(_multiply, steps, factors, y, spare, out)

        spare, residual = np.empty(states), b[order] / factors.pivot
        run(_forward, steps, factors, residual)
        y, done = bicgstab(multiply, residual, accuracy / 2)
        run(_backward, steps, factors, y, spare)
        return spare[position], done

    def _order(self, begin: Indices, end: Indices, values: Floats, steps: int) -> tuple[Indices, Indices]:
        """The states in the order that leaves the least chance of moving to a later one, and their places.

        A search is right where the policy has few loops, and falling value where it drifts towards a goal.
        """
        candidates = []
        for order in (search(begin, end, self.dynamics.next_state)[1], np.argsort(-values).astype(np.int32)):
            position = np.empty_like(order)
            position[order] = np.arange(len(order), dtype=np.int32)
            candidates.append(
                (run(_chance_of_later, steps, self.dynamics, begin, end, position), order, position)
            )
        if MODE[0] != "both":
            return candidates[MODE[0] == "value"][1:]
        STATS["dfs"] += candidates[0][0] < candidates[1][0]
        return min(candidates, key=lambda candidate: candidate[0])[1:]


def bicgstab(multiply: Callable[[Floats, Floats], None], r: Floats, accuracy: float) -> tuple[Floats, bool]:
    """The best x found for A x = r, and whether it is within `accuracy` in every entry. Uses up `r`."""
    x, best, p, v, t = np.zeros(len(r)), np.zeros(len(r)), r.copy(), np.empty(len(r)), np.empty(len(r))
    scale = _largest(r)
    if not accuracy < scale < math.inf:
        return r, True
    r /= scale  # so that no product overflows
    p /= scale
    # A residual that lies in a few states would soon be orthogonal to itself as it travels.
    shadow = np.random.default_rng(0).random(len(r), np.float32)
    rho, least, mark, idle, goal = _dot(shadow, r), 1.0, 1.0, 0, max(accuracy / scale, 1e-14)
    while least > goal and idle < PATIENCE:
        STATS["its"] += 1
        multiply(p, v)
        alpha = rho / _dot(shadow, v)
        miss = run(_move, len(r), x, r, alpha, p, v)
        if miss > goal:
            multiply(r, t)
            omega = _dot(t, r) / _dot(t, t)
            miss = run(_move, len(r), x, r, omega, r, t)
            rho, previous = _dot(shadow, r), rho
            v *= omega
            p -= v
            p *= rho / previous * alpha / omega
            p += r
        if miss < least:
            least, best[:] = miss, x
        mark, idle = (least, 0) if least < mark / 2 else (mark, idle + 1 if math.isfinite(miss) else PATIENCE)
    return best * scale, least <= goal


def _largest(x: Floats) -> float:
    return float(max(x.max(), -x.min()))


def _dot(x: Floats, y: Floats) -> np.floating:
    return np.einsum("i,i", x, y)  # BLAS would start threads, and sum in an order that depends on them


@kernel
def _move(x: Floats, r: Floats, length: float, direction: Floats, image: Floats) -> float:
    """Move x along a direction and r against its image. Gives the largest entry of r."""
    largest = 0.0
    for i in range(len(x)):
        x[i] += length * direction[i]
        r[i] -= length * image[i]
        largest = largest if abs(r[i]) <= largest else abs(r[i]) if r[i] == r[i] else np.inf
    return largest


@kernel
def _chance_of_later(dynamics: Dynamics, begin: Indices, end: Indices, position: Indices) -> float:
    total = 0.0
    for state in range(len(begin)):
        for k in range(np.uint64(begin[state]), np.uint64(end[state])):
            total += dynamics.probability[k] * (position[np.uint32(dynamics.next_state[k])] > position[state])
    return total


@kernel
def _factorise(
    dynamics: Dynamics,
    discount: float,
    begin: Indices,
    end: Indices,
    order: Indices,
    position: Indices,
    factors: Factors,
) -> None:
    earlier, later, column, weight, pivot, excess = factors
    for i in range(len(order)):
        front, back, diagonal, returning = earlier[i], later[i], 1.0, 0.0
        for k in range(begin[order[i]], end[order[i]]):
            j, chance = position[dynamics.next_state[k]], discount * dynamics.probability[k]
            if j == i:
                diagonal -= chance
            elif j > i:
                back -= 1
                column[back], weight[back] = j, chance
            else:
                column[front], weight[front] = j, chance
                front += 1
                if later[j] - later[j + 1] <= PARTNERS:
                    for partner in range(later[j + 1], later[j]):
                        returning += chance * weight[partner] if column[partner] == i else 0.0
        earlier[i + 1], later[i + 1] = front, back
        pivot[i] = diagonal - returning if diagonal - returning > 1e-15 else 1e-15
        inverse = 1 / pivot[i]
        excess[i] = 2 - diagonal * inverse
        for k in range(earlier[i], front):
            weight[k] *= inverse
        for k in range(back, later[i]):
            weight[k] *= inverse


@kernel
def _forward(factors: Factors, x: Floats) -> None:
    earlier, _, column, weight, _, _ = factors
    for i in range(len(x)):
        x[i] += expected(earlier[i], earlier[i + 1], column, weight, x)


@kernel
def _backward(factors: Factors, y: Floats, x: Floats) -> None:
    _, later, column, weight, _, _ = factors
    for i in range(len(x) - 1, -1, -1):
        x[i] = y[i] + expected(later[i + 1], later[i], column, weight, x)


@kernel
def _multiply(factors: Factors, y: Floats, spare: Floats, out: Floats) -> None:
    """The preconditioned matrix times y, in one pass over the transitions (Eisenstat's trick)."""
    _backward(factors, y, spare)
    for i in range(len(y)):
        out[i] = y[i] - factors.excess[i] * spare[i]
    _forward(factors, out)
    for i in range(len(y)):
        out[i] += spare[i]
