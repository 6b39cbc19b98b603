"""Time limits, on a clock that only the simulator's steps move."""

import time

import pytest
from gymnasium.wrappers import TimeLimit

import qrover as qr
from probes import Probe


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def slow(clock, length, discrete):
    def rule(state, action, rng):
        clock[0] += 0.01
        return 0, 1.0, False

    return TimeLimit(Probe(rule, discrete=discrete), length)


@pytest.mark.parametrize("length", [10, 400, 5_000])
@pytest.mark.parametrize("method", ["dqn", "ppo", "linear_q", "cross_entropy", "q_learning"])
def test_a_run_returns_within_a_quarter_more_with_whole_episodes_if_any_fit(clock, method, length):
    def make():
        return slow(clock, length, method == "q_learning")

    run = qr.train(make, method=method, time_limit=30)
    assert clock[0] <= 1.25 * 30
    assert run.stopped == "time_limit"
    if length < 5_000:
        assert (run.score.mean, run.capped) == (length, 0)
        assert clock[0] > 30
    else:
        assert "no episode of Probe ended within the time limit" in str(run)
        assert (run.capped, run.score.high) == (1, float("inf"))
