"""Many actions that are quantities, such as prices, are compared in bands of neighbours."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.labels import Labels
from qrover.logs.log import Log
from qrover.offline.empirical import divided
from qrover.policies.boosted import ActionGroups

MANY_ACTIONS = 30
FEWEST_BANDS, MOST_BANDS = 4, 20
MEASURED_STATES = 10  # that a log of measurements counts as, for the number of bands
CLEAR = 3.0  # standard errors, by which the actions within a band must differ to be kept apart


class Grouping(NamedTuple):
    actions: Labels  # the log's own
    action: Indices  # for each row
    groups: ActionGroups

    @property
    def banded(self) -> bool:
        return int(self.groups.group.max()) + 1 < len(self.actions)


def grouping_of(log: Log, may_band: bool = True) -> Grouping:
    """The number of bands grows as the cube root of a state's rows, as the bins of a histogram do."""
    single = Grouping(log.actions, log.action, ActionGroups.single(len(log.actions)))
    numbers = log.actions.as_numbers() if may_band and len(log.actions) > MANY_ACTIONS else None
    if numbers is None:
        return single
    rows, order = np.bincount(log.action, minlength=len(log.actions)), np.argsort(numbers)
    states = MEASURED_STATES if log.features else min(len(log.states), MEASURED_STATES**2)
    bands = int(np.clip((len(log) / states) ** (1 / 3) / 1.5, FEWEST_BANDS, MOST_BANDS))
    middle = np.empty(len(rows))  # the share of the rows that lie below each action's middle one
    middle[order] = (rows[order].cumsum() - rows[order] / 2) / len(log)
    group = np.unique((middle * bands).astype(int), return_inverse=True)[1]
    if not _neighbours_are_alike(log, group, rows):
        return single
    total = np.bincount(group, rows)[group]
    centre = np.bincount(group, rows * middle)[group] / total
    return single._replace(groups=ActionGroups(group, rows / total, 1 - abs(middle - centre)))


def _neighbours_are_alike(log: Log, group: Indices, rows: Indices) -> bool:
    """By an analysis of variance of the rewards. Numbers that only name things, as ids do, fail it."""
    reward: Floats = log.reward
    if not log.features:
        reward = reward - divided(np.bincount(log.state, reward), np.bincount(log.state))[log.state]
    mean = divided(np.bincount(log.action, reward, len(rows)), rows)
    band_mean = (np.bincount(group, rows * mean) / np.bincount(group, rows))[group]
    free = len(rows) - group.max() - 1
    noise = ((reward - mean[log.action]) ** 2).sum() / max(len(log) - len(rows), 1)
    within, between = rows @ (mean - band_mean) ** 2, rows @ (band_mean - reward.mean()) ** 2
    return bool(within <= noise * (free + CLEAR * (2 * free) ** 0.5) or within - noise * free < between)


def in_groups(log: Log, grouping: Grouping) -> Log:
    """Each band goes by the name of its central action."""
    if not grouping.banded:
        return log
    groups = grouping.groups
    names = Labels(log.actions.take(groups.member(np.arange(groups.group.max() + 1), None)))
    propensity = None if log.propensity is None else log.propensity / groups.share[log.action]
    binning = log.binning and log.binning._replace(raw=in_groups(log.binning.raw, grouping))
    return replace(
        log, actions=names, action=groups.group[log.action], propensity=propensity, binning=binning
    )
