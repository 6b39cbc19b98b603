"""The two criteria for which a sweep bounds its own error: a discount below 1, and a finite horizon."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.mdp.dynamics import Dynamics
from qrover.planning.accelerated import adaptive_policy_iteration
from qrover.planning.bellman import MACHINE_EPSILON, chosen_values, greedy_rows
from qrover.planning.iteration import modified_policy_iteration, policy_iteration, value_iteration
from qrover.planning.plan import Iterate, Plan, SolverOptions, needs_more_digits, undo_false_ties
from qrover.planning.refinement import IterativeRefinement
from qrover.planning.sweeper import Sweeper

MAX_STAGE_ENTRIES = 1_000_000_000  # steps times states; each takes nine bytes or so


def solve_discounted(dynamics: Dynamics, options: SolverOptions) -> Iterator[Iterate]:
    """The chosen method and then, if rounding has kept it from the tolerance, iterative refinement."""
    for iterate in _iterates(dynamics, options):
        yield iterate
    bound = iterate.error_bound
    if options.tolerance < bound < math.inf or (
        options.refine_small_values and needs_more_digits(dynamics, options, iterate.plan(), bound)
    ):
        yield from IterativeRefinement(dynamics, options).improve(iterate)


def _iterates(dynamics: Dynamics, options: SolverOptions) -> Iterator[Iterate]:
    use_span = options.method == "auto"
    sweeper = options.sweeper(dynamics, options.discount, options.initial_values, use_span=use_span)
    for _ in _sweeps(sweeper, options):
        shift, bound = _error_bound(sweeper)
        if _reports_policy_values(options):
            bound += sweeper.residual
        plan = functools.cache(functools.partial(_plan, sweeper, options, shift, bound))
        yield Iterate.of_sweep(sweeper, bound, plan)


def _sweeps(sweeper: Sweeper, options: SolverOptions) -> Iterator[None]:
    # Half the tolerance keeps the policy's own value within the tolerance too (Puterman, theorem 6.3.1).
    target = options.tolerance / 2 * (1 - options.discount)
    if options.discount == 0:
        yield from value_iteration(sweeper, target=math.inf)  # one sweep is exact
    elif options.method == "auto":
        yield from adaptive_policy_iteration(sweeper, target)
        if not sweeper.converged(
            max(target, 100 * sweeper.rounding)
        ):  # linear solves can fail; sweeps cannot
            yield from modified_policy_iteration(sweeper, target, evaluation_sweeps=50)
    elif options.method == "policy_iteration":
        given = options.initial_rows
        yield from policy_iteration(sweeper, sweeper.dynamics.first_rows() if given is None else given)
    elif options.method == "modified_policy_iteration":
        yield from modified_policy_iteration(sweeper, target, options.evaluation_sweeps)
    else:
        yield from value_iteration(sweeper, target)


def _reports_policy_values(options: SolverOptions) -> bool:
    """Policy iteration reports the values of its policy, which are those from before the sweep."""
    return options.method == "policy_iteration" and options.discount > 0


def _error_bound(sweeper: Sweeper) -> tuple[float, float]:
    """What to add to T V, and how far it then is from the optimum at most.

    With c = γ / (1 - γ), both the optimum and the value of the greedy policy lie between
    T V + c min(T V - V) and T V + c max(T V - V) (MacQueen, 1966; Puterman, section 6.6).
    """
    if sweeper.residual == math.inf:
        return 0.0, math.inf
    discount, residual, shift = sweeper.discount, sweeper.largest_change, 0.0
    if sweeper.use_span and residual > sweeper.rounding:
        residual = sweeper.residual
        shift = (sweeper.min_change + sweeper.max_change) / 2 * discount / (1 - discount)
    rounding = sweeper.rounding_at(sweeper.magnitude + abs(shift))
    return shift, (discount * residual + rounding) / (1 - discount) * (1 + 4 * MACHINE_EPSILON)


def _plan(sweeper: Sweeper, options: SolverOptions, shift: float, bound: float) -> Plan:
    """Actions that the bound cannot tell apart tie, and the first wins, as far as the tolerance allows."""
    (values, new_values, q, _), tolerance = sweeper.arrays(), options.tolerance
    spare = max(tolerance / 2 - bound, (tolerance - bound) / 2, 0.0) * (1 - options.discount)
    rows = greedy_rows(sweeper.dynamics, q, margin=min(2 * bound, spare))
    loss = float((new_values - chosen_values(sweeper.dynamics, q, rows)).max()) if bound < math.inf else 0.0
    reported = values if _reports_policy_values(options) else new_values
    return Plan(reported + shift, rows, q + shift, bound + loss / (1 - options.discount))


def backward_induction(dynamics: Dynamics, options: SolverOptions, horizon: int) -> Iterator[Iterate]:
    """V_t = T V_(t+1), from the last step to the first (Puterman, section 4.5).

    The initial values are paid after the last step. After k sweeps the plan is exact, but for rounding, for
    a horizon of k.
    """
    states = dynamics.state_count
    if horizon * states > MAX_STAGE_ENTRIES:
        raise InputError(
            f"a horizon of {horizon:,} needs a policy for {horizon * states:,} states and steps, "
            f"and the limit is {MAX_STAGE_ENTRIES:,}. Shorten it, or leave it out."
        )
    sweeper = options.sweeper(dynamics, options.discount, options.initial_values)
    values = np.empty((horizon, states))
    choices = np.empty(values.shape, np.min_scalar_type(dynamics.action_counts().max()))
    no_rows, rows, bound = np.full(states, -1), np.full(states, -1), 0.0

    def plan(step: int, bound: float) -> Plan:
        q = sweeper.arrays().q.copy()
        return Plan(
            values[step].copy(), rows, q, bound, stage_values=values[step:], stage_choices=choices[step:]
        )

    for step in reversed(range(horizon)):
        if step < horizon - 1:
            sweeper.advance()
        sweeper.load(rows=no_rows)  # so that the first of equal actions wins at every step
        margin, previous_rows = sweeper.rounding, rows
        sweeper.sweep()
        swept = sweeper.arrays()
        rows = undo_false_ties(dynamics, swept.q, swept.new_values, swept.rows.copy(), margin)
        values[step], choices[step] = swept.new_values, np.maximum(rows - dynamics.state_start[:-1], 0)
        bound, changed = options.discount * bound + 2 * sweeper.rounding, int((rows != previous_rows).sum())
        yield Iterate(bound, sweeper.largest_change, changed, functools.partial(plan, step, bound))


def evaluate_over_horizon(
    chains: Iterable[Dynamics], discount: float, values: Floats | None = None
) -> Iterator[tuple[Floats, float]]:
    """What following one chain at each step earns from that step on, and the bound on the rounding.

    The last step comes first, and `values` are paid after it.
    """
    bound = 0.0
    for chain in chains:
        sweeper = Sweeper(chain, discount, values)
        sweeper.sweep()
        values, bound = sweeper.arrays().new_values, discount * bound + sweeper.rounding
        yield values, bound
