"""Slow and obvious: dense arrays, and every deterministic policy tried in turn."""

import itertools
from typing import NamedTuple

import numpy as np

from qrover.core.labels import Labels
from qrover.mdp.assemble import RawModel
from qrover.mdp.model import MDP


class Dense(NamedTuple):
    P: np.ndarray  # row, next state; what is missing from 1 ends the episode
    R: np.ndarray
    rows: list  # for each state
    terminal_value: np.ndarray


def build(table, terminal=None, start=None, cost=False):
    """A model from {(state, action): (reward, {next state: chance})}. The next state None is an ending."""
    terminal = terminal or {}
    states = Labels(dict.fromkeys([*(state for state, _ in table), *terminal]))
    actions = Labels(dict.fromkeys(action for _, action in table))
    outcomes = [(state, p) for _, row in table.values() for state, p in row.items()]
    draft = RawModel(
        states,
        actions,
        np.array([states.index(state) for state, _ in table]),
        np.array([actions.index(action) for _, action in table]),
        np.cumsum([0, *(len(row) for _, row in table.values())]),
        np.array([0 if state is None else states.index(state) for state, _ in outcomes]),
        np.array([p for _, p in outcomes]),
        row_reward=np.array([reward for reward, _ in table.values()], float),
        terminated=np.array([state is None for state, _ in outcomes], bool),
        terminal_value=np.array([terminal.get(state, 0.0) for state in states], float),
        cost=cost,
    )
    return MDP(draft, start)


def random_model(seed, rewards=(0, 0, 0, -1.37, -0.61, -2.9, 1.13, 0.47), states=None, ends=True):
    """Few outcomes for each row, so that loops, traps, ties and separate parts are common."""
    rng = np.random.default_rng(seed)
    count = states or rng.integers(1, 6)
    terminal = {count: rng.choice([0, 2.0, -1.0])} if ends and rng.random() < 0.6 else {}
    targets = [*range(count), *terminal, *([None] if ends and rng.random() < 0.4 else [])]
    table = {}
    for state in range(count):
        for action in np.sort(rng.choice(3, rng.integers(1, 4), replace=False)).tolist():
            picks = rng.choice(len(targets), min(rng.choice([1, 1, 2, 3]), len(targets)), replace=False)
            weights = rng.integers(1, 10, len(picks))
            table[state, action] = (
                rng.choice(rewards),
                {targets[i]: w / weights.sum() for i, w in zip(picks, weights, strict=True)},
            )
    return build(table, terminal)


def dense(mdp):
    d = mdp.dynamics
    P = np.zeros((len(d.reward), len(mdp.states)))
    np.add.at(P, (np.arange(len(P)).repeat(np.diff(d.row_start)), d.next_state), d.probability)
    rows = [list(range(a, b)) or [-1] for a, b in itertools.pairwise(d.state_start)]
    return Dense(P, d.reward, rows, d.terminal_value)


def chain(model, rows):
    """A terminal state pays its value and ends."""
    rows = np.asarray(rows)
    return np.where(rows[:, None] >= 0, model.P[rows], 0), np.where(
        rows >= 0, model.R[rows], model.terminal_value
    )


def limit(P):
    """Where the chain spends its time in the long run."""
    full = np.block([[P, np.round(1 - P.sum(1, keepdims=True), 12)], [np.zeros(len(P)), 1]])
    power = (full + np.eye(len(full))) / 2
    for _ in range(50):
        power = power @ power
        power /= power.sum(1, keepdims=True)
    return power[:-1, :-1]


def value(model, rows, discount=None):
    """The policy's discounted value, its total at discount 1 (NaN if it has none), or else its average."""
    P, r = chain(model, rows)
    if discount is None:
        return limit(P) @ r
    if discount < 1:
        return np.linalg.solve(np.eye(len(P)) - discount * P, r)
    lasting = limit(P)
    ends_in, gain = lasting > 1e-9, lasting @ r
    paying = ends_in.diagonal() & (r != 0)
    up, down = ends_in @ (paying & (gain > -1e-9)), ends_in @ (paying & (gain < 1e-9))
    total = np.linalg.solve(np.eye(len(P)) - P + lasting, r)
    return np.where(up & down, np.nan, np.where(up, np.inf, np.where(down, -np.inf, total)))


def all_values(model, discount=None):
    return np.array([value(model, rows, discount) for rows in itertools.product(*model.rows)])


def backup(model, values, discount):
    q = model.R + discount * model.P @ values
    best = [
        q[rows].max() if rows != [-1] else end
        for rows, end in zip(model.rows, model.terminal_value, strict=True)
    ]
    return np.array(best), q
