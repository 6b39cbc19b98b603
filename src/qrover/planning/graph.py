"""Which states can reach which: the questions that probabilities and rewards play no part in."""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.running import run, size
from qrover.planning.sweeps import for_rows, is_terminal, look_ahead
from qrover.policies.table import best_rows


class Loops(NamedTuple):
    """The largest sets of states in which some policy can stay for ever and visit each: end components."""

    member: Indices  # for each state, a state that stands for its loop, or -1 if it is in none
    rows: Indices  # the rows that stay inside their loop


def owners(dynamics: Dynamics) -> Indices:
    """The state of each row."""
    return for_rows(dynamics, np.arange(len(dynamics.terminal_value), dtype=np.int32))


def take_rows(dynamics: Dynamics, rows: Indices, state_start: Indices | None = None) -> Dynamics:
    """A model of only these rows, which are in rising order unless `state_start` deals them out anew."""
    begin = dynamics.row_start[rows]
    row_start = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(dynamics.row_start[rows + 1] - begin, out=row_start[1:])
    next_state, probability = np.empty(row_start[-1], np.int32), np.empty(row_start[-1])
    run(_copy_outcomes, len(rows) + len(next_state), dynamics, begin, row_start, next_state, probability)
    return Dynamics(
        rows.searchsorted(dynamics.state_start) if state_start is None else state_start,
        dynamics.action[rows],
        dynamics.reward[rows],
        dynamics.ending[rows],
        row_start,
        next_state,
        probability,
        dynamics.terminal_value,
    )


def take_states(dynamics: Dynamics, states: Indices) -> Dynamics:
    """The rows of these states, in this order. The next states keep their old numbers."""
    counts = dynamics.state_start[states + 1] - dynamics.state_start[states]
    state_start = np.append(0, counts.cumsum())
    rows = np.arange(state_start[-1]) + (dynamics.state_start[states] - state_start[:-1]).repeat(counts)
    return take_rows(dynamics, rows, state_start)._replace(terminal_value=dynamics.terminal_value[states])


def inverse(order: Indices) -> Indices:
    """The position of each state in an order."""
    position = np.empty_like(order)
    position[order] = np.arange(len(order), dtype=order.dtype)
    return position


def search(begin: Indices, end: Indices, next_state: Indices) -> tuple[Indices, Indices]:
    """Search depth first, where state s leads to `next_state[begin[s]:end[s]]`.

    Gives for each state one that stands for its strong component, and the states in the order in which
    they were finished: each after all that it leads to, loops aside.
    """
    component, order = np.full(len(begin), -1, np.int32), np.empty(len(begin), np.int32)
    steps = len(begin) + int((end - begin).sum())
    run(_tarjan, steps, begin.copy(), end, next_state, component, order, *np.zeros((4, len(begin)), np.int32))
    return component, order


def find_loops(dynamics: Dynamics, usable: Flags | bool = True) -> Loops:
    """The end components that the usable rows make."""
    rows, states = np.flatnonzero(usable & (dynamics.ending == 0)), np.arange(len(dynamics.terminal_value))
    while len(rows):
        part = dynamics if len(rows) == len(dynamics.reward) else take_rows(dynamics, rows)
        edges = part.row_start[part.state_start]
        component = search(edges[:-1], edges[1:], part.next_state)[0]
        kept = stays(part, component)
        if kept.all():
            return Loops(np.where(is_terminal(part), -1, component), rows)
        # Without this, a long chain would lose just its two ends in each round.
        moves, owner = kept & ~stays(part, states), owners(part)
        left = np.bincount(owner[moves], minlength=len(states))
        run(_peel, size(part), *_predecessors(part), owner, moves, kept, left, np.empty_like(states))
        rows = rows[kept]
    return Loops(np.full(len(states), -1, np.int32), rows)


def stays(dynamics: Dynamics, group: Indices) -> Flags:
    """For each row, whether all its outcomes are in its own state's group. No row may be empty."""
    own = group.repeat(np.diff(dynamics.row_start[dynamics.state_start]))
    return np.logical_and.reduceat(group[dynamics.next_state] == own, dynamics.row_start[:-1])


def distances(dynamics: Dynamics, goals: Flags | None = None) -> tuple[Indices, Flags]:
    """The fewest steps in which each state might reach a goal (or -1), and the rows that might lead nearer.

    Without `goals`, the goal is to end.
    """
    owner = owners(dynamics)
    nearer = dynamics.ending > 0 if goals is None else np.zeros(len(owner), bool)
    distance = np.where(is_terminal(dynamics) if goals is None else goals, 0, -1)
    distance[owner[nearer]] = 1
    first = np.concatenate([np.flatnonzero(distance == 0), np.flatnonzero(distance == 1)])
    queue = np.empty_like(distance)
    queue[: len(first)] = first
    run(_spread, size(dynamics), *_predecessors(dynamics), owner, distance, nearer, queue, len(first))
    return distance, nearer


def head_for(dynamics: Dynamics, goals: Flags | None = None) -> tuple[Indices, Indices]:
    """The `distances`, and a row for each state that might lead nearer and tends to do so the most.

    If every state can reach a goal, this policy is sure to.
    """
    distance, nearer = distances(dynamics, goals)
    closeness = -np.where(distance < 0, len(distance), distance).astype(float)
    score = look_ahead(dynamics._replace(reward=np.zeros(len(nearer))), 1.0, closeness)
    return distance, best_rows(dynamics.state_start, np.where(nearer, score, -np.inf))


def never_ending(dynamics: Dynamics, rows: Indices) -> Flags:
    """The states from which a policy has no chance of ending."""
    return distances(take_rows(dynamics, rows[rows >= 0]))[0] < 0


