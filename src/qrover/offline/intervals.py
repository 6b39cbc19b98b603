"""Confidence intervals that hold on skewed, rare and thin data, within the bounds that the rewards set.

Each estimate here is a sum over independent clusters of rows. Its error is taken to follow a shifted gamma
distribution with the cumulants of a weighted sum of Poisson counts:

    variance = Σ x², third cumulant = 2 Σ x³, where x is a cluster's influence on the estimate.

For the lower limit a pseudo-row is added, as harmful as any row that the log shows under any action. The
upper limit gets the most favourable one. This is the gamma interval of Fay and Feuer (1997). For a count of
rare events it is the exact Poisson interval, and for plentiful, symmetric data it approaches Student's.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate, gamma_quantile
from qrover.core.objective import signed
from qrover.logs.log import Log

ROUNDING = 1e-9  # of an estimate: its least standard error
LARGEST_SKEW = 2.0  # that of a single event
MOST_CHOICES = 8  # among more, the folds of a log with no effect seldom agree
WEAK_GAINS = (3, 5)  # standard errors, between which selection ceases to explain a gain
MOST_UNCOVERED = 0.5  # unsupported decisions an episode, beyond which a log cannot value a policy
TAIL_FROM = 4.0  # standard deviations


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, *arrays: Floats) -> Self:
        """The smallest that holds 0 and all of the arrays."""
        return cls(float(min(x.min(initial=0) for x in arrays)), float(max(x.max(initial=0) for x in arrays)))

    def plus(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def around(self, mean: float, share: float) -> "Range":
        """How far a `mean` moves if it is replaced, so many times, by anything in this range."""
        return Range(-share * max(mean - self.low, 0), share * max(self.high - mean, 0))

    def negated(self) -> "Range":
        return Range(-self.high, -self.low)


ZERO = Range(0.0, 0.0)


@dataclass(frozen=True, eq=False)
class ClusteredEstimate:
    """An estimate, to be maximised, with all that its interval is made from."""

    mean: float
    influence: Floats  # for each cluster: its term in the estimate's error
    pseudo_row: Range = ZERO  # what one more row could add to the estimate
    extra_variance: float = 0.0
    bias: Range = ZERO  # what may lie between the truth and what is estimated

    @property
    def variance(self) -> float:
        """The cluster-robust sampling variance, without `extra_variance`."""
        clusters = len(self.influence)
        return float(self.influence.var(ddof=1)) * clusters if clusters > 1 else math.inf

    def plus(self, other: "ClusteredEstimate") -> "ClusteredEstimate":
        """The sum of two estimates from the same clusters."""
        return ClusteredEstimate(
            mean=self.mean + other.mean,
            influence=self.influence + other.influence,
            pseudo_row=self.pseudo_row.plus(other.pseudo_row),
            extra_variance=self.extra_variance + other.extra_variance,
            bias=self.bias.plus(other.bias),
        )

    def minus(self, other: "ClusteredEstimate") -> "ClusteredEstimate":
        pseudo_row, bias = other.pseudo_row.negated(), other.bias.negated()
        return self.plus(
            replace(other, mean=-other.mean, influence=-other.influence, pseudo_row=pseudo_row, bias=bias)
        )

    def with_variance(self, extra: float) -> Self:
        return replace(self, extra_variance=self.extra_variance + extra)

    def with_bias(self, low: float, high: float) -> Self:
        return replace(self, bias=self.bias.plus(Range(low, high)))

    def after_selection(self, choices: int, shared: float = 0.0) -> Self:
        """The gain of a policy that the other folds picked from about so many `choices`.

        Each fold helps to choose the policies that the others evaluate, which correlates their errors. That
        adds the variance `shared`, but at most doubles it (Bates, Hastie and Tibshirani, 2024). A weak gain
        may also be noise that all folds agree on, so it must pass Bonferroni's test for the best choice.
        """
        if not 0 < (variance := self.variance + self.extra_variance) < math.inf:
            return self
        inflation = (ndtri(0.025 / min(max(choices, 1), MOST_CHOICES)) / ndtri(0.025)) ** 2 - 1
        weakness = np.interp(self.mean / math.sqrt(variance), WEAK_GAINS, (1, 0))
        return self.with_variance(max(min(shared, variance), float(weakness * inflation * variance)))

    def interval(self, confidence: float) -> Estimate:
        variance, level = (
            self.variance + self.extra_variance + (ROUNDING * self.mean) ** 2,
            (1 + confidence) / 2,
        )
        student = Estimate.around(self.mean, math.sqrt(variance), len(self.influence), confidence)
        if variance == math.inf:
            return student
        centred = self.influence - self.influence.mean()
        cubes = float((centred * centred * centred).sum())
        # With few clusters, Student's margin exceeds the normal one by this much.
        small_sample = student.high - self.mean - float(ndtri(level)) * math.sqrt(variance)
        down = _upper_margin(variance, -cubes, -self.pseudo_row.low, level) + small_sample
        up = _upper_margin(variance, cubes, self.pseudo_row.high, level) + small_sample
        return replace(student, low=self.mean - down + self.bias.low, high=self.mean + up + self.bias.high)


def _upper_margin(variance: float, cubes: float, pseudo_row: float, level: float) -> float:
    if not (error := math.sqrt(variance + pseudo_row**2)):
        return 0.0
    skew = min(2 * (cubes / error / error / error + (pseudo_row / error) ** 3), LARGEST_SKEW)
    return pseudo_row + error * gamma_quantile(skew, level, approximate=True)


def pseudo_row_effect(weight: Floats, residuals: Range, rows: Floats | None = None) -> Range:
    """What a row of a typical weight adds to an estimate, with the lowest and with the highest residual.

    Each weight may stand for several `rows`. Those above 0 and those below each have their typical one.
    """
    effects = []
    for side in (np.maximum(weight, 0), np.minimum(weight, 0)):
        mass = side if rows is None else side * rows
        if total := float(mass.sum()):
            effects += [float((mass * side).sum()) / total * residual for residual in residuals]
    return Range.of(np.array(effects))


def effective_sample_size(weights: Floats) -> float:
    """(Σ w)² / Σ w²: how many samples of equal weight would tell as much (Kish, 1965)."""
    scaled = weights / (weights.max() or 1)
    return float(scaled.sum() ** 2 / ((scaled**2).sum() or 1))


def tail_losses(errors: Floats) -> Floats:
    """By how much each TD error falls short of what ordinary noise explains. Nearly all are 0."""
    return np.maximum(errors.mean() - TAIL_FROM * errors.std() - errors, 0)


def reward_range(log: Log) -> Range:
    """Rewards that never vary may count an event that never came, or never failed to."""
    low, high = float(log.reward.min()), float(log.reward.max())
    return Range.of(np.array([low or signed(1.0, log.cost)])) if low == high else Range(low, high)


def residual_range(log: Log, *residuals: Floats) -> Range:
    """The range of the residuals and, if the rewards never vary, of that of the event which they count."""
    constant = log.reward.min() == log.reward.max()
    return (
        Range.of(*residuals, np.array(reward_range(log)) - log.reward[0])
        if constant
        else Range.of(*residuals)
    )


def value_range(log: Log, discount: float) -> Range:
    """The least and the most that any policy can be worth, with the rewards that the log shows."""
    rewards = reward_range(log)
    if discount == 0 or log.terminated.all():
        return rewards
    steps = 1 / (1 - discount) if discount < 1 else math.inf
    repeatable = Range.of(log.reward[~log.terminated]) if log.reward.any() else rewards

    def highest_return(reward: float, repeatable_reward: float) -> float:
        if repeatable_reward > 0 or (reward < 0 and not log.terminated.any()):
            return reward * steps
        return reward  # an episode earns it once at the most

    return Range(
        -highest_return(-rewards.low, -repeatable.low), highest_return(rewards.high, repeatable.high)
    )


def clipped(estimate: Estimate, bounds: Range) -> Estimate:
    """An infinite limit stays so, as it says that the log gives no interval."""
    mean, low, high = (
        float(np.clip(x, *bounds)) if math.isfinite(x) else x
        for x in (estimate.mean, estimate.low, estimate.high)
    )
    return replace(estimate, mean=mean, low=low, high=high)


def signed_estimate(estimate: Estimate, cost: bool) -> Estimate:
    """`signed`, for an estimate that goes out to the user."""
    low, high = sorted((signed(estimate.low, cost), signed(estimate.high, cost)))
    return replace(estimate, mean=signed(estimate.mean, cost), low=low, high=high)
