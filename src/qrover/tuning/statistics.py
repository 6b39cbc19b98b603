"""The interquartile mean over seeds, which one freak run cannot move, and its interval."""

import math

import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate

RESAMPLES, FEWEST_RESAMPLES, MOST_DRAWS = 4_000, 200, 4_000_000


def interquartile_mean(scores: ArrayLike) -> Floats:
    """Along the last axis, the mean without the best and the worst quarter, each rounded down."""
    ordered = np.sort(np.asarray(scores, float))
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap(scores: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The interquartile mean with an interval from resampling the seeds. The same scores give the same one.

    Percentiles of the resamples follow a skew, but are far too narrow for a handful of seeds. So each end
    is the further of the percentile and of Student's limit on the bootstrap's standard error.
    """
    values = np.sort(np.asarray(scores, float))
    count, centre = len(values), float(interquartile_mean(values))
    if count == 1:
        return Estimate(centre, -math.inf, math.inf, count, confidence)
    resamples = min(RESAMPLES, max(FEWEST_RESAMPLES, MOST_DRAWS // count))
    means = interquartile_mean(np.random.default_rng(0).choice(values, (resamples, count)))
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
    student = Estimate.around(centre, float(means.std()) * math.sqrt(count / (count - 1)), count, confidence)
    return Estimate(centre, min(low, student.low), max(high, student.high), count, confidence)


def told_apart(one: Estimate, other: Estimate) -> bool:
    """Whether the gap between two independent estimates exceeds the margin of their difference."""
    lower, upper = sorted((one, other), key=lambda each: each.mean)
    return upper.mean - lower.mean > math.hypot(upper.mean - upper.low, lower.high - lower.mean)
