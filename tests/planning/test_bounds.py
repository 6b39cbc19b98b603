"""The bound, against every policy of small random models."""

import itertools

import numpy as np
import pytest

import naive_planning as naive
from qrover.api.evaluate_policy import evaluate_policy
from qrover.api.solve import solve
from qrover.core.errors import NotConverged
from qrover.planning import accelerated, linear
from qrover.planning.plan import Unbounded

METHODS = ["auto", "value_iteration", "q_iteration", "policy_iteration", "modified_policy_iteration"]
SLACK = 1e-10  # the naive arithmetic's own error
SEEDS = 40


@pytest.fixture(params=["dense", "iterative"])
def path(request, monkeypatch):
    """Small models can be sent the way of large ones."""
    if request.param == "iterative":
        monkeypatch.setattr(linear, "DENSE_UP_TO", 0)
        monkeypatch.setattr(accelerated, "DENSE_UP_TO", 0)


def check(solution, model, optimum, discount, label):
    reach = solution.error_bound + SLACK
    assert np.abs(solution.values - optimum).max() <= reach, label
    assert np.abs(solution.values - naive.value(model, solution.policy.chosen, discount)).max() <= reach, (
        label
    )


def solve_or_partial(mdp, **settings):
    try:
        return solve(mdp, **settings)
    except NotConverged as error:
        return error.partial


@pytest.mark.parametrize("discount", [0, 0.5, 0.95])
def test_discounted(discount, path):
    for seed in range(SEEDS):
        mdp = naive.random_model(seed, ends=seed % 2)
        model, tolerance = naive.dense(mdp), [1e-6, 0.3, 1e-9][seed % 3]
        optimum = naive.all_values(model, discount).max(0)
        for method in METHODS:
            solution = solve(mdp, discount, method=method, tolerance=tolerance)
            assert solution.error_bound <= tolerance
            check(solution, model, optimum, discount, (seed, method))
            early = solve_or_partial(mdp, discount=discount, method=method, max_sweeps=1 + seed % 4)
            check(early, model, optimum, discount, (seed, method, "early"))


@pytest.mark.parametrize("rewards", [(0, 0, 0, -1.37, -0.61, -2.9, 1.13), (0, 0, -1.0), (0, 0, 0, 0, 0, 0.7)])
def test_undiscounted(rewards, path):
    solved = refused = 0
    for seed in range(2 * SEEDS):
        mdp = naive.random_model(seed, rewards)
        model, tolerance = naive.dense(mdp), [1e-6, 0.3][seed % 2]
        optimum = np.fmax.reduce(naive.all_values(model, 1))
        if not np.isfinite(optimum).all():
            with pytest.raises(Unbounded):
                solve(mdp, 1, method=METHODS[seed % 5], tolerance=tolerance)
            refused += 1
            continue
        solved += 1
        for method in METHODS:
            solution = solve(mdp, 1, method=method, tolerance=tolerance)
            assert solution.error_bound <= tolerance
            check(solution, model, optimum, 1, (seed, method))
    assert solved > 20
    assert refused > 2


@pytest.mark.parametrize("ends", [False, True])
def test_average(ends, path):
    several_gains = 0
    for seed in range(SEEDS):
        mdp = naive.random_model(seed, ends=ends)
        model, tolerance = naive.dense(mdp), [1e-6, 0.3][seed % 2]
        optimum = naive.all_values(model).max(0)
        several_gains += np.ptp(optimum) > 1e-6
        for method in ("auto", "value_iteration"):
            solution = solve(mdp, average=True, method=method, tolerance=tolerance)
            assert solution.error_bound <= tolerance
            check(solution, model, optimum, None, (seed, method))
    assert several_gains


@pytest.mark.parametrize("discount", [0.7, 1])
def test_horizon(discount):
    def earned(model, stages):
        values = np.zeros(len(model.rows))
        for rows in reversed(stages):
            P, r = naive.chain(model, rows)
            values = r + discount * P @ values
        return values

    for seed in range(20):
        mdp = naive.random_model(seed, states=2)
        model, solution = naive.dense(mdp), solve(mdp, discount, horizon=3)
        every = itertools.product(itertools.product(*model.rows), repeat=3)
        optimum = np.max([earned(model, stages) for stages in every], axis=0)
        own = earned(model, [solution.policy_at(step).chosen for step in range(3)])
        assert solution.error_bound < 1e-12
        assert solution.values == pytest.approx(optimum, abs=1e-12)
        assert own == pytest.approx(optimum, abs=1e-12)
        assert evaluate_policy(mdp, solution, discount, horizon=3).values == pytest.approx(optimum, abs=1e-12)


@pytest.mark.parametrize("discount", [0.9, 1, None])
def test_any_policy_is_evaluated(discount, path):
    for seed in range(SEEDS):
        mdp = naive.random_model(seed)
        model, rng = naive.dense(mdp), np.random.default_rng(seed)
        rows = [rng.choice(own) for own in model.rows]
        policy = dict(zip(mdp.states, mdp.actions.take(mdp.dynamics.action[rows]), strict=True))
        for method in ("auto", "linear", "iteration"):
            result = evaluate_policy(mdp, policy, discount, average=discount is None, method=method)
            expected = pytest.approx(
                naive.value(model, rows, discount), abs=result.error_bound + SLACK, nan_ok=True
            )
            assert result.values == expected, (seed, method)
            assert result.error_bound <= 1e-6
