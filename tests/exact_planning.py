"""A policy's values in exact fractions, for models in which floating point could not be the referee.

A model is a list with the actions of each state, and an action a list of (chance, next state, reward).
"""

import itertools
import math
from fractions import Fraction

import numpy as np

import qrover as qr


def build(model, start=0, **keywords):
    return qr.MDP.from_function(
        lambda state: range(len(model[state])),
        lambda state, action: model[state][action],
        start,
        states=range(len(model)),
        **keywords,
    )


def random_model(seed, rewards):
    rng = np.random.default_rng(seed)
    live, ends = int(rng.integers(1, 5)), int(rng.integers(3))
    chances = [[1.0], [1.0], [0.5, 0.5], [0.3, 0.7], [0.25, 0.25, 0.5]]

    def action():
        pool = rewards if rng.random() < 0.2 else [rng.choice(rewards)]
        row = chances[rng.integers(len(chances))]
        return [(chance, int(rng.integers(live + ends)), float(rng.choice(pool))) for chance in row]

    return [[action() for _ in range(rng.integers(1, 4))] for _ in range(live)] + [[]] * ends


def linear_solve(matrix, b):
    rows = np.column_stack([matrix, b]) + Fraction(0)
    for i in range(len(b)):
        pivot = i + np.flatnonzero(rows[i:, i])[0]
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i] /= rows[i, i]
        for j in set(range(len(b))) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    return rows[:, -1]


def value(model, policy, discount):
    """Discounted; at discount 1 the total, which may be infinite or NaN; with None the average."""
    eye = np.eye(len(model), dtype=int).astype(object)
    P, r = 0 * eye, 0 * eye[0]
    for state, action in enumerate(policy):
        outcomes = [(1, state, 0)] if action is None else model[state][action]
        for chance, ahead, reward in outcomes:
            share = Fraction(chance) / sum(Fraction(each[0]) for each in outcomes)
            P[state, ahead] += share
            r[state] += share * Fraction(reward)
    if discount is not None and discount < 1:
        return linear_solve(eye - Fraction(discount) * P, r)
    reach = np.linalg.matrix_power(P + eye != 0, len(model))
    recurrent, gain, paying = (reach <= reach.T).all(axis=1), 0 * r, np.zeros(len(r), bool)
    for state in np.flatnonzero(recurrent):
        loop = reach[state]
        balance = (P - eye)[loop][:, loop].T
        balance[0] = 1
        shares = linear_solve(balance, eye[0, : loop.sum()])
        gain[state], paying[state] = shares @ r[loop], r[loop].any()
    system = eye - P * ~recurrent[:, None]
    if discount is None:
        return linear_solve(system, gain)
    up, down = reach @ (paying & (gain >= 0)), reach @ (paying & (gain <= 0))
    total = linear_solve(system, r * ~recurrent)
    return np.where(up & down, math.nan, np.where(up, math.inf, np.where(down, -math.inf, total)))


def all_values(model, discount):
    policies = itertools.product(*(range(len(actions)) or [None] for actions in model))
    return np.array([value(model, policy, discount) for policy in policies])
