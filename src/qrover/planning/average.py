"""The long-run average reward for each step, called the gain. It may differ from state to state.

Inside a loop (an end component) every state has the same best gain. For any relative values, it lies between
the least and the greatest change that a sweep makes there, and the greedy policy earns at least the least.
What remains is a problem at discount 1: which loop to settle in, where ending is worth 0.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.model.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.graph import Loops, find_loops, take_rows
from qrover.planning.merging import Merged
from qrover.planning.steps import Job, Plan, Step, Unbounded, finish
from qrover.planning.sweeps import EPSILON, first_best, for_rows, is_terminal, look_ahead, of_rows, shaped
from qrover.planning.undiscounted import undiscounted_steps

LONGEST_VIEW = 1e10  # steps


class Settled(NamedTuple):
    """The best that each state can do without leaving its loop. Other states have 0 and no row."""

    gain: Floats
    bias: Floats
    rows: Indices
    error: Floats  # a bound for each state


def average_steps(dynamics: Dynamics, job: Job) -> Iterator[Step]:
    loops = find_loops(dynamics)
    rows: Indices = np.array(-1)
    for settled in settle(dynamics, loops, job):
        changed, rows = int((settled.rows != rows).sum()), settled.rows
        plan = functools.partial(_plan, dynamics, loops, settled, job)
        bound = float(settled.error.max())
        yield Step(bound, 2 * bound, changed, plan)


def settle(dynamics: Dynamics, loops: Loops, job: Job) -> Iterator[Settled]:
    """Improve the relative values until the gain of every loop is known to a quarter of the tolerance.

    Each round solves a discounted model for their correction, with a longer view than the last. Value
    iteration takes half a sweep's change instead, since a whole one would swing for ever in a periodic chain.
    """
    inner = dynamics if len(loops.rows) == len(dynamics.reward) else take_rows(dynamics, loops.rows)
    group = np.where(loops.member >= 0, loops.member, np.arange(len(loops.member)))
    by_halves = job.method in ("value_iteration", "q_iteration")
    bias, view, least, idle = np.zeros(len(group)), 1e4, math.inf, 0
    while idle < (1000 + len(group) if by_halves else 4):
        model, noise = shaped(inner, 1.0, bias)
        rows, change = first_best(model, model.reward, min(job.tolerance / 64, least))
        low, high = np.full(len(group), np.inf), np.full(len(group), -np.inf)
        np.minimum.at(low, group, of_rows(model, model.reward, rows))
        np.maximum.at(high, group, change)
        gain, spread = (low[group] + high[group]) / 2, (high[group] - low[group]) / 2
        rounding = noise + 2 * EPSILON * (np.abs(gain) + spread)
        yield Settled(gain, bias, np.append(loops.rows, -1)[rows], spread + rounding)
        gap = float(spread[spread > np.maximum(job.tolerance / 4 - rounding, rounding)].max(initial=0.0))
        if not 0 < gap < math.inf:
            return
        least, idle = (gap, 0) if gap < least else (least, idle + 1)
        if by_halves:
            bias = bias + change / 2
        else:
            model = model._replace(reward=model.reward - for_rows(model, gain))
            sweeper = job.sweeper(model, 1 - 1 / view, relative=True)
            for _ in methods.fastest(sweeper, max(job.tolerance / 64, gap / view / 10)):
                pass
            bias, view = bias + sweeper.fetch().before, min(100 * view, LONGEST_VIEW)
        bias -= bias[group]


def _plan(dynamics: Dynamics, loops: Loops, settled: Settled, job: Job) -> Plan:
    states = len(settled.gain)
    unpaid = dynamics._replace(reward=np.zeros(len(dynamics.reward)), terminal_value=np.zeros(states))
    gain, bias, rows, _ = settled
    rise, bound = unpaid.reward, float(settled.error.max())
    if len(loops.rows) < len(dynamics.reward) or is_terminal(dynamics).any():
        gain, rows, error = _choose_loops(unpaid, loops, settled, job)
        rise = np.minimum(look_ahead(unpaid, 1.0, gain) - for_rows(dynamics, gain), 0.0)
        stays = (rows >= 0) & (rows == settled.rows) & (gain <= settled.gain + error)
        # A loop that is far worse than its way out, such as a huge penalty, may be known only roughly.
        bound = float(settled.error[~(settled.gain + settled.error < gain - error)].max(initial=0.0))
        rows, bias, error = _best_way_there(dynamics, gain, rise, rows, stays, bias, error, job)
        bound += error
    advantage = shaped(dynamics, 1.0, bias)[0].reward
    advantage -= for_rows(dynamics, of_rows(dynamics, advantage, rows))
    q = for_rows(dynamics, gain) + rise + np.minimum(advantage, 0.0)
    return Plan(gain, rows, q, bound, bias - (0.0 if is_terminal(dynamics).any() else bias[0]))


def _choose_loops(
    unpaid: Dynamics, loops: Loops, settled: Settled, job: Job
) -> tuple[Floats, Indices, float]:
    """The best gain that each state can expect to settle for, a policy that does, and the error added."""
    merged = Merged(unpaid, loops, stop=settled.gain)
    choice = finish(undiscounted_steps(merged.dynamics, job.inner(job.tolerance / 8)))
    # Of equally good loops, the one that a state is in will do.
    stops = (loops.member[merged.kept] >= 0) & (
        choice.values <= settled.gain[merged.kept] + choice.error_bound
    )
    rows = merged.lift(np.where(stops, merged.dynamics.state_start[1:] - 1, choice.rows))
    return (
        choice.values[merged.state],
        np.where(stops[merged.state], settled.rows, rows),
        3 * choice.error_bound,
    )


def _best_way_there(
    dynamics: Dynamics,
    gain: Floats,
    rise: Floats,
    rows: Indices,
    stays: np.ndarray,
    bias: Floats,
    error: float,
    job: Job,
) -> tuple[Indices, Floats, float]:
    """Of the policies with the best gain, one that earns the most before it settles, with its bias and error.

    The average is blind to the first steps, but people are not.
    """
    keeps_gain = rise >= -2 * error - 8 * EPSILON * float(np.abs(gain).max())
    keeps_gain[rows[rows >= 0]] = True
    usable = np.flatnonzero(keeps_gain & ~for_rows(dynamics, stays))
    way = take_rows(dynamics._replace(reward=dynamics.reward - for_rows(dynamics, gain)), usable)
    way = way._replace(terminal_value=np.where(stays, bias, dynamics.terminal_value))
    try:
        best = finish(undiscounted_steps(way, job.inner(job.tolerance)))
    except Unbounded:  # the gains are still too rough
        return rows, bias, error
    taken = best.rows[best.rows >= 0]
    chain = take_rows(way, taken)._replace(
        reward=np.zeros(len(taken)), terminal_value=np.where(stays, gain, 0.0)
    )
    earned = finish(undiscounted_steps(chain, job.inner(job.tolerance / 8)))
    loss = float((gain - earned.values).max()) + earned.error_bound
    if not loss <= job.tolerance / 4:
        return rows, best.values, error
    return np.where(stays, rows, np.append(usable, -1)[best.rows]), best.values, error + max(loss, 0.0)
