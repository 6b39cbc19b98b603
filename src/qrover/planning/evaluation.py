"""The exact value of a given policy, the policy that given values imply, and discounted returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrover.api.results.solution import Solution
from qrover.api.solve import dynamics_for, job_for
from qrover.core.arrays import Flags, Floats
from qrover.core.errors import InputError, NotConverged, did_you_mean
from qrover.core.labels import Labels, short_repr
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.mdp.assemble import row_means
from qrover.mdp.dynamics import Dynamics
from qrover.mdp.model import MDP
from qrover.planning.driver import drive, shortfall, steps_for
from qrover.planning.gains import gain_signs
from qrover.planning.given import check_model, from_start, row_chances, signed, state_values
from qrover.planning.graph import distances, find_loops, head_for, nearest, owners, take_rows
from qrover.planning.horizon import values_over_horizon
from qrover.planning.settings import SolveSettings
from qrover.planning.steps import Job, Step
from qrover.planning.sweeps import EPSILON, first_best, for_rows, is_terminal, look_ahead
from qrover.planning.tolerance import default_tolerance, keep_small_apart, largest_value
from qrover.policies.table import TablePolicy

METHODS = {"auto": "auto", "linear": "policy_iteration", "iteration": "value_iteration"}


@dataclass(frozen=True, eq=False)
class PolicyValues:
    """What a policy earns, or costs, from each state, to within `error_bound`.

    At discount 1 a value may be infinite, or NaN where the total has no limit. It is NaN too in states
    that the start never leads to, if the policy has no action there.
    """

    states: Labels
    values: Floats
    mean: float | None  # from the model's start, if it has one
    error_bound: float

    def value(self, state: Any) -> float:
        return float(self.values[self.states.index(state, "state")])

    def __repr__(self) -> str:
        start = "" if self.mean is None else f", {self.mean:.6g} from the start"
        return f"<PolicyValues: {len(self.states):,} states{start}, error bound {self.error_bound:.2g}>"


def evaluate_policy(
    mdp: MDP,
    policy: Any,
    discount: float | None = None,
    *,
    method: str = "auto",
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> PolicyValues:
    """The value of a policy in every state of a model, under any criterion that `solve` has.

    The policy is a `Policy`, a `Solution`, or a mapping or function from a state to an action or to chances
    by action. `method` may be "linear" for a linear solve, or "iteration" for the textbook's sweeps, each of
    which `callback` sees.
    """
    if method not in METHODS:
        raise InputError(f"method cannot be {method!r}. {did_you_mean(method, METHODS)}")
    chosen = SolveSettings.of({"discount": discount, "method": METHODS[method], **settings}, "evaluate")
    job = job_for(check_model(mdp, "evaluate"), chosen)
    if isinstance(policy, Solution) and policy.settings.horizon and chosen.horizon:
        return _evaluate_by_step(mdp, policy, chosen.horizon, job.discount)
    policy = policy.policy if isinstance(policy, Solution) else policy
    chain, unknown = _chain_of(mdp, dynamics_for(mdp, chosen), policy)
    fixed = np.where(unknown, np.nan, 0.0)
    if chosen.criterion == "undiscounted":
        chain, fixed = _without_endless(chain, fixed, job)

    def result(values: Floats, bound: float) -> PolicyValues:
        return _result(mdp, values + fixed, bound)

    def watch(number: int, step: Step) -> None:
        current = result(step.plan().values, step.error_bound) if callback else None
        notify(Progress("evaluating", number, chosen.horizon, {"error_bound": step.error_bound}, current))

    with progress_reporter(callback, progress) as notify:
        limit = chosen.horizon or chosen.max_sweeps
        plan, sweeps = drive(steps_for(chain, job, chosen.horizon, chosen.average), limit, watch)
    if fault := shortfall(plan, job, sweeps, chosen.max_sweeps):
        raise NotConverged(fault, result(plan.values, plan.error_bound))
    return result(plan.values, plan.error_bound)


def policy_values(
    dynamics: Dynamics, chances: Floats, discount: float, values: Floats | None = None
) -> Floats:
    """The values, to be maximised, of taking each row with these chances. For code that has no labels."""
    job, chain = (
        Job(discount, default_tolerance(dynamics), values=values, default=True),
        chain_of(dynamics, chances),
    )
    fixed: Floats = np.zeros(len(chain.terminal_value))
    if discount == 1:
        chain, fixed = _without_endless(chain, fixed, job)
    plan, sweeps = drive(steps_for(chain, job))
    if fault := shortfall(plan, job, sweeps, sweeps + 1):
        raise NotConverged(fault, plan.values + fixed)
    return plan.values + fixed


def chain_of(dynamics: Dynamics, chances: Floats) -> Dynamics:
    """The model with one row for each state: its rows, mixed by their chances."""
    rows = np.flatnonzero(chances)
    taken, weight = take_rows(dynamics, rows), chances[rows]
    live = ~is_terminal(taken)
    if len(rows) == live.sum():
        return taken
    first = taken.state_start[:-1][live]
    return Dynamics(
        np.append(0, live.cumsum()),
        taken.action[first],
        row_means(np.append(first, len(rows)), weight, taken.reward),
        np.add.reduceat(weight * taken.ending, first),
        np.append(taken.row_start[first], taken.row_start[-1]),
        taken.next_state,
        taken.probability * weight.repeat(np.diff(taken.row_start)),
        taken.terminal_value,
    )


def _chain_of(mdp: MDP, dynamics: Dynamics, policy: Any) -> tuple[Dynamics, Flags]:
    """The policy's chain, and the states whose value it leaves open by having no action somewhere ahead."""
    chain = chain_of(dynamics, row_chances(mdp, policy))
    if not (missing := is_terminal(chain) & ~is_terminal(mdp.dynamics)).any():
        return chain, missing
    unknown = distances(chain, missing)[0] >= 0
    if mdp.start is None or mdp.start[unknown].any():
        first = int((missing if mdp.start is None else unknown & (mdp.start > 0)).argmax())
        state = short_repr(mdp.states[nearest(chain, first, missing)])
        raise InputError(f"the policy has no action for state {state}. Give it one.")
    return chain, unknown


