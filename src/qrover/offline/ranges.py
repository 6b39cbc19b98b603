"""What the rewards of a log allow: no estimate or limit lies outside it."""

import math
from dataclasses import replace

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate
from qrover.logs.log import Log
from qrover.offline.intervals import Range


def reward_range(log: Log) -> Range:
    """Rewards that never vary may count an event that never came, or never failed to."""
    low, high = float(log.reward.min()), float(log.reward.max())
    return Range.of(np.array([low or log.signed(1.0)])) if low == high else Range(low, high)


def residual_range(log: Log, *residuals: Floats) -> Range:
    constant = log.reward.min() == log.reward.max()
    return Range.of(*residuals, constant * (np.array(reward_range(log)) - log.reward[0]))


def value_range(log: Log, discount: float) -> Range:
    """The least and the most that any policy can be worth, with the rewards that the log shows."""
    low, high = reward_range(log)
    if discount == 0 or log.terminated.all():
        return Range(low, high)
    steps = 1 / (1 - discount) if discount < 1 else math.inf
    paid_on_the_way = Range.of(log.reward[~log.terminated]) if log.reward.any() else Range(low, high)

    def most(highest: float, repeated: float) -> float:
        if repeated > 0 or (highest < 0 and not log.terminated.any()):
            return highest * steps
        return highest  # an episode earns it once at the most

    return Range(-most(-low, -paid_on_the_way.low), most(high, paid_on_the_way.high))


def within(estimate: Estimate, allowed: Range) -> Estimate:
    """An endless interval stays so, as it says that the log gives none."""
    mean, low, high = (
        float(np.clip(x, *allowed)) if math.isfinite(x) else x
        for x in (estimate.mean, estimate.low, estimate.high)
    )
    return replace(estimate, mean=mean, low=low, high=high)


def signed(log: Log, estimate: Estimate) -> Estimate:
    """As a cost, if the log is one of costs."""
    if not log.cost:
        return estimate
    return replace(estimate, mean=0.0 - estimate.mean, low=0.0 - estimate.high, high=0.0 - estimate.low)
