"""`solve`, and the textbook methods by name."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from qrover.api.results.solution import Solution
from qrover.core.arrays import Arrays, Floats, Indices, nest
from qrover.core.errors import InputError, NotConverged
from qrover.core.labels import Label, short_repr
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.mdp.model import MDP
from qrover.planning.bellman import greedy_rows
from qrover.planning.constrained import (
    NOT_RANDOM,
    ColumnGeneration,
    ConstrainedResult,
    Limits,
    checked_limits,
)
from qrover.planning.given import row_chances
from qrover.planning.graph import policy_chain
from qrover.planning.measures import measure_values
from qrover.planning.occupancy import long_run_shares
from qrover.planning.plan import Iterate, Plan, SolverOptions, default_tolerance
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.semi_markov import DiscreteTimeModel, discrete_time_model
from qrover.planning.settings import Method, SolverKeywords, SolveSettings
from qrover.planning.solvers import run_solver, sweeper_for
from qrover.policies.grid import GridPolicy
from qrover.policies.table import TablePolicy

SNAPSHOT_ROWS = 10_000  # a model that can be drawn, with up to so many rows, keeps sweeps for the report
SNAPSHOT_SWEEPS = 60  # it keeps all of the first so many, and then ever fewer

GivenValues = ArrayLike | Mapping[Label, float]  # in the order of the states, or by state


class MethodKeywords(SolverKeywords, total=False):
    """What `solve` takes, apart from `discount` and `method`."""

    constraints: Limits | None
    initial_values: GivenValues | None
    initial_policy: object
    callback: Callback | None
    progress: bool


@dataclass(frozen=True, eq=False)
class Sweep:
    """One sweep of a solver, as a callback finds it in `Progress.current`. It is the callback's to keep."""

    number: int
    values: Floats
    policy: TablePolicy  # greedy, with the sweep's Q-values
    changed_actions: int
    error_bound: float


def solve(
    mdp: MDP,
    discount: float | None = None,
    *,
    constraints: Limits | None = None,
    method: Method = SolveSettings.method,
    initial_values: GivenValues | None = None,
    initial_policy: object = None,
    callback: Callback | None = None,
    progress: bool = False,
    **keywords: Unpack[SolverKeywords],
) -> Solution:
    """Find the optimal policy, and values within `tolerance` of the optimum, or raise.

    Give a `discount` (the discount factor γ) from 0 to 1, a `discount` and a `horizon`, or `average=True`.
    The other keywords are `tolerance`, `max_sweeps`, `evaluation_sweeps` and `device`. Sweeps start from
    `initial_values`, which a horizon pays at its end, and policy iteration from `initial_policy`. `callback`
    sees each sweep.

    `constraints` maps some of the model's measures to their `(lowest, highest)` levels, with None for no
    limit. They hold in expectation from the start, under the same criterion. The policy may then be random.

    Raises `NotConverged`, with the solution so far as `partial`, or `Unbounded`, which is one kind of it.
    """
    settings = SolveSettings.of({"discount": discount, "method": method, **keywords}, "solve")
    check_model(mdp, "solve")
    limits = {} if constraints is None else checked_limits(constraints, list(mdp.measures))
    model = discrete_time_model(mdp, settings)
    options = solver_options(mdp, model, settings)._replace(
        initial_values=None if initial_values is None else read_values(mdp, initial_values, "initial_values"),
        initial_rows=None if initial_policy is None else _initial_rows(mdp, settings, initial_policy),
    )
    if settings.horizon:  # the solution works out later steps from the model
        mdp.stop_sharing()
    with progress_reporter(callback, progress) as notify:
        history = _SweepHistory(mdp, settings, notify, detailed=callback is not None, animate=not limits)
        if limits:
            start = _start_for_constraints(mdp, settings)
            found = ColumnGeneration(
                model, limits, start, options, settings.max_sweeps, history.record
            ).solve()
        else:
            found = _unconstrained(model, options, settings.max_sweeps, history)
    plan, sweeps, failure = found.result
    plan = model.for_original(plan)
    chances = found.random.chances(mdp.dynamics.state_start, plan.rows, 0) if limits else None
    arrays = (
        _criterion_arrays(mdp, plan, options) | history.snapshots(plan) | nest("measures", found.measures)
    )
    solution = Solution(
        policy=table_policy(mdp, plan.q, plan.rows, plan.values, chances),
        error_bound=plan.error_bound,
        settings=settings,
        sweeps=sweeps,
        mean=mdp.start_value(signed(plan.values, mdp.cost)),
        history=history.columns(plan),
        problem=mdp.name,
        drawing=mdp.drawing,
        source=mdp.source,
        arrays=arrays | (nest("random", found.random._asdict()) if limits and settings.horizon else {}),
        measures=measures_from_start(mdp, found.measures),
        constraints=limits,
        shadow_prices={name: signed(price, mdp.cost) for name, price in found.shadow_prices.items()},
        timed=mdp.duration is not None,
        find_time_shares=_time_shares(mdp, model, plan, chances) if settings.average else None,
    )
    if failure:
        raise NotConverged(failure, solution)
    return solution


