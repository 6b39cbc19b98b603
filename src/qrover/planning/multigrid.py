"""Aggregation multigrid for (I - γP) x = b, where a large chain spreads slowly, as queues do.

States that lead to each other are merged, again and again, into ever smaller chains. Gauss-Seidel sweeps
remove the error that changes from state to state, and the smaller chains the error that changes slowly. This
is the pairwise aggregation of Notay (2010), in a W-cycle that preconditions BiCGSTAB.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import inner_kernel, kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import Index, expected_value, index_range
from qrover.planning.linear import IterativeSolution, SparseEntries, bicgstab, move_along

COARSEST = 1_500  # states, which are solved by elimination
PAIRINGS = 3  # from one level to the next, so an aggregate has about eight states
LEAST_COARSENING = 1.5  # of the work, from one level to the next
TWICE_FROM = 3.0  # a level that is so much smaller than the one above can afford a second cycle
STRONG = 0.25  # of a state's likeliest move: a weaker one is no reason to merge
ITERATIONS_PER_DIGIT = 8  # where it needs more, the incomplete factors are quicker


class Level(NamedTuple):
    """The matrix with (A x)(s) = leak(s) x(s) + Σ weight (x(s) - x(s')). It keeps a tiny leak exact."""

    row_start: Indices
    column: Indices
    weight: Floats
    leak: Floats
    inverse_diagonal: Floats

    @classmethod
    def empty(cls, states: int, transitions: int) -> "Level":
        arrays = np.zeros(states + 1, np.int64), np.empty(transitions, np.int32), np.empty(transitions)
        return cls(*arrays, np.empty(states), np.empty(states))


class Aggregates(NamedTuple):
    of_state: Indices
    start: Indices  # the states of aggregate a are `members[start[a]:start[a + 1]]`
    members: Indices

    @classmethod
    def of(cls, of_state: Indices) -> "Aggregates":
        start = np.append(0, np.bincount(of_state).cumsum())
        return cls(of_state, start, of_state.argsort(kind="stable").astype(np.int32))


class Multigrid:
    """Solves the systems of one model's policies. They are alike, so the aggregates of one serve the next."""

    def __init__(self) -> None:
        self._aggregates: list[Aggregates] = []
        self._levels: list[Level] = []

    def solve(
        self,
        model: Dynamics,
        rows: Indices,
        discount: float,
        b: Floats,
        accuracy: float,
        move: Callable[..., float] = move_along,
    ) -> IterativeSolution:
        """`accuracy` and `move` are as for `bicgstab`."""
        if not self._build(model, rows, discount):
            return IterativeSolution(b, 0, converged=False)

        def multiply(y: Floats, out: Floats) -> None:
            _multiply(self._levels[0], self._cycle(0, y), out)

        digits = math.log10(np.clip(np.abs(b).max() / max(accuracy, 1e-300), 10, 1e14))
        found = bicgstab(multiply, b.copy(), accuracy, ITERATIONS_PER_DIGIT * digits + 2, move)
        found, self._levels = found._replace(x=self._cycle(0, found.x)), []
        return found

    def _build(self, model: Dynamics, rows: Indices, discount: float) -> bool:
        """Gives False where merging states does not thin out the transitions, as in a random graph."""
        from scipy.sparse.linalg import splu

        level = Level.empty(
            len(rows), int((model.row_start[rows + 1] - model.row_start[rows])[rows >= 0].sum())
        )
        _fill_finest(model, discount, rows, level)
        self._levels = [level]
        while len(level.leak) > COARSEST:
            if len(self._aggregates) < len(self._levels):
                self._aggregates.append(_aggregate(level))
            level = _coarsened(level, self._aggregates[len(self._levels) - 1])
            if LEAST_COARSENING * _size(level) > _size(self._levels[-1]):
                return False
            self._levels.append(level)
        states, count = np.arange(len(level.leak)), level.row_start[-1]
        entries = SparseEntries(
            np.append(-level.weight[:count], 1 / level.inverse_diagonal),
            np.append(states.repeat(np.diff(level.row_start)), states),
            np.append(level.column[:count], states),
        )
        try:
            self._factors = splu(entries.to_sparse(len(states)))
        except RuntimeError:  # the chance of terminating is lost in rounding
            return False
        return True

    def _cycle(self, depth: int, b: Floats) -> Floats:
        """A sweep forwards, the correction from the next level, and a sweep backwards."""
        if depth == len(self._levels) - 1:
            return self._factors.solve(b)
        (level, coarse), of_state = self._levels[depth : depth + 2], self._aggregates[depth].of_state
        x, coarse_b = np.zeros(len(b)), np.zeros(len(coarse.leak))
        _smooth_and_restrict(level, b, x, of_state, coarse_b)
        coarse_x = self._cycle(depth + 1, coarse_b)
        if coarse is not self._levels[-1] and TWICE_FROM * _size(coarse) <= _size(level):
            _multiply(coarse, coarse_x, image := np.empty(len(coarse_b)))
            coarse_x += self._cycle(depth + 1, coarse_b - image)
        _prolong_and_smooth(level, b, x, of_state, coarse_x)
        return x


def _size(level: Level) -> int:
    return int(level.row_start[-1]) + 2 * len(level.leak)


def _aggregate(level: Level) -> Aggregates:
    of_state: Indices = np.arange(len(level.leak), dtype=np.int32)
    for pairing in range(PAIRINGS):
        pairs = np.full(len(level.leak), -1, np.int32)
        _pair(level, pairs)
        of_state = pairs[of_state]
        level = _coarsened(level, Aggregates.of(pairs)) if pairing < PAIRINGS - 1 else level
    return Aggregates.of(of_state)


def _coarsened(level: Level, aggregates: Aggregates) -> Level:
    coarse = Level.empty(len(aggregates.start) - 1, int(level.row_start[-1]))
    _fill_coarse(level, aggregates, np.full(len(coarse.leak), -1), coarse)
    return coarse


@kernel
def _fill_finest(dynamics: Dynamics, discount: float, rows: Indices, level: Level) -> None:
    filled = 0
    for state in range(len(rows)):
        row, leak, total = rows[state], 1.0, 0.0
        if row >= 0:
            leak = (1 - discount) + discount * dynamics.ending[row]
            begin, end = index_range(dynamics.row_start, row)
            for k in range(begin, end):
                if dynamics.next_state[k] != state:
                    level.column[filled] = dynamics.next_state[k]
                    level.weight[filled] = discount * dynamics.probability[k]
                    total += discount * dynamics.probability[k]
                    filled += 1
        level.row_start[state + 1], level.leak[state] = filled, leak
        level.inverse_diagonal[state] = 1 / (leak + total)


@kernel
def _pair(level: Level, pairs: Indices) -> None:
    """Merge each state with the free one that it most likely moves to."""
    count = 0
    for state in range(len(pairs)):
        if pairs[state] >= 0:
            continue
        partner, best, likeliest = state, 0.0, 0.0
        for k in range(level.row_start[state], level.row_start[state + 1]):
            likeliest = max(likeliest, level.weight[k])
            if pairs[level.column[k]] < 0 and level.weight[k] > best:
                partner, best = level.column[k], level.weight[k]
        if partner != state and best >= STRONG * likeliest:
            pairs[state] = pairs[partner] = count
            count += 1
    for state in range(len(pairs)):
        if pairs[state] < 0:
            pairs[state] = count
            count += 1


@kernel
def _fill_coarse(level: Level, aggregates: Aggregates, place: Indices, coarse: Level) -> None:
    """The Galerkin product: add up the rows, and the columns, of each aggregate."""
    filled = 0
    for own in range(len(place)):
        begin, leak, total = filled, 0.0, 0.0
        for member in range(aggregates.start[own], aggregates.start[own + 1]):
            state = aggregates.members[member]
            leak += level.leak[state]
            first, last = index_range(level.row_start, state)
            for k in range(first, last):
                other = aggregates.of_state[np.uint32(level.column[k])]
                if other == own:
                    continue
                if place[other] < begin:
                    place[other], coarse.column[filled], coarse.weight[filled] = filled, other, 0.0
                    filled += 1
                coarse.weight[place[other]] += level.weight[k]
                total += level.weight[k]
        coarse.row_start[own + 1], coarse.leak[own] = filled, leak
        coarse.inverse_diagonal[own] = 1 / (leak + total)


@inner_kernel
def _neighbours(level: Level, state: Index, x: Floats) -> float:
    begin, end = index_range(level.row_start, state)
    return expected_value(begin, end, level.column, level.weight, x)


@inner_kernel
def _image(level: Level, state: int, x: Floats) -> float:
    begin, end = index_range(level.row_start, state)
    total = level.leak[state] * x[state]
    for k in range(begin, end):
        total += level.weight[k] * (x[state] - x[np.uint32(level.column[k])])
    return total


@kernel
def _multiply(level: Level, x: Floats, out: Floats) -> None:
    for state in range(np.uint64(len(x))):
        out[state] = _image(level, state, x)


@kernel
def _smooth_and_restrict(level: Level, b: Floats, x: Floats, of_state: Indices, coarse_r: Floats) -> None:
    for state in range(np.uint64(len(x))):
        x[state] = (b[state] + _neighbours(level, state, x)) * level.inverse_diagonal[state]
    for state in range(np.uint64(len(x))):
        coarse_r[np.uint32(of_state[state])] += b[state] - _image(level, state, x)


@kernel
def _prolong_and_smooth(level: Level, b: Floats, x: Floats, of_state: Indices, coarse_x: Floats) -> None:
    for state in range(np.uint64(len(x))):
        x[state] += coarse_x[np.uint32(of_state[state])]
    for place in range(len(x)):
        own = np.uint64(len(x) - 1 - place)
        x[own] = (b[own] + _neighbours(level, own, x)) * level.inverse_diagonal[own]
