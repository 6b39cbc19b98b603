"""Exact policy evaluation: the chain that a policy induces, and its system (I - γ P_π) v = r_π.

No linear solve is trusted. Each solution is put through a sweep, and only the sweep gives an error bound.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import inner_kernel, kernel
from qrover.mdp.assemble import row_means
from qrover.mdp.dynamics import Dynamics
from qrover.planning import linear
from qrover.planning.bellman import chosen_values, expected_value
from qrover.planning.dispatch import run_kernel
from qrover.planning.graph import inverse_permutation, policy_chain, strong_components, take_rows
from qrover.planning.linear import IterativeSolution, SparseEntries
from qrover.planning.multigrid import Multigrid
from qrover.planning.sweeper import Sweeper

SAVE_MEMORY_FROM = 10_000_000  # transitions
MULTIGRID_FROM = 200_000  # states; for fewer, compiling it costs more than it saves
SLOW_ITERATIONS = 25  # of BiCGSTAB, after which multigrid is tried
MAX_STALLS = 2  # of BiCGSTAB, before it is no longer tried
EASY_ITERATIONS = 10  # after a solve that took more, the next one compares its two orders of the states
IN_CACHE_UP_TO = 50_000  # transitions, which stay in the cache however they are scattered
SHORT_ROW = 6  # outcomes; scattered rows that are shorter waste most of each read from memory
TRUSTED_AFTER = 2  # times in a row that the heuristic gives the better order, before that goes unchecked
REVERSE_SEARCH = 6  # outcomes to search for a transition that leads straight back


def induced_chain(dynamics: Dynamics, chances: Floats) -> Dynamics:
    """The Markov reward process of a stochastic policy: P_π(s' | s) = Σ π(a | s) P(s' | s, a), and so for r.

    `chances` has π(a | s) for each row. The result has one row for each state in which the policy acts.
    """
    rows = np.flatnonzero(chances)
    taken, weight = take_rows(dynamics, rows), chances[rows]
    acting = ~taken.is_terminal()
    if len(rows) == acting.sum():
        return taken
    first = taken.state_start[:-1][acting]
    return taken._replace(
        state_start=np.append(0, acting.cumsum()),
        action=taken.action[first],
        reward=row_means(np.append(first, len(rows)), weight, taken.reward),
        ending=np.add.reduceat(weight * taken.ending, first),
        row_start=np.append(taken.row_start[first], taken.row_start[-1]),
        probability=taken.probability * weight.repeat(np.diff(taken.row_start)),
    )


def policy_residual(sweeper: Sweeper, rows: Indices) -> Floats:
    """r_π + γ P_π V - V, for the values V that the last sweep started from."""
    values, _, q, _ = sweeper.arrays()
    return chosen_values(sweeper.dynamics, q, rows) - values


class PolicyEvaluator:
    """Solves the systems of one model's policies, and learns from each how best to solve the next.

    With `direct`, it factorises every system that is small enough.
    """

    def __init__(self, dynamics: Dynamics, discount: float, direct: bool = False) -> None:
        self.dynamics, self.discount = dynamics, discount
        self.was_easy = False  # whether the last iterative solve took few iterations
        self._stalls = MAX_STALLS if direct else 0
        self._heuristic_wins, self._order_has_failed = 0, False
        self._multigrid = Multigrid() if dynamics.state_count >= MULTIGRID_FROM else None
        self._is_slow = False  # whether the incomplete factors have proved so
        self.potential: Floats | float = 0.0  # for a residual MDP, the values that it has had taken out

    def evaluate(self, sweeper: Sweeper, rows: Indices) -> None:
        """Bring the sweeper to a policy's values, to within rounding, and sweep from them."""
        previous = math.inf
        while True:
            sweeper.load(rows=rows)
            sweeper.sweep()
            values, residual = sweeper.arrays().values, policy_residual(sweeper, rows)
            if not sweeper.rounding / 4 < (largest := np.abs(residual).max()) < previous / 2:
                return
            previous = largest
            sweeper.load(values + self.solve(rows, residual, sweeper.rounding / 16, heuristic=values))

    def solve(self, rows: Indices, b: Floats, accuracy: float, heuristic: Floats) -> Floats:
        """An x for which (I - γ P_π) x misses b by about `accuracy` at most.

        `heuristic` rises the way that the policy goes, as its values usually do.
        """
        model, (begin, end) = self.dynamics, _outcome_ranges(self.dynamics, rows)
        transitions = int((end - begin).sum())
        if IN_CACHE_UP_TO < transitions < min(SAVE_MEMORY_FROM, SHORT_ROW * len(rows), len(model.next_state)):
            model = policy_chain(model, rows)
            rows = model.first_rows()
        del begin, end
        attempts = self._attempts(model, rows, b, accuracy, heuristic, transitions)
        try:
            return linear.solve_linear_system(lambda: self._system(model, rows), b, attempts, transitions)
        except np.linalg.LinAlgError:  # a chance of terminating is lost in rounding
            return b

    def _system(self, model: Dynamics, rows: Indices) -> SparseEntries:
        """I - γ P_π. The diagonal adds up the ways out of each state, as 1 - p would lose a rare one."""
        chain, states = policy_chain(model, rows), np.arange(len(rows))
        state = chain.row_states().repeat(chain.row_start[1:] - chain.row_start[:-1])
        weight, ending = self.discount * chain.probability * (state != chain.next_state), np.ones(len(rows))
        ending[rows >= 0] = (1 - self.discount) + self.discount * chain.ending
        diagonal = ending + np.bincount(state, weight, len(rows))
        return SparseEntries(
            np.append(-weight, diagonal), np.append(state, states), np.append(chain.next_state, states)
        )

    def _attempts(
        self, model: Dynamics, rows: Indices, b: Floats, accuracy: float, heuristic: Floats, transitions: int
    ) -> Iterator[IterativeSolution]:
        if self._stalls >= MAX_STALLS and transitions <= linear.FACTORISED_UP_TO:
            return
        orders = functools.cache(lambda: self._orders(model, rows, heuristic, transitions))
        if self._multigrid and not self._is_slow:
            found = self._bicgstab(model, rows, orders()[0], b, accuracy, transitions, SLOW_ITERATIONS)
            self.was_easy = found.converged and found.iterations <= EASY_ITERATIONS
            yield found
            self._is_slow = True
        if self._multigrid:
            yield self._multigrid.solve(model, rows, self.discount, b, accuracy / 2, _move)
            self._multigrid = None
        for order in orders():
            found = self._bicgstab(model, rows, order, b, accuracy, transitions)
            self.was_easy = found.converged and found.iterations <= EASY_ITERATIONS
            yield found
            self._order_has_failed = True
        self._stalls += transitions <= linear.FACTORISED_UP_TO

    def _orders(self, model: Dynamics, rows: Indices, heuristic: Floats, transitions: int) -> list[Indices]:
        """Two orders of the states, the one that should make the better preconditioner first.

        In both, each strong component follows those that it leads to. Inside one, a falling heuristic suits
        a policy that drifts towards a goal, and depth-first order suits one with few, long cycles.
        """
        component, depth_first = strong_components(*_outcome_ranges(model, rows), model.next_state)
        falling = np.argsort(-(heuristic + self.potential))
        component_rank = inverse_permutation(depth_first)[component[falling]].astype(np.int64)
        # Sorting keys that carry their own place is a stable argsort, and several times quicker.
        by_component = np.sort(component_rank << 32 | np.arange(len(rows))) & 0xFFFFFFFF
        orders = [falling[by_component].astype(np.int32), depth_first]
        if (self.was_easy or self._heuristic_wins >= TRUSTED_AFTER) and not self._order_has_failed:
            return orders
        scratch = np.empty(len(rows))
        by_heuristic, by_search = (
            run_kernel(_dropped_fill, transitions, model, rows, order, inverse_permutation(order), scratch)
            for order in orders
        )
        self._heuristic_wins = self._heuristic_wins + 1 if by_heuristic <= by_search else 0
        return orders[::-1] if by_search < by_heuristic / 2 else orders

    def _bicgstab(
        self,
        model: Dynamics,
        rows: Indices,
        order: Indices,
        b: Floats,
        accuracy: float,
        transitions: int,
        max_iterations: float = math.inf,
    ) -> IterativeSolution:
        """BiCGSTAB, preconditioned on both sides by the incomplete factors."""
        states, steps = len(b), len(b) + transitions
        index_type: type = np.int32 if transitions < 2**31 else np.int64
        # Where memory matters and the system is well enough conditioned, the next solve makes up for this.
        single_precision = transitions > SAVE_MEMORY_FROM and self.discount <= 0.9999
        factors = _IncompleteLU(
            lower=np.zeros(states + 1, index_type),
            upper=np.full(states + 1, transitions, index_type),
            column=np.empty(transitions, np.int32),
            weight=np.empty(transitions, np.float32 if single_precision else np.float64),
            pivot=np.empty(states),
            excess=np.empty(states),
        )
        run_kernel(_factorise, steps, model, self.discount, rows, order, inverse_permutation(order), factors)
        residual = b[order] / factors.pivot
        scratch = factors.pivot  # the pivots are not needed again

        def multiply(y: Floats, out: Floats) -> None:
            run_kernel(_multiply, steps, factors, y, scratch, out)

        def move(x: Floats, r: Floats, length: float, direction: Floats, image: Floats) -> float:
            return run_kernel(_move, states, x, r, length, direction, image)

        run_kernel(_solve_lower, steps, factors, residual)
        found = linear.bicgstab(multiply, residual, accuracy / 2, max_iterations, move)
        run_kernel(_solve_upper, steps, factors, found.x, scratch)
        found.x[order] = scratch
        return found


