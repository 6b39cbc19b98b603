"""What must hold before a log is valued, and what its user should know."""

from typing import TYPE_CHECKING

import numpy as np

from qrover.core.errors import InputError
from qrover.logs.log import Log
from qrover.offline.folds import FEWEST_CLUSTERS

if TYPE_CHECKING:
    from qrover.offline.empirical import EmpiricalModel

LONG_HORIZON = 15  # steps
SMALL_STEP = 1.0  # standard deviations, by which a smooth measurement seldom changes in a step
STEERED = 0.2  # of the variance of some measurement's steps must come from the action
SAMPLE_ROWS = 20_000


def discount_for(log: Log, discount: float | None) -> float:
    if discount is None:
        if log.terminated.all():  # it changes nothing
            return 1.0
        raise InputError(
            "give a discount from 0 to 1: it changes the answer. At 0.95, what is 20 steps away counts "
            "about a third."
        )
    if discount > 0 and not log.transitions:
        raise InputError(
            f"no row of {log.name} shows what followed it. If each row is a whole episode, read it with "
            "one_step=True."
        )
    if discount == 1 and log.cut_off == log.episodes:
        raise InputError(
            f"no episode of {log.name} ends, so at discount 1 the total has no limit. Use a discount below "
            "1, or mark the endings with terminated=, terminal= or complete=True."
        )
    return discount


def modelled_discount(log: Log, discount: float) -> tuple[float, list[str]]:
    """The discount for a model of the log, and a note if it is not the user's.

    If all episodes end at one step that the state does not show, a model ends them at random instead. It gets
    the discount at which its episodes weigh as much as the real ones.
    """
    length = len(log) // log.episodes
    if not 0 < discount < 1 or length < 2 or log.episodes < FEWEST_CLUSTERS or log.cut_off:
        return discount, []
    if (np.diff(log.episode_start) != length).any() or _shows_last_step(log):
        return discount, []
    weight = (1 - discount**length) / (1 - discount)
    note = (
        f"Every episode ends after {length} steps, which the state does not show, so the figures are "
        "approximate. Add the step to the state or, if the records were only cut off, mark them so."
    )
    return (1 - 1 / weight) / (1 - 1 / length), [note]


def _shows_last_step(log: Log) -> bool:
    if not log.features:
        goes_on = np.bincount(log.state[~log.terminated], minlength=len(log.states)) > 0
        return bool(goes_on[log.state[log.terminated]].mean() < 0.5)
    last, others = (log.points[log.state[rows]] for rows in (log.terminated, ~log.terminated))
    return bool(
        ((others >= np.fmin.reduce(last)) & (others <= np.fmax.reduce(last))).mean(axis=0).min() < 0.01
    )


def horizon(log: Log, discount: float) -> float:
    """How many steps an episode has, discounted."""
    return 1 / max(1 - discount * (1 - float(log.terminated.mean())), 1e-9)


def lasting(log: Log, discount: float, steps: int) -> float:
    """The discounted share of the episodes that last so many steps."""
    return (1 - 1 / horizon(log, discount)) ** steps


def unrecorded(log: Log, discount: float) -> float:
    """The discounted share of the episodes that are cut off."""
    return float(np.mean(~log.terminated[log.episode_start[1:] - 1] * discount ** np.diff(log.episode_start)))


def is_smooth_control(log: Log, discount: float) -> bool:
    """Whether episodes are long, and the actions steer the measurements, all in small steps."""
    if log.features is None or horizon(log, discount) < LONG_HORIZON:
        return False
    rows = np.flatnonzero(log.next_state >= 0)[:: 1 + len(log) // SAMPLE_ROWS]
    measured = [labels is None for labels in log.features.labels]
    here, there = (log.points[each[rows]][:, measured] for each in (log.state, log.next_state))
    if not here.size:
        return False
    step, spread = np.nan_to_num(there - here), np.ma.masked_invalid(here).std(axis=0).filled(0)
    by_action = [step[log.action[rows] == action] for action in np.unique(log.action[rows])]
    small = all((np.quantile(abs(own), 0.75, axis=0) <= SMALL_STEP * spread).all() for own in by_action)
    unexplained = sum(len(own) * own.var(axis=0) for own in by_action) / len(step)
    return small and bool((unexplained < (1 - STEERED) * step.var(axis=0)).any())


def unseen_events(log: Log, effective_rows: float) -> str:
    """By the rule of three: n rows miss an event of chance 3/n one time in twenty."""
    if not log.reward.any() or (log.terminated.all() and np.ptp(log.reward) == 0):
        pay, usual = "cost" if log.cost else "reward", log.signed(log.reward[0]) + 0.0
        return f"Every {pay} is {usual:g}, so the intervals allow for a rare one of {0 if usual else 1}."
    return (
        f"An event rarer than 1 in {max(round(effective_rows / 3), 1):,} of the policy's decisions may be "
        "missing from the log, and no interval allows for one that it never shows."
    )


def remarks(model: "EmpiricalModel") -> list[str]:
    """On a log that a table was fitted to."""
    log, counts, notes = model.counts.log, model.counts, []
    if np.diff(counts.state_start).max() == 1:
        notes.append("Each state shows only one action, so no comparison is possible.")
    elif np.mean(model.state_visits[log.state[:: 1 + len(log) // 100_000]] < 2) > 0.5:
        notes.append("Most rows are in a state that is seen only once. Use fewer state columns, or bins.")
    if partial := np.count_nonzero(counts.by_state(counts.overlap < 1)):
        notes.append(
            f"In {partial:,} of the states, past practice ruled an action out for part of the rows, so the "
            "advice there is to go on deciding as before."
        )
    return notes
