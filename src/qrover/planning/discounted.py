"""Discount below 1.

If a sweep changes every value by between `low` and `high`, all later sweeps together change it by between
`low` and `high` times discount / (1 - discount), and so does following the greedy policy for ever.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from qrover.mdp.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.refinement import Refinement
from qrover.planning.steps import Job, Plan, Step, step_of
from qrover.planning.sweeps import EPSILON, Sweeper, first_best, is_terminal, of_rows
from qrover.planning.tolerance import too_coarse


def discounted_steps(dynamics: Dynamics, job: Job) -> Iterator[Step]:
    for step in _steps(dynamics, job):
        yield step
    bound = step.error_bound
    if job.tolerance < bound < math.inf or (job.relative and too_coarse(dynamics, job, step.plan(), bound)):
        yield from Refinement(dynamics, job).improve(step)


def _steps(dynamics: Dynamics, job: Job) -> Iterator[Step]:
    sweeper = job.sweeper(dynamics, job.discount, job.values, relative=job.method == "auto")
    # Half the tolerance keeps the policy's own value within the tolerance of the optimum too.
    target = job.tolerance / 2 * (1 - job.discount)
    if not job.discount:
        sweeps = methods.value_iteration(sweeper, math.inf)  # one sweep is exact
    elif job.method == "auto":
        sweeps = _fastest(sweeper, target)
    elif job.method == "policy_iteration":
        first = np.where(is_terminal(dynamics), -1, dynamics.state_start[:-1])
        sweeps = methods.policy_iteration(sweeper, first if job.rows is None else job.rows)
    else:
        sweeps = methods.value_iteration(sweeper, target, job.evaluation_sweeps)
    for _ in sweeps:
        shift, bound = _enclose(sweeper)
        if job.method == "policy_iteration" and job.discount:
            bound += sweeper.gap  # it reports the policy's values, from before the sweep
        yield step_of(sweeper, bound, functools.cache(functools.partial(_plan, sweeper, job, shift, bound)))


def _fastest(sweeper: Sweeper, target: float) -> Iterator[None]:
    yield from methods.fastest(sweeper, target)
    if not sweeper.settled(max(target, 100 * sweeper.noise)):  # the linear solves failed, and sweeps cannot
        yield from methods.value_iteration(sweeper, target, evaluation_sweeps=50)


def _enclose(sweeper: Sweeper) -> tuple[float, float]:
    """What to add to the swept values, and how far they then are from the optimum at most."""
    if sweeper.gap == math.inf:
        return 0.0, math.inf
    discount, gap, shift = sweeper.discount, max(sweeper.high, -sweeper.low), 0.0
    if sweeper.relative and gap > sweeper.noise:
        gap, shift = sweeper.gap, (sweeper.low + sweeper.high) / 2 * discount / (1 - discount)
    noise = sweeper.noise_at(sweeper.size + abs(shift))
    return shift, (discount * gap + noise) / (1 - discount) * (1 + 4 * EPSILON)


def _plan(sweeper: Sweeper, job: Job, shift: float, bound: float) -> Plan:
    """Actions that the bound cannot tell apart tie, and the first wins, as far as the tolerance allows."""
    before, after, q, _ = sweeper.fetch()
    spare = max(job.tolerance / 2 - bound, (job.tolerance - bound) / 2, 0.0) * (1 - job.discount)
    rows = first_best(sweeper.dynamics, q, min(2 * bound, spare))[0]
    loss = float((after - of_rows(sweeper.dynamics, q, rows)).max()) if bound < math.inf else 0.0
    values = before if job.method == "policy_iteration" and job.discount else after
    return Plan(values + shift, rows, q + shift, bound + loss / (1 - job.discount))
