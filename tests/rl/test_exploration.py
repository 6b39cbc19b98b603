import numpy as np
import pytest

from qrover.rl.exploration import (
    autoregressive_noise,
    epsilon_greedy,
    exponential_schedule,
    greedy,
    linear_schedule,
)


def test_greedy_passes_over_a_forbidden_action():
    assert greedy(np.array([[9.0, 1.0, 2.0]]), np.array([[False, True, True]])).tolist() == [2]


def test_epsilon_greedy_spreads_epsilon_over_the_allowed_actions():
    mask = np.tile([True, True, False, True], (60_000, 1))
    chosen = epsilon_greedy(np.ones(60_000, int), 4, mask, 0.3, np.random.default_rng(0))
    assert np.bincount(chosen) / 60_000 == pytest.approx([0.1, 0.8, 0, 0.1], abs=0.006)


def test_the_schedules_by_hand():
    assert linear_schedule(1.0, 0.2, 100, np.array([0, 50, 100, 500])) == pytest.approx([1, 0.6, 0.2, 0.2])
    assert exponential_schedule(1.0, 0.2, np.log(2), np.arange(3)) == pytest.approx([1, 0.6, 0.4])


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_autoregressive_noise_stays_standard_and_has_its_correlation(correlation):
    rng = np.random.default_rng(0)
    before = rng.standard_normal(40_000)
    after = autoregressive_noise(before, np.array(correlation), rng)
    assert (after.std(), np.corrcoef(before, after)[0, 1]) == pytest.approx((1, correlation), abs=0.02)
