"""Empirical Bayes: how much of a measured difference to believe, judged by all the others.

True differences are taken to come from a mixture of normal distributions of many widths, which is fitted
to the measured ones (Stephens, "False discovery rates: a new deal", 2017). Where most differences are
noise, the narrow ones take the weight and little is believed; where many are real, little is shrunk.
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices

WIDTHS = 9
ROUNDS = 30
MOST_FITTED = 3_000  # differences; more would not change the mixture
FEWEST_IN_GROUP = 5
NULL_COUNT = 2.0  # differences of nothing that are counted in beforehand
WIDE_COUNT = 1.0  # and of all other widths together


class Posterior(NamedTuple):
    """Of each true difference."""

    mean: Floats
    variance: Floats
    log_odds: float  # the log likelihood ratio against all differences being 0


def posterior(measured: Floats, noise: Floats, covariate: Floats, group: Indices, solid: Flags) -> Posterior:
    """`noise` is the variance of each measurement. A difference is expected to rise with its `covariate`, and
    to be like the others of its `group`.

    The mixture is fitted to the `solid` measurements.
    """
    if not measured.any():
        return Posterior(measured * 0, measured * 0, 0.0)
    unit = float(abs(measured).max())
    measured, noise = measured / unit, np.maximum(noise / unit**2, 1e-14)
    slope, slope_variance = _trend(measured, noise, covariate)
    effect, effect_variance = _group_effects(measured - slope * covariate, noise, group)
    expected = slope * covariate + effect
    rest, some = measured - expected, np.flatnonzero(solid if solid.any() else ~solid)
    some = some[:: 1 + len(some) // MOST_FITTED]
    narrowest = float(np.quantile(noise[some], 0.05)) / 4
    widths = np.append(0, np.geomspace(narrowest, max(float((rest**2).max()), 16 * narrowest), WIDTHS))[
        :, None
    ]
    weights = _mixture(likelihood := _likelihood(rest[some], noise[some], widths))
    if_none = -0.5 * (np.log(noise[some]) + measured[some] ** 2 / noise[some])
    log_odds = float((np.log(np.einsum("w,wi", weights, likelihood)) - if_none).sum())
    share = weights[:, None].astype(np.float32) * _likelihood(rest, noise, widths)
    share /= share.sum(axis=0)
    kept = widths.astype(np.float32) / (widths + noise).astype(np.float32)
    shrinkage = (share * kept).sum(axis=0)
    spread = np.maximum((share * kept**2).sum(axis=0) - shrinkage**2, 0)
    variance = (
        shrinkage * noise
        + spread * rest**2
        + (slope_variance * covariate**2 + effect_variance) * (1 - shrinkage) ** 2
    )
    return Posterior((expected + shrinkage * rest) * unit, variance * unit**2, log_odds)


def _trend(measured: Floats, noise: Floats, covariate: Floats) -> tuple[float, float]:
    """The slope of the differences on the hints, if it is clearly positive, and its variance."""
    lever = covariate / (noise + np.median(noise))
    if (size := float((lever * covariate).sum())) <= 0:
        return 0.0, 0.0
    slope = float((lever * measured).sum()) / size
    # Doubled, because the differences within a state mirror one another.
    variance = 2 * float((lever**2 * np.maximum((measured - slope * covariate) ** 2, noise)).sum()) / size**2
    return (slope - 2 * variance / slope, variance) if slope > (2 * variance) ** 0.5 else (0.0, 0.0)


def _group_effects(measured: Floats, noise: Floats, group: Indices) -> tuple[Floats, Floats]:
    """The mean of each difference's group, shrunk as by James and Stein (1961), and its variance."""
    weight = 1 / (noise + np.median(noise))
    total = np.bincount(group, weight).clip(1e-300)
    mean = np.bincount(group, weight * measured) / total
    squares = np.maximum((measured - mean[group]) ** 2, noise)
    variance = np.bincount(group, (weight / total[group]) ** 2 * squares).clip(1e-300)
    if not (many := np.bincount(group) >= FEWEST_IN_GROUP).any():
        return measured * 0, measured * 0
    # The variance between the groups is what they show beyond twice their noise.
    precision = many / (variance + np.median(variance[many]))
    between = max(float(np.average(mean**2 - 2 * variance, weights=precision)), 0)
    kept = many * between / (between + variance)
    return (kept * mean)[group], (kept * variance)[group]


def _likelihood(rest: Floats, noise: Floats, widths: Floats) -> Floats:
    """In float32, which is several times quicker. The floor keeps clear of slow, subnormal numbers."""
    precision = 1 / (widths.astype(np.float32) + noise.astype(np.float32))
    return np.sqrt(precision) * np.exp(np.maximum((-0.5 * rest**2).astype(np.float32) * precision, -60))


def _mixture(likelihood: Floats) -> Floats:
    """The weights of the widths, by expectation-maximisation."""
    before = np.append(NULL_COUNT, np.full(WIDTHS, WIDE_COUNT / WIDTHS))
    weights = before / before.sum()
    for _ in range(ROUNDS):
        # einsum, since BLAS would start threads of its own
        counts = weights * np.einsum("wi,i", likelihood, 1 / np.einsum("w,wi", weights, likelihood)) + before
        weights = counts / counts.sum()
    return weights
