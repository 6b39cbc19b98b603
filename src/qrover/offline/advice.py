"""From the improved policy of a counted log to the table that users get, and to the figures behind it."""

import numpy as np
from scipy.special import ndtri

from qrover.core.arrays import Arrays, Floats, Indices
from qrover.offline.empirical import EmpiricalModel, grouped
from qrover.offline.improvement import Improved
from qrover.offline.ordered_actions import Grouping
from qrover.policies.fitted import FittedTable
from qrover.policies.table import best_rows


def policy_of(model: EmpiricalModel, improved: Improved, claimed_q: Floats | None) -> FittedTable:
    """A textbook method shows the Q-values that it claims; the cautious one, those that it believes."""
    counts, log, chosen = model.counts, model.counts.log, improved.chosen
    chances = model.following(chosen)
    if (q := claimed_q) is None:
        advantage = improved.evidence.advantage
        q = (improved.values[:-2] - advantage[chosen] * (chosen >= 0))[counts.owner] + advantage
    value = counts.by_state(chances * np.where(chances > 0, q, 0))
    value[np.diff(counts.state_start) == 0] = np.nan
    ended = log.next_state[log.terminated]
    ended = ended[ended >= 0]
    value[ended] = np.nan_to_num(value[ended])
    layout = log.states, log.actions, counts.state_start, counts.action.astype(np.int32)
    policy = FittedTable(*layout, q, probability=chances, value=value, cost=log.cost)
    policy.visits, policy.column = model.visits, next(iter(log.layout.get("state") or ()), "state")
    return policy


def by_state(
    model: EmpiricalModel, improved: Improved, behaviour_occupancy: Floats, confidence: float
) -> Arrays:
    """The advantages, weighted by how often past practice met each state, add up to the believed gain."""
    counts, evidence = model.counts, improved.evidence
    usual = best_rows(counts.state_start, model.visits)
    changed = (improved.chosen >= 0) & (model.behaviour[improved.chosen] < 1)
    advised = np.where(changed, improved.chosen, -1)
    advantage, measured, error = (
        x[advised] * changed for x in (evidence.advantage, evidence.measured, evidence.error)
    )
    margin, action = ndtri((1 + confidence) / 2) * np.sqrt(error), np.append(counts.action, -1)
    rows = np.append(counts.by_pair(counts.rows), 0).round().astype(np.int64)
    part = behaviour_occupancy[:-2] * advantage
    return {
        "visits": counts.by_state(rows[:-1]).astype(np.int64),
        "past_action": action[usual],
        "past_share": np.append(model.behaviour, 0)[usual],
        "advised_action": action[advised],
        "advised_visits": rows[advised],
        "advantage": advantage + 0.0,
        "advantage_low": np.minimum(measured - margin, advantage) + 0.0,
        "advantage_high": np.maximum(measured + margin, advantage) + 0.0,
        "gain_share": part / (abs(part).sum() or 1) + 0.0,
    }


def ungrouped(
    table: FittedTable, arrays: Arrays, log_states: Indices, grouping: Grouping
) -> tuple[FittedTable, Arrays]:
    """For the log's own actions. Each group's chance is shared as the state's rows share its actions."""
    actions, groups = grouping.actions, grouping.groups
    keys, pair = grouped(log_states, len(actions), grouping.action)
    (owner, action), visits = np.divmod(keys, len(actions)), np.bincount(pair).astype(float)
    row = grouped(owner, len(table.actions), groups.group[action])[1]
    state_start = owner.searchsorted(np.arange(len(table.states) + 1))
    chosen = best_rows(state_start, (row == table.chosen[owner]) * (1 + groups.central[action]))
    assert table.probability is not None
    chances = table.probability[row] * visits / np.bincount(row, visits)[row]
    layout = table.states, actions, state_start, action.astype(np.int32), table.q[row], chosen
    policy = FittedTable(*layout, probability=chances, value=table.value, cost=table.cost)
    policy.visits, policy.column = visits, table.column
    central = np.append(groups.member(np.arange(len(table.actions)), None), -1)
    advised = np.where(arrays["advised_action"] >= 0, action[chosen], -1)
    return policy, arrays | {"past_action": central[arrays["past_action"]], "advised_action": advised}
