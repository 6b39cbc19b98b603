"""The strongly connected components of a model, each after all that it leads to."""

import functools
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.model.assemble import row_sums
from qrover.model.dynamics import Dynamics
from qrover.planning.graph import search, take_rows
from qrover.planning.running import run, size
from qrover.planning.sweeps import EPSILON, is_terminal, repeated

# A component is swept until that has cost about as much as its linear solves would.
MOST_SWEEPS, MOST_STEPS = 50, 1_000_000
MANY = 16  # states outside a large component, before it is worth a pass over them


class Components:
    """They serve any model with the same transitions. One is large if it has over half of the states."""

    def __init__(self, dynamics: Dynamics) -> None:
        edges = dynamics.row_start[dynamics.state_start]
        self.member, self.finished = search(edges[:-1], edges[1:], dynamics.next_state)
        sizes = np.bincount(self.member)
        largest, live = int(sizes.max()), len(edges) - 1 - int(np.count_nonzero(is_terminal(dynamics)))
        self.acyclic = largest == 1  # apart from states that lead to themselves
        self._most = max(live // 2, 1)
        self.all_small = largest <= self._most
        self.many_small = self.all_small or live - largest >= MANY

    def sweep_in_order(
        self, dynamics: Dynamics, discount: float, values: Floats, target: float
    ) -> Iterator[Indices]:
        """Sweep each small component in place until no value changes by more than the target.

        Yields the states of each one for which that is slow. The caller must set their values.
        """
        order, start = self._in_order
        arguments = dynamics, discount, order, start, self._most, target, values
        index, steps = -1, size(dynamics) * (1 if self.acyclic else MOST_SWEEPS)
        while (index := run(_sweep_in_order, steps, *arguments, index + 1)) < len(start) - 1:
            yield np.sort(order[start[index] : start[index + 1]])

    def part(self, dynamics: Dynamics, states: Indices, discount: float, values: Floats) -> Dynamics:
        """One component as a model, in which a step out of it ends and pays the value of where it leads."""
        counts = dynamics.state_start[states + 1] - dynamics.state_start[states]
        state_start = np.append(0, counts.cumsum())
        rows = np.arange(state_start[-1]) + (dynamics.state_start[states] - state_start[:-1]).repeat(counts)
        whole = take_rows(dynamics, rows, state_start)
        inside = self.member[whole.next_state] == self.member[states[0]]
        leaving = np.where(inside, 0.0, whole.probability)
        return whole._replace(
            reward=whole.reward + discount * row_sums(whole.row_start, leaving * values[whole.next_state]),
            ending=whole.ending + row_sums(whole.row_start, leaving),
            row_start=np.append(0, inside.cumsum())[whole.row_start],
            next_state=states.searchsorted(whole.next_state[inside]).astype(np.int32),
            probability=whole.probability[inside],
            terminal_value=np.zeros(len(states)),
        )

    @functools.cached_property
    def _in_order(self) -> tuple[Indices, Indices]:
        """The states by component, and where each component begins."""
        position = np.empty_like(self.finished)
        position[self.finished] = np.arange(len(position))
        order = self.finished[np.argsort(position[self.member[self.finished]], kind="stable")]
        return order, np.flatnonzero(np.diff(self.member[order], prepend=-1, append=-1))


@kernel(allocates=False)
def _sweep_in_order(
    dynamics: Dynamics,
    discount: float,
    order: Indices,
    start: Indices,
    most: int,
    target: float,
    values: Floats,
    first: int,
) -> int:
    """Gauss-Seidel sweeps, from the `first` component on. Gives the index of the one that it gave up on."""
    state_start, row_start = dynamics.state_start, dynamics.row_start
    for index in range(first, len(start) - 1):
        count, sweeps, steps = start[index + 1] - start[index], 0, 0
        while count <= most:
            change, largest = 0.0, 0.0
            for place in range(start[index], start[index + 1]):
                state = order[place]
                top, bottom = state_start[state], state_start[state + 1]
                best = -np.inf if top < bottom else dynamics.terminal_value[state]
                for row in range(top, bottom):
                    earned, leaving = repeated(dynamics, row, state, discount, values)
                    if leaving > 0:
                        best = max(best, earned / leaving)
                change, largest = max(change, abs(best - values[state])), max(largest, abs(best))
                values[state] = best
                steps += 1 + row_start[bottom] - row_start[top]
            sweeps += 1
            if count == 1 or change <= max(target, 4 * EPSILON * largest):
                break
            if sweeps >= MOST_SWEEPS and steps >= MOST_STEPS:
                return index
    return len(start) - 1
