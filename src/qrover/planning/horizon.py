"""A finite horizon, by backward induction. Nothing is earned after the last step."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.mdp.dynamics import Dynamics
from qrover.planning.steps import Job, Plan, Step, step_of
from qrover.planning.sweeps import Sweeper
from qrover.planning.tolerance import keep_small_apart

MOST_STAGE_ENTRIES = 1_000_000_000  # steps times states; each takes nine bytes or so


def horizon_steps(dynamics: Dynamics, job: Job, horizon: int) -> Iterator[Step]:
    """After k sweeps the plan is exact, but for rounding, for a horizon of k. `job.values` are paid last."""
    sweeper, first = job.sweeper(dynamics, job.discount, job.values), dynamics.state_start[:-1]
    if horizon * sweeper.states > MOST_STAGE_ENTRIES:
        raise InputError(
            f"a horizon of {horizon:,} needs a policy for {horizon * sweeper.states:,} states and steps, "
            f"and the limit is {MOST_STAGE_ENTRIES:,}. Shorten it, or leave it out."
        )
    values = np.empty((horizon, sweeper.states))
    choices = np.empty(values.shape, np.min_scalar_type(np.diff(dynamics.state_start).max()))
    unchosen, rows, bound = np.full(sweeper.states, -1), np.full(sweeper.states, -1), 0.0

    def plan(step: int, bound: float) -> Plan:
        q = sweeper.fetch().q.copy()
        return Plan(values[step].copy(), rows, q, bound, None, values[step:], choices[step:])

    for step in reversed(range(horizon)):
        if step < horizon - 1:
            sweeper.advance()
        sweeper.load(rows=unchosen)  # so that the first of equal actions wins at every step
        margin, previous = sweeper.noise, rows
        sweeper.sweep()
        backup = sweeper.fetch()
        rows = keep_small_apart(dynamics, backup.q, backup.after, backup.rows.copy(), margin)
        values[step], choices[step] = backup.after, np.maximum(rows - first, 0)
        sweeper.changed, bound = int((rows != previous).sum()), job.discount * bound + 2 * sweeper.noise
        yield step_of(sweeper, bound, functools.partial(plan, step, bound))


def values_over_horizon(chains: Iterable[Dynamics], discount: float) -> tuple[Floats, float]:
    """What following one chain at each step earns, given the last first, and the bound on the rounding."""
    values, bound = None, 0.0
    for chain in chains:
        sweeper = Sweeper(chain, discount, values)
        sweeper.sweep()
        values, bound = sweeper.fetch().after, discount * bound + sweeper.noise
    assert values is not None
    return values, bound
