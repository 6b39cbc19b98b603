"""The exact value of a given policy, the policy that given values imply, and discounted returns."""

import collections
from collections.abc import Iterable
from typing import Literal, SupportsFloat, Unpack

import numpy as np

from qrover.api.results.solution import PolicyValues, Solution
from qrover.api.solve import (
    GivenValues,
    check_model,
    measures_from_start,
    read_values,
    solver_options,
    table_policy,
)
from qrover.core.arrays import Arrays, Flags, Floats
from qrover.core.errors import InputError, NotConverged, did_you_mean
from qrover.core.labels import short_repr
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.mdp.dynamics import Dynamics
from qrover.mdp.model import MDP
from qrover.planning.discounted import evaluate_over_horizon
from qrover.planning.given import row_chances
from qrover.planning.graph import can_reach, nearest_goal
from qrover.planning.infinite_values import split_off_infinite
from qrover.planning.measures import measure_values
from qrover.planning.plan import Iterate
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.semi_markov import DiscreteTimeModel, discrete_time_model
from qrover.planning.settings import SolverKeywords, SolveSettings
from qrover.planning.solvers import improve_policy, run_solver
from qrover.policies.table import TablePolicy
from qrover.rl.returns import returns_to_go

# A policy's chain has one action in each state, so solving it evaluates the policy.
_SOLVER_METHODS = {"auto": "auto", "linear": "policy_iteration", "iteration": "value_iteration"}


def evaluate_policy(
    mdp: MDP,
    policy: object,
    discount: float | None = None,
    *,
    method: Literal["auto", "linear", "iteration"] = "auto",
    callback: Callback | None = None,
    progress: bool = False,
    **keywords: Unpack[SolverKeywords],
) -> PolicyValues:
    """The value of a policy in every state of a model, under any criterion that `solve` has.

    The policy is a `Policy`, a `Solution`, or a mapping or function from a state to an action or to chances
    by action. `method` may be "linear" for a linear solve, or "iteration" for the textbook's iterative policy
    evaluation, each sweep of which `callback` sees.
    """
    if method not in _SOLVER_METHODS:
        raise InputError(f"method cannot be {method!r}. {did_you_mean(method, _SOLVER_METHODS)}")
    settings = SolveSettings.of(
        {"discount": discount, "method": _SOLVER_METHODS[method], **keywords}, "evaluate"
    )
    check_model(mdp, "evaluate")
    model = discrete_time_model(mdp, settings)
    options, horizon = solver_options(mdp, model, settings), settings.horizon
    if isinstance(policy, Solution):
        if policy.settings.horizon and horizon:
            return _evaluate_by_step(mdp, model, policy, horizon)
        policy = policy.policy
    chances = row_chances(mdp, policy)
    chain, unknown = _policy_chain(mdp, model.dynamics, chances)
    not_finite: Floats = np.where(unknown, np.nan, 0.0)
    if settings.criterion == "undiscounted":
        chain, infinite = split_off_infinite(chain, options)
        not_finite += infinite

    def report(number: int, iterate: Iterate) -> None:
        current = _result(mdp, iterate.plan().values + not_finite, iterate.error_bound) if callback else None
        notify(Progress("evaluating", number, horizon, {"error_bound": iterate.error_bound}, current))

    with progress_reporter(callback, progress) as notify:
        limit = max(horizon or 0, settings.max_sweeps)
        plan, _, failure = run_solver(
            chain, options, horizon=horizon, average=settings.average, max_sweeps=limit, on_sweep=report
        )
    measures = {name: np.where(unknown, np.nan, x) for name, x in measure_values(model, chances).items()}
    result = _result(mdp, plan.values + not_finite, model.for_original(plan).error_bound, measures)
    if failure:
        raise NotConverged(failure, result)
    return result


def _policy_chain(mdp: MDP, dynamics: Dynamics, chances: Floats) -> tuple[Dynamics, Flags]:
    """The policy's chain, and the states whose value it leaves open by having no action somewhere ahead."""
    chain = induced_chain(dynamics, chances)
    if not (missing := chain.is_terminal() & ~dynamics.is_terminal()).any():
        return chain, missing
    unknown = can_reach(chain, missing)
    if mdp.start is None or mdp.start[unknown].any():
        first = int((missing if mdp.start is None else unknown & (mdp.start > 0)).argmax())
        state = short_repr(mdp.states[nearest_goal(chain, first, missing)])
        raise InputError(f"the policy has no action for state {state}. Give it one.")
    return chain, unknown


def _evaluate_by_step(mdp: MDP, model: DiscreteTimeModel, solution: Solution, horizon: int) -> PolicyValues:
    solution.check_horizon(horizon)

    def chances(step: int) -> Floats:
        return row_chances(mdp, solution.policy_at(step))

    chains = (_policy_chain(mdp, model.dynamics, chances(step))[0] for step in reversed(range(horizon)))
    (first_step,) = collections.deque(evaluate_over_horizon(chains, model.discount), maxlen=1)
    return _result(mdp, *first_step, measure_values(model, chances))


def _result(mdp: MDP, values: Floats, error_bound: float, measures: Arrays | None = None) -> PolicyValues:
    values, measures = signed(values, mdp.cost), measures or {}
    from_start = measures_from_start(mdp, measures)
    return PolicyValues(mdp.states, values, mdp.start_value(values), error_bound, from_start, measures)


def greedy_policy(mdp: MDP, values: GivenValues, discount: float) -> TablePolicy:
    """The policy that looks one step ahead to these values. Of equal actions it takes the first.

    At discount 1, where that one would never end, it takes an equal one that does.
    """
    settings = SolveSettings(discount=discount)
    check_model(mdp, "greedy_policy")
    model = discrete_time_model(mdp, settings)
    greedy = improve_policy(model.dynamics, model.discount, read_values(mdp, values, "values", finite=False))
    return table_policy(mdp, greedy.q, greedy.rows, greedy.values)


def discounted_returns(rewards: Iterable[SupportsFloat], discount: float) -> Floats:
    """The return from each step on: G_t = r_t + γ G_(t+1)."""
    discount = _checked_discount(discount)
    try:
        given = [float(reward) for reward in rewards]
    except (TypeError, ValueError):
        raise InputError(f"rewards must be a sequence of numbers, not {short_repr(rewards)}.") from None
    return returns_to_go(given, discount)


def discounted_return(rewards: Iterable[SupportsFloat], discount: float) -> float:
    """G = r₀ + γ r₁ + γ² r₂ + ..."""
    return float(discounted_returns(rewards, discount)[:1].sum())


def _checked_discount(discount: float) -> float:
    return SolveSettings(discount=discount).discount or 0.0
