"""From the advice for a counted log to its policy, and to a table that explains it."""

from typing import TYPE_CHECKING

import numpy as np

from qrover.core.arrays import Arrays, Floats
from qrover.policy.fitted import FittedTable
from qrover.policy.table import best_rows

if TYPE_CHECKING:
    from qrover.offline.cautious import Advice
    from qrover.offline.counts import Counted


def policy_of(model: "Counted", advice: "Advice", claimed_q: Floats | None) -> FittedTable:
    """A textbook method shows the Q-values that it claims; the cautious one, those that it believes."""
    tally, log, chosen = model.tally, model.tally.log, advice.chosen
    chances = model.following(chosen)
    if (q := claimed_q) is None:
        advantage = advice.evidence.advantage
        q = (advice.values[:-2] - advantage[chosen] * (chosen >= 0))[tally.owner] + advantage
    value = tally.by_state(chances * np.where(chances > 0, q, 0))
    value[np.diff(tally.state_start) == 0] = np.nan
    ended = log.next_state[log.terminated]
    ended = ended[ended >= 0]
    value[ended] = np.nan_to_num(value[ended])
    layout = log.states, log.actions, tally.state_start, tally.action.astype(np.int32)
    return FittedTable(*layout, q, probability=chances, value=value, cost=log.cost)


def by_state(model: "Counted", advice: "Advice", practice_occupancy: Floats, confidence: float) -> Arrays:
    """The advantages, weighted by how often past practice met each state, add up to the believed gain."""
    from scipy.special import ndtri

    tally, evidence = model.tally, advice.evidence
    usual = best_rows(tally.state_start, model.visits)
    changed = (advice.chosen >= 0) & (model.practice[advice.chosen] < 1)
    advised = np.where(changed, advice.chosen, -1)
    advantage, measured, error = (
        x[advised] * changed for x in (evidence.advantage, evidence.measured, evidence.error)
    )
    margin, action = ndtri((1 + confidence) / 2) * np.sqrt(error), np.append(tally.action, -1)
    rows, part = np.append(tally.by_pair(tally.rows), 0).astype(np.int64), practice_occupancy[:-2] * advantage
    return {
        "visits": tally.by_state(rows[:-1]).astype(np.int64),
        "past_action": action[usual],
        "past_share": np.append(model.practice, 0)[usual],
        "advised_action": action[advised],
        "advised_visits": rows[advised],
        "advantage": advantage + 0.0,
        "advantage_low": np.minimum(measured - margin, advantage) + 0.0,
        "advantage_high": np.maximum(measured + margin, advantage) + 0.0,
        "gain_share": part / (abs(part).sum() or 1) + 0.0,
    }
