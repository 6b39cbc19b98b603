"""Importance sampling: each reward counts by how much likelier the policy made the actions before it."""

import math
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate
from qrover.logs.log import Log
from qrover.offline.counts import ratio
from qrover.offline.folds import Folds

LARGEST_LOG_WEIGHT = 100.0


class Reweighted(NamedTuple):
    plain: Estimate
    normalised: Estimate  # the weights of each step add up to 1
    effective_episodes: float


def reweigh(log: Log, odds: Floats, tails: Floats, discount: float, confidence: float) -> Reweighted:
    """`odds` are for each row. `tails` value what follows each episode's last row, discounted by one step."""
    step, first, last = log.step, log.episode_start[:-1], log.episode_start[1:] - 1
    weight, reward, worth = _products(log, odds), log.reward.copy(), discount ** np.arange(step.max() + 1.0)
    reward[last] += tails
    units = Folds(1, np.zeros(log.unit.max() + 1, int), log.episode_start, log.unit, True)
    returns = np.add.reduceat(weight * worth[step] * reward, first)
    plain = units.estimate(float(returns.mean()), (returns - returns.mean()) / log.episodes, confidence)
    # An episode that is over keeps its weight, and earns nothing.
    totals = (
        np.bincount(step, weight) + np.bincount(step[last] + 1, weight[last], len(worth) + 1).cumsum()[:-1]
    )
    means, share = ratio(np.bincount(step, weight * reward), totals), ratio(worth, totals)
    later = np.append((share * means)[::-1].cumsum()[::-1], 0)
    parts = (
        np.add.reduceat(weight * share[step] * (reward - means[step]), first)
        - weight[last] * later[step[last] + 1]
    )
    effective = effective_size(weight[last])
    more = 0.0 if effective >= 2 else math.inf  # one episode shows no spread
    plain = plain if effective >= 2 else Estimate.around(plain.mean, more, plain.count, confidence)
    return Reweighted(plain, units.estimate(float((worth * means).sum()), parts, confidence, more), effective)


def effective_size(weights: Floats) -> float:
    """How many samples of equal weight would tell as much."""
    scaled = weights / (weights.max() or 1)
    return float(scaled.sum() ** 2 / ((scaled**2).sum() or 1))


def _products(log: Log, odds: Floats) -> Floats:
    """Of each episode's odds so far."""

    def so_far(terms: Floats) -> Floats:
        running = terms.cumsum()
        return running - log.for_rows((running - terms)[log.episode_start[:-1]])

    logs = so_far(np.log(np.where(odds > 0, odds, 1.0)))
    return np.where(so_far((odds == 0) * 1.0) > 0, 0.0, np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT)))
