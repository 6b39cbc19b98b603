"""The models on which solvers are known to stop early, run for ever or mislead."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import sparse

import naive_planning as naive
import qrover as qr
from naive_planning import build
from qrover import problems
from qrover.planning import linear, policy_evaluation

METHODS = ["auto", "value_iteration", "q_iteration", "policy_iteration", "modified_policy_iteration"]
every_method = pytest.mark.parametrize("method", METHODS)


def maze(side, **parameters):
    cells = np.where(np.random.default_rng(0).random((side, side)) < 0.15, "#", ".")
    cells[:2, :2], cells[0, 0] = ".", "0"
    return problems.gridworld("\n".join(map(" ".join, cells)), living_reward=-1, **parameters)


@every_method
def test_a_slow_maze_meets_the_tolerance(method):
    mdp = maze(16)
    solution, model = qr.solve(mdp, 0.999, method=method), naive.dense(mdp)
    exact = naive.value(model, solution.policy.chosen, 0.999)
    assert np.abs(naive.backup(model, exact, 0.999)[0] - exact).max() < 1e-9
    assert np.abs(solution.values - exact).max() <= solution.error_bound <= 1e-6


def test_stopping_early_raises_with_an_honest_partial_result():
    mdp = maze(16)
    with pytest.raises(qr.NotConverged, match="after 25 sweeps.*max_sweeps") as caught:
        qr.value_iteration(mdp, 0.999, max_sweeps=25)
    partial = caught.value.partial
    assert 1 < np.abs(partial.values - qr.solve(mdp, 0.999).values).max() <= partial.error_bound + 1e-6


def test_memory_follows_the_transitions():
    states = np.arange(200_000)
    P = sparse.csr_array((np.ones(len(states)), (states, np.roll(states, -1))))
    qr.solve(maze(16), 0.999)  # compiling takes memory too
    tracemalloc.start()
    solution = qr.solve(qr.MDP.from_pairs(states, 0 * states, P, states == 0), 0.99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert solution.value(199_999) == pytest.approx(0.99, abs=1e-6)
    assert peak < 1000 * len(states)


@every_method
def test_an_action_that_is_not_allowed_is_in_no_maximum(method):
    mdp = build({("a", "wait"): (-1, {"a": 1}), ("b", "wait"): (-1, {"b": 1}), ("b", "sell"): (3, {"a": 1})})
    solution = qr.solve(mdp, 0.5, method=method)
    assert solution.values == pytest.approx([-2, 2], abs=1e-6)
    with pytest.raises(qr.InputError, match="state 'a' does not allow action 'sell'. It allows 'wait'"):
        solution.q("a", "sell")


@every_method
@pytest.mark.parametrize("criterion", [{"discount": x} for x in (0, 0.9, 1)] + [{"average": True}])
def test_degenerate_models(criterion, method):
    unpaid = build({(0, "a"): (0, {1: 1}), (1, "a"): (0, {0: 0.5, 1: 0.5}), (1, "b"): (0, {1: 1})})
    assert qr.solve(unpaid, method=method, **criterion).values.tolist() == [0, 0]
    ended = qr.MDP.from_function(lambda state: [], lambda state, action: [], start="only")
    assert qr.solve(ended, method=method, **criterion).values.tolist() == [0]


def test_discount_0_takes_the_best_reward():
    assert qr.solve(problems.forest(), 0).values.tolist() == [0, 1, 4]


@every_method
def test_the_policy_leaves_a_free_loop_to_earn_its_value(method):
    table = {
        (0, "idle"): (0, {0: 1}),
        (0, "on"): (0, {1: 1}),
        (1, "idle"): (0, {0: 1}),
        (1, "on"): (5, {None: 1}),
    }
    solution = qr.solve(build(table), 1, method=method)
    assert solution.values == pytest.approx([5, 5], abs=1e-6)
    assert solution.policy.batch([0, 1]) == ["on", "on"]


@every_method
def test_a_free_loop_does_not_keep_a_reward_that_must_be_repaid(method):
    table = {(0, "idle"): (0, {0: 1}), (0, "borrow"): (1, {1: 1}), (1, "repay"): (-2, {None: 1})}
    solution = qr.solve(build(table), 1, method=method)
    assert solution.values == pytest.approx([0, -2], abs=1e-6)
    assert solution.policy(0) == "idle"


def test_a_small_residual_is_not_taken_for_a_small_error():
    mdp = build({(0, "go"): (1e-8, {0: 1 - 1e-8, None: 1e-8})})
    assert qr.solve(mdp, 1).value(0) == pytest.approx(1, abs=1e-6)
    with pytest.raises(qr.NotConverged):
        qr.value_iteration(mdp, 1, max_sweeps=100)


@every_method
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({("a", "end"): (9, {None: 1}), ("a", "spin"): (1e-9, {"a": 1})}, "state 'a' is unbounded"),
        (
            {("a", "go"): (0, {None: 0.5, "pit": 0.5}), ("pit", "go"): (-1, {"pit": 1})},
            "'pit' has no finite value",
        ),
        (
            {("a", "end"): (0, {None: 1}), ("a", "go"): (1, {"b": 1}), ("b", "go"): (-1, {"a": 1})},
            "state 'b' has no definite value",
        ),
    ],
)
def test_endless_values_are_named(table, message, method):
    with pytest.raises(qr.Unbounded, match=message):
        qr.solve(build(table), 1, method=method)


@every_method
def test_a_loop_that_cancels_is_harmless_where_ending_is_as_good(method):
    table = {
        ("cash", "trade"): (-0.3, {"stock": 1}),
        ("cash", "end"): (0, {None: 1}),
        ("stock", "trade"): (0.1 + 0.2, {"cash": 1}),
        ("stock", "end"): (1, {None: 1}),
    }
    solution = qr.solve(build(table), 1, method=method)
    assert solution.values == pytest.approx([0.7, 1], abs=1e-6)
    assert solution.policy.batch(["cash", "stock"]) == ["trade", "end"]


@every_method
def test_a_loop_that_cancels_does_not_keep_a_passing_gain(method):
    table = {(0, "go"): (1, {1: 1}), (1, "go"): (-1, {0: 1}), (1, "end"): (0, {None: 1})}
    table |= {(1, "borrow"): (5, {2: 1}), (2, "end"): (-9, {None: 1})}
    assert qr.solve(build(table), 1, method=method).values == pytest.approx([1, 0, -9], abs=1e-6)


def test_a_loop_that_loses_very_little_is_left():
    solution = qr.solve(build({(0, "spin"): (-1e-10, {0: 1}), (0, "end"): (-1, {None: 1})}), 1)
    assert (solution.policy(0), solution.value(0)) == ("end", pytest.approx(-1))


@pytest.mark.parametrize("side", [30, 70])
def test_a_lake_on_which_good_policies_can_take_ages(side):
    mdp = qr.MDP.from_env("FrozenLake-v1", desc=generate_random_map(side, 0.9, seed=1))
    solution = qr.solve(mdp, 1)
    assert solution.error_bound <= 1e-6
    assert solution.values == pytest.approx(qr.evaluate_policy(mdp, solution.policy, 1).values, abs=1e-6)
    assert (solution.values >= qr.solve(mdp, 1 - 1e-9, tolerance=1e-5).values - 1e-5).all()


@every_method
@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"discount": 1}, {"discount": 1, "horizon": 3}])
def test_rounding_does_not_break_a_tie(criterion, method):
    table = {(0, "a"): (0.3, {1: 1}), (0, "b"): (0.1 + 0.2, {1: 1}), (0, "c"): (0.29, {1: 1})}
    solution = qr.solve(build(table | {(1, "a"): (0.001, {None: 1})}), method=method, **criterion)
    assert solution.policy(0) == "a"
    assert solution.optimal_actions(0) == ["a", "b"]


def test_repeated_outcomes_add_up_and_rounded_ones_are_accepted(tmp_path):
    rows = [
        "state,action,next_state,probability,reward",
        "a,go,a,0.333,3",
        "a,go,a,0.333,0",
        "a,go,b,0.333,0",
    ]
    (tmp_path / "typed.csv").write_text("\n".join(rows))
    assert qr.solve(qr.MDP.from_table(tmp_path / "typed.csv", terminal=["b"]), 1).value("a") == pytest.approx(
        3
    )


def two_states(scale):
    return build({(0, "a"): (scale, {0: 0.75, 1: 0.25}), (1, "a"): (3 * scale, {0: 0.5, 1: 0.5})})


@pytest.mark.parametrize(
    ("scale", "discount"), [(1, 0.5), (1e6, 0.99), (1, 0.999999), (1e12, 0.9), (1e-200, 0.9)]
)
def test_the_bound_covers_rounding(scale, discount):
    solution, g, r = qr.solve(two_states(scale), discount), Fraction(discount), Fraction(scale)
    a, b, c, d = 1 - g * 3 / 4, -g / 4, -g / 2, 1 - g / 2
    exact = (d * r - b * Fraction(3 * scale)) / (a * d - b * c)
    assert abs(Fraction(solution.value(0)) - exact) <= solution.error_bound <= max(1e-6, 1e-13 * exact)


def test_a_tolerance_that_rounding_forbids_is_refused():
    with pytest.raises(qr.NotConverged, match="rounding keeps it from 1e-06"):
        qr.solve(two_states(1e12), 0.9, tolerance=1e-6)


@every_method
@pytest.mark.parametrize("criterion", [{"discount": 0.99}, {"discount": 1, "horizon": 500}])
def test_overflow_is_reported(criterion, method):
    with pytest.raises(qr.NotConverged, match="too large"):
        qr.solve(two_states(1e307), method=method, **criterion)


@pytest.mark.parametrize("criterion", [{"discount": 0.99}, {"discount": 1}, {"average": True}])
def test_a_huge_penalty_on_an_unused_action_costs_no_accuracy(criterion):
    mdp = build({(0, "bad"): (-1e18, {0: 1}), (0, "good"): (1, {0: 0.5, None: 0.5})})
    assert qr.solve(mdp, tolerance=1e-9, **criterion).policy(0) == "good"


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_the_average_of_a_periodic_chain_and_the_best_way_to_it(method):
    cycle = {(i, "on"): (i, {(i + 1) % 3: 1}) for i in range(3)}
    entry = {("in", "on"): (-5, {0: 1}), ("in", "cheap"): (0, {0: 1}), ("in", "grab"): (99, {None: 1})}
    solution = qr.solve(build(cycle | entry), average=True, method=method)
    assert solution.values == pytest.approx([1, 1, 1, 1], abs=1e-6)
    assert solution.bias == pytest.approx([0, 1, 1, -1], abs=1e-5)
    assert solution.policy("in") == "cheap"


@pytest.mark.parametrize("factorised_up_to", [0, 10**6])
def test_a_stalled_linear_solve_costs_only_time(factorised_up_to, monkeypatch):
    expected = qr.solve(maze(16), 0.99).values
    monkeypatch.setattr(
        linear,
        "bicgstab",
        lambda multiply, r, *rest: linear.IterativeSolution(0 * r, 50, converged=False),
    )
    monkeypatch.setattr(linear, "FACTORISED_UP_TO", factorised_up_to)
    assert qr.solve(maze(16), 0.99).values == pytest.approx(expected, abs=2e-6)


def test_single_precision_factors_still_reach_the_tolerance(monkeypatch):
    expected = qr.solve(maze(16), 0.999).values
    monkeypatch.setattr(policy_evaluation, "SAVE_MEMORY_FROM", 0)
    assert qr.solve(maze(16), 0.999).values == pytest.approx(expected, abs=2e-6)
