import subprocess
import sys
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest

import qrover as qr
from benchmarks.fitting_simulators import offers, pumps
from made_logs import doses
from qrover.core.labels import Labels
from qrover.offline.boosting import _ensemble, quantiser_for
from qrover.policies.features import Features
from qrover.policies.trees import BLANK


@pytest.fixture(scope="module")
def fitted():
    return qr.fit(offers().log(12_000, 1))


@pytest.mark.parametrize("seed", range(4))
def test_the_masks_give_what_lightgbm_s_own_trees_do(seed):
    rng = np.random.default_rng(seed)
    points = np.column_stack(
        [rng.integers(300, size=3000), rng.normal(size=(3000, 2)), rng.integers(3, size=3000)]
    )
    points[rng.random(3000) < 0.2, 1] = np.nan
    score = np.sin(points[:, 0]) + np.nan_to_num(points[:, 1], nan=3) * points[:, 3] + points[:, 2]
    codes = quantiser_for(Features(tuple("abcd"), (Labels.of(300), None, None, None)), points)(points)
    cells = np.where(codes == BLANK, np.nan, codes)
    settings = {"objective": "multiclass", "num_class": 3, "num_leaves": 4 * seed + 4, "num_threads": 1}
    data = lightgbm.Dataset(
        cells, np.digitize(score, [0, 2]), categorical_feature=[0], params={"verbosity": -1}
    )
    booster = lightgbm.train(settings | {"verbosity": -1}, data, 8)
    ours = _ensemble(booster.dump_model()["tree_info"], np.zeros(3))(codes)
    assert ours == pytest.approx(booster.predict(cells, raw_score=True), abs=1e-5)


def test_mixed_columns_with_blanks_give_most_of_the_gain(fitted):
    assert 0 < fitted.gain.low < (true := offers().gain(fitted.policy)) < fitted.gain.high
    assert true > 0.045  # the best single action gains about 0.02
    assert fitted.single_action.gain.high < fitted.gain.high
    assert "The best single action" in str(fitted)
    assert fitted.to_frame()["advised_share"].sum() == pytest.approx(1)


def test_policy_iteration_learns_when_to_replace_a_pump():
    process = replace(pumps(), rollouts=500)
    fitted = qr.fit(process.log(1000, 1), process.discount)
    assert 15 < fitted.gain.low < process.gain(fitted.policy) < fitted.gain.high
    assert fitted.baseline.low < process.baseline < fitted.baseline.high


def test_a_blank_is_a_value_and_an_unseen_label_gets_past_practice(fitted):
    state = {"segment": "A", "device": "tablet", "age": 70, "score": None, "spend": 0.3, "x": 0.0, "y": 0.0}
    policy = fitted.policy
    assert (policy.covers(state), policy.probabilities(state)["mail"]) == (True, 1)
    assert policy.batch(pd.DataFrame([state, state | {"score": np.nan}]).iloc[:, ::-1]) == ["mail"] * 2
    for strange in (state | {"device": "watch"}, state | {"age": None}):
        assert not policy.covers(strange)
        assert policy.probabilities(strange) == pytest.approx(
            {"none": 0.5, "mail": 0.3, "coupon": 0.2}, abs=0.15
        )
    assert policy(state, mask=[True, False, False]) == "coupon"


def test_saved_trees_act_with_numpy_alone(fitted, tmp_path):
    states = offers().frame(offers().start(500, np.random.default_rng(1)))
    loaded = qr.load(fitted.save(tmp_path / "run"))
    assert (loaded.policy.batch(states), str(loaded)) == (fitted.policy.batch(states), str(fitted))
    assert loaded.to_frame().equals(fitted.to_frame())
    code = "import sys, qrover; qrover.load(sys.argv[1]).policy(['A', 'phone', 30, 0, 1, 0, 0]);"
    code += "print({'numba', 'jax', 'lightgbm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True) == "set()\n"


def test_the_result_depends_on_neither_the_cores_nor_the_unit(fitted, monkeypatch):
    monkeypatch.setattr("qrover.offline.cross_fitting.core_count", lambda: 1)
    log = offers().log(12_000, 1)
    assert qr.fit(log).gain == fitted.gain
    small = qr.fit(replace(log, reward=log.reward * 2.0**-40)).gain
    assert (small.low, small.high) == pytest.approx(
        (fitted.gain.low * 2.0**-40, fitted.gain.high * 2.0**-40), rel=1e-3, abs=0
    )