def _unconstrained(
    model: DiscreteTimeModel, options: SolverOptions, max_sweeps: int, history: "_SweepHistory"
) -> ConstrainedResult:
    result = run_solver(
        model.dynamics,
        options,
        horizon=model.horizon,
        average=model.average,
        max_sweeps=max_sweeps,
        on_sweep=history.record,
    )
    measures = {}
    if model.measures and not result.failure:
        rows = result.plan.rows_by_step(model.dynamics)

        def chances(step: int) -> Floats:
            return NOT_RANDOM.chances(model.dynamics.state_start, rows[step], step)

        measures = measure_values(model, chances if model.horizon else chances(0))
    return ConstrainedResult(result, NOT_RANDOM, measures, shadow_prices={})


def _start_for_constraints(mdp: MDP, settings: SolveSettings) -> Floats:
    if mdp.start is None and not settings.average:
        raise InputError("a constraint holds from the start, and the model has none. Give it start=.")
    return np.full(len(mdp.states), 1 / len(mdp.states)) if mdp.start is None else mdp.start


def _time_shares(
    mdp: MDP, model: DiscreteTimeModel, plan: Plan, chances: Floats | None
) -> Callable[[], Floats]:
    """They take another linear solve, so that waits until they are asked for."""
    dynamics = model.dynamics
    chain = policy_chain(dynamics, plan.rows) if chances is None else induced_chain(dynamics, chances)
    return functools.partial(long_run_shares, chain, mdp.start)


def measures_from_start(mdp: MDP, measures: Arrays) -> dict[str, float | None]:
    """Without a start, a measure has one value only if all states agree on it, as they may on an average."""

    def from_start(values: Floats) -> float | None:
        if mdp.start is None and np.allclose(values, values[0], rtol=1e-8, atol=0):
            return float(values[0])
        return mdp.start_value(values)

    return {name: from_start(values) for name, values in measures.items()}


def value_iteration(mdp: MDP, discount: float | None = None, **keywords: Unpack[MethodKeywords]) -> Solution:
    """`solve` by V(s) ← max over a of R(s, a) + γ E[V(s')], in all states at once, starting from 0."""
    return solve(mdp, discount, method="value_iteration", **keywords)


def q_iteration(mdp: MDP, discount: float | None = None, **keywords: Unpack[MethodKeywords]) -> Solution:
    """`solve` by Q(s, a) ← R(s, a) + γ E[max over a' of Q(s', a')], starting from 0."""
    return solve(mdp, discount, method="q_iteration", **keywords)


def policy_iteration(mdp: MDP, discount: float | None = None, **keywords: Unpack[MethodKeywords]) -> Solution:
    """`solve` by exact evaluation and improvement, from each state's first action until none changes."""
    return solve(mdp, discount, method="policy_iteration", **keywords)


def modified_policy_iteration(
    mdp: MDP, discount: float | None = None, **keywords: Unpack[MethodKeywords]
) -> Solution:
    """`solve` by following each sweep of value iteration with `evaluation_sweeps` of its greedy policy."""
    return solve(mdp, discount, method="modified_policy_iteration", **keywords)


def check_model(mdp: object, caller: str) -> None:
    if not isinstance(mdp, MDP):
        raise InputError(
            f"{caller} needs an MDP, not {short_repr(mdp)}. Build one with MDP.from_table, from_arrays, "
            "from_pairs, from_function or from_env."
        )
    mdp.check_unchanged()


def solver_options(mdp: MDP, model: DiscreteTimeModel, settings: SolveSettings) -> SolverOptions:
    return SolverOptions(
        discount=model.discount,
        tolerance=settings.tolerance or default_tolerance(model.dynamics),
        method=settings.method,
        evaluation_sweeps=settings.evaluation_sweeps if settings.method == "modified_policy_iteration" else 0,
        sweeper=sweeper_for(settings.device),
        state_name=lambda state: short_repr(mdp.states[state]),
        start=None if mdp.start is None else mdp.start > 0,
        relaxable=settings.tolerance is None,
        refine_small_values=settings.tolerance is None,
    )


