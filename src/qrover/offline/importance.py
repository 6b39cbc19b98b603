"""Per-decision importance sampling (Precup, Sutton and Singh, 2000).

    value = mean over episodes of Σ γᵗ Wₜ rₜ, where Wₜ is the product of the importance ratios up to step t.

The weighted form divides each step's weights by their mean.
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.logs.log import Log
from qrover.offline.empirical import divided
from qrover.offline.folds import Folds
from qrover.offline.intervals import Influence, one_more_row
from qrover.offline.ranges import residual_range

LARGEST_LOG_WEIGHT = 100.0
FEWEST_EFFECTIVE = 20  # episodes, for the weights of a step to tell what the policy earns from there on


class Reweighted(NamedTuple):
    plain: Influence
    weighted: Influence
    effective_episodes: float
    unreached: float  # the discounted chance that the policy is still going when too few episodes follow it


def importance_sampling(log: Log, ratio: Floats, tails: Floats, discount: float) -> Reweighted:
    """`ratio` is for each row. `tails` value what follows each episode's last row, discounted by one step."""
    step, first, last = log.step, log.episode_start[:-1], log.episode_start[1:] - 1
    weight, reward, worth = _products(log, ratio), log.reward.copy(), discount ** np.arange(step.max() + 1.0)
    reward[last] += tails
    units = Folds(1, np.zeros(log.unit.max() + 1, int), log.episode_start, log.unit, True)
    plain = units.influence(np.add.reduceat(weight * worth[step] * reward, first), np.zeros(len(first)))

    def with_ended(weights: Floats) -> tuple[Floats, Floats]:
        """For each step: the total of the episodes that go on, and of all. One that is over keeps its own."""
        going: Array = np.bincount(step, weights)
        return going, going + np.bincount(step[last] + 1, weights[last], len(worth) + 1).cumsum()[:-1]

    (going, totals), (squares, _) = with_ended(weight), with_ended(weight**2)
    means, share = divided(np.bincount(step, weight * reward), totals), divided(worth, totals)
    later = np.append((share * means)[::-1].cumsum()[::-1], 0)
    terms = np.add.reduceat(weight * share[step] * (reward - means[step]), first)
    terms -= weight[last] * later[step[last] + 1]
    weighted = units.influence(0 * terms, terms)._replace(mean=float((worth * means).sum()))
    # A share of the policy's episodes is beyond the weights from the first step that too few episodes carry.
    effective = divided(going**2, squares)
    few = np.flatnonzero(effective < np.minimum(FEWEST_EFFECTIVE, np.bincount(step) / 2))
    on = weight * (np.append(step[1:], 0) > 0)
    still_going = np.append(1, divided(np.bincount(step, on), totals))
    unreached = float(worth[few[0]] * still_going[few[0]]) if len(few) else 0.0
    residuals = residual_range(log, reward - reward.mean())
    plain = plain._replace(
        unseen=one_more_row(weight * worth[step] / len(first), residual_range(log, reward))
    )
    weighted = weighted._replace(unseen=one_more_row(weight * share[step], residuals))
    return Reweighted(plain, weighted, effective_size(weight[last]), unreached)


def effective_size(weights: Floats) -> float:
    """How many samples of equal weight would tell as much."""
    scaled = weights / (weights.max() or 1)
    return float(scaled.sum() ** 2 / ((scaled**2).sum() or 1))


def _products(log: Log, ratio: Floats) -> Floats:
    """Of each episode's importance ratios so far."""

    def so_far(terms: Floats) -> Floats:
        running = terms.cumsum()
        return running - log.for_rows((running - terms)[log.episode_start[:-1]])

    logs = so_far(np.log(np.where(ratio > 0, ratio, 1.0)))
    return np.where(so_far((ratio == 0) * 1.0) > 0, 0.0, np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT)))