def test_many_label_columns_keep_the_gain_of_the_best_single_action():
    rng = np.random.default_rng(0)
    traits = {f"trait{j}": rng.choice(list("abcde"), 15_000) for j in range(5)}
    action = rng.integers(3, size=15_000)
    columns = traits | {"action": action, "reward": rng.random(15_000) < 0.1 + 0.05 * action}
    fitted = qr.fit(qr.Log.read(columns, state=list(traits), one_step=True))
    assert (fitted.single_action.action, fitted.gain.mean) == (2, pytest.approx(0.05, abs=0.012))
    assert np.mean(fitted.policy.batch(rng.choice(list("abcde"), (500, 5)).tolist()) == 2) > 0.9


@pytest.mark.parametrize("learner", ["trees", "network"])
def test_a_large_offset_keeps_its_precision(learner):
    rng = np.random.default_rng(0)
    second, action = rng.uniform(0, 60, 1500), rng.integers(2, size=1500)
    log = qr.Log.read(
        {"state": 1.7e9 + second, "action": action, "reward": action == (second > 30)}, one_step=True
    )
    assert qr.fit(log, learner=learner).policy.batch(1.7e9 + np.array([25, 35])).tolist() == [0, 1]


@pytest.mark.parametrize("rows", [1, 2, 7, 40])
@pytest.mark.parametrize("actions", [1, 3])
@pytest.mark.filterwarnings("error")
def test_a_tiny_log_of_measurements_shows_no_gain(rows, actions):
    rng = np.random.default_rng(0)
    columns = {"state": rng.random(rows), "action": np.arange(rows) % actions, "reward": rng.random(rows)}
    for keywords in ({"one_step": True}, {"consecutive": True, "complete": True}):
        log = qr.Log.read(columns, continuous=True, **keywords)
        assert not qr.fit(log, 0.9).gain_shown
        assert qr.evaluate(lambda state: 0, log, discount=0.9).count >= 1


def test_one_row_with_a_rare_label_or_a_blank_does_not_cost_the_gain():
    columns = doses(2000)
    usual = qr.fit(qr.Log.read(columns, state=["level", "ward"], one_step=True)).gain
    for row in range(4):
        odd = {name: column.copy() for name, column in columns.items()}
        odd["ward"][row], odd["level"][row + 4] = "rare", np.nan
        gain = qr.fit(qr.Log.read(odd, state=["level", "ward"], one_step=True)).gain
        assert (gain.low, gain.high) == pytest.approx((usual.low, usual.high), abs=0.02)


def test_an_offset_in_the_rewards_invents_no_gain():
    columns = doses(2000) | {"reward": np.random.default_rng(5).normal(size=2000) - 1e7}
    assert qr.fit(qr.Log.read(columns, state=["level", "ward"], one_step=True)).gain.mean == 0


@pytest.mark.parametrize("measured", [False, True])
def test_columns_are_matched_by_name_in_another_log_and_when_acting(measured):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 2000)) if measured else rng.integers(2, size=(2, 2000))
    frame = pd.DataFrame({"x": x, "y": y, "action": rng.integers(2, size=2000)})
    frame["reward"] = (frame["action"] == (x > 0.5)) * 1.0
    policy = qr.fit(qr.Log.read(frame, state=["x", "y"], one_step=True)).policy
    assert qr.evaluate(policy, qr.Log.read(frame[1:], state=["y", "x"], one_step=True)).mean > 0.95
    alone = qr.fit(qr.Log.read(frame, state="x", one_step=True)).policy
    for each in (policy, alone):
        assert np.mean(each.batch(frame.iloc[:, ::-1]) == (x > 0.5)) > 0.95
        assert [each(pd.Series({"y": 1 - own, "x": own})) for own in (0, 1)] == [0, 1]


def test_the_advantages_come_from_held_out_rows_and_so_add_up_to_the_gain(fitted):
    advice = fitted.to_frame()
    assert (advice["advantage"] * advice["advised_share"]).sum() == pytest.approx(fitted.gain.mean, rel=0.15)
