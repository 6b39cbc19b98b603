"""The families of models that the solvers are timed on, as state-action pairs with a sparse matrix."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats


class Pairs(NamedTuple):
    states: np.ndarray
    actions: np.ndarray
    P: sparse.csr_matrix
    R: np.ndarray
    discount: float


def pairs(next_state, probability, reward, discount):
    """From next states and probabilities by (state, action, outcome), and rewards by (state, action)."""
    states, actions, outcomes = next_state.shape
    starts = np.arange(0, next_state.size + 1, outcomes)
    data = (
        np.broadcast_to(probability, next_state.shape).flatten(),
        next_state.astype(np.int32).ravel(),
        starts,
    )
    P = sparse.csr_matrix(data, shape=(states * actions, states))
    P.sum_duplicates()
    P.eliminate_zeros()
    reward = np.broadcast_to(reward, (states, actions)).astype(float).ravel()
    return Pairs(np.arange(states).repeat(actions), np.tile(np.arange(actions), states), P, reward, discount)


def random(states, actions=10, outcomes=10, discount=0.99):
    rng = np.random.default_rng(0)
    probability = rng.random((states, actions, outcomes))
    probability /= probability.sum(axis=2, keepdims=True)
    next_state = rng.integers(states, size=probability.shape, dtype=np.int32)
    return pairs(next_state, probability, rng.random((states, actions)), discount)


def maze(side, discount=0.999):
    """15% walls, 0.1 to slip to each side, and -1 a step until the far corner."""
    free = np.pad(np.random.default_rng(0).random((side, side)) >= 0.15, 1)
    free[-4:-1, -4:-1] = True
    number = free.cumsum().reshape(free.shape) - 1
    row, column = np.nonzero(free)
    own = number[row, column]
    steps = ((-1, 0), (0, 1), (1, 0), (0, -1))
    moved = np.stack(
        [np.where(free[row + r, column + c], number[row + r, column + c], own) for r, c in steps], 1
    )
    moved[-1] = own[-1]
    next_state = moved[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4]
    return pairs(next_state, [0.8, 0.1, 0.1], -1.0 * (own != own[-1])[:, None], discount)


def inventory(levels, orders=50, demands=30, discount=0.999):
    """Poisson demand and lost sales, with a fixed cost for each order and a cost for holding stock."""
    level, order, demand = np.ogrid[:levels, :orders, :demands]
    chance = stats.poisson.pmf(demand, demands / 2.5)
    chance /= chance.sum()
    stock = np.minimum(level + order, levels - 1)
    sold = np.minimum(stock, demand)
    reward = (chance * (5 * sold - 0.02 * (stock - sold) - 2 * order - 10 * (order > 0))).sum(axis=2)
    return pairs(stock - sold, chance, reward, discount)


def queues(room, discount=0.999):
    """Two queues in tandem. Each server works slowly for nothing or quickly at a cost, and waiting costs."""
    first, second = np.divmod(np.arange(room * room), room)
    served = np.where((first > 0) & (second < room - 1), 1 - room, 0)
    moves = np.stack([room * (first < room - 1), served, -1 * (second > 0), 0 * first], axis=1)
    next_state = np.repeat((first * room + second)[:, None, None] + moves[:, None], 4, axis=1)
    quick = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    chance = np.array([(0.25, a, b, 0.75 - a - b) for a, b in 0.2 + 0.15 * quick])
    return pairs(next_state, chance, -0.01 * (first + 1.5 * second)[:, None] - quick.sum(axis=1), discount)


def replacement(levels, discount=0.999):
    """A machine wears by up to 9 levels a step and costs ever more to run. Keep, overhaul or replace it."""
    wear = np.arange(levels)
    after = np.stack([wear, wear // 2, 0 * wear], axis=1)
    next_state = np.minimum(after[:, :, None] + np.arange(10), levels - 1)
    reward = -10 * after / levels - [0, 150, 250]
    return pairs(next_state, stats.binom.pmf(np.arange(10), 9, 0.4), reward, discount)


def to_a_goal(next_state, probability, cost):
    """At discount 1. Whatever goes past the last state ends in a goal, which stays put at no cost."""
    goal = len(next_state)
    next_state, cost = np.minimum(next_state, goal), np.broadcast_to(cost, next_state.shape[:2])
    return pairs(
        np.concatenate([next_state, np.full_like(next_state[:1], goal)]),
        probability,
        np.concatenate([-cost, 0 * cost[:1]]),
        1.0,
    )


def corridor(states):
    """Quit at a cost of 100, or walk on for a little."""
    next_state = np.stack([np.full(states, states), np.arange(states) + 1], axis=1)
    return to_a_goal(next_state[:, :, None], 1.0, [100.0, 1e-4])


def acyclic(states, reach=1_000):
    """Three actions with four outcomes each, anywhere in the next thousand states."""
    rng = np.random.default_rng(0)
    next_state = np.arange(states)[:, None, None] + rng.integers(1, reach + 1, (states, 3, 4))
    return to_a_goal(next_state, [0.1, 0.2, 0.3, 0.4], rng.random((states, 3)))


def layered(states, width=200, loops=False):
    """Three actions with four outcomes each in the next layer or, with `loops`, two of them in this one."""
    rng = np.random.default_rng(0)
    layer = np.arange(states)[:, None, None] // width + ([0, 1, 0, 1] if loops else 1)
    next_state = layer * width + rng.integers(width, size=(states, 3, 4))
    return to_a_goal(next_state, [0.1, 0.2, 0.3, 0.4], rng.random((states, 3)))


def grid(states):
    """Random costs, and 0.1 to slip to each side, until the far corner."""
    side = round(states**0.5)
    row, column = np.divmod(np.arange(side * side - 1), side)
    steps = ((-1, 0), (0, 1), (1, 0), (0, -1))
    moved = np.stack(
        [(row + r).clip(0, side - 1) * side + (column + c).clip(0, side - 1) for r, c in steps], 1
    )
    cost = 0.5 + np.random.default_rng(0).random(moved.shape)
    return to_a_goal(moved[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4], [0.8, 0.1, 0.1], cost)


def shuffled(model):
    """The same model with its states numbered at random."""
    new = np.random.default_rng(1).permutation(model.P.shape[1]).astype(np.int32)
    rows = np.argsort(new[model.states], kind="stable")
    P = model.P[rows]
    P = sparse.csr_matrix((P.data, new[P.indices], P.indptr), shape=P.shape)
    P.sort_indices()
    return Pairs(
        new[model.states][rows].astype(np.int64), model.actions[rows], P, model.R[rows], model.discount
    )


FAMILIES = {
    "random": (random, (10_000, 100_000)),
    "maze": (maze, (100, 300)),
    "inventory": (inventory, (1_000, 5_000)),
    "queues": (queues, (60, 200)),
    "replacement": (replacement, (2_000, 20_000)),
}

TO_A_GOAL = {
    "corridor": (corridor, 200_000),
    "acyclic": (acyclic, 200_000),
    "layered": (layered, 200_000),
    "layered with loops": (functools.partial(layered, loops=True), 200_000),
    "grid": (grid, 102_400),
}