def _outcome_ranges(dynamics: Dynamics, rows: Indices) -> tuple[Indices, Indices]:
    """Where the outcomes of each state's row begin and end. A terminal state gets the range from 0 to 0."""
    return np.where(rows >= 0, dynamics.row_start[rows], 0), dynamics.row_start[rows + 1]


class _IncompleteLU(NamedTuple):
    """The incomplete LU factorisation that changes only the diagonal (D-ILU), with the states reordered.

    Each row is divided by its pivot. Transitions to earlier states fill `column` and `weight` from the
    front, and those to later states from the back.
    """

    lower: Indices  # states + 1, rising
    upper: Indices  # states + 1, falling
    column: Indices
    weight: Floats
    pivot: Floats
    excess: Floats  # 2 - diagonal / pivot


@kernel
def _dropped_fill(
    dynamics: Dynamics, rows: Indices, order: Indices, position: Indices, to_later: Floats
) -> float:
    """The fill that the factors leave out: the chance of a step to an earlier state, then a later one."""
    row_start, total = dynamics.row_start, 0.0
    for i in range(len(order)):
        row, chance = rows[order[i]], 0.0
        for k in range(np.uint64(row_start[row] * (row >= 0)), np.uint64(row_start[row + 1])):
            j = position[np.uint32(dynamics.next_state[k])]
            if j < i:
                total += dynamics.probability[k] * to_later[np.uint32(j)]
            elif j > i:
                chance += dynamics.probability[k]
        to_later[i] = chance
    return total


