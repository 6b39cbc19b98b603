"""The small rules of `qrover.offline`, worked by hand."""

import math
import typing

import numpy as np
import pytest

from made_logs import log_of
from qrover.core.estimate import Estimate, gamma_quantile
from qrover.offline.empirical import LogCounts, distinct_pairs
from qrover.offline.evaluation import importance_sampling
from qrover.offline.intervals import ClusteredEstimate, Range, signed_estimate
from qrover.offline.settings import FitKeywords, FitSettings


def test_the_keywords_of_fit_are_its_settings():
    declared = typing.get_type_hints(FitSettings)
    del declared["discount"]
    assert typing.get_type_hints(FitKeywords) == {name: kind | None for name, kind in declared.items()}


def test_the_gamma_quantile():
    exponential = -math.log(0.025) - 1  # its skew is 2, and its mean and variance are 1
    assert gamma_quantile(2, 0.975) == pytest.approx(exponential)
    assert gamma_quantile(2, 0.975, approximate=True) == pytest.approx(exponential, rel=0.01)
    for approximate in (False, True):
        assert gamma_quantile(-1, 0.975, approximate=approximate) == pytest.approx(1.959964, abs=1e-5)


def test_a_difference_of_estimates_cancels_shared_noise_and_adds_the_allowances():
    one = ClusteredEstimate(5.0, np.array([1.0, -1.0]), Range(-1, 2), extra_variance=1.0, bias=Range(-1, 0))
    other = ClusteredEstimate(
        3.0, np.array([1.0, -1.0]), Range(-10, 20), extra_variance=2.0, bias=Range(-4, 0)
    )
    difference = one.minus(other)
    assert (difference.mean, difference.variance, difference.extra_variance) == (2, 0, 3)
    assert (difference.pseudo_row, difference.bias) == ((-21, 12), (-1, 4))


def test_the_limits_of_a_cost_change_places():
    assert signed_estimate(Estimate(-2, -5, -1, 9), cost=True) == Estimate(2, 1, 5, 9)


def test_distinct_pairs():
    pairs = distinct_pairs(np.array([2, 0, 2, 2]), np.array([1, 1, 0, 1]), 2)
    assert [x.tolist() for x in pairs] == [[0, 2, 2], [1, 0, 1], [2, 0, 1, 2]]


def test_a_censored_row_raises_the_weight_of_those_that_continued():
    log = log_of("episode state action reward terminated; 1 A go 1 0; 1 A go 1 1; 2 A go 1 0")
    counts = LogCounts(log)
    assert counts.next_state.tolist() == [0, counts.censored, counts.terminal]
    assert counts.model(1.0).transition.toarray()[0] == pytest.approx([2 / 3, 0, 1 / 3])


def test_episodes_that_have_ended_do_not_count_against_the_weights_of_later_steps():
    rows = [f"{i} A go 1" for i in range(100)] + [f"{i} B go 1" for i in range(40)]
    log = log_of("episode state action reward;" + ";".join(rows), complete=True)
    ratio = np.where(log.for_rows(np.diff(log.episode_start)) == 1, 5.0, 1.0)
    sampled = importance_sampling(log, ratio, np.zeros(100), discount=0.5)
    assert sampled.unreached == 0  # 40 episodes of equal weight show the second step
    assert sampled.plain.mean == pytest.approx((60 * 5 + 40 * 1.5) / 100)
    assert sampled.weighted.mean == pytest.approx(1 + 0.5 * 40 / 340)
