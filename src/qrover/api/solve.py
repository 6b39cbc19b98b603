"""`solve`, and the textbook methods by name."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrover.api.results.solution import Solution
from qrover.core.arrays import Arrays, Floats, Indices, nest
from qrover.core.errors import InputError, NotConverged
from qrover.core.labels import short_repr
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.mdp.dynamics import Dynamics
from qrover.mdp.model import MDP
from qrover.planning.devices import sweeper_for
from qrover.planning.driver import drive, shortfall, steps_for
from qrover.planning.endless import with_fair_bets
from qrover.planning.given import check_model, from_start, row_chances, signed, state_values
from qrover.planning.settings import SolveSettings
from qrover.planning.steps import Job, Plan, Step
from qrover.planning.tolerance import default_tolerance
from qrover.policies.table import TablePolicy, best_rows

FILMED_ROWS = 10_000  # a model that can be drawn, with up to so many rows, keeps its sweeps for the report
FILMED_SWEEPS = 60  # all of the first so many, and then ever fewer


@dataclass(frozen=True, eq=False)
class Sweep:
    """What a callback finds in `Progress.current`. It is the callback's to keep."""

    number: int
    values: Floats
    policy: TablePolicy  # greedy, with the sweep's Q-values
    changed_actions: int
    error_bound: float


