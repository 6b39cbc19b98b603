"""The behaviour policy β(a|s) on measured states: how likely past practice was to take each action."""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.logs.log import Log
from qrover.offline.boosting import Boosting
from qrover.offline.folds import Folds
from qrover.policies.boosted import ActionGroups, BehaviourModel, log_rarity, softmax
from qrover.policies.trees import Ensemble

TREES = {
    "objective": "multiclass",
    "num_iterations": 60,
    "learning_rate": 0.4,
    "num_leaves": 8,
    "lambda_l2": 2,
}
MOST_ROWS = 200_000  # for each half
LEAST_CHANCE = 0.005  # that a logged action is taken to have had, beside that of the likeliest
# The default support is the share that this many rows have of the log, within limits.
SUPPORTING_ROWS, LEAST_SUPPORT, MOST_SUPPORT = 500, 0.01, 0.04


class Behaviour(NamedTuple):
    model: BehaviourModel
    rarity: Floats  # for each point and action: the log of its chance over that of the likeliest
    chances: Floats  # likewise
    estimated: Floats  # for each row: the chance of its action, by trees that never saw the row
    propensity: Floats  # the same, unless the log gives it
    error: float  # the share of decisions on which the two halves' models differ


def fit_behaviour(
    log: Log,
    boosting: Boosting,
    codes: Array,
    folds: Folds,
    validating: Array,
    groups: ActionGroups,
    support: float | None,
) -> Behaviour:
    """Multinomial boosting, cross-fitted on two halves of the log. The model is the mean of the two."""
    half: Indices = folds.fold[folds.row_clusters()] % 2
    start = np.log(np.bincount(log.action, minlength=len(log.actions)).clip(1e-9) / len(log))
    kept = np.arange(len(log)) % (1 + len(log) // (2 * MOST_ROWS)) == 0

    def without(left_out: int) -> tuple[Ensemble, Floats]:
        used = kept & (half != left_out) & (len(start) > 1)
        rows, validation = np.flatnonzero(used & ~validating), np.flatnonzero(used & validating)
        trees = boosting.on(rows, validation).fit(log.action, TREES | {"num_class": len(start)}, start=start)
        return trees, trees(codes)

    trees, logits = zip(*folds._replace(size=2).each(without, lambda _: None, threaded=True), strict=True)
    estimated = np.empty(len(log))
    for number, own in enumerate(logits):
        rows = np.flatnonzero(half == number)
        weights = np.exp(log_rarity(own[log.state[rows]]))
        estimated[rows] = weights[np.arange(len(rows)), log.action[rows]].clip(LEAST_CHANCE) / weights.sum(1)
    if support is None:
        support = float(np.clip(SUPPORTING_ROWS / len(log), LEAST_SUPPORT, MOST_SUPPORT))
    rarity = log_rarity((logits[0] + logits[1]) / 2)
    model = BehaviourModel(boosting.quantiser, Ensemble.sum(trees, 0.5), support, groups)
    propensity = estimated if log.propensity is None else log.propensity
    one, other = (softmax(log_rarity(own[log.state[kept]])) for own in logits)
    error = max(float(abs(one - other).sum(axis=1).mean()) / 2, len(log) ** -0.5)
    return Behaviour(model, rarity, softmax(rarity), estimated, propensity, error)
