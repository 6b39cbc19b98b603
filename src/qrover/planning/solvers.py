"""The way into planning: choosing the solver for a criterion, and the one loop that runs every solver."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError, NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.average import solve_average
from qrover.planning.bellman import MACHINE_EPSILON, greedy_rows, greedy_values, q_values
from qrover.planning.discounted import backward_induction, solve_discounted
from qrover.planning.graph import cannot_terminate, reaching_policy, take_rows
from qrover.planning.infinite_values import split_off_infinite
from qrover.planning.plan import (
    Iterate,
    Plan,
    SolverOptions,
    default_tolerance,
    largest_finite,
    undo_false_ties,
)
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.settings import MAX_SWEEPS, Device
from qrover.planning.sweeper import Sweeper
from qrover.planning.undiscounted import solve_undiscounted


class SolverResult(NamedTuple):
    plan: Plan
    sweeps: int
    failure: str | None  # why the plan is not good enough, if it is not


def run_solver(
    dynamics: Dynamics,
    options: SolverOptions,
    *,
    horizon: int | None = None,
    average: bool = False,
    max_sweeps: int = MAX_SWEEPS,
    on_sweep: Callable[[int, Iterate], None] | None = None,
) -> SolverResult:
    """Run the solver for a criterion to its end, or for `max_sweeps`."""
    with np.errstate(all="ignore"):  # an overflow shows as an infinite bound
        for sweeps, iterate in enumerate(_solver(dynamics, options, horizon, average), 1):
            if on_sweep:
                on_sweep(sweeps, iterate)
            if sweeps >= max_sweeps:
                break
        found = iterate.plan()
    if horizon and sweeps < horizon:
        return SolverResult(found, sweeps, f"the horizon needs {horizon:,} sweeps. Raise max_sweeps.")
    return SolverResult(found, sweeps, _failure(found, options, sweeps, max_sweeps))


def _solver(
    dynamics: Dynamics, options: SolverOptions, horizon: int | None, average: bool
) -> Iterator[Iterate]:
    if average:
        return solve_average(dynamics, options)
    if horizon:
        return backward_induction(dynamics, options, horizon)
    return (
        solve_undiscounted(dynamics, options)
        if options.discount == 1
        else solve_discounted(dynamics, options)
    )


def _failure(found: Plan, options: SolverOptions, sweeps: int, max_sweeps: int) -> str | None:
    bound, wanted = found.error_bound, options.tolerance
    if bound <= wanted:
        return None
    may_be_infinite = options.discount == 1 and options.start is not None
    if not np.isfinite(found.values[options.start] if may_be_infinite else found.values).all():
        return "the values are too large for 64-bit numbers. Give the rewards or costs in a larger unit."
    reached = f"the error bound is {bound:.2g}" if bound < math.inf else "no error bound is proven"
    if sweeps >= max_sweeps:
        return f"{reached} after {sweeps:,} sweeps, and the tolerance is {wanted:.2g}. Raise max_sweeps."
    largest = largest_finite(found.values)
    if bound <= (wanted := options.accepted_error(largest)):
        return None
    too_slow = "A good policy may take too long to end. Use a discount below 1"
    fix = "Raise the tolerance" if bound < math.inf else too_slow
    return f"{reached}, and rounding keeps it from {wanted:.2g}, with values up to {largest:.3g}. {fix}."


def plan(
    dynamics: Dynamics,
    discount: float,
    *,
    tolerance: float | None = None,
    values: Floats | None = None,
    name: Callable[[int], str] = str,
) -> Plan:
    """The optimal policy of a model that has no labels. `values` from a similar model make it quicker.

    Raises `Unbounded` or `NotConverged` as `solve` does, with a `Plan` as the partial result.
    """
    options = SolverOptions(
        discount,
        tolerance or default_tolerance(dynamics),
        initial_values=values,
        state_name=name,
        relaxable=not tolerance,
    )
    result = run_solver(dynamics, options)
    if result.failure:
        raise NotConverged(result.failure, result.plan)
    return result.plan


def policy_values(
    dynamics: Dynamics,
    chances: Floats,
    discount: float,
    values: Floats | None = None,
    *,
    tolerance: float | None = None,
    horizon: int | None = None,
    average: bool = False,
) -> Floats:
    """V_π for the policy that takes each row with these chances. `values` near to it make it quicker."""
    tolerance = tolerance or default_tolerance(dynamics)
    options = SolverOptions(discount, tolerance, initial_values=values, relaxable=True)
    result = evaluate_chain(induced_chain(dynamics, chances), options, horizon=horizon, average=average)
    if result.failure:
        raise NotConverged(result.failure, result.plan.values)
    return result.plan.values


def evaluate_chain(
    chain: Dynamics, options: SolverOptions, *, horizon: int | None = None, average: bool = False
) -> SolverResult:
    """Solve a model with one row for each state. At discount 1, its values may be infinite."""
    undiscounted = options.discount == 1 and not (horizon or average)
    chain, infinite = split_off_infinite(chain, options) if undiscounted else (chain, 0.0)
    result = run_solver(chain, options, horizon=horizon, average=average)
    return result._replace(plan=result.plan._replace(values=result.plan.values + infinite))


class GreedyStep(NamedTuple):
    q: Floats
    rows: Indices
    values: Floats  # the best Q-value in each state


def improve_policy(dynamics: Dynamics, discount: float, values: Floats) -> GreedyStep:
    """The greedy policy for these values. Of actions that only rounding tells apart, it takes the first.

    At discount 1, where that one would never terminate, it takes an equal one that does.
    """
    q, margin = q_values(dynamics, discount, values), 64 * MACHINE_EPSILON * largest_finite(values)
    ranked = np.fmax(q, -np.inf)  # NaN comes last
    best = greedy_values(dynamics, ranked)
    rows = undo_false_ties(dynamics, ranked, best, greedy_rows(dynamics, ranked, margin), margin)
    if discount == 1:
        tied = np.flatnonzero(q >= dynamics.for_rows(best - max(margin, default_tolerance(dynamics) / 1000)))
        distance, proper_rows = reaching_policy(take_rows(dynamics, tied))
        improper = cannot_terminate(dynamics, rows) & (distance > 0)
        rows[improper] = tied[proper_rows[improper]]
    return GreedyStep(q, rows, best)


def sweeper_for(device: Device) -> type[Sweeper]:
    if device == "cpu":
        return Sweeper
    try:
        from numba import cuda

        usable = cuda.is_available()
    except Exception:  # what a missing driver raises differs from version to version
        usable = False
    if not usable:
        raise InputError(
            'device="cuda" found no usable GPU. It needs an NVIDIA card with its driver, and the cuda extra '
            '(in qrover\'s source folder: pip install ".[cuda]"). Leave the device out to use the CPU.'
        )
    from qrover.planning.gpu import GpuSweeper

    return GpuSweeper