def solve(
    mdp: MDP,
    discount: float | None = None,
    *,
    initial_values: Any = None,
    initial_policy: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Solution:
    """Find the optimal policy, and values within `tolerance` of the optimum, or raise.

    Give a `discount` from 0 to 1, a `discount` and a `horizon`, or `average=True`. The other keywords are
    `method`, `tolerance`, `max_sweeps`, `evaluation_sweeps` and `device`. Sweeps start from `initial_values`,
    which a horizon pays at its end, and policy iteration from `initial_policy`. `callback` sees each sweep.

    Raises `NotConverged`, with the solution so far as `partial`, or `Unbounded`, which is one kind of it.
    """
    chosen = SolveSettings.of({"discount": discount, **settings}, "solve")
    job = _job(check_model(mdp, "solve"), chosen, initial_values, initial_policy)
    if chosen.horizon:  # the solution works out later steps from the model
        mdp.stop_sharing()
    with progress_reporter(callback, progress) as notify:
        diary = _Diary(mdp, chosen, notify, detailed=callback is not None)
        plan, sweeps = drive(
            steps_for(dynamics_for(mdp, chosen), job, chosen.horizon, chosen.average),
            chosen.max_sweeps,
            diary,
        )
    arrays = _arrays(mdp, plan, job) | diary.film(sweeps, plan)
    solution = Solution(
        _policy(mdp, plan),
        plan.error_bound,
        chosen,
        sweeps,
        from_start(mdp, signed(mdp, plan.values)),
        diary.history(plan),
        mdp.name,
        mdp.drawing,
        mdp.source,
        arrays,
    )
    if sweeps < (chosen.horizon or 0):
        raise NotConverged(f"the horizon needs {chosen.horizon:,} sweeps. Raise max_sweeps.", solution)
    if fault := shortfall(plan, job, sweeps, chosen.max_sweeps):
        raise NotConverged(fault, solution)
    return solution


def value_iteration(mdp: MDP, discount: float | None = None, **keywords: Any) -> Solution:
    """`solve` by V(s) ← max over a of R(s, a) + γ E[V(s')], in all states at once, starting from 0."""
    return solve(mdp, discount, method="value_iteration", **keywords)


def q_iteration(mdp: MDP, discount: float | None = None, **keywords: Any) -> Solution:
    """`solve` by Q(s, a) ← R(s, a) + γ E[max over a' of Q(s', a')], starting from 0."""
    return solve(mdp, discount, method="q_iteration", **keywords)


def policy_iteration(mdp: MDP, discount: float | None = None, **keywords: Any) -> Solution:
    """`solve` by exact evaluation and improvement, from each state's first action until none changes."""
    return solve(mdp, discount, method="policy_iteration", **keywords)


def modified_policy_iteration(mdp: MDP, discount: float | None = None, **keywords: Any) -> Solution:
    """`solve` by following each sweep of value iteration with `evaluation_sweeps` of its greedy policy."""
    return solve(mdp, discount, method="modified_policy_iteration", **keywords)


def dynamics_for(mdp: MDP, settings: SolveSettings) -> Dynamics:
    undiscounted = settings.criterion == "undiscounted"
    return with_fair_bets(mdp.dynamics, mdp.outcomes) if undiscounted else mdp.dynamics


def job_for(mdp: MDP, settings: SolveSettings) -> Job:
    return Job(
        1.0 if settings.discount is None else settings.discount,
        settings.tolerance or default_tolerance(mdp.dynamics),
        settings.method,
        settings.evaluation_sweeps if settings.method == "modified_policy_iteration" else 0,
        sweeper=sweeper_for(settings.device),
        name=lambda state: short_repr(mdp.states[state]),
        start=None if mdp.start is None else mdp.start > 0,
        default=settings.tolerance is None,
        relative=settings.tolerance is None,
    )


def _job(mdp: MDP, settings: SolveSettings, initial_values: Any, initial_policy: Any) -> Job:
    values = None if initial_values is None else state_values(mdp, initial_values, "initial_values")
    rows: Indices | None = None
    if initial_policy is not None:
        if settings.method != "policy_iteration" or settings.horizon or settings.average:
            raise InputError(
                'initial_policy needs method="policy_iteration", with a discount and no horizon.'
            )
        rows = best_rows(mdp.dynamics.state_start, row_chances(mdp, initial_policy))
    return job_for(mdp, settings)._replace(values=values, rows=rows)


def _policy(mdp: MDP, plan: Plan) -> TablePolicy:
    layout = mdp.states, mdp.actions, mdp.dynamics.state_start, mdp.dynamics.action
    return TablePolicy(*layout, plan.q, plan.rows, value=plan.values, cost=mdp.cost)


def _as_swept(plan: Plan) -> Plan:
    return plan if plan.greedy is None else plan._replace(rows=plan.greedy)


def _arrays(mdp: MDP, plan: Plan, job: Job) -> Arrays:
    if plan.stage_values is None or plan.stage_choices is None:
        return {} if plan.bias is None else {"bias": plan.bias}
    return {
        "stage_values": plan.stage_values,
        "stage_choices": plan.stage_choices,
        "final_values": np.zeros(len(mdp.states)) if job.values is None else job.values,
        **nest("model", mdp.dynamics._asdict()),  # smaller than the Q-values of every step
    }


class _Diary:
    """Notes each sweep, and tells whoever is watching."""

    def __init__(self, mdp: MDP, settings: SolveSettings, notify: Callback, detailed: bool) -> None:
        self._mdp, self._horizon, self._notify, self._detailed = mdp, settings.horizon, notify, detailed
        self._figures: list[tuple[float, ...]] = []
        self._frames: dict[int, Plan] = {}
        filmed = mdp.drawing.animated and len(mdp.dynamics.reward) <= FILMED_ROWS and not settings.average
        self._next_frame = 1 if filmed else math.inf

    def __call__(self, number: int, step: Step) -> None:
        self._figures.append(step[:3])
        sweep = None
        if number >= self._next_frame:
            self._frames[number] = _as_swept(step.plan())
            self._next_frame = number + 1 if number < FILMED_SWEEPS else number * 1.1
        if self._detailed:
            policy = _policy(self._mdp, self._frames.get(number) or _as_swept(step.plan()))
            sweep = Sweep(number, policy.state_values(), policy, step.changed_actions, step.error_bound)
        figures = {"error_bound": step.error_bound, "changed_actions": step.changed_actions}
        self._notify(Progress("solving", number, self._horizon, figures, sweep))

    def history(self, plan: Plan) -> Arrays:
        bound, change, changed = np.array(self._figures).T.copy()
        bound[-1] = plan.error_bound
        sweep = np.arange(1, len(bound) + 1)
        return {
            "sweep": sweep,
            "error_bound": bound,
            "change": change,
            "changed_actions": changed.astype(int),
        }

    def film(self, sweeps: int, plan: Plan) -> Arrays:
        if not self._frames:
            return {}
        frames = self._frames | {sweeps: plan}
        columns = {
            name: np.stack([getattr(x, name) for x in frames.values()]) for name in ("values", "q", "rows")
        }
        return nest("film", {"sweep": np.array(list(frames)), **columns})
