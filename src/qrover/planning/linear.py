"""Solving (I - discount P) x = b for one policy's transitions P.

Nothing here is trusted: each solution is put through a sweep, and only the sweep gives a bound.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import inverse, owners, search, take_rows
from qrover.planning.krylov import bicgstab
from qrover.planning.running import run
from qrover.planning.sweeps import expected

DENSE_UP_TO = 99  # states; above this OpenBLAS starts threads, which crawl on a busy machine
FACTORISED_UP_TO = 2_000_000  # transitions; the fill of a larger factorisation could exhaust memory
LEAN_FROM = 10_000_000  # transitions
MOST_STALLS = 2  # of BiCGSTAB, before it is no longer tried
EASY = 10  # iterations; after a solve that took more, the next one weighs up its order
CACHED_UP_TO = 50_000  # transitions, which stay in the cache however they are scattered
SHORT = 6  # outcomes; scattered rows that are shorter waste most of each read from memory
TRUSTED = 2  # times in a row that the guide must give the better order, before that is no longer checked
PARTNERS = 6  # how far to look for a transition that leads straight back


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

    def __init__(self, dynamics: Dynamics, discount: float, direct: bool = False) -> None:
        self.dynamics, self.discount = dynamics, discount
        self._stalls, self.easy, self._misled = MOST_STALLS if direct else 0, False, False
        self._guided = 0

    def solve(self, rows: Indices, b: Floats, accuracy: float, guide: Floats) -> Floats:
        """An x that misses b by about `accuracy` at most. `guide` rises the way that the policy goes."""
        if len(rows) <= DENSE_UP_TO:
            return self._dense(self.dynamics, rows, b)
        outcomes = int(np.diff(_spans(self.dynamics, rows), axis=0).sum())
        model = self.dynamics
        if CACHED_UP_TO < outcomes < min(LEAN_FROM, SHORT * len(rows), len(model.next_state)):
            model = take_rows(model, rows[rows >= 0])
            rows = np.where(rows >= 0, model.state_start[:-1], -1)
        if self._stalls < MOST_STALLS or outcomes > FACTORISED_UP_TO:
            for order in self._orders(model, rows, guide, outcomes):
                x, done = self._iterative(model, rows, order, b, accuracy, outcomes)
                if done:
                    return x
                self._misled = True
            if outcomes > FACTORISED_UP_TO:
                return x
        self._stalls += 1
        return self._sparse(model, rows, b)

    def _entries(self, model: Dynamics, rows: Indices) -> tuple[Floats, Indices, Indices]:
        """Of I - discount P. The diagonal adds up the ways out, as 1 - p would lose a rare one."""
        chain, states = take_rows(model, rows[rows >= 0]), np.arange(len(rows))
        state = owners(chain).repeat(chain.row_start[1:] - chain.row_start[:-1])
        weight, ending = self.discount * chain.probability * (state != chain.next_state), np.ones(len(rows))
        ending[rows >= 0] = (1 - self.discount) + self.discount * chain.ending
        diagonal = ending + np.bincount(state, weight, len(rows))
        return np.append(-weight, diagonal), np.append(state, states), np.append(chain.next_state, states)

    def _dense(self, model: Dynamics, rows: Indices, b: Floats) -> Floats:
        weight, state, next_state = self._entries(model, rows)
        matrix = np.bincount(state * len(b) + next_state, weight, len(b) ** 2).reshape(len(b), -1)
        try:
            return np.linalg.solve(matrix, b)
        except np.linalg.LinAlgError:  # a chance of ending that is lost in rounding
            return b

    def _sparse(self, model: Dynamics, rows: Indices, b: Floats) -> Floats:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        weight, state, next_state = self._entries(model, rows)
        try:
            return splu(sparse.csc_array((weight, (state, next_state)), (len(b), len(b)))).solve(b)
        except RuntimeError:  # singular, as above
            return b

    def _iterative(
        self, model: Dynamics, rows: Indices, order: Indices, b: Floats, accuracy: float, outcomes: int
    ) -> tuple[Floats, bool]:
        states, steps = len(b), len(b) + outcomes
        index: Any = np.int32 if outcomes < 2**31 else np.int64
        # Where memory matters and the system is well enough conditioned, the next solve makes up for this.
        real = np.float32 if outcomes > LEAN_FROM and self.discount <= 0.9999 else np.float64
        ends = np.zeros(states + 1, index), np.full(states + 1, outcomes, index)
        factors = Factors(
            *ends, np.empty(outcomes, np.int32), np.empty(outcomes, real), *np.empty((2, states))
        )
        run(_factorise, steps, model, self.discount, rows, order, inverse(order), factors)

        def multiply(y: Floats, out: Floats) -> None:
            run(_multiply, steps, factors, y, spare, out)

        residual = b[order] / factors.pivot
        spare = factors.pivot  # they have served
        run(_forward, steps, factors, residual)
        y, iterations = bicgstab(multiply, residual, accuracy / 2)
        run(_backward, steps, factors, y, spare)
        self.easy = iterations <= EASY
        y[order] = spare
        return y, iterations < math.inf

    def _orders(self, model: Dynamics, rows: Indices, guide: Floats, outcomes: int) -> list[Indices]:
        """Two orders of the states, the one that should make the better factors first.

        In both, each strong component follows those that it leads to. Inside one, a falling guide suits a
        policy that drifts towards a goal, and the order of a search suits one with few, long loops.
        """
        component, searched = search(*_spans(model, rows), model.next_state)
        guided = np.argsort(-guide)
        keys = inverse(searched)[component[guided]].astype(np.int64) << 32 | np.arange(len(guide))
        orders = [guided[np.sort(keys) & 0xFFFFFFFF].astype(np.int32), searched]
        if (self.easy or self._guided >= TRUSTED) and not self._misled:
            return orders
        chain, spare = (outcomes, model, rows), np.empty(len(guide))
        by_guide, by_search = (run(_dropped, *chain, order, inverse(order), spare) for order in orders)
        self._guided = self._guided + 1 if by_guide <= by_search else 0
        return orders[::-1] if by_search < by_guide / 2 else orders


def _spans(dynamics: Dynamics, rows: Indices) -> tuple[Indices, Indices]:
    """Where each state's outcomes begin and end."""
    return np.where(rows >= 0, dynamics.row_start[rows], 0), dynamics.row_start[rows + 1]