def _without_endless(chain: Dynamics, fixed: Floats, job: Job) -> tuple[Dynamics, Floats]:
    """Cut out the states that can reach a loop that pays, and add their endless totals to `fixed`."""
    if (distances(chain)[0] >= 0).all():
        return chain, fixed
    loops = find_loops(chain)
    loop, reward = loops.member[owners(chain)[loops.rows]], chain.reward[loops.rows]
    if not reward.any():
        return chain, fixed
    gaining, losing = np.isin(loops.member, loop[reward > 0]), np.isin(loops.member, loop[reward < 0])
    if (mixed := gaining & losing).any():  # the average tells which side wins
        sign = gain_signs(chain, loops, job)[0]
        gaining &= ~(mixed & (sign < 0))
        losing &= ~(mixed & (sign > 0))
    up, down = (distances(chain, goals)[0] >= 0 for goals in (gaining, losing))
    endless = np.where(up & down, np.nan, np.where(up, np.inf, np.where(down, -np.inf, 0.0)))
    return take_rows(chain, np.flatnonzero(~for_rows(chain, up | down))), fixed + endless


def _evaluate_by_step(mdp: MDP, solution: Solution, horizon: int, discount: float) -> PolicyValues:
    if horizon != solution.settings.horizon:
        raise InputError(f"the solution is for a horizon of {solution.settings.horizon:,}, not {horizon:,}.")
    chains = (_chain_of(mdp, mdp.dynamics, solution.policy_at(step))[0] for step in reversed(range(horizon)))
    return _result(mdp, *values_over_horizon(chains, discount))


def _result(mdp: MDP, values: Floats, bound: float) -> PolicyValues:
    values = signed(mdp, values)
    return PolicyValues(mdp.states, values, from_start(mdp, values), bound)


def greedy_policy(mdp: MDP, values: Any, discount: float) -> TablePolicy:
    """The policy that looks one step ahead to these values. Of equal actions it takes the first.

    At discount 1, where that one would never end, it takes an equal one that does.
    """
    discount = SolveSettings(discount=discount).discount or 0.0
    dynamics, given = (
        check_model(mdp, "greedy_policy").dynamics,
        state_values(mdp, values, "values", finite=False),
    )
    q, margin = look_ahead(dynamics, discount, given), 64 * EPSILON * largest_value(given)
    rows, best = first_best(dynamics, np.fmax(q, -np.inf), margin)
    rows = keep_small_apart(dynamics, q, best, rows, margin)
    if discount == 1:
        tied = np.flatnonzero(q >= for_rows(dynamics, best - max(margin, default_tolerance(dynamics) / 1000)))
        distance, ending = head_for(take_rows(dynamics, tied))
        stuck = (distances(take_rows(dynamics, rows[rows >= 0]))[0] < 0) & (distance > 0)
        rows[stuck] = tied[ending[stuck]]
    layout = mdp.states, mdp.actions, dynamics.state_start, dynamics.action
    return TablePolicy(*layout, q, rows, value=best, cost=mdp.cost)


def discounted_returns(rewards: ArrayLike, discount: float) -> Floats:
    """The return from each step on: its reward, and the discounted return of the next."""
    discount = SolveSettings(discount=discount).discount or 0.0
    try:
        returns = [float(reward) for reward in rewards]  # type: ignore[union-attr, arg-type]
    except (TypeError, ValueError):
        raise InputError(f"rewards must be a sequence of numbers, not {short_repr(rewards)}.") from None
    for step in reversed(range(len(returns) - 1)):
        returns[step] += discount * returns[step + 1]
    return np.array(returns)


def discounted_return(rewards: ArrayLike, discount: float) -> float:
    """r₀ + γ r₁ + γ² r₂ + ..."""
    return float(discounted_returns(rewards, discount)[:1].sum())
