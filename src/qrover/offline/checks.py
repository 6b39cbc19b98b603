"""What must hold before a log is valued, and what its user should know."""

from typing import TYPE_CHECKING

import numpy as np

from qrover.core.errors import InputError
from qrover.logs.log import Log

if TYPE_CHECKING:
    from qrover.offline.empirical import EmpiricalModel

LEAST_CAUTION = 0.1
LONG_HORIZON = 15  # steps
SMALL_STEP = 0.5  # standard deviations, by which a smooth measurement typically changes in a step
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


def horizon(log: Log, discount: float) -> float:
    """How many steps an episode has, discounted."""
    return 1 / max(1 - discount * (1 - float(log.terminated.mean())), 1e-9)


def lasting(log: Log, discount: float, steps: int) -> float:
    """The discounted share of the episodes that last so many steps."""
    return (1 - 1 / horizon(log, discount)) ** steps


def default_caution(log: Log, discount: float, steps: int) -> float:
    """For measured states, where errors pile up over the `steps`. A single step has none to pile up."""
    return LEAST_CAUTION + (1 - LEAST_CAUTION) * lasting(log, discount, steps)


def is_smooth_control(log: Log, discount: float) -> bool:
    """Whether episodes are long, and most measurements move in small steps, as those of a machine do."""
    if log.features is None or horizon(log, discount) < LONG_HORIZON:
        return False
    rows = np.flatnonzero(log.next_state >= 0)[:: 1 + len(log) // SAMPLE_ROWS]
    measured = [labels is None for labels in log.features.labels]
    here, there = (np.nan_to_num(log.points[x[rows]][:, measured]) for x in (log.state, log.next_state))
    if not here.size:
        return False
    step = np.median(abs(there - here), axis=0)
    return bool(np.mean((step > 0) & (step <= SMALL_STEP * here.std(axis=0))) > 0.5)


def unseen_events(log: Log) -> str:
    """By the rule of three: n rows miss an event of chance 3/n one time in twenty."""
    missed = f"An event rarer than 1 in {max(len(log) // 3, 1):,} decisions may be absent from these {len(log):,} rows"
    if not log.reward.any():
        return f"Every {'cost' if log.cost else 'reward'} is 0, so the intervals allow for rare events of size 1."
    return f"{missed}, and no interval allows for one."


def remarks(model: "EmpiricalModel") -> list[str]:
    """On a log that a table was fitted to."""
    log, counts, notes = model.counts.log, model.counts, []
    if np.diff(counts.state_start).max() == 1:
        notes.append("Each state shows only one action, so no comparison is possible.")
    elif np.mean(model.state_visits[log.state[:: 1 + len(log) // 100_000]] < 2) > 0.5:
        notes.append("Most rows are in a state that is seen only once. Use fewer state columns, or bins.")
    return notes
