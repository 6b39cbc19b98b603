"""Discount 1, the expected total reward, where a small Bellman residual proves nothing.

Each end component that pays nothing is merged into one state, which may stop with 0, and the states with no
finite value are set aside. What is left is a stochastic shortest path problem (Bertsekas and Tsitsiklis,
1991), in which an improper policy loses without limit, unless it stays among rewards that cancel.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.acyclic import solve_acyclic
from qrover.planning.bellman import MACHINE_EPSILON, chosen_values, q_values
from qrover.planning.end_components import EndComponents, Quotient, maximal_end_components
from qrover.planning.graph import (
    StrongComponents,
    cannot_terminate,
    policy_chain,
    reaching_policy,
    stays_in_group,
    take_rows,
)
from qrover.planning.infinite_values import (
    FinitePart,
    indefinite_values,
    nonnegative_gains,
    optimal_infinite_values,
    refuse_infinite_start,
)
from qrover.planning.iteration import (
    clipped_value_iteration,
    modified_policy_iteration,
    policy_iteration,
    value_iteration,
)
from qrover.planning.plan import Iterate, Plan, SolverOptions, final_plan, largest_finite, needs_more_digits
from qrover.planning.policy_evaluation import PolicyEvaluator
from qrover.planning.refinement import Certificate, IterativeRefinement, certify
from qrover.planning.sweeper import Sweeper

# For `_bracket`, as shares of the tolerance: the cost of a step, and how near the values of states must be
# for them to be aggregated.
STEP_COST = 1e-5
AGGREGATION_WIDTHS = 1e-4, 1e-3, 1e-5, 1e-2, 1e-6


class _IndefiniteTotal(Exception):
    """Staying among rewards that cancel may be best in these states."""

    def __init__(self, states: Flags) -> None:
        self.states = states


def solve_undiscounted(
    dynamics: Dynamics, options: SolverOptions, may_bracket: bool = True
) -> Iterator[Iterate]:
    components = StrongComponents(dynamics)
    if (
        options.method == "auto"
        and components.acyclic
        and (plan := _in_one_pass(dynamics, components, options))
    ):
        yield Iterate(plan.error_bound, largest_finite(plan.values), 0, lambda: plan)
        return
    quotient = Quotient(dynamics, maximal_end_components(dynamics, dynamics.reward == 0))
    model = quotient.dynamics
    if model.state_count < dynamics.state_count:
        components = StrongComponents(model)
    distance, proper_rows = reaching_policy(model)
    gains = nonnegative_gains(model, components.representative, options)
    infinite = optimal_infinite_values(model, gains, distance, proper_rows)

    def solve_and_certify(options: SolverOptions) -> Iterator[Iterate]:
        values = None if options.initial_values is None else options.initial_values[quotient.original_state]
        start = None if options.start is None else np.bincount(quotient.merged_state, options.start) > 0
        heuristic = -distance.astype(float) if values is None else None
        refinement = _CancellingRefinement(model, options._replace(start=start), components, gains.cancelling)
        for iterate in refinement.solve(proper_rows, values, heuristic):
            yield _map_plan(functools.partial(_lift, quotient), iterate)
        if may_bracket and iterate.error_bound > options.tolerance and iterate.change < math.inf:
            yield from _bracketed(quotient, options, iterate)

    if not infinite.values.any():
        try:
            if options.method == "auto":
                yield from solve_and_certify(options)
            else:
                finer = options._replace(tolerance=options.tolerance / 8, initial_values=None)
                yield from _textbook(quotient, options, proper_rows, final_plan(solve_and_certify(finer)))
            return
        except _IndefiniteTotal as indefinite:
            infinite = indefinite_values(model, indefinite.states, proper_rows)
    refuse_infinite_start(quotient, infinite, options)
    part = FinitePart(dynamics, infinite.values[quotient.merged_state], quotient.lift(infinite.rows))
    if options.initial_rows is not None:
        options = options._replace(initial_rows=part.restrict(options.initial_rows))
    for iterate in solve_undiscounted(part.dynamics, options, may_bracket):
        yield _map_plan(part.lift, iterate)


def _in_one_pass(dynamics: Dynamics, components: StrongComponents, options: SolverOptions) -> Plan | None:
    """None if the general method must explain an infinite value, or might prove a smaller bound."""
    plan, start = solve_acyclic(dynamics, components.postorder), options.start
    if plan is None or not np.isfinite(plan.values if start is None else plan.values[start]).all():
        return None
    good = plan.error_bound <= options.tolerance or plan.error_bound <= 1e-13 * largest_finite(plan.values)
    return plan if good else None


def _map_plan(lift: Callable[[Plan], Plan], iterate: Iterate) -> Iterate:
    return iterate._replace(plan=lambda: lift(iterate.plan()))


def _lift(quotient: Quotient, plan: Plan) -> Plan:
    """A plan for the quotient, as one for the original model."""
    if quotient.dynamics is quotient.original:
        return plan
    values = plan.values[quotient.merged_state]
    return Plan(values, quotient.lift(plan.rows), q_values(quotient.original, 1.0, values), plan.error_bound)


class _CancellingRefinement(IterativeRefinement):
    """Refinement where the rewards of an end component cancel to within rounding, which counts as exactly.

    Every advantage is 0 in such a component, so the rewards telescope: a policy that stays has earned, at any
    time, its first state's value less its last one's. If no value there is negative, staying is never better
    than the best way to terminate, and the component can be merged before the values are certified.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        options: SolverOptions,
        components: StrongComponents,
        cancelling_rows: Indices,
    ) -> None:
        super().__init__(dynamics, options, components)
        self._cancelling = cancelling_rows >= 0
        if self._cancelling.any():
            chain = policy_chain(dynamics, cancelling_rows)
            component, rows = maximal_end_components(chain)
            absolute_sums = np.bincount(component[component >= 0], np.abs(chain.reward[rows]))
            self.least_residual = 64 * MACHINE_EPSILON * float(absolute_sums.max())

    def certify(self, rows: Indices, bonus_share: float) -> Certificate:
        if not self.least_residual:
            return super().certify(rows, bonus_share)
        model, rounding, values, options = (
            self.residual_model,
            self.reward_rounding,
            self.values,
            self.options,
        )
        if float(np.abs(chosen_values(model, model.reward, rows)).max()) > self.least_residual:
            return Certificate(rows)
        no_advantage = np.abs(model.reward) <= 4 * self.least_residual
        components = maximal_end_components(model, no_advantage & model.for_rows(self._cancelling))
        below_zero = np.where(components.inside, -values, 0.0)
        if (indefinite := below_zero > max(options.tolerance / 4, 4 * self.least_residual)).any():
            raise _IndefiniteTotal(indefinite)
        quotient = Quotient(model, components, stop_reward=None)
        merged, merged_values = quotient.dynamics, values[quotient.original_state]
        merged_rounding = Quotient(
            model._replace(reward=rounding), components, stop_reward=None
        ).dynamics.reward
        upper = certify(
            merged, merged_rounding, reaching_policy(merged)[1], merged_values, options, bonus_share
        )
        # The walks inside the components count towards what the policy earns, so it is certified by itself.
        rows = quotient.lift(upper.rows)
        chain = policy_chain(model, rows)
        lower = certify(chain, rounding[rows[rows >= 0]], chain.first_rows(), values, options)
        bound = max(upper.error_bound + max(below_zero.max(), 0.0), lower.error_bound)
        return Certificate(rows, bound, upper.expected_steps)


