"""Models whose values are published, or were worked out by a separate program."""

import os
from pathlib import Path

import numpy as np
import pytest

import qrover as qr
from qrover import problems

every_method = pytest.mark.parametrize(
    "method", ["auto", "value_iteration", "q_iteration", "policy_iteration", "modified_policy_iteration"]
)


@every_method
def test_mars_rover(method):
    solution = qr.solve(problems.mars_rover(), 0.5, method=method)
    q = [[solution.q(state, action) for action in ("left", "right")] for state in range(1, 7)]
    expected = [[100, 100], [50, 12.5], [25, 6.25], [12.5, 10], [6.25, 20], [40, 40]]
    assert np.allclose(q, expected, rtol=0, atol=1e-6)
    assert [solution.policy(state) for state in range(2, 6)] == ["left", "left", "left", "right"]


def test_mars_rover_going_one_way():
    left, right = (
        qr.evaluate_policy(problems.mars_rover(), lambda _, a=a: a, 0.5) for a in ("left", "right")
    )
    assert left.values == pytest.approx([100, 50, 25, 12.5, 6.25, 40])
    assert right.values == pytest.approx([100, 2.5, 5, 10, 20, 40])
    assert qr.discounted_return([0, 0, 0, 100], 0.5) == 12.5


def test_mars_rover_paid_on_arrival():
    def outcomes(state, action):
        arrival = state + (1 if action == "right" else -1)
        yield 1.0, arrival, {1: 100, 6: 40}.get(arrival, 0)

    mdp = qr.MDP.from_function(lambda state: ["left", "right"] if 1 < state < 6 else [], outcomes, start=4)
    solution = qr.solve(mdp, 0.5)
    assert [solution.q(state, "left") for state in range(2, 6)] == pytest.approx([100, 50, 25, 12.5])
    assert [solution.q(state, "right") for state in range(2, 6)] == pytest.approx([25, 12.5, 20, 40])


@every_method
@pytest.mark.parametrize(
    ("living_reward", "settings", "values"),
    [
        (0, {"discount": 0.9}, ".6450 .7444 .8478 1 .5663 .5719 -1 .4907 .4308 .4755 .2773"),
        (0, {"discount": 0.9, "horizon": 5}, ".5076 .7155 .8409 1 .2687 .5532 -1 0 .2221 .3698 .1321"),
        (-0.04, {"discount": 1}, ".8116 .8678 .9178 1 .7616 .6603 -1 .7053 .6553 .6114 .3879"),
    ],
)
def test_gridworld(living_reward, settings, values, method):
    solution = qr.solve(problems.gridworld(living_reward=living_reward), method=method, **settings)
    assert solution.values == pytest.approx(list(map(float, values.split())), abs=5.1e-5)


def test_the_gridworld_with_a_cliff():
    assert qr.solve(problems.gridworld("cliff"), 0.9).mean == pytest.approx(2.9289, abs=5e-5)


@every_method
def test_crawler(method):
    assert qr.solve(problems.crawler(), 0.9, method=method).mean == pytest.approx(40.28227, abs=6e-6)


@every_method
def test_forest(method):
    def values(**criterion):
        return qr.solve(problems.forest(), method=method, **criterion).values

    assert values(discount=0.9) == pytest.approx([26.244, 29.484, 33.484], abs=1e-6)
    assert values(discount=0.9, horizon=3) == pytest.approx([2.6973, 5.9373, 9.9373], abs=1e-9)
    assert values(average=True) == pytest.approx([3.24] * 3, abs=1e-6)


@every_method
@pytest.mark.parametrize("zero_stake", [False, True])
def test_gambler(zero_stake, method):
    solution = qr.solve(problems.gambler(zero_stake=zero_stake), 1, method=method)
    assert [solution.value(capital) for capital in (25, 50, 75)] == pytest.approx([0.16, 0.4, 0.64], abs=1e-6)
    assert min(solution.policy.batch(range(1, 100))) >= 1


@pytest.mark.parametrize("method", ["auto", "policy_iteration"])
def test_car_rental(method):
    solution = qr.solve(problems.car_rental(), 0.9, method=method)
    assert solution.value((0, 0)) == pytest.approx(421.414063, abs=1.5e-6)
    assert solution.value((20, 20)) == pytest.approx(636.989607, abs=1.5e-6)


@pytest.mark.skipif("QROVER_TEST_DATA" not in os.environ, reason="QROVER_TEST_DATA is not set")
def test_icu_sepsis():
    data = np.load(Path(os.environ["QROVER_TEST_DATA"]) / "icu_sepsis_dynamics.npz")
    mdp = qr.MDP.from_arrays(
        data["tx_mat"], data["r_mat"], "SAS", terminal=[713, 714, 715], start=data["d_0"]
    )
    assert qr.evaluate_policy(mdp, np.full((716, 25), 1 / 25), 1).mean == pytest.approx(0.7800709, abs=1e-7)
    assert qr.evaluate_policy(mdp, data["expert_policy"], 1).mean == pytest.approx(0.7818449, abs=1e-7)
    solution = qr.solve(mdp, 1)
    assert solution.mean == pytest.approx(0.8751417, abs=1e-7)
    assert qr.evaluate_policy(mdp, solution.policy, 1).mean == pytest.approx(0.8751417, abs=1e-7)


@every_method
@pytest.mark.parametrize(
    ("name", "discount", "value"),
    [
        ("Taxi-v4", 1, 7.93),
        ("CliffWalking-v1", 1, -13),
        ("FrozenLake-v1", 0.99, 0.542026),
        ("FrozenLake8x8-v1", 0.99, 0.414640),
    ],
)
def test_gymnasium(name, discount, value, method):
    assert qr.solve(qr.MDP.from_env(name), discount, method=method).mean == pytest.approx(value, abs=1.5e-6)
