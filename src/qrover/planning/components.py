"""The strongly connected components of a model, each after all that it leads to."""

import functools

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.assemble import row_sums
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import inverse, search, take_states
from qrover.planning.running import run, size
from qrover.planning.sweeps import is_terminal

CHECKED_FROM = 2_000  # states; for fewer, a search costs too little to look for a way round it
MANY = 16  # states outside a large component, before it is worth a pass over them


class Components:
    """They serve any model with the same transitions. One is large if it has over half of the states."""

    member: Indices  # for each state, a state that stands for its component
    finished: Indices  # the states, each after all that it leads to outside its own component

    def __init__(self, dynamics: Dynamics) -> None:
        edges, states = dynamics.row_start[dynamics.state_start], len(dynamics.terminal_value)
        if states >= CHECKED_FROM and (
            direction := run(_direction, size(dynamics), edges, dynamics.next_state)
        ):
            self.member = np.arange(states, dtype=np.int32)
            self.finished, largest = self.member[::-direction].copy(), 1
        else:
            self.member, self.finished = search(edges[:-1], edges[1:], dynamics.next_state)
            largest = int(np.bincount(self.member).max())
        live = states - int(np.count_nonzero(is_terminal(dynamics)))
        self.acyclic = largest == 1  # apart from states that lead to themselves
        self._most = max(live // 2, 1)
        self.all_small = largest <= self._most
        self.many_small = self.all_small or live - largest >= MANY

    def part(self, dynamics: Dynamics, states: Indices, discount: float, values: Floats) -> Dynamics:
        """One component as a model, in which a step out of it ends and pays the value of where it leads."""
        whole = take_states(dynamics, states)
        inside = self.member[whole.next_state] == self.member[states[0]]
        leaving = np.where(inside, 0.0, whole.probability)
        return whole._replace(
            reward=whole.reward + discount * row_sums(whole.row_start, leaving * values[whole.next_state]),
            ending=whole.ending + row_sums(whole.row_start, leaving),
            row_start=np.append(0, inside.cumsum())[whole.row_start],
            next_state=states.searchsorted(whole.next_state[inside]).astype(np.int32),
            probability=whole.probability[inside],
        )

    @functools.cached_property
    def small(self) -> tuple[Indices, Indices, Indices]:
        """The states by component, and where each small component begins and ends among them."""
        order = self.finished[np.argsort(inverse(self.finished)[self.member[self.finished]], kind="stable")]
        start = np.flatnonzero(np.diff(self.member[order], prepend=-1, append=-1))
        small = np.diff(start) <= self._most
        return order, start[:-1][small], start[1:][small]


@kernel(inline=True)
def _direction(edges: Indices, next_state: Indices) -> int:
    """1 if no state leads to an earlier one, -1 if none leads to a later one, and otherwise 0."""
    earlier, later = False, False
    for state in range(len(edges) - 1):
        for k in range(np.uint64(edges[state]), np.uint64(edges[state + 1])):
            earlier |= next_state[k] < state
            later |= next_state[k] > state
        if earlier and later:
            return 0
    return -1 if earlier else 1
