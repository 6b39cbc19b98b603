"""The best long-run average reward for each step, called the gain, inside each loop (an end component).

All states of a loop have the same best gain. For any relative values, it lies between the least and the
greatest change that a sweep makes there, and the greedy policy earns at least the least.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.graph import Loops, take_rows
from qrover.planning.steps import Job
from qrover.planning.sweeps import EPSILON, best_of, first_best, for_rows, of_rows, shaped
from qrover.planning.tolerance import TOLERANCE

LONGEST_VIEW = 1e14  # steps


class Settled(NamedTuple):
    """The best that each state can do without leaving its loop. Other states have 0 and no row."""

    gain: Floats
    bias: Floats
    rows: Indices
    error: Floats  # a bound for each state


def settle(dynamics: Dynamics, loops: Loops, job: Job) -> Iterator[Settled]:
    """Improve the relative values until the gain of every loop is known to a quarter of the tolerance."""
    inner = dynamics if len(loops.rows) == len(dynamics.reward) else take_rows(dynamics, loops.rows)
    group = np.where(loops.member >= 0, loops.member, np.arange(len(loops.member)))
    own_rows = np.append(loops.rows, -1)
    for settled in _rounds(inner, group, job):
        yield settled._replace(rows=own_rows[settled.rows])
    if (settled.error > _wanted(settled.gain, job)).any() and np.isfinite(settled.error).all():
        finer = _refined(inner, group, settled, job._replace(method="auto"))
        better = finer.error < settled.error
        settled = Settled(*(np.where(better, *pair) for pair in zip(finer, settled, strict=True)))
        yield settled._replace(rows=own_rows[settled.rows])


def gain_signs(dynamics: Dynamics, loops: Loops, job: Job) -> tuple[Floats, Indices]:
    """For each state, 1 if its loop can gain, -1 if it must lose and otherwise 0; and a policy that does so.

    A loop gets 0 if its best gain is lost in the rounding of the amounts that make it up.
    """
    for gain, _, rows, error in settle(dynamics, loops, job.inner(0.0)):  # noqa: B007
        if ((sign := np.sign(gain) * (np.abs(gain) > error)) != 0)[loops.member >= 0].all():
            break
    return sign, rows


def _wanted(gain: Floats, job: Job) -> Floats:
    """A rare reward makes a gain far smaller than the amounts that the tolerance was fitted to."""
    least = EPSILON * job.tolerance if job.relative else job.tolerance
    return np.clip(TOLERANCE * np.abs(gain), least, job.tolerance) / 4


def _rounds(inner: Dynamics, group: Indices, job: Job) -> Iterator[Settled]:
    """Each round solves a discounted model for the correction of the bias, with a longer view than the last.

    Value iteration takes half a sweep's change instead, since a whole one would swing in a periodic chain.
    """
    by_halves = job.method in ("value_iteration", "q_iteration")
    bias, view, least, idle, finest = np.zeros(len(group)), 1e4, math.inf, 0, job.tolerance / 4

    def greatest(by_state: Floats) -> Floats:
        out = np.full(len(group), -np.inf)
        np.maximum.at(out, group, by_state)
        return out[group]

    while idle < (1000 + len(group) if by_halves else 6):
        model, noise = shaped(inner, 1.0, bias)
        rows, change = first_best(model, model.reward, min(finest / 2, least))
        own, own_noise = of_rows(model, model.reward, rows), of_rows(model, noise, rows)
        highest = best_of(model, model.reward + noise)
        low, high = -greatest(own_noise - own), greatest(highest)
        gain, rounding = (low + high) / 2, greatest(np.maximum(own_noise, highest - change))
        error = (high - low) / 2 + 2 * EPSILON * np.maximum(np.abs(low), np.abs(high))
        yield Settled(gain, bias, rows, error)
        wanted = np.maximum(_wanted(gain, job), 3 * rounding)
        if not (rough := error > wanted).any() or not np.isfinite(error).all():
            return
        gap, finest = float(error[rough].max()), float(wanted[rough].min())
        idle, least = 0 if gap < least * (1 if by_halves else 0.9) else idle + 1, min(gap, least)
        if by_halves:
            bias = bias + change / 2
        else:
            model = model._replace(reward=model.reward - for_rows(model, np.where(rough, gain, change)))
            sweeper = job.sweeper(model, 1 - 1 / view, relative=True)
            for _ in methods.fastest(sweeper, max(finest / 16, gap / view / 10)):
                pass
            bias, view = bias + sweeper.fetch().before, min(100 * view, LONGEST_VIEW)
        bias -= bias[group]


def _refined(inner: Dynamics, group: Indices, settled: Settled, job: Job) -> Settled:
    """Bounds that count the rounding in a row only as often as it is taken, which may be never.

    The advantages make a model with the same gains. It is solved with each one rounded up, and the policy
    is then evaluated with each one rounded down.
    """
    model, noise = shaped(inner, 1.0, settled.bias)
    job = job._replace(tolerance=job.tolerance / 2)
    *_, upper = _rounds(model._replace(reward=model.reward + noise), group, job)
    chain = take_rows(model._replace(reward=model.reward - noise), upper.rows[upper.rows >= 0])
    *_, lower = _rounds(chain, group, job)
    low, high = lower.gain - lower.error, upper.gain + upper.error
    error = (high - low) / 2 + 2 * EPSILON * np.maximum(np.abs(low), np.abs(high))
    return Settled((low + high) / 2, settled.bias + upper.bias, upper.rows, error)
