"""What must hold before a log is valued, and what its user should know."""

from typing import TYPE_CHECKING

import numpy as np

from qrover.core.errors import InputError
from qrover.logs.log import Log

if TYPE_CHECKING:
    from qrover.offline.empirical import EmpiricalModel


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
