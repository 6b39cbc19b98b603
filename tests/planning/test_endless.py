"""States with no finite value at discount 1."""

import math

import numpy as np
import pytest

import naive_planning as naive
import qrover as qr
from naive_planning import build

METHODS = ["auto", "value_iteration", "policy_iteration", "modified_policy_iteration"]
ROBOT = {
    ("door", "leap"): (0.1, {"pit": 0.01, None: 0.99}),
    ("door", "walk"): (1, {"hall": 0.9, "door": 0.1}),
    ("hall", "walk"): (1, {None: 1}),
    ("ledge", "walk"): (1, {"pit": 0.5, "hall": 0.5}),
}
PITS = [
    {("pit", "wait"): (1, {"pit": 1})},
    {("pit", "wait"): (3, {"cave": 1}), ("cave", "wait"): (-1, {"pit": 1})},
]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pit", PITS)
def test_a_trap_that_the_start_can_avoid_costs_an_infinity(pit, method):
    mdp = build(ROBOT | pit, start="door", cost=True)
    solution = qr.solve(mdp, 1, method=method)
    assert solution.values[:4] == pytest.approx([19 / 9, 1, math.inf, math.inf], abs=1e-6)
    assert (solution.mean, solution.q("door", "leap")) == pytest.approx((19 / 9, math.inf), abs=1e-6)
    assert solution.optimal_actions("door") == ["walk"]
    assert solution.optimal_actions("pit") == ["wait"]
    assert qr.evaluate(solution, mdp, discount=1).values == pytest.approx(solution.values, abs=1e-6)
    assert qr.greedy_policy(mdp, solution.values, 1)("door") == "walk"


@pytest.mark.parametrize("pit", PITS)
@pytest.mark.parametrize(
    ("start", "message"),
    [
        (None, "state 'pit' has no finite value"),
        ({"door": 0.99, "ledge": 0.01}, "state 'pit' has no finite value.*The start, 'ledge', leads there"),
    ],
)
def test_a_trap_is_refused_without_a_safe_start(pit, start, message):
    with pytest.raises(qr.Unbounded, match=message):
        qr.solve(build(ROBOT | pit, start=start, cost=True), 1)


def test_an_initial_policy_may_lead_into_the_trap():
    mdp, first = build(ROBOT | PITS[0], start="door", cost=True), ["leap", "walk", "walk", "wait"]
    assert qr.policy_iteration(mdp, 1, initial_policy=first).policy("door") == "walk"


def test_a_gain_or_a_swing_that_the_start_cannot_reach():
    table = {("a", "end"): (2, {None: 1}), ("mint", "end"): (9, {None: 1}), ("mint", "go"): (1, {"mint": 1})}
    table |= {
        ("up", "go"): (1, {"down": 1}),
        ("down", "go"): (-1, {"up": 1}),
        ("down", "end"): (-5, {None: 1}),
    }
    solution = qr.solve(build(table, start="a"), 1)
    assert solution.values == pytest.approx([2, math.inf, math.nan, math.nan], nan_ok=True)
    assert solution.policy("mint") == "go"
    assert "earns 2 from the start.\n3 states, such as 'mint', have no finite value" in str(solution)


def test_a_solution_with_a_trap_is_saved(tmp_path):
    room = qr.problems.gridworld(". # 1 / # # . / S . .", living_reward=-0.1)
    loaded = qr.load(qr.value_iteration(room, 1).save(tmp_path / "run"))
    assert loaded.value((0, 0)) == -math.inf
    assert "-∞" in (tmp_path / "run" / "report.html").read_text("utf-8")


def test_random_models_against_every_policy():
    endless = 0
    for seed in range(150):
        mdp = naive.random_model(seed, rewards=(0, -1.37, -0.61, -2.9, 1.13))
        model = naive.dense(mdp)
        every = naive.all_values(model, 1)
        optimum = np.fmax.reduce(every)
        if not (safe := np.isfinite(optimum) & ~np.isnan(every).any(axis=0)).any():
            continue
        mdp.start = safe / safe.sum()
        solution = qr.solve(mdp, 1, method=METHODS[seed % 4])
        known = ~np.isnan(solution.values)
        assert np.isnan(every[:, ~known]).any(axis=0).all(), seed
        for values in (optimum, naive.value(model, solution.policy.chosen, 1)):
            assert solution.values[known] == pytest.approx(values[known], abs=1e-6), seed
        endless += not np.isfinite(optimum).all()
    assert endless > 15
