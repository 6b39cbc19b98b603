"""Long chains and many components, on which policy iteration alone gains one state a round."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

import exact_planning as exact
import naive_planning as naive
import qrover as qr
from qrover.planning import accelerated, acyclic, iteration
from qrover.planning.graph import StrongComponents


def corridor(length, forward=1.0, room=None, shuffled=False):
    """Quit for 1, or walk on to a prize of 100. A slip leads back, but never out of a `room` of states."""
    state = np.arange(length)
    back = np.maximum(state - 1, state - state % (room or length))
    ahead = np.column_stack([0 * state + length, state + 1, back]).ravel()
    label = np.random.default_rng(0).permutation(length + 1) if shuffled else np.arange(length + 1)
    rows = (2 * state[:, None] + [0, 1, 1]).ravel()
    P = sparse.csr_array((np.tile([1, forward, 1 - forward], length), (rows, label[ahead])))
    R = np.tile([1, -1e-8], length)
    R[-2] = 100
    pairs = label[state].repeat(2), np.tile([0, 1], length)
    return qr.MDP.from_pairs(*pairs, P, R, terminal=[label[-1]], start=label[0])


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_model_without_cycles_takes_one_sweep(shuffled):
    solution = qr.solve(corridor(3_000, shuffled=shuffled), 1)
    assert (solution.sweeps, solution.mean) == (1, pytest.approx(100 - 2_999e-8, abs=1e-12))


@pytest.mark.parametrize("discount", [1, 1 - 1e-9])
@pytest.mark.parametrize(("forward", "room"), [(1, None), (0.9, None), (0.5, None), (0.9, 2), (0.5, 200)])
def test_the_sweeps_do_not_grow_with_a_chain(forward, room, discount):
    solution = qr.solve(corridor(2_400, forward, room, shuffled=True), discount, max_sweeps=40)
    assert 99 < solution.mean < 100


def test_a_long_chain_loses_no_digits():
    state = np.arange(50_000)
    P = sparse.csr_array((np.ones(len(state)), (state, state + 1)))
    mdp = qr.MDP.from_pairs(state, 0 * state, P, np.full(len(state), 1.1), terminal=[len(state)])
    solution = qr.solve(mdp, 1)
    assert abs(Fraction(solution.value(0)) - len(state) * Fraction(1.1)) <= solution.error_bound < 1e-9


def test_the_backward_pass_matches_exact_fractions(monkeypatch):
    monkeypatch.setattr(acyclic, "PREFETCHED_STATES", 2)
    for seed in range(60):
        model = exact.random_model(seed, (0, -1.37, -0.61, -1e-9, -1e12))
        rank = np.random.default_rng(seed).permutation(len(model))
        for state, rows in enumerate(model):
            for row in rows:
                row[:] = [(p, ahead if rank[ahead] > rank[state] else state, r) for p, ahead, r in row]
        dynamics = exact.build(model).dynamics
        plan = acyclic.solve_acyclic(dynamics, StrongComponents(dynamics).postorder)
        policy = [dynamics.action[row] if row >= 0 else None for row in plan.rows]
        for values in (exact.all_values(model, 1).max(axis=0), exact.value(model, policy, 1)):
            for found, right in zip(plan.values, values, strict=True):
                assert found == right or abs(Fraction(found) - right) <= plan.error_bound, seed
        assert plan.q[plan.rows[plan.rows >= 0]] == pytest.approx(plan.values[plan.rows >= 0], 1e-14)


def rooms(seed, size, count):
    """Each action stays in its room or goes on to the next, and the last room leads out."""
    rng, table = np.random.default_rng(seed), {}
    for state in range(size * count):
        for action in range(2):
            first, leaving = state - state % size, rng.choice([0.02, 0.5] if action else [0, 0.5])
            onward = first + size + rng.integers(size)
            row = {
                int(first + rng.integers(size)): 1 - leaving,
                int(onward) if onward < size * count else None: leaving,
            }
            table[state, action] = (-rng.random(), row)
    return naive.build(table)


@pytest.mark.parametrize("most_sweeps", [1, 200])
@pytest.mark.parametrize(("size", "count"), [(1, 30), (4, 10), (120, 1)])
def test_sweeps_in_place_reach_the_fixed_point(size, count, most_sweeps, monkeypatch):
    monkeypatch.setattr(accelerated, "LARGE_FROM", 0)
    monkeypatch.setattr(iteration, "LARGE_FROM", 0)
    monkeypatch.setattr(accelerated, "STATES_FOR_A_SUBMODEL", 1)
    monkeypatch.setattr(accelerated, "MAX_COMPONENT_SWEEPS", most_sweeps)
    monkeypatch.setattr(accelerated, "MAX_COMPONENT_STEPS", 0)
    for seed in range(3):
        mdp = rooms(seed, size, count)
        model, solution = naive.dense(mdp), qr.solve(mdp, 1)
        earned = naive.value(model, solution.policy.chosen, 1)
        assert naive.backup(model, earned, 1)[0] == pytest.approx(earned, abs=1e-8)
        assert solution.values == pytest.approx(earned, abs=solution.error_bound + 1e-10)
        assert solution.sweeps <= 3 or count == 1
        swept = accelerated.gauss_seidel(mdp.dynamics, 1.0, earned - 5, 1e-12)
        assert (earned - 5 < swept).all()
        assert (swept <= earned + 1e-8).all()
