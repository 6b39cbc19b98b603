"""Logs on which a careless method announces a gain that is not there."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import qrover as qr
from benchmarks import calibration
from benchmarks.fitting_logs import random_world
from benchmarks.fitting_simulators import loans, treatments
from made_logs import one_step
from qrover.offline.intervals import ClusteredEstimate, Range


def test_the_interval_of_a_count_of_rare_events_is_the_exact_poisson_one():
    for events, exact in [(0, 3.689), (1, 5.572), (5, 11.668)]:
        parts = (np.arange(100_000) < events) * 1.0
        assert ClusteredEstimate(events, parts, Range(0, 1)).interval(0.95).high == pytest.approx(
            exact, rel=0.01
        )


def test_a_loss_that_one_action_shows_may_hide_under_a_thin_one():
    fitted = qr.fit(one_step({"usual": [1] * 1881 + [-99] * 19, "thin": [1] * 100}))
    assert not fitted.gain_shown
    assert fitted.gain.low <= 0 <= fitted.gain.high
    thin = qr.evaluate({"all": "thin"}, one_step({"usual": [1] * 1881 + [-99] * 19, "thin": [1] * 100}))
    assert thin.low < 0 < thin.high == 1


@pytest.mark.parametrize("measured", [False, True])
def test_an_action_with_a_catastrophe_in_one_state_is_not_advised_in_the_others(measured):
    rng = np.random.default_rng(0)
    risky, state = np.arange(2000) % 10 == 0, rng.integers(5, size=2000)
    reward = rng.normal(size=2000) + 0.5 * risky - 200 * (np.arange(2000) == 500)
    columns = {"episode": np.arange(2000) // 20, "state": state + measured * rng.random(2000)}
    fitted = qr.fit(
        qr.Log.read(columns | {"action": np.where(risky, "risky", "safe"), "reward": reward}), 0.9
    )
    assert max(fitted.policy.probabilities(state)["risky"] for state in range(5)) < 0.15
    assert fitted.gain.mean >= 0


@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (1, 0)])
def test_an_event_that_never_came_is_allowed_for_within_the_rewards(usual, rare):
    score = qr.evaluate({"all": "a"}, one_step({"a": [usual] * 200, "b": [usual] * 200}))
    assert sorted(abs(limit - usual) for limit in (score.low, score.high)) == pytest.approx(
        [0, 0.018], abs=0.001
    )
    assert f"a rare one of {rare}" in score.notes[-2]


def test_the_result_says_how_rare_an_event_the_policy_s_own_rows_could_have_missed():
    rng = np.random.default_rng(0)
    assert "rarer than 1 in 100 " in str(qr.fit(one_step({"a": rng.random(2700), "b": 1 + rng.random(300)})))


def test_a_fixed_rule_on_a_binned_column_shows_no_gain_and_is_kept_exactly(tmp_path):
    rng = np.random.default_rng(0)
    income = rng.uniform(0, 100, 30_000)
    columns = {"state": income, "action": income < 45, "reward": rng.random(30_000) < 0.05 + 0.006 * income}
    log = qr.Log.read(columns, one_step=True)
    fitted = qr.load(qr.fit(log, bins=3).save(tmp_path / "run"))
    assert fitted.gain.low <= 0 == fitted.gain.mean
    assert fitted.policy.batch([40.0, 50.0]) == [True, False]  # both are in the middle bin
    assert qr.evaluate(lambda state: False, log.binned(3)).uncovered == pytest.approx(0.45, abs=0.03)


def offers(rows=20_000):
    """Offers went to those with a low score, who buy less anyway. An offer adds 0.1 for everybody."""
    rng = np.random.default_rng(0)
    score = rng.random(rows)
    offered = rng.random(rows) < (chance := np.where(score < 0.5, 0.85, 0.15))
    return {
        "plan": rng.choice(["a", "b"], rows),
        "age": rng.normal(40, 10, rows),
        "score": score,
        "action": offered * 1,
        "chance": np.where(offered, chance, 1 - chance),
        "reward": (rng.random(rows) < 0.1 + 0.6 * score + 0.1 * offered) * 1,
    }


@pytest.mark.parametrize("state", [["plan"], ["plan", "age"]])
def test_a_confounder_is_refused_unless_propensities_undo_it(state):
    columns = offers()
    with pytest.raises(qr.InputError, match=r"'score' predicts both.*state=.*ignore=\['score'\]"):
        qr.fit(qr.Log.read(columns, state=state, ignore="chance", one_step=True))
    with pytest.raises(qr.InputError, match="'score' predicts both"):
        qr.evaluate(lambda state: 1, qr.Log.read(columns, state=state, ignore="chance", one_step=True))
    log = qr.Log.read(columns, state=state, propensity="chance", one_step=True)
    fitted = qr.fit(log)
    assert 0 < fitted.gain.low < 0.05 < fitted.gain.high
    assert qr.evaluate(fitted, log).mean == pytest.approx(0.5, abs=0.02)


def test_ids_and_columns_that_predict_only_one_side_pass():
    columns, rng = offers(), np.random.default_rng(1)
    order = np.argsort(columns["action"] + 0.5 * columns["reward"], kind="stable")
    columns = {name: column[order] for name, column in columns.items()}
    columns |= {
        "id": np.arange(20_000),
        "name": [f"c{i}" for i in range(20_000)],
        "band": columns["score"] // 0.1,
    }
    columns |= {"letter": np.where(columns["action"], "sent", "none"), "luck": rng.normal(size=20_000)}
    columns["reward"] = columns["reward"] + columns["luck"]
    assert qr.fit(qr.Log.read(columns, state="score", one_step=True)).gain_shown


def test_a_consequence_is_refused_until_it_is_ignored():
    columns = {name: offers()[name] for name in ("score", "action", "reward")}
    columns["invoice"] = columns["reward"] * (10 - columns["action"])
    with pytest.raises(qr.InputError, match="'invoice' predicts both"):
        qr.fit(qr.Log.read(columns, state="score", one_step=True))
    assert qr.fit(qr.Log.read(columns, state="score", ignore=["invoice"], one_step=True)).gain_shown
    with pytest.raises(qr.InputError, match="Did you mean 'invoice'"):
        qr.Log.read(columns, state="score", ignore=["invoce"], one_step=True)


def test_an_action_that_propensities_rule_out_for_part_of_a_state_is_not_covered():
    rng = np.random.default_rng(0)
    eligible = rng.random(4000) < 0.5
    action = eligible & (rng.random(4000) < 0.5)
    columns = {
        "action": action * 1,
        "reward": eligible + 0.1 * action,
        "propensity": np.where(eligible, 0.5, 1),
    }
    log = qr.Log.read(columns, one_step=True)
    assert qr.evaluate({"all": 1}, log).uncovered == pytest.approx(0.5, abs=0.05)
    fitted = qr.fit(log)
    assert (fitted.gain.mean, "go on deciding as before" in str(fitted)) == (0, True)


def test_small_logs_with_no_effect_show_no_gain_on_average():
    process = treatments(0.0)
    gains = [qr.fit(process.log(200, seed)).gain for seed in range(25)]
    assert sum(gain.mean != 0 for gain in gains) <= 3
    assert all(gain.low <= 0 <= gain.high for gain in gains)


def test_the_gain_of_a_policy_that_lengthens_episodes_is_not_biased():
    world = random_world(40, 2, 0.0, 3, limit=15)
    keeping = world.P.copy()
    keeping[:, 1] = np.append(world.P[:, 1, :-1] * 0.96 / 0.9, np.full((40, 1), 0.04), axis=1)
    family = calibration.tabular(
        replace(world, P=keeping, R=world.R * 0 + 1, behaviour=world.behaviour * 0 + 0.5), 1000
    )
    fits = [qr.fit(family.draw(seed), 0.95) for seed in range(20)]
    errors = [fitted.gain.mean - family.gain(fitted.policy) for fitted in fits]
    assert abs(np.mean(errors)) < 3 * np.std(errors) / 20**0.5 < 0.15 * np.mean([x.gain.mean for x in fits])


def test_neighbouring_prices_share_their_evidence():
    family = calibration.prices()
    fitted = qr.fit(family.draw(0))
    assert 0 < fitted.gain.low < family.gain(fitted.policy) < fitted.gain.high < 6
    assert fitted.policy(0) < fitted.policy(2)
    assert "bands of neighbours" in str(fitted)


def test_numbers_that_only_name_actions_are_not_taken_for_neighbours():
    rng = np.random.default_rng(0)
    action = rng.integers(40, size=8000)
    fitted = qr.fit(qr.Log.read({"action": action, "reward": rng.normal(action == 17, 0.5)}, one_step=True))
    assert fitted.policy.probabilities("all")[17] == 1


def test_importance_sampling_gives_no_interval_where_few_episodes_follow_the_policy():
    process = replace(loans(), propensities=True)
    score = qr.evaluate(
        lambda state: "relief", process.log(1000, 0), discount=0.97, method="weighted_importance"
    )
    assert (score.low, score.high) == (-math.inf, math.inf)
    assert "no interval" in str(score)
    assert any("cannot value the policy" in note for note in score.notes)


def test_a_policy_that_leaves_the_log_s_measured_states_is_covered_or_not_valued():
    for seed in range(3):
        log = qr.Log.record(lambda x: int(x[2] + 0.3 * x[3] > 0), "CartPole-v1", 100, epsilon=0.6, seed=seed)
        score = qr.evaluate(lambda x: int(x[2] > 0), log, discount=0.98)
        assert score.low < 28.4 < score.high  # the mean of 2,000 episodes


@pytest.mark.parametrize("state", [["noise"], ["noise", "time"], ["coin"], ["coin", "time"]])
def test_episodes_of_one_length_are_valued_right_with_or_without_the_step(state):
    rng = np.random.default_rng(0)
    columns = {
        "episode": np.arange(8000) // 8,
        "time": np.arange(8000) % 8,
        "action": rng.integers(2, size=8000),
    }
    columns |= {"noise": rng.random(8000), "coin": rng.integers(2, size=8000), "reward": columns["action"]}
    fitted = qr.fit(log := qr.Log.read(columns, state=state, complete=True), 0.9)
    true = (1 - 0.9**8) / 0.1
    assert (fitted.value.mean, qr.evaluate(lambda x: 1, log, discount=0.9).mean) == pytest.approx(
        [true] * 2, rel=0.04
    )
    assert ("approximate" in str(fitted)) == ("time" not in state)


def test_prices_in_a_text_file_are_numbers(tmp_path):
    calibration.prices().draw(0).to_frame().drop("next_state").with_columns(pl.col("action") / 10).write_csv(
        tmp_path / "log.csv"
    )
    assert "bands of neighbours" in str(qr.fit(qr.Log.read(tmp_path / "log.csv")))
