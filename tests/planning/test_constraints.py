import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import linprog

import qrover as qr
from benchmarks.modelling import linear_program, machine_and_stock

STATES, ACTIONS = 6, 3
CRITERIA = [{"discount": 0.9}, {"average": True}, {"discount": 1}, {"discount": 0.8, "horizon": 4}]


def random_model(seed, ends, timed=False, unit=1.0):
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.ones(STATES) / 2, (STATES, ACTIONS)) * (0.85 if ends else 1)
    reward, fuel, noise, days = rng.random((4, STATES, ACTIONS))
    days = 0.5 + 3 * days if timed else np.ones_like(days)

    def outcomes(s, a):
        amounts = {"fuel": fuel[s, a] * unit, "noise": noise[s, a]} | (
            {"duration": days[s, a]} if timed else {}
        )
        yield from ((P[s, a, to], to, reward[s, a], amounts) for to in range(STATES))
        yield 0.15 * ends, 0, reward[s, a], True, amounts

    mdp = qr.MDP.from_function(range(ACTIONS), outcomes, 0, states=range(STATES))
    return mdp, P.reshape(-1, STATES), *(x.ravel() for x in (reward, fuel, noise, days))


def by_linear_program(P, reward, usage, limits, days, discount=1.0, average=False, horizon=None):
    leaves, start = np.kron(np.eye(STATES), np.ones(ACTIONS)), np.eye(STATES)[0]
    flow = leaves - discount * P.T
    if average:
        flow, start = np.vstack([flow, days]), np.append(np.zeros(STATES), 1)
    if horizon:
        flow = np.kron(np.eye(horizon), leaves) - discount * np.kron(np.eye(horizon, k=-1), P.T)
        start, reward, usage = np.eye(len(flow))[0], np.tile(reward, horizon), np.tile(usage, horizon)
    return linprog(-reward, usage, limits, flow, start)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(0, 10**6), st.sampled_from(CRITERIA), st.floats(0.6, 1.0), st.floats(0.9, 1.3), st.booleans()
)
def test_the_optimum_and_its_prices_are_the_linear_programs(seed, criterion, fuel_share, noise_share, timed):
    mdp, P, reward, fuel, noise, days = random_model(
        seed, criterion == CRITERIA[2], timed and "average" in criterion
    )
    free = qr.solve(mdp, **criterion).measures
    most, least = 0.99 * fuel_share * free["fuel"], 1.01 * noise_share * free["noise"]
    limits = {"fuel": (None, most), "noise": (least, None)}
    expected = by_linear_program(P, reward, np.array([fuel, -noise]), [most, -least], days, **criterion)
    if not expected.success:
        with pytest.raises(qr.InputError, match="no policy has"):
            qr.solve(mdp, constraints=limits, **criterion)
        return
    solution = qr.solve(mdp, constraints=limits, **criterion)
    assert abs(solution.mean + expected.fun) <= solution.error_bound + 1e-9 <= 2e-6
    prices = -expected.ineqlin.marginals * [1, -1]
    assert list(solution.shadow_prices.values()) == pytest.approx(prices, rel=1e-4, abs=1e-5)
    again = qr.evaluate(solution, mdp, **criterion)
    assert again.mean == pytest.approx(solution.mean, abs=2e-6)
    assert again.measures == pytest.approx(solution.measures)
    assert again.measures["fuel"] <= most + 1e-8
    assert again.measures["noise"] >= least - 1e-8
    policies = map(solution.policy_at, range(criterion.get("horizon", 1)))
    assert sum(len(policy.random_states()) for policy in policies) <= 2


def test_a_model_of_costs_has_prices_in_costs_and_one_random_state(tmp_path):
    mdp = machine_and_stock(20, 40)
    solution = qr.solve(mdp, 0.95, constraints={"lost": (None, 3)})
    assert solution.mean == pytest.approx(linear_program(mdp, 0.95, "lost", 3, "highs"), abs=1e-5)
    looser = qr.solve(mdp, 0.95, constraints={"lost": (None, 3.0001)})
    assert solution.shadow_prices["lost"] == pytest.approx((looser.mean - solution.mean) / 1e-4, rel=0.02)
    loaded, frame = qr.load(solution.save(tmp_path / "run")), solution.to_frame()
    assert len(frame) == len(mdp.states) + 1
    assert frame["probability"].sum() == pytest.approx(len(mdp.states))
    assert (str(loaded), loaded.constraints) == (str(solution), {"lost": (None, 3)})
    assert "the most allowed" in str(loaded)
    assert "Random choices" in (tmp_path / "run" / "report.html").read_text()
    score = qr.evaluate(loaded, mdp, discount=0.95, episodes=3000)
    assert score.measures["lost"].low < 3 < score.measures["lost"].high


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_measures_unit_changes_no_policy(unit):
    plain, scaled = (
        qr.solve(random_model(1, False, unit=x)[0], 0.9, constraints={"fuel": (0, 4 * x)}) for x in (1, unit)
    )
    assert plain.shadow_prices["fuel"] > 0
    assert scaled.policy.probability == pytest.approx(plain.policy.probability, abs=1e-6)


