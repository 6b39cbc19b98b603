import math

import numpy as np
import pytest
from scipy.stats import trim_mean

from qrover.core.estimate import Estimate
from qrover.tuning.configurations import Configuration
from qrover.tuning.results import LearningCurve, RunOutcome, ScoreOverSeeds, SweepResults, interquartile_mean

bootstrap = ScoreOverSeeds.bootstrap


@pytest.mark.parametrize("count", range(1, 14))
def test_the_interquartile_mean_trims_a_quarter_from_each_end(count):
    scores = np.random.default_rng(count).standard_cauchy(count)
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25))


def solved_or_not(rng, size):
    return np.where(rng.random(size) < 0.15, 0.0, 200.0) + 20 * rng.normal(size=size)


@pytest.mark.parametrize("draw", [np.random.Generator.standard_normal, solved_or_not])
@pytest.mark.parametrize("seeds", [3, 5, 20])
def test_intervals_cover_the_truth_with_few_seeds_too(draw, seeds):
    rng = np.random.default_rng(1)
    truth = trim_mean(draw(rng, 400_000), 0.25)
    intervals = [bootstrap(draw(rng, seeds)) for _ in range(300)]
    assert 0.91 <= np.mean([each.low <= truth <= each.high for each in intervals]) < 1


def test_an_interval_depends_only_on_the_scores():
    assert bootstrap([3, 1, 4, 1, 5, 9]) == bootstrap([9, 5, 4, 3, 1, 1])
    assert bootstrap([7]) == ScoreOverSeeds(7, -math.inf, math.inf, 1)


def test_a_gap_is_judged_against_the_margin_of_the_difference():
    assert Estimate(0, -3, 3, 5).differs_from(Estimate(5.1, 1.1, 9.1, 5))  # although they overlap
    assert not Estimate(4.9, 0.9, 8.9, 5).differs_from(Estimate(0, -3, 3, 5))


def test_equal_scores_are_said_to_be_equal_and_not_given_an_interval():
    assert str(bootstrap([0.1] * 7)) == "0.1 (all seeds gave the same)"
    assert str(bootstrap([500] * 99 + [9])) == "500 (most seeds gave the same)"
    assert "95% interval" in str(bootstrap([500, 500, 9]))


def test_a_learning_curve_holds_its_latest_score():
    curve = LearningCurve(steps=np.array([10, 20, 30]), scores=np.array([2.0, 5.0, 1.0]))
    np.testing.assert_equal(curve.at(np.array([9, 10, 29, 99])), [math.nan, 2, 5, 1])
    assert curve.best_so_far().scores.tolist() == [2, 5, 5]


def test_failing_does_not_hide_a_configurations_bad_seeds():
    results, failed = SweepResults(range(3)), RunOutcome(error="diverged")
    fragile, steady = (Configuration(name=name, method="dqn") for name in "ab")
    results.outcomes[fragile] = {0: RunOutcome(9.0), 1: failed, 2: failed}
    results.outcomes[steady] = {0: RunOutcome(8.0), 1: RunOutcome(8.0), 2: RunOutcome(1.0)}
    assert results.objectives([fragile, steady]) == pytest.approx([11 / 3, 17 / 3])
    assert results.ranked() == [steady, fragile]
