"""Experience drawn from a known model in compiled code. The learner sees only the samples."""

from typing import Any, NamedTuple

import numpy as np

from qrover.agents.tabular.prefetch import prefetch
from qrover.agents.tabular.table import ENDED, Table, choose, learn, natural, uniform
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.jit import borrowed, kernel
from qrover.mdp.model import MDP

STUCK_AFTER = 16  # steps

# The episode under way, and a tally of those that have ended. `state` is ENDED between episodes.
WALK = np.dtype(
    [("random", "u8"), ("total", "f8"), ("returns", "f8")]
    + [(name, "i8") for name in ("state", "length", "idle", "episodes")]
)
STEP = np.dtype([("state", "i4"), ("next_state", "i4"), ("reward", "f8")])
EPISODE = np.dtype([("start", "i8"), ("length", "i8"), ("last", "i8"), ("total", "f8"), ("discounted", "f8")])


class World(NamedTuple):
    """A model, laid out for drawing from. Chances are running totals from 0, over a whole array."""

    state_start: Indices
    row_start: Indices
    chances: Floats
    next_state: Indices  # ENDED where the outcome ends the episode
    reward: Floats  # for each outcome, with the discounted worth of a terminal state that it reaches
    plain_reward: Floats  # the same without the discount, for scores
    starts: Indices
    start_chances: Floats
    start_worth: Floats  # of each state, if it is terminal
    limit: int  # steps in an episode


def world_of(mdp: MDP, discount: float, limit: int) -> World:
    dynamics, outcomes = mdp.dynamics, mdp.outcomes
    terminal = np.diff(dynamics.state_start) == 0
    reward = outcomes.reward if len(outcomes.reward) else dynamics.reward.repeat(np.diff(outcomes.row_start))
    ends: Flags | bool = outcomes.terminated if len(outcomes.terminated) else False
    rewards = reward, reward
    if dynamics.terminal_value.any():
        worth = np.where(ends, 0.0, dynamics.terminal_value[outcomes.next_state])
        rewards = reward + discount * worth, reward + worth
    ends = ends | terminal[outcomes.next_state] if terminal.any() else ends
    start = (terminal if terminal.all() else ~terminal) if mdp.start is None else mdp.start
    starts = np.flatnonzero(start)
    return World(
        dynamics.state_start,
        outcomes.row_start,
        running_total(outcomes.probability),
        np.where(ends, np.int32(ENDED), outcomes.next_state),
        *rewards,
        starts,
        running_total(start[starts] / start.sum()),
        dynamics.terminal_value,
        limit,
    )


def running_total(chances: Floats) -> Floats:
    totals = np.zeros(len(chances) + 1)
    np.cumsum(chances, out=totals[1:])
    return totals


def new_walk(seed: int) -> Array:
    walk = np.zeros(1, WALK)
    walk["random"], walk["state"] = seed << 32, ENDED
    return walk


@kernel(inline=True)
def draw(totals: Floats, first: int, last: int, walk: Any) -> int:
    """One of `first` up to `last`, whose chances add up to 1. The search has no branch to mispredict."""
    count = last - first
    if count > 1:
        point = totals[first] + uniform(walk)
        while count > 1:
            half = count >> 1
            first += half * (totals[natural(first + half)] <= point)
            count -= half
    return natural(first)


@kernel(inline=True)
def _outcome(world: World, row: int, walk: Any) -> int:
    first = natural(world.row_start[row])
    prefetch(world.next_state, first)
    prefetch(world.reward, first)
    return draw(world.chances, first, world.row_start[row + 1], walk)


@kernel(inline=True)
def practise(world: World, table: Table, rule: int | None, walks: Array, steps: int) -> None:
    """Act and learn for some steps. Some start must not be terminal."""
    world = World(
        borrowed(world[0]),
        borrowed(world[1]),
        borrowed(world[2]),
        borrowed(world[3]),
        borrowed(world[4]),
        borrowed(world[5]),
        borrowed(world[6]),
        borrowed(world[7]),
        borrowed(world[8]),
        world[9],
    )
    table = Table(
        borrowed(table[0]),
        borrowed(table[1]),
        borrowed(table[2]),
        borrowed(table[3]),
        borrowed(table[4]),
        borrowed(table[5]),
    )
    walk, state = walks[0], walks[0]["state"]
    for _ in range(steps):
        while state == ENDED or world.state_start[state] == world.state_start[state + 1]:
            state = world.starts[draw(world.start_chances, 0, len(world.starts), walk)]
        row = natural(choose(table, state))
        outcome = _outcome(world, row, walk)
        next_state, reward = np.int64(world.next_state[outcome]), world.reward[outcome]
        if next_state != ENDED:  # in a large model, fetch its outcomes while its entries are on their way
            prefetch(world.row_start, world.state_start[next_state])
        learn(table, rule, row, reward, int(next_state))
        walk["total"] += world.plain_reward[outcome]
        walk["length"] += 1
        walk["idle"] = (walk["idle"] + 1) * (next_state == state)
        stuck = walk["idle"] >= STUCK_AFTER and _absorbs(table, state)
        state = next_state
        if state == ENDED or walk["length"] >= world.limit or stuck:
            walk["episodes"] += 1
            walk["returns"] += walk["total"]
            state, walk["total"], walk["length"], walk["idle"] = ENDED, 0.0, 0, 0
    walk["state"] = state


@kernel(inline=True)
def _absorbs(table: Table, state: int) -> bool:
    """Many models write an ending as a state that is never left. Cutting it short there loses nothing."""
    for row in range(table.state_start[state], table.state_start[state + 1]):
        entry = table.entries[row]
        if entry["moves"] or not (entry["visits"] or entry["barred"]):
            return False
    return True


@kernel(inline=True)
def follow(world: World, policy: Floats, discount: float, walks: Array, episodes: Array, steps: Array) -> int:
    """Play a fixed policy, given as running totals of its chances by row. Gives the episodes played.

    If there are `steps`, they are recorded there, and play stops when they might not hold another episode.
    """
    walk, used = walks[0], 0
    for number in range(len(episodes)):
        if len(steps) and used + world.limit > len(steps):
            return number
        episode, weight, length = episodes[number], 1.0, 0
        state = episode["start"] = world.starts[draw(world.start_chances, 0, len(world.starts), walk)]
        total = discounted = world.start_worth[state]
        if world.state_start[state] == world.state_start[state + 1]:
            state = ENDED
        while state != ENDED and length < world.limit:
            row = draw(policy, world.state_start[state], world.state_start[state + 1], walk)
            outcome = _outcome(world, row, walk)
            if len(steps):
                step = steps[used + length]
                step["state"], step["next_state"] = state, world.next_state[outcome]
                step["reward"] = world.reward[outcome]
            total, discounted = (
                total + world.plain_reward[outcome],
                discounted + weight * world.reward[outcome],
            )
            weight = weight * discount if weight > 1e-100 else 0.0  # subnormal numbers are slow
            state, length = np.int64(world.next_state[outcome]), length + 1
        episode["total"], episode["discounted"], episode["length"], episode["last"] = (
            total,
            discounted,
            length,
            state,
        )
        used += length
    return len(episodes)