def test_an_unmet_constraint_is_refused_with_the_best_level():
    mdp, P, _, fuel, _, days = random_model(2, False)
    least = by_linear_program(P, -fuel, fuel[None], [99], days, discount=0.9).fun
    with pytest.raises(qr.InputError, match=f"fuel at most 0.1. The lowest possible is {least:.7g}"):
        qr.solve(mdp, 0.9, constraints={"fuel": (None, 0.1)})
    assert qr.solve(mdp, 0.9, constraints={"fuel": (None, least)}).measures["fuel"] == pytest.approx(least)
    assert qr.solve(mdp, 0.9, constraints={"fuel": (5, 5)}).measures["fuel"] == pytest.approx(5)


def test_waiting_for_ever_is_no_way_to_save_fuel():
    rows = {"state": ["a"] * 3, "action": ["wait", "walk", "drive"], "next_state": ["a", "b", "b"]}
    rows |= {"probability": [1] * 3, "cost": [1, 10, 2], "fuel": [0, 1, 5]}
    trip = qr.MDP.from_table(rows, measures="fuel", terminal=["b"], start="a")
    solution = qr.solve(trip, 1, constraints={"fuel": (None, 2)})
    assert solution.policy.probabilities("a") == pytest.approx({"wait": 0, "walk": 0.75, "drive": 0.25})
    assert (solution.mean, solution.shadow_prices["fuel"]) == pytest.approx((8, -2))


def test_an_average_may_be_met_by_a_first_choice_but_not_by_loops_apart():
    def model(moves):
        return qr.MDP.from_function(
            moves.get,
            lambda s, to: [(1, to, float(s == to == "b") - (s != to), {"fuel": float(s == to == "b")})],
            "a",
        )

    once = qr.solve(
        model({"a": ["b", "c"], "b": ["b"], "c": ["c"]}), average=True, constraints={"fuel": (0, 0.3)}
    )
    assert once.policy.probabilities("a") == pytest.approx({"b": 0.3, "c": 0.7})
    with pytest.raises(qr.NotConverged, match="loops that never meet"):
        qr.solve(model({"a": ["a", "b"], "b": ["b", "a"]}), average=True, constraints={"fuel": (0, 0.3)})


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"fule": (0, 1)}, "Did you mean 'fuel'"),
        ({"fuel": 3}, "must be a pair"),
        ({"fuel": (2, 1)}, "Swap"),
        ({"fuel": (None, "a")}, "finite number"),
    ],
)
def test_bad_constraints_are_explained(constraints, message):
    with pytest.raises(qr.InputError, match=message):
        qr.solve(random_model(0, False)[0], 0.9, constraints=constraints)


def test_episodes_keep_the_spread_that_merged_outcomes_lose():
    prize = [1]
    mdp = qr.MDP.from_dynamics(
        lambda s, a, heads: (0, prize[0] * heads, {"tails": 1 - heads}), {"at": [0]}, 1, {1: 0.3, 0: 0.7}
    )
    score = qr.evaluate(lambda state: 0, mdp, horizon=20, episodes=30_000)
    assert score.quantiles == {level: stats.binom.ppf(level, 20, 0.3) for level in score.quantiles}
    assert (score.count, score.capped, score.measures["tails"].quantile(0.5)) == (30_000, 0, 14)
    prize[0] = 2
    with pytest.raises(qr.InputError, match="no longer gives the model"):
        qr.evaluate(lambda state: 0, mdp, horizon=20, episodes=10)


def test_episodes_follow_a_policy_that_changes_with_the_step():
    forest = qr.problems.forest()
    solution = qr.solve(forest, 0.9, horizon=3)
    score = qr.evaluate(solution, forest, discount=0.9, horizon=3, episodes=20_000)
    first_step_throughout = qr.evaluate(solution.policy, forest, discount=0.9, horizon=3)
    assert score.low < solution.mean < score.high
    assert first_step_throughout.mean < solution.mean


def test_loops_that_equally_good_actions_join_are_mixed():
    mdp = qr.MDP.from_dynamics(lambda s, a, _: (a, a, {"used": a}), {"last": 2}, 2, start=0)
    solution = qr.solve(mdp, average=True, constraints={"used": (None, 0.3)})
    assert (solution.mean, qr.evaluate(solution, mdp, average=True).measures["used"]) == pytest.approx(
        (0.3, 0.3)
    )
