"""The textbook's methods on a log with labelled states. They take every count at face value.

For control: certainty equivalence, and Q-learning on replayed rows. For prediction of the behaviour policy's
values: Monte Carlo, TD(λ) and certainty equivalence (Sutton and Barto, 2018, chapters 5, 6 and 12).
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.agents.tabular.prediction import MonteCarloPrediction, TDPrediction, TDUpdates
from qrover.agents.tabular.settings import PredictionSettings, rate_schedule
from qrover.agents.tabular.table import TransitionBatch
from qrover.agents.tabular.td_control import BatchQLearning
from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.core.objective import signed
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.checks import checked_discount
from qrover.offline.empirical import EmpiricalModel, LogCounts
from qrover.offline.settings import FitSettings
from qrover.planning.solvers import plan
from qrover.policies.table import best_rows

FEWEST_PASSES, MOST_PASSES = 5, 20_000
MOST_UPDATES = 20_000_000
TOLERANCE = 1e-5  # of the largest value, from one doubling of the passes to the next


def certainty_equivalence(model: EmpiricalModel) -> tuple[Indices, Floats]:
    """The optimal pair of each state in the empirical MDP, or -1, and the Q-value of each pair."""
    counts = model.counts
    kept = (model.visits > 0) & model.known[counts.pair_state]
    if not kept.any():
        return np.full(counts.states, -1), model.q(model.boundary_values)
    state_start = counts.with_sentinels(counts.state_start, counts.pairs, counts.pairs)
    dynamics = model.statistics.dynamics(state_start, kept, model.boundary_values, counts.pair_action)
    best = plan(dynamics, model.discount, name=lambda state: short_repr(counts.log.states[state]))
    return np.append(np.flatnonzero(kept), -1)[best.rows[counts.logged]], model.q(best.values)


def batch_q_learning(
    model: EmpiricalModel, left_out: Indices, settings: FitSettings
) -> tuple[Indices, Floats]:
    """The same, by passes of Q-learning over the rows in a random order (Watkins, 1989)."""
    counts, log = model.counts, model.counts.log
    used = counts.censoring_weight[counts.row_outcome] > 0
    used[left_out] = False
    outcome, visited, terminated = (
        counts.row_outcome[used],
        np.flatnonzero(model.visits),
        log.terminated[used],
    )
    transitions = TransitionBatch.of(
        log.state[used], log.reward[used], counts.next_state[outcome], terminated, terminated
    )
    state_start = counts.pair_state[visited].searchsorted(np.arange(counts.size + 1))
    rate = rate_schedule(settings.learning_rate, None, model.discount)
    learner = BatchQLearning(state_start, model.discount, rate, model.boundary_values)
    row, rng = visited.searchsorted(counts.outcome_pair[outcome]), random_stream(settings.seed, "replay")
    passes = settings.passes or int(np.clip(MOST_UPDATES // len(log), FEWEST_PASSES, MOST_PASSES))
    previous = learner.q + np.inf
    for done in range(1, 1 + passes):
        learner.learn(row, transitions, rng.permutation(len(row)))
        if not settings.passes and done.bit_count() == 1:
            if abs(learner.q - previous).max() <= TOLERANCE * abs(learner.q).max():
                break
            previous = learner.q.copy()
    q = np.full(counts.pairs, -np.inf)
    q[visited] = learner.q
    return np.where(model.known, best_rows(counts.state_start, q), -1), q


class BehaviourValues(NamedTuple):
    """What the behaviour policy earned, or cost, from each of a log's states. NaN is for none seen."""

    values: Floats
    visits: Indices
    discount: float
    trace: pl.DataFrame | None  # each transition's TD target and error


def predict_on_log(log: Log, settings: PredictionSettings) -> BehaviourValues:
    """By `method`: Monte Carlo ("direct"), one pass of TD(λ) ("td"), or the empirical MDP ("model")."""
    discount, trace = checked_discount(log, settings.discount), None
    visits: Indices = np.bincount(log.state, minlength=len(log.states))
    only_terminal = (visits == 0) & np.isin(np.arange(len(log.states)), log.next_state[log.terminated])
    if settings.method == "model":
        model = LogCounts(log).model(discount)
        values = np.where(visits > 0, model.values(model.behaviour)[model.counts.logged], np.nan)
    elif settings.method == "direct":
        if log.inferred_starts is not None:
            raise InputError(
                f"the rows of {log.name} form no episodes, so it has no returns. Use method='model'."
            )
        monte_carlo = MonteCarloPrediction(len(log.states), discount, settings.first_visit)
        monte_carlo.learn(_transitions(log, np.ones(len(log), bool)))
        values, visits = monte_carlo.values, monte_carlo.visits
    else:
        td = TDPrediction(len(log.states), discount, settings.rate(discount), settings.trace_decay)
        observed = log.terminated | (log.next_state >= 0)
        updates = td.learn(_transitions(log, observed), settings.trace)
        values, visits = td.values, td.visits
        trace = _trace_frame(log, observed, updates) if settings.trace else None
    values = signed(np.where(only_terminal, 0.0, values), log.cost)
    return BehaviourValues(values=values, visits=visits, discount=discount, trace=trace)


def _transitions(log: Log, used: Flags) -> TransitionBatch:
    """A row whose next state is unknown truncates the run of rows, whether it is used or not."""
    done = log.next_state < 0
    done[log.last_rows] = True
    done[:-1] |= ~used[1:]
    next_state = np.maximum(log.next_state[used], 0)
    return TransitionBatch.of(log.state[used], log.reward[used], next_state, log.terminated[used], done[used])


def _trace_frame(log: Log, used: Flags, updates: TDUpdates) -> pl.DataFrame:
    rows = log.to_frame().drop("terminated", "truncated", "propensity", strict=False).filter(used)
    return rows.with_columns(
        pl.Series(f"td_{name}" if name in rows.columns else name, signed(column, log.cost))
        for name, column in updates._asdict().items()
    )