def _bracketed(quotient: Quotient, options: SolverOptions, last: Iterate) -> Iterator[Iterate]:
    """The iterate that `_bracket` finds, if it is needed and has a smaller bound than the last."""
    tolerance = options.accepted_error(largest_finite(last.plan().values))
    if not last.error_bound > tolerance:
        return
    inner = options.for_subproblem(tolerance / 8)._replace(direct=last.error_bound == math.inf)
    plan = _bracket(quotient.dynamics, tolerance, inner)
    if plan and plan.error_bound < last.error_bound:
        plan = plan._replace(q=q_values(quotient.dynamics, 1.0, plan.values))
        yield Iterate(plan.error_bound, last.change, 0, functools.partial(_lift, quotient, plan))


def _bracket(model: Dynamics, tolerance: float, options: SolverOptions) -> Plan | None:
    """A second proof, for models in which a near-optimal policy can take ages to terminate.

    On a large frozen lake, one that only keeps clear of the holes loses next to nothing in 10^20 steps, so a
    bound that grows with the steps says nothing. Instead, the optimum is at least the value of the best
    policy under a tiny step cost, and at most that of a model that moves freely between similar states.
    """

    def solve(model: Dynamics) -> Plan:
        return final_plan(solve_undiscounted(model, options, may_bracket=False))

    try:
        rows = solve(model._replace(reward=model.reward - STEP_COST * tolerance)).rows
        lower = solve(policy_chain(model, rows))
    except NotConverged:
        return None
    bound = math.inf
    for width in AGGREGATION_WIDTHS if lower.error_bound <= tolerance else ():
        with contextlib.suppress(NotConverged):
            relaxed = _aggregate(model, level=np.round(lower.values / (width * tolerance)))
            upper = solve(relaxed.dynamics)
            above = float((upper.values[relaxed.merged_state] - lower.values).max()) + upper.error_bound
            bound = min(bound, max(above * (1 + 2 * MACHINE_EPSILON), lower.error_bound))
        if bound <= tolerance / 2:
            break
    return lower._replace(rows=rows, error_bound=bound)


