import math

import numpy as np
import pytest
from scipy.stats import trim_mean

from qrover.core.estimate import Estimate
from qrover.tuning.statistics import bootstrap, interquartile_mean, told_apart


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
    assert bootstrap([7]) == Estimate(7, -math.inf, math.inf, 1)


def test_a_gap_is_judged_against_the_margin_of_the_difference():
    assert told_apart(Estimate(0, -3, 3, 5), Estimate(5.1, 1.1, 9.1, 5))  # although they overlap
    assert not told_apart(Estimate(4.9, 0.9, 8.9, 5), Estimate(0, -3, 3, 5))
