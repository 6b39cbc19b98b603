"""Refusing a log whose table has a confounder: a column outside the state that drove actions and outcomes.

Both are tests of conditional independence by the covariance of two residuals (Shah and Peters, "The hardness
of conditional independence testing and the generalised covariance measure", 2020). The column must predict
the action given the state, and the TD error of past practice given the state and the action.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import chdtri

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.logs.log import Log
from qrover.offline.crossfit import CrossFit
from qrover.offline.empirical import divided

if TYPE_CHECKING:
    from qrover.offline.doubly_robust import Predictions

ACTION_LEVEL, OUTCOME_LEVEL = 1e-4, 2e-3  # the chance that each test fails a column that is innocent
TESTED_ACTIONS = 4  # the commonest
LEAST_NEW = 0.1  # of a column's signal must be more than the state and action already tell

# From a figure for each of the covariates' rows, and whether the action is given, to what the state leaves.
Residual = Callable[[Floats, bool], Floats]


class Residuals(NamedTuple):
    """For each of the covariates' rows."""

    of: Residual
    taken: Callable[[int], Floats]  # for an action: whether it was taken, less its chance
    outcome: Floats  # the TD target of past practice, or its TD error
    cluster: Indices


def check_table(crossfit: CrossFit) -> None:
    """On labelled states, a residual is the difference from the mean of a state or a pair."""
    counts, log = crossfit.counts, crossfit.counts.log
    if not (log.covariates and log.covariates.levels):
        return
    rows = log.covariates.rows
    state, action, reached = log.state[rows], log.action[rows], counts.reached[counts.outcome[rows]]
    pair = counts.pair[counts.outcome[rows]]

    def residual(figure: Floats, given_action: bool) -> Floats:
        group = pair if given_action else state
        return figure - divided(np.bincount(group, figure), np.bincount(group))[group]

    ahead = crossfit.behaviour_values[np.where(reached == counts.unknown, state, reached)]
    outcome, cluster = log.reward[rows] + crossfit.model.discount * ahead, crossfit.folds.row_clusters()[rows]
    _refuse(log, Residuals(residual, lambda each: residual((action == each) * 1.0, False), outcome, cluster))


def check_measured(past: "Predictions") -> None:
    """On measured states, it is the difference from a regression. `past` is of the behaviour policy."""
    data, log = past.data, past.data.log
    if not (log.covariates and log.covariates.levels):
        return
    rows = log.covariates.rows
    action, chances = log.action[rows], data.behaviour.chances[log.state[rows]]
    residual, outcome = functools.partial(data.residual, rows), past.residual[rows]
    _refuse(
        log,
        Residuals(residual, lambda each: (action == each) - chances[:, each], outcome, data.cluster[rows]),
    )


def _refuse(log: Log, residuals: Residuals) -> None:
    assert log.covariates is not None
    tested = min(TESTED_ACTIONS, len(log.actions)) if len(log.actions) > 2 else len(log.actions) - 1
    commonest = np.argsort(-np.bincount(log.action), kind="stable")[:tested]
    taken = [residuals.taken(each) for each in commonest]
    suspects = {
        name: level
        for name, level in log.covariates.levels.items()
        if any(_predicts(level, each, residuals, False, ACTION_LEVEL / len(taken)) for each in taken)
    }
    outcome = residuals.of(residuals.outcome, True) if suspects else residuals.outcome
    found = [
        name for name, level in suspects.items() if _predicts(level, outcome, residuals, True, OUTCOME_LEVEL)
    ]
    if found:
        names, it = ", ".join(map(short_repr, found)), "it" if len(found) == 1 else "each"
        raise InputError(
            f"{log.name}: {names} {'predicts' if len(found) == 1 else 'predict'} both the action and its "
            "outcome, beyond what the state tells, so the figures would credit the actions with the wrong "
            f"effect. If {it} was known when the decision was made, add it to state=. If it is a consequence "
            f"of the action, list it in ignore={found!r}."
        )


def _predicts(
    level: Indices, residual: Floats, residuals: Residuals, given_action: bool, chance: float
) -> bool:
    """The direction is fitted to the same rows, so the statistic has a degree of freedom for each level."""
    rows = np.bincount(level)
    signal = divided(np.bincount(level, residual - residual.mean()), rows)[level]
    threshold = chdtri(max(np.count_nonzero(rows) - 1, 1), chance)

    def significant(own: Floats) -> bool:
        parts = np.bincount(residuals.cluster, own * (residual - residual.mean()))
        return bool(parts.sum() > np.sqrt(threshold * (parts**2).sum()))

    rounding = 1e-6 * np.ptp(residuals.outcome) + 1e-13 * abs(residuals.outcome).max()
    if residual.std() <= (rounding if given_action else 1e-6):
        return False
    if not significant(signal):  # which spares most columns a regression
        return False
    new = residuals.of(signal, given_action)
    return new.var() > LEAST_NEW * signal.var() and significant(new)
