import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import qrover as qr
from benchmarks.fitting import fit_many_logs
from benchmarks.fitting_logs import corridor, engines, random_world, sepsis
from made_logs import FOUR_EPISODES, HISTORY, HISTORY_COLUMNS, doses, log_of, one_step, real


@pytest.fixture(scope="module")
def history():
    return qr.Log.read(HISTORY, **HISTORY_COLUMNS)


def test_the_interval_holds_the_true_gain_of_the_policy_that_is_returned():
    worlds = [(random_world(20, 3, 0.5, 0), 600), (engines(), 37), (corridor(), 40)]
    seen = [fit_many_logs(world, episodes, 15) for world, episodes in worlds]
    assert np.mean([each["holds"] for each in seen]) >= 0.88
    assert all(each["width"].mean() < 2 * each["true"].mean() for each in seen)


@pytest.mark.parametrize("method", ["cautious", "model"])
def test_no_gain_is_claimed_where_there_is_none(method):
    seen = fit_many_logs(random_world(30, 4, 0.0, 0), 150, 20, method=method)
    assert seen["shown"].sum() <= 2  # 2.5% is expected
    assert abs(seen["estimate"].mean()) < 0.25


def test_rows_of_one_episode_are_not_taken_to_be_independent():
    world = random_world(5, 2, 0.0, 0, ending=0.0, limit=50, discount=0.9, episode_noise=5.0)
    baselines = [qr.fit(qr.Log.read(world.draw(40, seed)), 0.9).baseline for seed in range(15)]
    assert sum(each.low <= world.baseline <= each.high for each in baselines) >= 13


def test_sepsis_gains_where_the_counted_model_only_claims_to():
    real("icu_sepsis_dynamics.npz")
    world = sepsis()
    log = qr.Log.read(world.draw(20_000, 0))
    fitted, solved = qr.fit(log, 1), qr.solve(qr.estimate_model(log), discount=1)
    assert world.baseline == pytest.approx(0.7818449)
    assert (solved.mean > 0.98) & (world.value(world.probabilities(solved.policy)) < 0.80)
    assert (value := world.value(world.probabilities(fitted.policy))) > 0.82
    assert 0 < fitted.gain.low < value - world.baseline < fitted.gain.high


def test_the_baseline_of_whole_episodes_does_not_rest_on_the_states():
    frame = corridor().draw(100, 0).with_columns(state=0)
    log = qr.Log.read(frame)
    assert qr.fit(log, 0.97).baseline.mean == pytest.approx(log.returns(0.97).mean())


def test_a_lucky_rare_action_does_not_win():
    rng = np.random.default_rng(0)
    log = one_step({"usual": rng.normal(1, 3, 500), "jackpot": [50, 40], "lucky": [4, -2, 3, 1, 3, 0]})
    assert qr.fit(log).policy("all") == "usual"
    assert qr.fit(log, method="model").policy("all") == "jackpot"


def test_an_action_that_resets_is_judged_by_its_rows_in_all_states():
    seen = fit_many_logs(
        replace(engines(), behaviour=np.tile([0.985, 0.015], (60, 1))), 37, 5
    )  # one or two in each
    assert seen["true"].mean() > 3
    assert seen["holds"].sum() >= 4


def test_a_rich_log_that_shows_no_difference_changes_nothing():
    rng = np.random.default_rng(0)
    fitted = qr.fit(one_step({"a": rng.normal(0, 1, 600), "b": rng.normal(0, 1, 200)}))
    assert fitted.policy.probabilities("all") == {"a": 0.75, "b": 0.25}
    assert fitted.gain.low < 0 == fitted.gain.mean
    assert str(fitted).startswith("No gain is shown")


def test_a_clear_difference_has_the_textbook_interval():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 1, 2000), rng.normal(1, 1, 2000)
    gain = qr.fit(one_step({"a": a, "b": b})).gain
    assert gain.mean == pytest.approx((b.mean() - a.mean()) / 2, abs=0.005)
    assert gain.high - gain.mean == pytest.approx(1.96 * np.sqrt(1.25 / 4000), rel=0.1)


def test_one_action_in_each_state_allows_no_comparison():
    fitted = qr.fit(log_of(FOUR_EPISODES, terminal=["x"]), 1)
    assert (fitted.baseline.mean, fitted.gain.mean, fitted.gain_shown) == (pytest.approx(3), 0, False)
    assert "no comparison is possible" in str(fitted)
    assert str(fitted).count("nothing unrecorded") == 1


@pytest.mark.parametrize("discount", [0, 0.9, 1])
@pytest.mark.parametrize("reward", [0.0, 3.0])
@pytest.mark.parametrize("episodes", [1, 3, 200])
@pytest.mark.filterwarnings("error")
def test_rewards_that_never_vary_show_no_gain(discount, reward, episodes):
    frame = random_world(150, 2, 0.0, 0, ending=0.0, limit=4).draw(episodes, 0)
    frame = frame.with_columns(reward=reward, state=pl.col("state") * 4 + pl.col("time"))
    fitted = qr.fit(qr.Log.read(frame, complete=True), discount)
    assert not fitted.gain_shown
    assert fitted.baseline.mean == pytest.approx(reward * sum(discount**t for t in range(4)))


