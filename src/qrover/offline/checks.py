"""What must hold before a log is valued, and what its user should know."""

from typing import TYPE_CHECKING

import numpy as np

from qrover.core.errors import InputError
from qrover.logs.log import Log

if TYPE_CHECKING:
    from qrover.offline.counts import Counted

FEW_ROWS = 30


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


def remarks(model: "Counted") -> list[str]:
    """On a log that a table was fitted to."""
    log, tally, notes = model.tally.log, model.tally, []
    if np.diff(tally.state_start).max() == 1:
        notes.append("Each state shows only one action, so no comparison is possible.")
    elif np.mean(model.state_visits[log.state[:: 1 + len(log) // 100_000]] < 2) > 0.5:
        notes.append("Most rows are in a state that is seen only once. Use fewer state columns, or bins.")
    if log.bins and not log.terminated.all():
        notes.append("The figures treat all states in a bin as one. See that finer bins give much the same.")
    if len(log) < FEW_ROWS:
        notes.append(f"With only {len(log)} rows, the intervals are rough.")
    if log.propensity is not None:
        pair = tally.pair[tally.outcome]
        mean = (np.bincount(pair, log.propensity) / np.bincount(pair))[pair]
        if np.mean(abs(log.propensity / mean - 1)) > 0.1:
            notes.append(
                "The propensities vary within a state, so something besides the state drove the decisions. "
                "Add it to the state: fit does not use them, although evaluate does."
            )
    return notes
