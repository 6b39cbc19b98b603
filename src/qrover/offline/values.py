"""`estimate_values` on a log: what past practice earned from each state."""

from typing import Any

import numpy as np
import polars as pl

from qrover.agents.tabular.recorded import TD, Direct, Trace, Transitions
from qrover.agents.tabular.settings import Prediction
from qrover.api.results.state_values import StateValues
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.logs.log import Log, check_log
from qrover.offline.checks import discount_for
from qrover.offline.empirical import Counts, EmpiricalModel


def estimate_values(log: Log, discount: float | None = None, **settings: Any) -> StateValues:
    """By `method`: the mean return after each state ("direct"), one pass of "td", or the counted "model"."""
    chosen = Prediction.of({"discount": discount, **settings}, "estimate_values")
    discount = discount_for(check_log(log, "estimate_values", labelled=True), chosen.discount)
    visits: Indices = np.bincount(log.state, minlength=len(log.states))
    trace = None
    if chosen.method == "model":
        counts = Counts(log)
        model = EmpiricalModel(counts, counts.total, discount)
        values = np.where(visits > 0, model.values(model.behaviour)[:-2], np.nan)
    elif chosen.method == "direct":
        if log.loose_starts is not None:
            raise InputError(
                f"the rows of {log.name} form no episodes, so it has no returns. Use method='model'."
            )
        direct = Direct(len(log.states), discount, chosen.first_visit)
        direct.learn(_transitions(log, np.ones(len(log), bool)))
        values, visits = direct.values, direct.visits
    else:
        td, shown = (
            TD(len(log.states), discount, chosen.rate(discount), chosen.trace_decay),
            log.terminated | (log.next_state >= 0),
        )
        working = td.learn(_transitions(log, shown), chosen.trace)
        values, visits = td.values, td.visits
        trace = _trace(log, shown, working) if chosen.trace else None
    return StateValues(
        log.states, log.signed(_with_endings(log, values)), visits, chosen.method, discount, trace
    )


def _transitions(log: Log, used: Flags) -> Transitions:
    """A row whose next state is unknown cuts the run of rows, whether it is used or not."""
    cut = log.next_state < 0
    cut[log.episode_start[1:] - 1] = True
    cut[:-1] |= ~used[1:]
    columns: list[Array] = [log.state, log.reward, np.maximum(log.next_state, 0), log.terminated, cut]
    return Transitions.of(*(column[used] for column in columns))


def _with_endings(log: Log, values: Floats) -> Floats:
    """A state that is only ever the end of an episode is worth 0."""
    ended = np.bincount(log.next_state[log.terminated] + 1, minlength=len(values) + 1)[1:] > 0
    return np.where(ended & (np.bincount(log.state, minlength=len(values)) == 0), 0.0, values)


def _trace(log: Log, shown: Flags, working: Trace) -> pl.DataFrame:
    rows = log.to_frame().drop("terminated", "truncated", "propensity", strict=False).filter(shown)
    return rows.with_columns(
        pl.Series(f"td_{name}" if name in rows.columns else name, log.signed(column))
        for name, column in working._asdict().items()
    )