@kernel(inline=True)
def _dropped(dynamics: Dynamics, rows: Indices, order: Indices, position: Indices, later: Floats) -> float:
    """The fill that the factors leave out: the chance of a step to an earlier state, then a later one."""
    total = 0.0
    for i in range(len(order)):
        row, chance = rows[order[i]], 0.0
        for k in range(
            np.uint64(dynamics.row_start[row] * (row >= 0)), np.uint64(dynamics.row_start[row + 1])
        ):
            j = position[np.uint32(dynamics.next_state[k])]
            if j < i:
                total += dynamics.probability[k] * later[np.uint32(j)]
            elif j > i:
                chance += dynamics.probability[k]
        later[i] = chance
    return total


@kernel(inline=True)
def _factorise(
    dynamics: Dynamics,
    discount: float,
    rows: Indices,
    order: Indices,
    position: Indices,
    factors: Factors,
) -> None:
    earlier, later, column, weight, pivot, excess = factors
    for i in range(len(order)):
        row, front, back, diagonal, returning = rows[order[i]], int(earlier[i]), int(later[i]), 1.0, 0.0
        for k in range(
            np.uint64(dynamics.row_start[row] * (row >= 0)), np.uint64(dynamics.row_start[row + 1])
        ):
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
        scale = 1 / pivot[i]
        excess[i] = 2 - diagonal * scale
        for k in range(earlier[i], front):
            weight[k] *= scale
        for k in range(back, later[i]):
            weight[k] *= scale


@kernel(inline=True)
def _forward(factors: Factors, x: Floats) -> None:
    earlier, _, column, weight, _, _ = factors
    for i in range(len(x)):
        x[i] += expected(earlier[i], earlier[i + 1], column, weight, x)


@kernel(inline=True)
def _backward(factors: Factors, y: Floats, x: Floats) -> None:
    _, later, column, weight, _, _ = factors
    for i in range(len(x) - 1, -1, -1):
        x[i] = y[i] + expected(later[i + 1], later[i], column, weight, x)


@kernel(inline=True)
def _multiply(factors: Factors, y: Floats, spare: Floats, out: Floats) -> None:
    """The preconditioned matrix times y, in one pass over the transitions (Eisenstat's trick)."""
    _backward(factors, y, spare)
    for i in range(len(y)):
        out[i] = y[i] - factors.excess[i] * spare[i]
    _forward(factors, out)
    for i in range(len(y)):
        out[i] += spare[i]
