"""Discount 1, where a small residual proves nothing.

Each loop that pays nothing is merged into one state, which may stop with 0, and the states with no finite
value are set aside. In what is left, a policy that never ends loses without limit, or else goes round a loop
whose amounts cancel.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.acyclic import solve_acyclic
from qrover.planning.bracketing import bracket
from qrover.planning.components import Components
from qrover.planning.endless import FinitePart, find_endless, indefinite, paying_loops, refuse_at_start
from qrover.planning.graph import find_loops, head_for, never_ending, take_rows
from qrover.planning.linear import LinearSolver
from qrover.planning.merging import Merged
from qrover.planning.refinement import Proof, Refinement, prove
from qrover.planning.steps import Job, Plan, Step, finish, step_of
from qrover.planning.sweeps import EPSILON, Sweeper, for_rows, is_terminal, look_ahead, of_rows
from qrover.planning.tolerance import accepted, largest_value, too_coarse


class _NoLimit(Exception):
    """Staying in a loop whose amounts cancel may be best in these states."""

    def __init__(self, states: Flags) -> None:
        self.states = states


def undiscounted_steps(dynamics: Dynamics, job: Job, second_proof: bool = True) -> Iterator[Step]:
    components = Components(dynamics)
    if job.method == "auto" and components.acyclic and (found := _in_one_pass(dynamics, components, job)):
        yield Step(found.error_bound, largest_value(found.values), 0, lambda: found)
        return
    merged = Merged(dynamics, find_loops(dynamics, dynamics.reward == 0))
    model = merged.dynamics
    components = components if len(merged.kept) == len(merged.state) else Components(model)
    distance, rows = head_for(model)
    loops = paying_loops(model, components.member, job)
    endless = find_endless(model, loops, distance, rows)

    def fastest(job: Job) -> Iterator[Step]:
        values = None if job.values is None else job.values[merged.kept]
        start = None if job.start is None else np.bincount(merged.state, job.start) > 0
        refinement = _AllowingForLoops(model, job._replace(start=start), components, loops.cancelling)
        for step in refinement.solve(rows, values, -distance.astype(float) if values is None else None):
            yield _through(functools.partial(_lifted, merged), step)
        if second_proof and step.error_bound > job.tolerance and step.change < math.inf:
            yield from _bracketed(merged, job, step)

    if not endless.values.any():
        try:
            if job.method == "auto":
                yield from fastest(job)
            else:
                optimum = finish(fastest(job._replace(tolerance=job.tolerance / 8, values=None)))
                yield from _textbook(merged, job, rows, optimum)
            return
        except _NoLimit as loop:
            endless = indefinite(model, loop.states, rows)
    refuse_at_start(merged, endless, job)
    part = FinitePart(dynamics, endless.values[merged.state], merged.lift(endless.rows))
    job = job if job.rows is None else job._replace(rows=part.restrict(job.rows))
    for step in undiscounted_steps(part.dynamics, job, second_proof):
        yield _through(part.lift, step)


def _in_one_pass(dynamics: Dynamics, components: Components, job: Job) -> Plan | None:
    """None if the general way must explain an endless value, or might prove more."""
    found = solve_acyclic(dynamics, components.finished)
    if found is None or not np.isfinite(found.values if job.start is None else found.values[job.start]).all():
        return None
    good = found.error_bound <= job.tolerance or found.error_bound <= 1e-13 * largest_value(found.values)
    return found if good else None


def _through(lift: Callable[[Plan], Plan], step: Step) -> Step:
    return step._replace(plan=lambda: lift(step.plan()))


def _lifted(merged: Merged, plan: Plan) -> Plan:
    if merged.dynamics is merged.source:
        return plan
    values = plan.values[merged.state]
    return Plan(values, merged.lift(plan.rows), look_ahead(merged.source, 1.0, values), plan.error_bound)


def _bracketed(merged: Merged, job: Job, last: Step) -> Iterator[Step]:
    tolerance = accepted(job, largest_value(last.plan().values))
    inner = job.inner(tolerance / 8)._replace(direct=last.error_bound == math.inf)

    def solve(model: Dynamics) -> Plan:
        return finish(undiscounted_steps(model, inner, second_proof=False))

    found = bracket(merged.dynamics, tolerance, solve) if last.error_bound > tolerance else None
    if found and found.error_bound < last.error_bound:
        found = found._replace(q=look_ahead(merged.dynamics, 1.0, found.values))
        yield Step(found.error_bound, last.change, 0, functools.partial(_lifted, merged, found))


class _AllowingForLoops(Refinement):
    """The same where the amounts round a loop cancel to within their rounding, which is taken as exactly.

    A policy that stays in such a loop has gained, at any time, its first state's value less its last one's.
    If no value there is negative, staying is never better than the best way to end.
    """

    def __init__(self, dynamics: Dynamics, job: Job, components: Components, cancelling: Indices) -> None:
        super().__init__(dynamics, job, components)
        self._cancelling = cancelling >= 0
        if self._cancelling.any():
            chain = take_rows(dynamics, cancelling[self._cancelling])
            member, rows = find_loops(chain)
            amounts = np.bincount(member[member >= 0], np.abs(chain.reward[rows]))
            self.least_target = 64 * EPSILON * float(amounts.max())

    def prove(self, rows: Indices, share: float) -> Proof:
        if not self.least_target:
            return super().prove(rows, share)
        model, values, job = self.remainder, self.values, self.job
        residual = float(np.abs(of_rows(model, model.reward, rows)).max())
        if residual > self.least_target:
            return Proof(rows, math.inf, math.inf)
        even = np.abs(model.reward) <= 4 * self.least_target
        loops = find_loops(model, even & for_rows(model, self._cancelling))
        below = np.where(loops.member >= 0, -values, 0.0)
        if (doubtful := below > max(job.tolerance / 4, 4 * self.least_target)).any():
            raise _NoLimit(doubtful)
        inner, noise = (
            Merged(model._replace(reward=x), loops, stop=None) for x in (model.reward, self.noise)
        )
        ending = head_for(inner.dynamics)[1]
        above = prove(inner.dynamics, noise.dynamics.reward, ending, values[inner.kept], job, share)
        rows = inner.lift(above.rows)
        # The walks inside the loops count towards what the policy earns.
        chain = take_rows(model, taken := rows[rows >= 0])
        earned = prove(chain, self.noise[taken], np.where(rows >= 0, chain.state_start[:-1], -1), values, job)
        return Proof(rows, max(above.error_bound + max(below.max(), 0.0), earned.error_bound), above.steps)


def _textbook(merged: Merged, job: Job, ending: Indices, optimum: Plan) -> Iterator[Step]:
    """The named method, with each sweep's bound measured against the proven optimum."""
    on_source = job.method != "policy_iteration" and not job.evaluation_sweeps
    if on_source:
        sweeper = job.sweeper(merged.source, 1.0, job.values)
        sweeps = _held_down(sweeper, merged, optimum)
    else:
        sweeper = job.sweeper(merged.dynamics, 1.0)
        sweeps = _from_an_ending_policy(sweeper, merged, job, ending)

    def plan(values: Floats, bound: float) -> Plan:
        _, _, q, rows = sweeper.fetch()
        own = Plan(values.copy(), rows.copy(), q.copy(), bound)
        own = own if on_source else _lifted(merged, own._replace(values=values[merged.kept]))
        # A greedy policy may loop for ever; the proven one earns these values.
        return own._replace(rows=optimum.rows, greedy=own.rows) if bound < math.inf else own

    for _ in sweeps:
        values = sweeper.fetch().before if job.method == "policy_iteration" else sweeper.fetch().after
        values = values if on_source else values[merged.state]
        miss = float(np.abs(values - optimum.values).max())
        bound = (miss + optimum.error_bound) * (1 + 2 * EPSILON)
        yield step_of(sweeper, bound, functools.partial(plan, values, bound))
        if job.method != "policy_iteration" and miss <= job.tolerance / 4:
            break
    # The sweeps stall where they are lost in rounding, or in a loop that loses next to nothing.
    if optimum.error_bound < math.inf and (
        bound > job.tolerance or (job.relative and too_coarse(merged.source, job, optimum, miss))
    ):
        yield Step(optimum.error_bound, miss, 0, lambda: optimum)


