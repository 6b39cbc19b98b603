"""Sweeps in place, which carry a change through many states at once if those come in a good order.

Nothing here is trusted: the values are put through an ordinary sweep, and only that gives a bound.
"""

import math
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.components import Components
from qrover.planning.graph import inverse, take_states
from qrover.planning.running import run, size
from qrover.planning.sweeps import EPSILON, ONE, repeated

FULL_EVERY = 6  # sweeps; the others follow the rows that the last full one chose
# A component is swept until that has cost about as much as its linear solves would.
MOST_SWEEPS, MOST_STEPS = 200, 200_000
BATCH = 2 * FULL_EVERY  # sweeps of a whole model, between two looks at the progress
MOST_BATCHES = 30


def sweep_components(
    dynamics: Dynamics, components: Components, discount: float, values: Floats, target: float
) -> Iterator[Indices]:
    """Sweep each small component in turn, until no value changes by more than the target.

    Yields the states of each one for which that is slow. The caller must set their values.
    """
    order, begin, end = components.small
    arguments = dynamics, discount, order, target, values, np.empty(len(values), np.int64), MOST_SWEEPS
    done, steps = 0, size(dynamics) * (1 if components.acyclic else FULL_EVERY)
    while (done := done + run(_sweep, steps, *arguments, begin[done:], end[done:])[0]) < len(begin):
        yield np.sort(order[begin[done] : end[done]])
        done += 1


def sweep_from_the_best(dynamics: Dynamics, discount: float, values: Floats, target: float) -> Floats:
    """Improve on a policy's values, by sweeps from the best state to the worst, for as long as that pays."""
    order, count = np.argsort(-values).astype(np.int32), len(values)
    model = take_states(dynamics, order)  # so that a sweep reads its memory in order
    model, values = model._replace(next_state=inverse(order)[model.next_state]), values[order]
    rows, previous, change = np.full(count, -1), np.full(count, -1), math.inf
    arguments = model, discount, np.arange(count, dtype=np.int32), target, values, rows, BATCH
    for _ in range(MOST_BATCHES):
        before = change
        settled, change = run(_sweep, FULL_EVERY * size(model), *arguments, np.array([0]), np.array([count]))
        if settled or (change > before / 2 and np.count_nonzero(rows != previous) <= count / 1000):
            break
        previous[:] = rows
    return values[inverse(order)]


@kernel(inline=True)
def _sweep(
    dynamics: Dynamics,
    discount: float,
    order: Indices,
    target: float,
    values: Floats,
    rows: Indices,
    most_sweeps: int,
    begin: Indices,
    end: Indices,
) -> tuple[int, float]:
    """Settle ranges of `order` until one is too slow. Gives how many it settled, and the last change."""
    state_start, row_start, change = dynamics.state_start, dynamics.row_start, 0.0
    for index in range(len(begin)):
        sweeps, steps, full = 0, 0, True
        while True:
            change, largest = 0.0, 0.0
            for place in range(np.uint64(begin[index]), np.uint64(end[index])):
                state = np.uint32(order[place])
                top, bottom = np.uint64(state_start[state]), np.uint64(state_start[state + ONE])
                best, choice = -np.inf if top < bottom else dynamics.terminal_value[state], top
                if top < bottom and not full:
                    top, bottom = np.uint64(rows[state]), np.uint64(rows[state] + 1)
                for row in range(top, bottom):
                    earned, leaving = repeated(dynamics, row, state, discount, values)
                    value = earned * (1 / leaving) if leaving > 0 else -np.inf
                    choice, best = np.uint64(row) if value > best else choice, max(best, value)
                change, largest = max(change, abs(best - values[state])), max(largest, abs(best))
                values[state], rows[state] = best, choice
                steps += 1 + row_start[bottom] - row_start[top]
            sweeps, settled = sweeps + 1, change <= max(target, 4 * EPSILON * largest)
            if end[index] - begin[index] == 1 or (full and settled):
                break
            if sweeps >= most_sweeps and steps >= MOST_STEPS:
                return index, change
            full = settled or sweeps % FULL_EVERY == 0
    return len(begin), change