@kernel
def _factorise(
    dynamics: Dynamics,
    discount: float,
    rows: Indices,
    order: Indices,
    position: Indices,
    factors: _IncompleteLU,
) -> None:
    lower, upper, column, weight = factors.lower, factors.upper, factors.column, factors.weight
    row_start = dynamics.row_start
    for i in range(len(order)):
        row, front, back, diagonal, returning = rows[order[i]], int(lower[i]), int(upper[i]), 1.0, 0.0
        for k in range(np.uint64(row_start[row] * (row >= 0)), np.uint64(row_start[row + 1])):
            j, chance = position[dynamics.next_state[k]], discount * dynamics.probability[k]
            if j == i:
                diagonal -= chance
            elif j > i:
                back -= 1
                column[back], weight[back] = j, chance
            else:
                column[front], weight[front] = j, chance
                front += 1
                if upper[j] - upper[j + 1] <= REVERSE_SEARCH:
                    for reverse in range(upper[j + 1], upper[j]):
                        returning += chance * weight[reverse] if column[reverse] == i else 0.0
        lower[i + 1], upper[i + 1] = front, back
        factors.pivot[i] = diagonal - returning if diagonal - returning > 1e-15 else 1e-15
        scale = 1 / factors.pivot[i]
        factors.excess[i] = 2 - diagonal * scale
        for k in range(lower[i], front):
            weight[k] *= scale
        for k in range(back, upper[i]):
            weight[k] *= scale


@inner_kernel
def _substitute_forward(factors: _IncompleteLU, x: Floats) -> None:
    lower, column, weight = factors.lower, factors.column, factors.weight
    for i in range(len(x)):
        x[i] += expected_value(lower[i], lower[i + 1], column, weight, x)


@inner_kernel
def _substitute_back(factors: _IncompleteLU, y: Floats, x: Floats) -> None:
    upper, column, weight = factors.upper, factors.column, factors.weight
    for i in range(len(x) - 1, -1, -1):
        x[i] = y[i] + expected_value(upper[i + 1], upper[i], column, weight, x)


# A kernel that runs as plain Python must call no other, so `_multiply` does not use these two.
@kernel
def _solve_lower(factors: _IncompleteLU, x: Floats) -> None:
    _substitute_forward(factors, x)


@kernel
def _solve_upper(factors: _IncompleteLU, y: Floats, x: Floats) -> None:
    _substitute_back(factors, y, x)


@kernel
def _multiply(factors: _IncompleteLU, y: Floats, scratch: Floats, out: Floats) -> None:
    """The preconditioned matrix times y, in one pass over the transitions (Eisenstat, 1981)."""
    _substitute_back(factors, y, scratch)
    for i in range(len(y)):
        out[i] = y[i] - factors.excess[i] * scratch[i]
    _substitute_forward(factors, out)
    for i in range(len(y)):
        out[i] += scratch[i]


@kernel
def _move(x: Floats, r: Floats, length: float, direction: Floats, image: Floats) -> float:
    """BiCGSTAB's update in one pass, which saves a tenth of the time of a slowly mixing model."""
    norm = 0.0
    for i in range(len(x)):
        x[i] += length * direction[i]
        r[i] -= length * image[i]
        if not abs(r[i]) <= norm:
            norm = abs(r[i]) if r[i] == r[i] else np.inf
    return norm