def _held_down(sweeper: Sweeper, merged: Merged, optimum: Plan) -> Iterator[None]:
    """Value iteration. A loop that costs nothing would keep too high a value for ever, so it gets none."""
    slack = 4 * optimum.error_bound + 64 * EPSILON * float(np.abs(optimum.values).max())
    free = optimum.q >= for_rows(merged.source, optimum.values) - slack
    looping = find_loops(merged.source, free).member >= 0
    ceiling = np.where(looping, optimum.values + optimum.error_bound, np.inf)
    return methods.value_iteration(sweeper, 0.0, ceiling=ceiling if looping.any() else None)


def _from_an_ending_policy(sweeper: Sweeper, merged: Merged, job: Job, ending: Indices) -> Iterator[None]:
    """Both kinds of policy iteration need one to start from: the given policy, mended where it never ends."""
    model = merged.dynamics
    rows = np.where(is_terminal(model), -1, model.state_start[:-1])
    if job.rows is not None and model is merged.source:
        rows = job.rows
    rows = np.where(never_ending(model, rows), ending, rows)
    if job.method == "policy_iteration":
        return methods.policy_iteration(sweeper, rows)
    methods.evaluate(sweeper, LinearSolver(model, 1.0), rows)
    return methods.value_iteration(sweeper, 0.0, job.evaluation_sweeps)
