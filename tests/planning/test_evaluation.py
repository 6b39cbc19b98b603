import collections
import math

import numpy as np
import pytest

import qrover as qr
from naive_planning import build
from qrover import problems
from qrover.planning.solvers import policy_values


def corner_grid():
    """Sutton and Barto's example 4.1."""
    moves = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}

    def outcomes(cell, action):
        yield 1.0, tuple(min(max(x + step, 0), 3) for x, step in zip(cell, moves[action], strict=True)), -1

    return qr.MDP.from_function(
        lambda cell: [] if cell in [(0, 0), (3, 3)] else moves, outcomes, start=(0, 3)
    )


def at_random(cell):
    return dict.fromkeys(["up", "down", "left", "right"], 0.25)


@pytest.mark.parametrize("method", ["auto", "linear", "iteration"])
def test_a_random_policy(method):
    result = qr.evaluate_policy(corner_grid(), at_random, 1, method=method)
    assert [result.value((1, column)) for column in range(4)] == pytest.approx([-14, -18, -20, -20], abs=1e-6)
    assert result.mean == pytest.approx(-22, abs=1e-6)


def test_iteration_shows_the_books_sweeps():
    events = []
    qr.evaluate_policy(corner_grid(), at_random, 1, method="iteration", callback=events.append)
    assert [event.current.value((0, 1)) for event in events[:3]] == [-1, -1.75, -2.4375]


def test_one_look_ahead_from_the_random_policy_is_optimal():
    mdp = corner_grid()
    greedy = qr.greedy_policy(mdp, qr.evaluate_policy(mdp, at_random, 1).values, 1)
    assert qr.evaluate_policy(mdp, greedy, 1).values == pytest.approx(qr.solve(mdp, 1).values)


def test_extraction_at_discount_1_does_not_idle():
    mdp = problems.gambler(20, zero_stake=True)
    assert min(qr.greedy_policy(mdp, qr.solve(mdp, 1).values, 1).batch(range(1, 20))) >= 1


def test_extraction_from_costs_by_name():
    table = {("a", "left"): (1, {"x": 1}), ("a", "right"): (2, {"y": 1}), ("x", "end"): (0, {None: 1})}
    policy = qr.greedy_policy(build(table, {"y": 3}, cost=True), {"a": 0, "x": 10}, 0.5)
    assert (policy("a"), policy.q_values("a")[:2].tolist()) == ("right", [6, 3.5])


def test_every_form_of_a_policy_is_worth_the_same():
    mdp, choice = problems.forest(), {0: "wait", 1: "cut", 2: "cut"}
    shuffled = qr.TablePolicy.from_dense(
        [2, 0, 1, 7], ["cut", "wait"], np.array([[1.0, 0], [0, 1], [1, 0], [0, 1]])
    )
    forms = [
        choice,
        choice.get,
        list(choice.values()),
        {state: {action: 1} for state, action in choice.items()},
        collections.defaultdict(lambda: "cut", {0: "wait"}),
        np.array([[1, 0], [0, 1], [0, 1]]),
        shuffled,
    ]
    first = 0.81 / (1 - 0.09 - 0.729)
    for form in forms:
        assert qr.evaluate_policy(mdp, form, 0.9).values == pytest.approx(
            [first, 1 + 0.9 * first, 2 + 0.9 * first]
        )


def test_a_horizon_and_the_average_of_a_fixed_policy():
    wait = collections.defaultdict(lambda: "wait")
    assert qr.evaluate_policy(problems.forest(), wait, 1, horizon=2).values == pytest.approx([0, 3.6, 7.6])
    assert qr.evaluate_policy(problems.forest(), wait, average=True).values == pytest.approx([3.24] * 3)


def test_endless_totals_are_infinite_and_leave_the_others_exact():
    mdp = corner_grid()
    result = qr.evaluate_policy(mdp, lambda cell: "left", 1)
    assert (result.value((1, 3)), result.value((0, 3)), result.mean) == (
        -math.inf,
        pytest.approx(-3),
        pytest.approx(-3),
    )
    chances = (mdp.dynamics.action == mdp.actions.index("left")).astype(float)
    assert np.array_equal(policy_values(mdp.dynamics, chances, 1), result.values)


def test_a_policy_needs_actions_only_where_the_start_leads():
    table = {("a", "go"): (1, {"b": 1}), ("b", "go"): (2, {None: 1}), ("c", "go"): (4, {"a": 1})}
    result = qr.evaluate_policy(build(table, start="a"), {"a": "go", "b": "go"}, 1)
    assert result.values == pytest.approx([3, 2, math.nan], nan_ok=True)
    with pytest.raises(qr.InputError, match="no action for state 'b'"):
        qr.evaluate_policy(build(table, start="a"), {"a": "go"}, 1)
    with pytest.raises(qr.InputError, match="no action for state 'c'"):
        qr.evaluate_policy(build(table), {"a": "go", "b": "go"}, 1)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda state: "burn", "takes action 'burn' in state 0, which allows 'wait', 'cut'"),
        (lambda state: {"wait": 0.5}, "chances in state 0 must be from 0 to 1 and add up to 1"),
        (lambda state: {"wait": 2, "cut": -1}, "chances in state 0"),
        (lambda state: {"wait": "all"}, "must be numbers"),
        ({"young": "wait"}, "there is no state 'young'"),
        (["wait"], "lists 1 actions, for 3 states"),
        (np.ones((2, 2)), "the model needs"),
        ("wait", "a policy is a Policy"),
    ],
)
def test_bad_policies(policy, message):
    with pytest.raises(qr.InputError, match=message):
        qr.evaluate_policy(problems.forest(), policy, 0.9)


def test_discounted_returns():
    assert qr.discounted_returns([1, 2, 4], 0.5).tolist() == [3, 4, 4]
    assert qr.discounted_return([], 0.5) == 0
    with pytest.raises(qr.InputError, match="sequence of numbers"):
        qr.discounted_return(3, 0.5)