def _aggregate(model: Dynamics, level: Floats) -> Quotient:
    """The model in which the states of a level are one, with all their actions. No value can fall."""
    group, acting = np.arange(len(level)), np.flatnonzero(~model.is_terminal())
    _, first, inverse = np.unique(level[acting], return_index=True, return_inverse=True)
    group[acting] = acting[first[inverse]]
    nonpositive = np.flatnonzero((model.ending == 0) & (model.reward <= 0))
    useless = nonpositive[stays_in_group(take_rows(model, nonpositive), group)]
    return Quotient(model, EndComponents(group, useless), stop_reward=None)


def _textbook(
    quotient: Quotient, options: SolverOptions, proper_rows: Indices, optimum: Plan
) -> Iterator[Iterate]:
    """The named method, with each sweep's bound measured against the certified optimum."""
    by_policies = options.method == "policy_iteration"
    on_quotient = by_policies or options.evaluation_sweeps > 0
    if on_quotient:
        sweeper = options.sweeper(quotient.dynamics, 1.0)
        sweeps = _from_a_proper_policy(sweeper, quotient, options, proper_rows)
    else:
        sweeper = options.sweeper(quotient.original, 1.0, options.initial_values)
        sweeps = _value_iteration_below(sweeper, optimum)

    def plan(values: Floats, bound: float) -> Plan:
        swept = Plan(values.copy(), sweeper.arrays().rows.copy(), sweeper.arrays().q.copy(), bound)
        if on_quotient:
            swept = _lift(quotient, swept._replace(values=values[quotient.original_state]))
        # A greedy policy may be improper, whereas the certified one earns these values.
        return swept._replace(rows=optimum.rows, greedy=swept.rows) if bound < math.inf else swept

    for _ in sweeps:
        values = sweeper.arrays().values if by_policies else sweeper.arrays().new_values
        values = values[quotient.merged_state] if on_quotient else values
        error = float(np.abs(values - optimum.values).max())
        bound = (error + optimum.error_bound) * (1 + 2 * MACHINE_EPSILON)
        yield Iterate.of_sweep(sweeper, bound, functools.partial(plan, values, bound))
        if not by_policies and error <= options.tolerance / 4:
            break
    # The sweeps stall where they are lost in rounding, or in a cycle that loses next to nothing.
    if optimum.error_bound < math.inf and (
        bound > options.tolerance
        or (options.refine_small_values and needs_more_digits(quotient.original, options, optimum, error))
    ):
        yield Iterate(optimum.error_bound, error, 0, lambda: optimum)


def _value_iteration_below(sweeper: Sweeper, optimum: Plan) -> Iterator[None]:
    """Value iteration, clipped to the optimum in the end components that optimal actions form.

    At discount 1 the Bellman equation has other solutions there, above the optimum (Puterman, chapter 7).
    """
    slack = 4 * optimum.error_bound + 64 * MACHINE_EPSILON * float(np.abs(optimum.values).max())
    optimal = optimum.q >= sweeper.dynamics.for_rows(optimum.values) - slack
    if not (clipped := maximal_end_components(sweeper.dynamics, optimal).inside).any():
        return value_iteration(sweeper, target=0.0)
    ceiling = np.where(clipped, optimum.values + optimum.error_bound, np.inf)
    return clipped_value_iteration(sweeper, target=0.0, ceiling=ceiling)


def _from_a_proper_policy(
    sweeper: Sweeper, quotient: Quotient, options: SolverOptions, proper_rows: Indices
) -> Iterator[None]:
    """Both kinds of policy iteration need one: the given policy, mended where it is improper."""
    model, rows = quotient.dynamics, options.initial_rows
    if rows is None or model is not quotient.original:
        rows = model.first_rows()
    rows = np.where(cannot_terminate(model, rows), proper_rows, rows)
    if options.method == "policy_iteration":
        return policy_iteration(sweeper, rows)
    PolicyEvaluator(model, 1.0).evaluate(sweeper, rows)
    return modified_policy_iteration(sweeper, target=0.0, evaluation_sweeps=options.evaluation_sweeps)