def climbs(dynamics: Dynamics, rows: Indices, values: Floats) -> bool:
    """Whether each state's row may end, or lead to a higher value: a quick proof that a policy ends."""
    return run(_climbs, len(dynamics.reward), dynamics, rows, values)


def cannot_avoid(dynamics: Dynamics, traps: Flags) -> Flags:
    """The states from which every policy has a chance of reaching one of these terminal states."""
    left, usable = np.diff(dynamics.state_start), np.ones((2, len(dynamics.reward)), bool)
    left[(left == 0) & ~traps] = 1
    run(_peel, size(dynamics), *_predecessors(dynamics), owners(dynamics), *usable, left, np.empty_like(left))
    return left == 0


def nearest(dynamics: Dynamics, state: int, goals: Flags) -> int:
    """The goal that a state might reach in the fewest steps. It must be able to reach one."""
    distance = distances(dynamics, goals)[0]
    while distance[state]:
        ahead = dynamics.next_state[slice(*dynamics.row_start[dynamics.state_start[state : state + 2]])]
        state = int(ahead[distance[ahead] == distance[state] - 1][0])
    return state


def leads_to(dynamics: Dynamics, states: Flags) -> Flags:
    """For each row, whether it may lead to one of these states."""
    return look_ahead(dynamics._replace(reward=np.zeros(len(dynamics.reward))), 1.0, states.astype(float)) > 0


def walk_to(dynamics: Dynamics, usable: Indices, rows: Indices) -> Indices:
    """The policy `rows`, extended to the states that might reach one of its states by the usable rows."""
    distance, walk = head_for(take_rows(dynamics, usable), rows >= 0)
    return np.where(distance > 0, np.append(usable, -1)[walk], rows)


def _predecessors(dynamics: Dynamics) -> tuple[Indices, Indices]:
    """The rows that lead to state s are `source[start[s]:start[s + 1]]`."""
    start = np.zeros(len(dynamics.terminal_value) + 2, np.int64)
    source: Indices = np.empty(
        len(dynamics.next_state), np.int32 if len(dynamics.reward) < 2**31 else np.int64
    )
    run(_transpose, size(dynamics), dynamics.row_start, dynamics.next_state, start, source)
    return start, source


@kernel(inline=True)
def _copy_outcomes(
    dynamics: Dynamics, begin: Indices, row_start: Indices, next_state: Indices, probability: Floats
) -> None:
    for row in range(len(begin)):
        offset = begin[row] - row_start[row]
        for k in range(row_start[row], row_start[row + 1]):
            next_state[k], probability[k] = dynamics.next_state[k + offset], dynamics.probability[k + offset]


@kernel(inline=True)
def _climbs(dynamics: Dynamics, rows: Indices, values: Floats) -> bool:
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


@kernel(inline=True)
def _transpose(row_start: Indices, next_state: Indices, start: Indices, source: Indices) -> None:
    for k in range(len(next_state)):
        start[next_state[k] + 2] += 1
    for state in range(2, len(start)):
        start[state] += start[state - 1]
    for row in range(len(row_start) - 1):
        for k in range(row_start[row], row_start[row + 1]):
            source[start[next_state[k] + 1]] = row
            start[next_state[k] + 1] += 1


@kernel(inline=True)
def _spread(
    start: Indices,
    source: Indices,
    owner: Indices,
    distance: Indices,
    nearer: Flags,
    queue: Indices,
    count: int,
) -> None:
    """Search breadth first, against the arrows."""
    done = 0
    while done < count:
        state = queue[done]
        done += 1
        for k in range(start[state], start[state + 1]):
            before = owner[source[k]]
            if distance[before] < 0:
                distance[before], queue[count] = distance[state] + 1, before
                count += 1
            if distance[before] > distance[state]:
                nearer[source[k]] = True


@kernel(inline=True)
def _peel(
    start: Indices, source: Indices, owner: Indices, moves: Flags, kept: Flags, left: Indices, stack: Indices
) -> None:
    """Drop each row that leads to a state with no move left: nothing could come back from there."""
    count = 0
    for state in range(len(left)):
        if left[state] == 0:
            stack[count] = state
            count += 1
    while count:
        count -= 1
        state = stack[count]
        for k in range(start[state], start[state + 1]):
            row = source[k]
            if moves[row]:
                moves[row] = kept[row] = False
                left[owner[row]] -= 1
                if left[owner[row]] == 0:
                    stack[count] = owner[row]
                    count += 1


@kernel(inline=True)
def _tarjan(
    cursor: Indices,
    end: Indices,
    next_state: Indices,
    component: Indices,
    order: Indices,
    found: Indices,
    lowest: Indices,
    path: Indices,
    waiting: Indices,
) -> None:
    """Tarjan's algorithm without recursion. `found` counts from 1; a state is `waiting` for its component."""
    clock, finished, held = 0, 0, 0
    for root in range(len(cursor)):
        depth, path[0] = 0 if found[root] else 1, root
        while depth:
            state = path[depth - 1]
            if not found[state]:
                clock += 1
                found[state], lowest[state], waiting[held] = clock, clock, state
                held += 1
            k, low = cursor[state], lowest[state]
            while k < end[state] and found[next_state[k]]:
                if lowest[next_state[k]] < low:
                    low = lowest[next_state[k]]
                k += 1
            cursor[state], lowest[state] = k, low
            if k < end[state]:
                path[depth] = next_state[k]
                depth += 1
                continue
            order[finished] = state
            finished += 1
            depth -= 1
            while low == found[state] and component[state] < 0:
                held -= 1
                component[waiting[held]], lowest[waiting[held]] = state, len(cursor)
