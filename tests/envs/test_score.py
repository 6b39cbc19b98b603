import numpy as np
import pytest

import qrover as qr
from probes import Probe, fork, self_loop


@pytest.mark.parametrize(
    ("draw", "mean", "count"),
    [
        (lambda rng, n: rng.normal(size=n), 0, 10),
        (lambda rng, n: 1 - 100.0 * (rng.random(n) < 0.01), 0, 400),
        (lambda rng, n: 1000.0 * (rng.random(n) < 0.002), 2, 3_000),
        (lambda rng, n: rng.lognormal(0, 1.5, n), np.exp(1.125), 100),
    ],
)
def test_the_interval_covers_rare_and_skewed_returns(draw, mean, count):
    rng = np.random.default_rng(0)
    estimates = [qr.Estimate.of(draw(rng, count)) for _ in range(400)]
    assert np.mean([each.low <= mean <= each.high for each in estimates]) >= 0.93


def test_the_interval_is_little_wider_than_students_on_normal_returns():
    estimate = qr.Estimate.of(np.random.default_rng(0).normal(size=1_000))
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 / 1_000**0.5, rel=0.1)


def rare_loss():
    return Probe(lambda state, action, rng: (0, 1 - 100.0 * (rng.random() < 0.01), True), discrete=True)


def test_short_episodes_are_played_until_a_rare_loss_shows():
    score = qr.evaluate({0: 0}, rare_loss, seed=3)
    assert (score.count, score.low < 0 < score.high < 0.9) == (3_000, True)
    assert qr.evaluate({0: 0}, rare_loss, episodes=7).count == 7
    assert qr.evaluate(lambda observation: 0, self_loop(time_limit=500)).count == 100


def test_a_target_is_not_met_by_missing_a_rare_loss():
    for seed in range(3):
        run = qr.train(rare_loss, method="q_learning", target=0.9, max_steps=21_000, episodes=2, seed=seed)
        assert run.stopped != "target"


@pytest.mark.parametrize("method", ["q_learning", "dqn"])
def test_equal_returns_get_no_interval_and_one_repeated_episode_is_named(method, tmp_path):
    def wander(state, action, rng):
        return (1 + rng.integers(2), 0.0, False) if state == 0 else (0, 2.0, True)

    varied = qr.train(Probe(wander, states=3, discrete=True), method=method, steps=10, episodes=20)
    assert str(varied.score) == "2 (in all 20 episodes)"
    qr.train(self_loop() if method == "dqn" else fork(discrete=True), steps=50, episodes=20, out=tmp_path)
    same = qr.load(tmp_path)
    assert "in all 20 fresh episodes of Probe, which were one episode repeated" in str(same)
    assert "interval" not in str(same) + str(same.score)
    assert "one episode repeated" in (tmp_path / "report.html").read_text()
