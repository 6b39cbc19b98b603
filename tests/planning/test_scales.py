"""Amounts that are tiny, huge, or both at once."""

import math
from fractions import Fraction

import numpy as np
import pytest

import exact_planning as exact
import naive_planning as naive
import qrover as qr
from qrover.mdp.assemble import row_means

CRITERIA = [{"discount": 0.9}, {"discount": 1}, {"average": True}, {"discount": 1, "horizon": 6}]
every_criterion = pytest.mark.parametrize("criterion", CRITERIA)


def chosen(model, solution):
    return [solution.policy(state) if actions else None for state, actions in enumerate(model)]


def changed(model, change):
    return [[[(p, ahead, change(reward)) for p, ahead, reward in row] for row in rows] for rows in model]


@pytest.mark.parametrize("discount", [0.9, 1 - 1e-8, 1, None])
@pytest.mark.parametrize(
    "rewards",
    [(0, 0, -1, -1, 1, -1e-9, -1e-9, 1e-9, -1e12, 1e12), (-1.3, -0.7, 0.2, -1e12), (0, -3e-30, 1e-30)],
)
def test_the_bound_is_true_in_exact_arithmetic(rewards, discount):
    for seed in range(25):
        model = exact.random_model(seed, rewards)
        every = exact.all_values(model, discount)
        optimum = [max((x for x in column if x == x), default=math.nan) for column in every.T]
        method = "value_iteration" if discount == 1 and seed % 5 == 0 else "auto"
        try:
            solution = qr.solve(exact.build(model), discount, average=discount is None, method=method)
        except qr.Unbounded:
            assert abs(optimum[0]) == math.inf or any(x != x for x in every[:, 0]), seed
            continue
        earned = exact.value(model, chosen(model, solution), discount)
        for state, value in enumerate(solution.values):
            if math.isfinite(value):
                misses = (abs(Fraction(value) - x[state]) for x in (optimum, earned))
                assert max(misses) <= solution.error_bound, seed
            elif math.isinf(value):
                assert value == optimum[state] == earned[state], seed
            else:
                assert any(x != x for x in every[:, state]), seed


def mixing_model(seed, ending):
    rng = np.random.default_rng(seed)
    return [
        [
            [(p, int(rng.integers(12)), reward) for p in (0.25, 0.75 - ending)] + [(ending, 12, reward)]
            for reward in -rng.random(3)
        ]
        for _ in range(12)
    ] + [[]]


@every_criterion
@pytest.mark.parametrize("method", ["auto", "value_iteration", "policy_iteration"])
def test_a_change_of_unit_changes_no_policy(criterion, method):
    model = mixing_model(0, 0.0 if "average" in criterion else 0.125)
    usual = qr.solve(exact.build(model), **criterion)
    for unit in (1e-100, 1e-9, 1e15):
        solution = qr.solve(exact.build(changed(model, unit.__mul__)), method=method, **criterion)
        assert chosen(model, solution) == chosen(model, usual)
        assert solution.values / unit == pytest.approx(usual.values, abs=1e-6)
        assert solution.error_bound <= 1e-6 * unit
        assert solution.optimal_actions(0) == usual.optimal_actions(0)
        earned = qr.evaluate(solution, exact.build(changed(model, unit.__mul__)), **criterion)
        assert earned.values / unit == pytest.approx(usual.values, abs=1e-6)


@every_criterion
def test_equal_actions_tie_in_every_unit(criterion):
    def gambler(unit):
        stakes = [range(1, min(capital, 32 - capital) + 1) for capital in range(33)]
        return [
            [[(0.4, capital + x, unit * (capital + x == 32)), (0.6, capital - x, 0)] for x in stakes[capital]]
            for capital in range(33)
        ]

    policies = [chosen(gambler(1), qr.solve(exact.build(gambler(x)), **criterion)) for x in (1, 3e-13, 7e13)]
    assert policies[0] == policies[1] == policies[2]


@pytest.mark.parametrize("criterion", [CRITERIA[0], *CRITERIA[2:]])
def test_a_constant_added_to_small_rewards_changes_no_policy(criterion):
    model = mixing_model(1, 0.0)[:-1]
    shifted = exact.build(changed(model, lambda reward: 1 + 1e-9 * reward))
    assert chosen(model, qr.solve(shifted, **criterion)) == chosen(
        model, qr.solve(exact.build(model), **criterion)
    )


@every_criterion
@pytest.mark.parametrize("penalty", [1e9, 1e12, 1e18])
def test_a_huge_value_elsewhere_costs_a_state_no_digits(criterion, penalty):
    model = mixing_model(2, 0.0 if "average" in criterion else 0.125)
    usual = qr.solve(exact.build(model), **criterion)
    risky = [[[(1, 13, -1)], *model[0]], *model[1:], [[(1, 1, -penalty)]]]
    solution = qr.solve(exact.build(risky), **criterion)
    assert chosen(model, solution) == [usual.policy(0) + 1, *chosen(model, usual)[1:]]
    assert solution.values[:12] == pytest.approx(usual.values[:12], abs=1e-6)


def test_a_far_goal_is_sought_however_little_it_is_worth():
    corridor = [[[(1, max(i - 1, 0), 0)], [(1, i + 1, float(i == 349))]] for i in range(350)] + [[]]
    solution = qr.solve(exact.build(corridor), 0.9)
    assert chosen(corridor, solution) == [1] * 350 + [None]
    assert solution.mean == pytest.approx(0.9**349, rel=1e-4, abs=0)


