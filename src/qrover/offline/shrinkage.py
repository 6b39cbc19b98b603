"""Empirical Bayes: how much of a measured difference to believe, judged by all the others.

True differences are taken to come from a mixture of normal distributions of many widths, which is fitted
to the measured ones (Stephens, "False discovery rates: a new deal", 2017). Where most differences are
noise, the narrow ones take the weight and little is believed; where many are real, little is shrunk.
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats

WIDTHS = 9
ROUNDS = 30
MOST_FITTED = 3_000  # differences; more would not change the mixture
NULL_COUNT = 2.0  # differences of nothing that are counted in beforehand
WIDE_COUNT = 1.0  # and of all other widths together


class Belief(NamedTuple):
    """Of each true difference."""

    mean: Floats
    variance: Floats
    sign: float  # the log likelihood ratio against all differences being 0


def believe(measured: Floats, noise: Floats, hint: Floats, solid: Flags) -> Belief:
    """`noise` is the variance of each measurement. A difference is expected to rise with its `hint`.

    The mixture is fitted to the `solid` measurements.
    """
    if not measured.any():
        return Belief(measured * 0, measured * 0, 0.0)
    unit = float(abs(measured).max())
    measured, noise = measured / unit, np.maximum(noise / unit**2, 1e-14)
    slope, slope_variance = _trend(measured, noise, hint)
    expected = slope * hint
    rest, some = measured - expected, np.flatnonzero(solid if solid.any() else ~solid)
    some = some[:: 1 + len(some) // MOST_FITTED]
    narrowest = float(np.quantile(noise[some], 0.05)) / 4
    widths = np.append(0, np.geomspace(narrowest, max(float((rest**2).max()), 16 * narrowest), WIDTHS))[
        :, None
    ]
    weights = _mixture(likelihood := _likelihood(rest[some], noise[some], widths))
    if_none = -0.5 * (np.log(noise[some]) + measured[some] ** 2 / noise[some])
    sign = float((np.log(np.einsum("w,wi", weights, likelihood)) - if_none).sum())
    share = weights[:, None] * _likelihood(rest, noise, widths)
    share /= share.sum(axis=0)
    kept = widths / (widths + noise)
    trust = (share * kept).sum(axis=0)
    spread = np.maximum((share * kept**2).sum(axis=0) - trust**2, 0)
    variance = trust * noise + spread * rest**2 + slope_variance * ((1 - trust) * hint) ** 2
    return Belief((expected + trust * rest) * unit, variance * unit**2, sign)


def _trend(measured: Floats, noise: Floats, hint: Floats) -> tuple[float, float]:
    """The slope of the differences on the hints, if it is clearly positive, and its variance."""
    lever = hint / (noise + np.median(noise))
    if (size := float((lever * hint).sum())) <= 0:
        return 0.0, 0.0
    slope = float((lever * measured).sum()) / size
    # Doubled, because the differences within a state mirror one another.
    variance = 2 * float((lever**2 * np.maximum((measured - slope * hint) ** 2, noise)).sum()) / size**2
    return (slope - 2 * variance / slope, variance) if slope > (2 * variance) ** 0.5 else (0.0, 0.0)


def _likelihood(rest: Floats, noise: Floats, widths: Floats) -> Floats:
    precision = 1 / (widths + noise)
    return np.sqrt(precision) * np.exp(-0.5 * rest**2 * precision)


def _mixture(likelihood: Floats) -> Floats:
    """The weights of the widths, by expectation-maximisation."""
    before = np.append(NULL_COUNT, np.full(WIDTHS, WIDE_COUNT / WIDTHS))
    weights = before / before.sum()
    for _ in range(ROUNDS):
        # einsum, since BLAS would start threads of its own
        counts = weights * np.einsum("wi,i", likelihood, 1 / np.einsum("w,wi", weights, likelihood)) + before
        weights = counts / counts.sum()
    return weights
