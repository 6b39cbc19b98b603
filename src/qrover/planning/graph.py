"""A model as a directed graph: parts of it, which states can reach which, and its strong components."""

import functools

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices, rows_of_states
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics, row_sums
from qrover.planning.bellman import greedy_rows, q_values
from qrover.planning.dispatch import run_kernel

NUMBERING_CHECKED_FROM = 2_000  # states; for fewer, a search costs too little to look for a way round it
MANY_STATES = 16  # outside a large component, before it is worth a pass over them


def take_rows(dynamics: Dynamics, rows: Indices, state_start: Indices | None = None) -> Dynamics:
    """A model of only these rows, which are in rising order unless `state_start` gives them new states."""
    begin = dynamics.row_start[rows]
    row_start = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(dynamics.row_start[rows + 1] - begin, out=row_start[1:])
    next_state, probability = np.empty(row_start[-1], np.int32), np.empty(row_start[-1])
    steps = len(rows) + len(next_state)
    run_kernel(_copy_outcomes, steps, dynamics, begin, row_start, next_state, probability)
    return dynamics._replace(
        state_start=rows.searchsorted(dynamics.state_start) if state_start is None else state_start,
        action=dynamics.action[rows],
        reward=dynamics.reward[rows],
        ending=dynamics.ending[rows],
        row_start=row_start,
        next_state=next_state,
        probability=probability,
    )


@kernel
def _copy_outcomes(
    dynamics: Dynamics, begin: Indices, row_start: Indices, next_state: Indices, probability: Floats
) -> None:
    for row in range(len(begin)):
        offset = begin[row] - row_start[row]
        for k in range(row_start[row], row_start[row + 1]):
            next_state[k], probability[k] = dynamics.next_state[k + offset], dynamics.probability[k + offset]


def policy_chain(dynamics: Dynamics, rows: Indices) -> Dynamics:
    """The Markov chain of a deterministic policy: the model with only the policy's rows."""
    return take_rows(dynamics, rows[rows >= 0])


def take_states(dynamics: Dynamics, states: Indices) -> Dynamics:
    """The rows of these states, in this order. The next states keep their old numbers."""
    rows, state_start, _ = rows_of_states(dynamics.state_start, states)
    return take_rows(dynamics, rows, state_start)._replace(terminal_value=dynamics.terminal_value[states])


def inverse_permutation(order: Indices) -> Indices:
    """The position of each state in an order."""
    position = np.empty_like(order)
    position[order] = np.arange(len(order), dtype=order.dtype)
    return position


def stays_in_group(dynamics: Dynamics, group: Indices) -> Flags:
    """For each row, whether all its outcomes are in its own state's group. No row may be empty."""
    own_group = group.repeat(np.diff(dynamics.row_start[dynamics.state_start]))
    return np.logical_and.reduceat(group[dynamics.next_state] == own_group, dynamics.row_start[:-1])


def leads_to(dynamics: Dynamics, states: Flags) -> Flags:
    """For each row, whether it may lead to one of these states."""
    return _next_values(dynamics, states.astype(float)) > 0


def _next_values(dynamics: Dynamics, values: Floats) -> Floats:
    """P V, for each row."""
    return q_values(dynamics._replace(reward=np.zeros(dynamics.row_count)), 1.0, values)


def distances(dynamics: Dynamics, goals: Flags | None = None) -> tuple[Indices, Flags]:
    """The fewest steps in which each state might reach a goal (or -1), and the rows that might lead nearer.

    Without `goals`, the goal is to terminate.
    """
    row_state = dynamics.row_states()
    nearer = dynamics.ending > 0 if goals is None else np.zeros(len(row_state), bool)
    distance = np.where(dynamics.is_terminal() if goals is None else goals, 0, -1)
    distance[row_state[nearer]] = 1
    first = np.concatenate([np.flatnonzero(distance == 0), np.flatnonzero(distance == 1)])
    queue = np.empty_like(distance)
    queue[: len(first)] = first
    start, source = _predecessors(dynamics)
    run_kernel(_breadth_first, dynamics.size, start, source, row_state, distance, nearer, queue, len(first))
    return distance, nearer


@kernel
def _breadth_first(
    start: Indices,
    source: Indices,
    row_state: Indices,
    distance: Indices,
    nearer: Flags,
    queue: Indices,
    queued: int,
) -> None:
    """Search backwards from the states that are queued."""
    done = 0
    while done < queued:
        state = queue[done]
        done += 1
        for k in range(start[state], start[state + 1]):
            predecessor = row_state[source[k]]
            if distance[predecessor] < 0:
                distance[predecessor], queue[queued] = distance[state] + 1, predecessor
                queued += 1
            if distance[predecessor] > distance[state]:
                nearer[source[k]] = True


