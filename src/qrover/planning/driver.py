"""The one loop that runs every solver, and the way in for code that has arrays and no labels."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.average import average_steps
from qrover.planning.discounted import discounted_steps
from qrover.planning.horizon import horizon_steps
from qrover.planning.settings import MAX_SWEEPS
from qrover.planning.steps import Job, Plan, Step
from qrover.planning.tolerance import accepted, default_tolerance, largest_value
from qrover.planning.undiscounted import undiscounted_steps


def plan(
    dynamics: Dynamics,
    discount: float,
    *,
    tolerance: float | None = None,
    values: Floats | None = None,
    name: Callable[[int], str] = str,
) -> Plan:
    """Solve a model, at a discount from 0 to 1. `values` from a similar model make it quicker.

    Raises `Unbounded` or `NotConverged` as `solve` does, with a `Plan` as the partial result.
    """
    job = Job(
        discount, tolerance or default_tolerance(dynamics), values=values, name=name, default=not tolerance
    )
    result, sweeps = drive(steps_for(dynamics, job))
    if fault := shortfall(result, job, sweeps, MAX_SWEEPS):
        raise NotConverged(fault, result)
    return result


def steps_for(
    dynamics: Dynamics, job: Job, horizon: int | None = None, average: bool = False
) -> Iterator[Step]:
    if average:
        return average_steps(dynamics, job)
    if horizon:
        return horizon_steps(dynamics, job, horizon)
    return (undiscounted_steps if job.discount == 1 else discounted_steps)(dynamics, job)


def drive(
    steps: Iterator[Step], max_sweeps: int = MAX_SWEEPS, watch: Callable[[int, Step], None] | None = None
) -> tuple[Plan, int]:
    """Run a solver to its end or to `max_sweeps`. Gives the last plan, and the number of sweeps."""
    with np.errstate(all="ignore"):  # overflow shows as an endless bound
        for count, step in enumerate(steps, 1):
            if watch:
                watch(count, step)
            if count >= max_sweeps:
                break
        return step.plan(), count


def shortfall(result: Plan, job: Job, sweeps: int, max_sweeps: int) -> str | None:
    """Why a plan is not good enough, if it is not."""
    bound, wanted = result.error_bound, job.tolerance
    if bound <= wanted:
        return None
    largest = largest_value(result.values)
    may_be_endless = job.discount == 1 and job.start is not None
    if not np.isfinite(result.values[job.start] if may_be_endless else result.values).all():
        return "the values are too large for 64-bit numbers. Give the rewards or costs in a larger unit."
    reached = f"the error bound is {bound:.2g}" if bound < math.inf else "no error bound is proven"
    if sweeps >= max_sweeps:
        return f"{reached} after {sweeps:,} sweeps, and the tolerance is {wanted:.2g}. Raise max_sweeps."
    if bound <= (wanted := accepted(job, largest)):
        return None
    fix = (
        "Raise the tolerance"
        if bound < math.inf
        else "A good policy may take too long to end. Use a discount below 1"
    )
    return f"{reached}, and rounding keeps it from {wanted:.2g}, with values up to {largest:.3g}. {fix}."