def read_values(mdp: MDP, values: GivenValues, name: str, finite: bool = True) -> Floats:
    """A user's values, as ones to be maximised. A mapping may leave out the terminal states."""
    try:
        if isinstance(values, Mapping):
            array = np.where(
                mdp.dynamics.is_terminal(), signed(mdp.dynamics.terminal_value, mdp.cost), np.nan
            )
            array[mdp.states.indices(list(values), "state")] = list(values.values())
        else:
            array = np.array(values, float)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, one for each state.") from None
    if array.shape != (len(mdp.states),):
        raise InputError(f"{name} has the shape {array.shape}, but the model has {len(mdp.states):,} states.")
    if (wrong := ~np.isfinite(array) if finite else np.isnan(array)).any():
        raise InputError(f"{name} has no finite value for state {short_repr(mdp.states[wrong.argmax()])}.")
    return signed(array, mdp.cost)


def table_policy(
    mdp: MDP, q: Floats, rows: Indices, values: Floats, chances: Floats | None = None
) -> TablePolicy:
    """With `chances` for the rows, the likeliest ones take the place of `rows`."""
    kind, dynamics = GridPolicy if mdp.states.grid else TablePolicy, mdp.dynamics
    layout = mdp.states, mdp.actions, dynamics.state_start, dynamics.action
    return kind(
        *layout, q, rows if chances is None else None, probability=chances, value=values, cost=mdp.cost
    )


def _policy(mdp: MDP, plan: Plan) -> TablePolicy:
    return table_policy(mdp, plan.q, plan.rows, plan.values)


def _initial_rows(mdp: MDP, settings: SolveSettings, policy: object) -> Indices:
    if settings.method != "policy_iteration" or settings.horizon or settings.average:
        raise InputError('initial_policy needs method="policy_iteration", with a discount and no horizon.')
    return greedy_rows(mdp.dynamics, row_chances(mdp, policy))


def _criterion_arrays(mdp: MDP, plan: Plan, options: SolverOptions) -> Arrays:
    """What a solution keeps for the average or for a horizon."""
    if plan.stage_values is None or plan.stage_choices is None:
        return {} if plan.bias is None else {"bias": plan.bias}
    return {
        "stage_values": plan.stage_values,
        "stage_choices": plan.stage_choices,
        "final_values": np.zeros(len(mdp.states))
        if options.initial_values is None
        else options.initial_values,
        **nest("model", mdp.dynamics._asdict()),  # smaller than the Q-values of every step
    }


class _SweepHistory:
    """Records the figures of each sweep, keeps snapshots of some for the report, and reports progress."""

    def __init__(
        self, mdp: MDP, settings: SolveSettings, notify: Callback, detailed: bool, animate: bool
    ) -> None:
        self._mdp, self._horizon, self._notify, self._detailed = mdp, settings.horizon, notify, detailed
        self._figures: list[tuple[float, float, int]] = []
        self._snapshots: dict[int, Plan] = {}
        animated = mdp.drawing.animated and mdp.dynamics.row_count <= SNAPSHOT_ROWS and not settings.average
        self._next_snapshot = 1 if animate and animated else math.inf

    def record(self, number: int, iterate: Iterate) -> None:
        bound, changed, sweep = iterate.error_bound, iterate.changed_actions, None
        self._figures.append((bound, iterate.change, changed))
        if number >= self._next_snapshot:
            self._snapshots[number] = _with_greedy_rows(iterate.plan())
            self._next_snapshot = number + 1 if number < SNAPSHOT_SWEEPS else number * 1.1
        if self._detailed:
            policy = _policy(self._mdp, self._snapshots.get(number) or _with_greedy_rows(iterate.plan()))
            sweep = Sweep(number, policy.state_values(), policy, changed, bound)
        figures = {"error_bound": bound, "changed_actions": changed}
        self._notify(Progress("solving", number, self._horizon, figures, sweep))

    def columns(self, final: Plan) -> Arrays:
        bound, change, changed = np.array(self._figures).T.copy()
        bound[-1] = final.error_bound
        sweep = np.arange(1, len(bound) + 1)
        return {
            "sweep": sweep,
            "error_bound": bound,
            "change": change,
            "changed_actions": changed.astype(int),
        }

    def snapshots(self, final: Plan) -> Arrays:
        if not self._snapshots:
            return {}
        plans = self._snapshots | {len(self._figures): final}
        arrays = {
            "sweep": np.array(list(plans)),
            "values": np.stack([plan.values for plan in plans.values()]),
            "q": np.stack([plan.q for plan in plans.values()]),
            "rows": np.stack([plan.rows for plan in plans.values()]),
        }
        return nest("film", arrays)


def _with_greedy_rows(plan: Plan) -> Plan:
    return plan if plan.greedy is None else plan._replace(rows=plan.greedy)