def test_costs_mirror_rewards_and_the_unit_does_not_matter(history):
    costs, rewards = (
        qr.fit(history, 0.95),
        qr.fit(replace(history, cost=False, reward=history.reward * 1e-9), 0.95),
    )
    assert (costs.gain.low, costs.baseline.low) == pytest.approx(
        (1e9 * rewards.gain.low, -1e9 * rewards.baseline.high)
    )
    assert costs.value.mean == pytest.approx(costs.baseline.mean - costs.gain.mean)
    assert costs.gain.low > 0


def test_the_table_explains_each_state(history):
    table = qr.fit(history, 0.95).to_frame()
    row = table.filter(age="old", wear="high").row(0, named=True)
    assert (row["past_action"], row["advised_action"], row["changed"]) == ("run", "replace", True)
    assert row["advised_visits"] == len(
        pl.read_csv(HISTORY).filter(age="old", wear="high", decision="replace")
    )
    assert 0 < row["advantage_low"] < row["advantage"] < row["advantage_high"]
    assert (table["visits"].sum(), table["gain_share"].sum()) == (len(history), pytest.approx(1))


def test_an_unseen_label_gets_past_practice_in_the_states_that_are_most_like_it(history):
    policy, old = qr.fit(history, 0.95).policy, pl.read_csv(HISTORY).filter(age="old")["decision"]
    assert (policy.covers(("new", "low")), policy.covers(("old", "rusty"))) == (True, False)
    shares = dict(old.value_counts(normalize=True).rows())
    assert policy.probabilities(("old", "rusty")) == pytest.approx(shares, abs=0.01)
    assert policy.batch([("old", "high"), ("old", "rusty")]) == ["replace", old.mode()[0]]
    with pytest.raises(qr.InputError, match=r"a state is \(age, wear\)"):
        policy("old")


def test_an_unseen_state_gets_no_advice_where_states_forbid_actions():
    rows = [(taken, free) for taken in "abc" for free in "abc" if free != taken] * 30
    columns = {"state": [x for x, _ in rows], "action": [x for _, x in rows], "reward": [1] * 180}
    policy = qr.fit(qr.Log.read(columns, one_step=True)).policy
    with pytest.raises(qr.InputError, match="'d' was never seen"):
        policy("d")
    assert policy("d", mask=[False, True, False]) == "b"


def test_a_saved_fit_comes_back_and_acts_without_compilers(history, tmp_path):
    fitted = qr.fit(history, 0.95)
    loaded = qr.load(fitted.save(tmp_path / "run"))
    assert (str(loaded), loaded.gain) == (str(fitted), fitted.gain)
    assert loaded.to_frame().equals(fitted.to_frame())
    code = "import sys, qrover; action = qrover.load(sys.argv[1]).policy(['old', 'high']);"
    code += "print(action, {'numba', 'jax'} & {*sys.modules})"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True)
        == "replace set()\n"
    )


def test_threads_do_not_change_the_result(history, monkeypatch):
    alone = qr.fit(history, 0.95).gain
    monkeypatch.setattr("qrover.offline.table_doubly_robust.THREADED_FROM", 0)
    assert qr.fit(history, 0.95).gain == alone != qr.fit(history, 0.95, seed=1).gain


@pytest.mark.parametrize("bins", [4, {"level": [0]}])
def test_bins_make_a_table_that_takes_measurements(bins, tmp_path):
    log = qr.Log.read(doses(2000), state=["level", "ward"], one_step=True)
    fitted = qr.load(qr.fit(log, bins=bins).save(tmp_path / "run"))
    assert fitted.policy.batch([(7.0, "east"), {"level": -0.6, "ward": "west"}]) == ["high", "low"]
    fresh = qr.evaluate(fitted, qr.Log.read(doses(2000, 1), state=["level", "ward"], one_step=True))
    assert (fitted.gain.mean, fresh.mean) == pytest.approx((0.5, 0.5), abs=0.05)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give a discount"),
        ({"discount": 2}, "discount must be"),
        ({"discount": 0.9, "method": "modle"}, "Did you mean 'model'"),
        ({"discount": 0.9, "passes": 3}, "a setting of method='q_learning'"),
        ({"discount": 0.9, "support": 0.1}, "no use with learner='table'"),
        ({"discount": 0.9, "bins": 3}, "no column of numbers"),
    ],
)
def test_bad_settings_are_refused(history, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.fit(history, **keywords)


def test_a_loop_that_only_a_break_in_the_record_leaves_has_a_value():
    whole = "".join(f"{i} A go x 1;" for i in range(30))
    log = log_of(f"episode state action next_state reward; {whole} z B go B 0; z A go x 1", terminal=["x"])
    assert qr.fit(log, 1).baseline.mean == pytest.approx(30 / 31)


def test_a_fitted_policy_meets_the_masks_of_a_model_in_its_own_order():
    rows = {"state": [0.0, 1.0] * 40, "action": ["a", "a", "b", "b"] * 20, "reward": [1, 1, 0, 0] * 20}
    policy = qr.fit(qr.Log.read(rows, one_step=True), bins=2).policy
    mdp = qr.MDP.from_function(
        lambda s: ["b"] if s == 0 else ["b", "a"], lambda s, a: [(1, s, a == "a")], states=[0, 1]
    )
    assert qr.evaluate(policy, mdp, discount=0).values.tolist() == [0, 1]
