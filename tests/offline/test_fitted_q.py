import numpy as np
import pytest

import qrover as qr
from benchmarks.fitting import middling
from made_logs import doses


def test_a_middling_cart_pole_log_gives_a_better_policy():
    log = middling("CartPole-v1")
    fitted = qr.fit(log, 0.99)
    assert qr.evaluate(fitted, "CartPole-v1", episodes=20).low > 3 * log.returns().mean()
    assert fitted.baseline.low < log.returns(0.99).mean() < fitted.baseline.high
    assert fitted.gain_shown


def test_measurements_beside_labels_and_an_action_without_support(tmp_path):
    columns = doses(4000)
    rare = (columns["level"] > 0.8) & (np.arange(4000) % 2 == 0)  # good, but tried only at the top
    columns["action"], columns["reward"][rare] = np.where(rare, "surgery", columns["action"]), 3.0
    log = qr.Log.read(columns, state=["level", "ward"], one_step=True)
    fitted = qr.load(qr.fit(log).save(tmp_path / "run"))
    states = [(-0.5, "east"), (0.4, "west"), (0.95, "east")]
    assert fitted.policy.batch(states) == ["low", "high", "surgery"]
    assert fitted.policy(states[0], mask=[True, False, False]) == "high"
    assert fitted.policy.q_values(states[0]) == pytest.approx([-0.5, 0.5, -np.inf], abs=0.15)
    assert fitted.gain.low > 0.4
    assert not fitted.policy.covers((2.0, "east"))
    unseen = qr.evaluate(lambda state: "surgery", log)
    assert unseen.uncovered > 0.7
    assert str(unseen).startswith("unknown: the log does not cover")


def test_a_cut_off_still_bootstraps_and_costs_stay_costs():
    rng = np.random.default_rng(0)
    columns = {
        "episode": np.arange(3000) // 3,
        "state": rng.random(3000),
        "action": rng.integers(2, size=3000),
    }
    log = qr.Log.read(columns | {"cost": 1.0 + columns["action"]})
    assert qr.evaluate(lambda state: 1, log, discount=0.75, method="model").mean == pytest.approx(8, abs=0.4)
    fitted = qr.fit(log, 0.75)
    assert (fitted.baseline.mean, fitted.value.mean) == pytest.approx((6, 4), abs=0.3)


def test_counting_methods_ask_for_bins():
    log = qr.Log.read(doses(200), state="level", one_step=True)
    for count in (qr.estimate_model, qr.estimate_values, lambda log: qr.fit(log, method="model")):
        with pytest.raises(qr.InputError, match="bins"):
            count(log)
