"""Confidence intervals that hold on skewed, rare and thin data.

Each estimate here is a sum over independent clusters of rows. Its error is taken to follow a shifted gamma
distribution with the cumulants of a weighted sum of Poisson counts:

    variance = Σ x², third cumulant = 2 Σ x³, where x is a cluster's part in the error.

For the lower limit one more row is added, as harmful as any that the log shows under any action. The upper
limit gets the most favourable one. This is the gamma interval of Fay and Feuer (1997). For a count of rare
events it is the exact Poisson interval, and for plentiful, symmetric data it approaches Student's.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate

ROUNDING = 1e-9
MOST_CHOICES = 8  # among more, the folds of a log with no effect seldom agree
WEAK_GAINS = (3, 5)  # standard errors, between which luck ceases to explain a gain


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, *arrays: Floats) -> "Range":
        """The smallest that holds 0 and all of the arrays."""
        lows, highs = zip(*((x.min(initial=0), x.max(initial=0)) for x in arrays), strict=True)
        return cls(float(min(lows)), float(max(highs)))


class Influence(NamedTuple):
    """An estimate, to be maximised, with what its interval is made from."""

    mean: float
    parts: Floats  # of its error, for each cluster
    unseen: Range = Range(0.0, 0.0)  # what one more row could add to it
    extra_variance: float = 0.0
    bias: Range = Range(0.0, 0.0)  # what may lie between the truth and what is estimated

    @property
    def variance(self) -> float:
        """That of the sample alone."""
        return float(self.parts.var(ddof=1)) * len(self.parts) if len(self.parts) > 1 else math.inf

    def plus(self, other: "Influence", sign: int = 1) -> "Influence":
        """The sum of two estimates from the same clusters or, with a `sign` of -1, their difference."""
        unseen, bias = (
            Range(*np.add(mine, sorted(sign * x for x in theirs)).tolist())
            for mine, theirs in ((self.unseen, other.unseen), (self.bias, other.bias))
        )
        mean, parts = self.mean + sign * other.mean, self.parts + sign * other.parts
        return Influence(mean, parts, unseen, self.extra_variance + other.extra_variance, bias)

    def with_variance(self, more: float) -> "Influence":
        return self._replace(extra_variance=self.extra_variance + more)

    def with_bias(self, low: float, high: float) -> "Influence":
        return self._replace(bias=Range(self.bias.low + low, self.bias.high + high))

    def after_selection(self, choices: int, shared: float = 0.0) -> "Influence":
        """The gain of a policy that the other folds picked from about so many `choices`.

        Each fold helps to choose the policies that the others judge, which ties their errors together by the
        variance `shared`, and at most so as to double it (Bates, Hastie and Tibshirani, 2024). A weak gain
        may also be luck that all folds agree on, so it must pass Bonferroni's test for the best choice.
        """
        if not 0 < (variance := self.variance + self.extra_variance) < math.inf:
            return self
        inflation = (ndtri(0.025 / min(max(choices, 1), MOST_CHOICES)) / ndtri(0.025)) ** 2 - 1
        weak = np.interp(self.mean / math.sqrt(variance), WEAK_GAINS, (1, 0))
        return self.with_variance(max(min(shared, variance), float(weak * inflation * variance)))

    def estimate(self, confidence: float) -> Estimate:
        variance = self.variance + self.extra_variance + (ROUNDING * self.mean) ** 2
        student = Estimate.around(self.mean, math.sqrt(variance), len(self.parts), confidence)
        if variance == math.inf:
            return student
        centred = self.parts - self.parts.mean()
        cubes, z = float((centred * centred * centred).sum()), float(ndtri((1 + confidence) / 2))
        few_clusters = student.high - self.mean - z * math.sqrt(variance)
        down = _upper_margin(variance, -cubes, -self.unseen.low, z) + few_clusters
        up = _upper_margin(variance, cubes, self.unseen.high, z) + few_clusters
        return replace(student, low=self.mean - down + self.bias.low, high=self.mean + up + self.bias.high)


def _upper_margin(variance: float, cubes: float, unseen: float, z: float) -> float:
    """The gamma quantile, as Wilson and Hilferty (1931) approximate it. Skew never shortens it."""
    if not (error := math.sqrt(variance + unseen**2)):
        return 0.0
    skew = min(max(2 * (cubes / error / error / error + (unseen / error) ** 3), 1e-6), 2)
    return unseen + error * 2 / skew * ((1 + skew * z / 6 - skew**2 / 36) ** 3 - 1)


def one_more_row(weight: Floats, residuals: Range, rows: Floats | None = None) -> Range:
    """What a row of a typical weight adds to an estimate, with the lowest and with the highest residual.

    Each weight may stand for several `rows`. Those above 0 and those below each have their typical one.
    """
    effects = []
    for side in (np.maximum(weight, 0), np.minimum(weight, 0)):
        mass = side if rows is None else side * rows
        if total := float(mass.sum()):
            effects += [float((mass * side).sum()) / total * each for each in residuals]
    return Range.of(np.array(effects))