def _predecessors(dynamics: Dynamics) -> tuple[Indices, Indices]:
    """The rows that lead to state s are `source[start[s]:start[s + 1]]`."""
    start = np.zeros(dynamics.state_count + 2, np.int64)
    source: Indices = np.empty(len(dynamics.next_state), np.int32 if dynamics.row_count < 2**31 else np.int64)
    run_kernel(_transpose, dynamics.size, dynamics.row_start, dynamics.next_state, start, source)
    return start, source


@kernel
def _transpose(row_start: Indices, next_state: Indices, start: Indices, source: Indices) -> None:
    for k in range(len(next_state)):
        start[next_state[k] + 2] += 1
    for state in range(2, len(start)):
        start[state] += start[state - 1]
    for row in range(len(row_start) - 1):
        for k in range(row_start[row], row_start[row + 1]):
            source[start[next_state[k] + 1]] = row
            start[next_state[k] + 1] += 1


def can_reach(dynamics: Dynamics, goals: Flags | None = None) -> Flags:
    """The states from which some policy has a chance of reaching a goal or, without `goals`, terminating."""
    return distances(dynamics, goals)[0] >= 0


def cannot_terminate(dynamics: Dynamics, rows: Indices) -> Flags:
    """The states from which a policy has no chance of terminating. It is proper if there are none."""
    return ~can_reach(policy_chain(dynamics, rows))


def nearest_goal(dynamics: Dynamics, state: int, goals: Flags) -> int:
    """The goal that a state might reach in the fewest steps. It must be able to reach one."""
    distance = distances(dynamics, goals)[0]
    while distance[state]:
        begin, end = dynamics.row_start[dynamics.state_start[state : state + 2]]
        successors = dynamics.next_state[begin:end]
        state = int(successors[distance[successors] == distance[state] - 1][0])
    return state


def reaching_policy(dynamics: Dynamics, goals: Flags | None = None) -> tuple[Indices, Indices]:
    """The `distances`, and a row for each state that might lead nearer and tends to do so the most.

    If every state can reach a goal, this policy is sure to. So without `goals` it is proper, if any is.
    """
    distance, nearer = distances(dynamics, goals)
    closeness = -np.where(distance < 0, len(distance), distance).astype(float)
    return distance, greedy_rows(dynamics, np.where(nearer, _next_values(dynamics, closeness), -np.inf))


def extend_policy(dynamics: Dynamics, usable: Indices, rows: Indices) -> Indices:
    """The policy `rows`, extended to the states that might reach one of its states by the usable rows."""
    distance, reaching = reaching_policy(take_rows(dynamics, usable), rows >= 0)
    return np.where(distance > 0, np.append(usable, -1)[reaching], rows)


def always_ascends(dynamics: Dynamics, rows: Indices, values: Floats) -> bool:
    """Whether each state's row may terminate, or lead to a higher value: a quick proof that it is proper."""
    return run_kernel(_always_ascends, dynamics.row_count, dynamics, rows, values)


@kernel
def _always_ascends(dynamics: Dynamics, rows: Indices, values: Floats) -> bool:
    for state in range(len(rows)):
        row = rows[state]
        if row < 0 or dynamics.ending[row] > 0:
            continue
        highest = -np.inf
        for k in range(dynamics.row_start[row], dynamics.row_start[row + 1]):
            highest = max(highest, values[dynamics.next_state[k]])
        if not highest > values[state]:
            return False
    return True


def attractor(dynamics: Dynamics, exits: Indices, usable: Flags) -> Flags:
    """The states that cannot be sure to avoid those with no exit. `exits` counts each state's usable rows.

    A row that may lead to such a state is no longer usable, which may leave its own state with no exit too.
    Both arrays are updated.
    """
    start, source = _predecessors(dynamics)
    stack = np.empty_like(exits)
    run_kernel(_attract, dynamics.size, start, source, dynamics.row_states(), usable, exits, stack)
    return exits == 0


@kernel
def _attract(
    start: Indices, source: Indices, row_state: Indices, usable: Flags, exits: Indices, stack: Indices
) -> None:
    count = 0
    for state in range(len(exits)):
        if exits[state] == 0:
            stack[count] = state
            count += 1
    while count:
        count -= 1
        state = stack[count]
        for k in range(start[state], start[state + 1]):
            row = source[k]
            if usable[row]:
                usable[row] = False
                exits[row_state[row]] -= 1
                if exits[row_state[row]] == 0:
                    stack[count] = row_state[row]
                    count += 1