def test_an_average_far_below_the_rewards_still_tells_actions_apart():
    model = [[[(1 - rate, 0, 0), (rate, 1, 0)] for rate in (1e-10, 3e-10, 2e-10)], [[(1, 0, 1)]]]
    solution = qr.solve(exact.build(model), average=True)
    assert (solution.policy(0), solution.mean) == (1, pytest.approx(3e-10, rel=1e-5, abs=0))


def test_a_rare_catastrophe_counts_by_its_chance():
    model = [[[(1 - 2**-40, 0, 2), (2**-40, 1, 2)]], [[(1, 0, -(2.0**40))]]]
    assert qr.solve(exact.build(model), average=True).mean == pytest.approx(1, abs=1e-6)


def test_a_discount_just_below_1():
    solution = qr.solve(qr.problems.mars_rover(), 1 - 1e-8)
    assert solution.value(2) == pytest.approx(100 * (1 - 1e-8), abs=1e-10)


def test_large_outcomes_that_cancel_leave_the_small_one():
    model = [[[(0.25, 1, 1e12), (0.5, 1, 0.1), (0.25, 1, -1e12)]], []]
    assert qr.solve(exact.build(model), 0.9).mean == 0.05
    choices = exact.build([[[(1, 1, reward)] for _, _, reward in model[0][0]], []])
    assert qr.evaluate(lambda state: {0: 0.25, 1: 0.5, 2: 0.25}, choices, discount=0.9).mean == 0.05


@pytest.mark.parametrize("compiled_from", [0, 10**6])
def test_means_match_exact_fractions(compiled_from, monkeypatch):
    monkeypatch.setattr("qrover.mdp.assemble.COMPILED_FROM", compiled_from)
    rng = np.random.default_rng(0)
    chance, values = rng.random((50, 4)), rng.normal(size=(50, 4)) * 10.0 ** rng.integers(20, size=(50, 4))
    values[:, 3] = -(chance * values)[:, :3].sum(axis=1) / chance[:, 3]
    fractions = np.vectorize(Fraction, otypes=[object])
    expected = (fractions(chance) * fractions(values)).sum(axis=1).astype(float)
    assert row_means(np.arange(0, 201, 4), chance.ravel(), values.ravel()) == pytest.approx(
        expected, 1e-14, 0
    )


@pytest.mark.parametrize("odds", [(0.1, 9, 0.9, -1), (0.4, 3, 0.6, -2)])
def test_a_fair_bet_is_not_an_endless_gain(odds):
    mdp = exact.build([[[(odds[0], 0, odds[1]), (odds[2], 0, odds[3])], [(1, 1, 2)]], []])
    assert qr.solve(mdp, 1).mean == 2
    assert qr.evaluate({0: 0}, mdp, discount=1).mean == 0


@pytest.mark.parametrize("loop", [(1e-9, 0), (1e-300, 0), (2e-9, -1e-9)])
def test_a_large_prize_does_not_hide_an_endless_gain(loop):
    model = [[[(1, 1, loop[0])], [(1, 2, 1e12)], [(1, 1, -1e12)]], [[(1, 0, loop[1])]], []]
    with pytest.raises(qr.Unbounded, match="is unbounded"):
        qr.solve(exact.build(model), 1)


@pytest.mark.parametrize(
    "method", ["auto", "value_iteration", "policy_iteration", "modified_policy_iteration"]
)
@pytest.mark.parametrize("prize", [1e12, -1e12, -1])
def test_a_loop_that_loses_next_to_nothing_is_left(prize, method):
    model = [[[(1, 1, -1e-9)], [(1, 2, prize)]], [[(1, 0, -1e-9)]], []]
    solution = qr.solve(exact.build(model), 1, method=method)
    assert (solution.policy(0), solution.mean) == (1, pytest.approx(prize))


def test_a_small_loop_that_cancels_beside_a_large_prize():
    model = [[[(1, 1, 1e-9)], [(0.3, 0, 1e12), (0.7, 2, 1e12)]], [[(1, 0, -1e-9)]], []]
    solution = qr.solve(exact.build(model), 1)
    assert (solution.policy(0), solution.mean) == (1, pytest.approx(1e12 / 0.7))


def test_the_policy_of_a_partial_result_earns_its_bound():
    mdp = naive.build({(0, "spin"): (-1e-3, {0: 1}), (0, "end"): (-1, {None: 1})})
    events = []
    with pytest.raises(qr.NotConverged) as caught:
        qr.value_iteration(mdp, 1, max_sweeps=3, callback=events.append)
    assert (caught.value.partial.policy(0), events[-1].current.policy(0)) == ("end", "spin")
    assert caught.value.partial.error_bound == pytest.approx(0.997)


@pytest.mark.parametrize("chance", [1e-9, 1e-12, 1e-17])
def test_a_chain_that_takes_ages_to_end(chance):
    first = [(chance, 3, 0), (0.5, 0, 0), (0.5 - chance, 1, 0)]
    mdp = exact.build([[first], [[(chance, 0, -1), (1 - chance, 2, -1)]], [[(1, 1, -1)]], []])
    assert qr.solve(mdp, average=True, max_sweeps=100).values.tolist() == [0, 0, 0, 0]
    with pytest.raises(qr.NotConverged, match="too long to end") as caught:
        qr.solve(mdp, 1)
    assert caught.value.partial.sweeps < 200


def test_the_average_of_two_regimes_that_hardly_ever_switch():
    model = [[[(1 - 1e-13, 0, 1), (1e-13, 1, 1)]], [[(1 - 3e-13, 1, 5), (3e-13, 0, 5)]]]
    assert qr.solve(exact.build(model), average=True).mean == pytest.approx(2, abs=1e-6)
