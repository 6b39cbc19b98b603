"""Action aggregation: many numeric actions, such as prices, are compared in bands of neighbours."""

from dataclasses import replace

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.labels import Labels
from qrover.logs.log import Log
from qrover.mdp.empirical import safe_divide
from qrover.offline.cross_fitting import ExplainedPolicy
from qrover.offline.empirical import distinct_pairs
from qrover.policies.fitted import BinnedPolicy, FittedTable
from qrover.policies.measured import ActionGroups
from qrover.policies.table import best_rows

MANY_ACTIONS = 30
FEWEST_BANDS, MOST_BANDS = 4, 20
MEASURED_STATES = 10  # that a log of measurements counts as, for the number of bands
SIGNIFICANT = 3.0  # standard errors, by which the actions within a band must differ to be kept apart


def choose_bands(log: Log) -> ActionGroups | None:
    """Equally full bands, if the log needs them.

    Their number grows as the cube root of a state's rows, as that of a histogram's bins does.
    """
    if len(log.actions) <= MANY_ACTIONS or (numbers := log.actions.as_numbers()) is None:
        return None
    rows, order = np.bincount(log.action, minlength=len(log.actions)), np.argsort(numbers)
    states = MEASURED_STATES if log.features else min(len(log.states), MEASURED_STATES**2)
    bands = int(np.clip((len(log) / states) ** (1 / 3) / 1.5, FEWEST_BANDS, MOST_BANDS))
    quantile = np.empty(len(rows))  # of each action's middle row
    quantile[order] = (rows[order].cumsum() - rows[order] / 2) / len(log)
    _, band = np.unique((quantile * bands).astype(int), return_inverse=True)
    if not _neighbours_are_alike(log, band, rows):
        return None
    total = np.bincount(band, rows)[band]
    centre = np.bincount(band, rows * quantile)[band] / total
    return ActionGroups(group=band, share=rows / total, central=1 - abs(quantile - centre))


def _neighbours_are_alike(log: Log, band: Indices, rows: Indices) -> bool:
    """By an analysis of variance of the rewards. Numbers that only name things, as ids do, fail it."""
    reward: Floats = log.reward
    if not log.features:
        reward = reward - safe_divide(np.bincount(log.state, reward), np.bincount(log.state))[log.state]
    mean = safe_divide(np.bincount(log.action, reward, len(rows)), rows)
    band_mean = (np.bincount(band, rows * mean) / np.bincount(band, rows))[band]
    freedom = len(rows) - band.max() - 1
    noise = ((reward - mean[log.action]) ** 2).sum() / max(len(log) - len(rows), 1)
    within, between = rows @ (mean - band_mean) ** 2, rows @ (band_mean - reward.mean()) ** 2
    only_noise = within <= noise * (freedom + SIGNIFICANT * (2 * freedom) ** 0.5)
    return bool(only_noise or within - noise * freedom < between)


def in_bands(log: Log, bands: ActionGroups) -> Log:
    """The log with the bands as its actions. Each goes by the name of its central action."""
    return replace(
        log,
        actions=Labels(log.actions.take(_central_actions(bands))),
        action=bands.group[log.action],
        propensity=None if log.propensity is None else log.propensity / bands.share[log.action],
        binning=log.binning and log.binning._replace(raw=in_bands(log.binning.raw, bands)),
    )


def out_of_bands(explained: ExplainedPolicy, log: Log, bands: ActionGroups) -> ExplainedPolicy:
    """A policy for the log's own actions, from one for its bands. Trees take the bands themselves."""
    policy = explained.policy
    if not isinstance(policy, FittedTable | BinnedPolicy):
        return explained
    table = _table_of_actions(policy.table if isinstance(policy, BinnedPolicy) else policy, log, bands)
    by_state = dict(explained.by_state)
    by_state["past_action"] = np.append(_central_actions(bands), -1)[by_state["past_action"]]
    changed = by_state["advised_action"] >= 0
    by_state["advised_action"] = np.where(changed, table.action[table.chosen].astype(np.int64), -1)
    policy = replace(policy, table=table) if isinstance(policy, BinnedPolicy) else table
    return replace(explained, policy=policy, by_state=by_state)


def _table_of_actions(by_band: FittedTable, log: Log, bands: ActionGroups) -> FittedTable:
    """Each band's probability is divided among its actions as the state's rows are."""
    assert by_band.probability is not None
    state, action, row_pair = distinct_pairs(log.state, log.action, len(log.actions))
    visits = np.bincount(row_pair).astype(float)
    band_row = distinct_pairs(state, bands.group[action], len(bands)).code
    state_start = state.searchsorted(np.arange(len(log.states) + 1))
    table = FittedTable(
        states=log.states,
        actions=log.actions,
        state_start=state_start,
        action=action.astype(np.int32),
        q=by_band.q[band_row],
        chosen=best_rows(state_start, (band_row == by_band.chosen[state]) * (1 + bands.central[action])),
        probability=by_band.probability[band_row] * visits / np.bincount(band_row, visits)[band_row],
        value=by_band.value,
        cost=log.cost,
    )
    table.visits, table.column = visits, by_band.column
    return table


def _central_actions(bands: ActionGroups) -> Indices:
    return bands.member(np.arange(len(bands)), None)