def strong_components(begin: Indices, end: Indices, next_state: Indices) -> tuple[Indices, Indices]:
    """Tarjan's algorithm (1972), for the graph in which state s leads to `next_state[begin[s]:end[s]]`.

    Gives for each state one that represents its component, and the states in depth-first postorder: each
    after all that it leads to, cycles aside. The solvers need that order, which SciPy does not give.
    """
    component, postorder = np.full(len(begin), -1, np.int32), np.empty(len(begin), np.int32)
    steps, scratch = len(begin) + int((end - begin).sum()), np.zeros((4, len(begin)), np.int32)
    run_kernel(_tarjan, steps, begin.copy(), end, next_state, component, postorder, *scratch)
    return component, postorder


@kernel
def _tarjan(
    cursor: Indices,
    end: Indices,
    next_state: Indices,
    component: Indices,
    postorder: Indices,
    index: Indices,
    lowlink: Indices,
    path: Indices,
    stack: Indices,
) -> None:
    """`path` takes the place of recursion. `index` counts from 1, and is 0 for a state not yet visited."""
    visited, finished, stacked = 0, 0, 0
    for root in range(len(cursor)):
        depth, path[0] = 0 if index[root] else 1, root
        while depth:
            state = path[depth - 1]
            if not index[state]:
                visited += 1
                index[state], lowlink[state], stack[stacked] = visited, visited, state
                stacked += 1
            k, low = cursor[state], lowlink[state]
            while k < end[state] and index[next_state[k]]:
                if lowlink[next_state[k]] < low:
                    low = lowlink[next_state[k]]
                k += 1
            cursor[state], lowlink[state] = k, low
            if k < end[state]:
                path[depth] = next_state[k]
                depth += 1
                continue
            postorder[finished] = state
            finished += 1
            depth -= 1
            while low == index[state] and component[state] < 0:
                stacked -= 1
                component[stack[stacked]], lowlink[stack[stacked]] = state, len(cursor)


class StrongComponents:
    """The strongly connected components of a model, which serve any other with the same transitions.

    A component is large if it has over half of the states that are not terminal, and otherwise small.
    """

    representative: Indices  # for each state, a state that stands for its component
    postorder: Indices  # the states, each after all that it leads to outside its own component

    def __init__(self, dynamics: Dynamics) -> None:
        edges, states, direction = dynamics.row_start[dynamics.state_start], dynamics.state_count, 0
        if states >= NUMBERING_CHECKED_FROM:
            direction = run_kernel(_numbering_direction, dynamics.size, edges, dynamics.next_state)
        if direction:
            self.representative = np.arange(states, dtype=np.int32)
            self.postorder, largest = self.representative[::-direction].copy(), 1
        else:
            self.representative, self.postorder = strong_components(
                edges[:-1], edges[1:], dynamics.next_state
            )
            largest = int(np.bincount(self.representative).max())
        acting = states - int(np.count_nonzero(dynamics.is_terminal()))
        self._small_up_to = max(acting // 2, 1)
        self.acyclic = largest == 1  # apart from states that lead to themselves
        self.all_small = largest <= self._small_up_to
        self.many_small = self.all_small or acting - largest >= MANY_STATES

    def submodel(self, dynamics: Dynamics, states: Indices, discount: float, values: Floats) -> Dynamics:
        """One component as a model, in which a step out of it ends and pays the value of where it leads."""
        whole = take_states(dynamics, states)
        inside = self.representative[whole.next_state] == self.representative[states[0]]
        leaving = np.where(inside, 0.0, whole.probability)
        return whole._replace(
            reward=whole.reward + discount * row_sums(whole.row_start, leaving * values[whole.next_state]),
            ending=whole.ending + row_sums(whole.row_start, leaving),
            row_start=np.append(0, inside.cumsum())[whole.row_start],
            next_state=states.searchsorted(whole.next_state[inside]).astype(np.int32),
            probability=whole.probability[inside],
        )

    @functools.cached_property
    def small_ranges(self) -> tuple[Indices, Indices, Indices]:
        """The states by component, in reverse topological order, and where each small one begins and ends."""
        rank = inverse_permutation(self.postorder)[self.representative[self.postorder]]
        order = self.postorder[np.argsort(rank, kind="stable")]
        start = np.flatnonzero(np.diff(self.representative[order], prepend=-1, append=-1))
        small = np.diff(start) <= self._small_up_to
        return order, start[:-1][small], start[1:][small]


@kernel
def _numbering_direction(edges: Indices, next_state: Indices) -> int:
    """1 if no state leads to an earlier one, -1 if none leads to a later one, and otherwise 0."""
    earlier, later = False, False
    for state in range(len(edges) - 1):
        for k in range(np.uint64(edges[state]), np.uint64(edges[state + 1])):
            earlier |= next_state[k] < state
            later |= next_state[k] > state
        if earlier and later:
            return 0
    return -1 if earlier else 1
