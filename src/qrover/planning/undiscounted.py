"""Discount 1, where a small residual proves nothing.

Each loop that pays nothing is merged into one state, which may stop with 0. In what is left, a policy that
never ends either loses without limit or gains without limit, and the latter is refused.

The proof: let every advantage Q - V be at most r. Pay each step its advantage and a bonus above r, and let
u be values that no sweep of that model raises by as much as the bonus. Then no sweep of the true model
raises V + u, so the optimum lies below it. Any policy whose advantages are near 0 raises V - u at every
step, so it ends, and earns at least that. The bound is the largest u: about the bonus for each step of
the longest near-optimal policy.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.model.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.bracketing import bracket
from qrover.planning.graph import find_loops, head_for, never_ending
from qrover.planning.linear import LinearSolver
from qrover.planning.merging import Merged
from qrover.planning.steps import Job, Plan, Step, Unbounded, finish, step_of
from qrover.planning.sweeps import (
    EPSILON,
    Sweeper,
    first_best,
    for_rows,
    is_terminal,
    look_ahead,
    of_rows,
    shaped,
)

_ADVICE = "Use a discount below 1, a horizon or the long-run average."
ROUNDS = 4


class Proof(NamedTuple):
    rows: Indices
    error_bound: float
    residual: float


def undiscounted_steps(dynamics: Dynamics, job: Job, second_proof: bool = True) -> Iterator[Step]:
    merged = Merged(dynamics, find_loops(dynamics, dynamics.reward == 0))
    distance, rows = head_for(merged.dynamics)
    if distance.min() < 0:
        raise Unbounded(
            f"at discount 1, state {job.name(merged.original(distance.argmin()))} has no finite value: no "
            f"policy ends from there, and the amounts never stop. Is a terminal state missing? {_ADVICE}"
        )

    def fastest(job: Job) -> Iterator[Step]:
        for step in _fastest(merged, job, rows, distance):
            yield step
        if second_proof and step.error_bound > job.tolerance and step.change < math.inf:
            yield from _bracketed(merged, job, step)

    try:
        if job.method == "auto":
            yield from fastest(job)
        else:
            optimum = finish(fastest(job._replace(tolerance=job.tolerance / 8, values=None)))
            yield from _textbook(merged, job, rows, optimum)
    except methods.EndlessGain as gain:
        raise Unbounded(
            f"at discount 1, the value of state {job.name(merged.original(gain.state))} is unbounded: a "
            f"policy can go round a loop for ever, and gain on every round. {_ADVICE}"
        ) from None


def _bracketed(merged: Merged, job: Job, last: Step) -> Iterator[Step]:
    inner = job.inner(job.tolerance / 8)._replace(direct=last.error_bound == math.inf)

    def solve(model: Dynamics) -> Plan:
        return finish(undiscounted_steps(model, inner, second_proof=False))

    found = bracket(merged.dynamics, job.tolerance, solve)
    if found and (bound := found.error_bound) < last.error_bound:
        yield Step(bound, last.change, 0, functools.partial(_lifted, merged, found.values, found.rows, bound))


def _lifted(merged: Merged, values: Floats, rows: Indices, bound: float) -> Plan:
    values = values[merged.state]
    return Plan(values, merged.lift(rows), look_ahead(merged.source, 1.0, values), bound)


def _fastest(merged: Merged, job: Job, rows: Indices, distance: Indices) -> Iterator[Step]:
    """Solve, prove, and while the proof falls short solve again for what the values still lack."""
    model, terminal = merged.dynamics, is_terminal(merged.dynamics)
    values = None if job.values is None else job.values[merged.kept]
    base, noise, target = np.zeros(len(rows)), 0.0, job.tolerance * 1e-5

    def so_far() -> Plan:
        return _lifted(merged, base + sweeper.fetch().after, sweeper.fetch().rows, math.inf)

    for attempt in range(ROUNDS):
        sweeper = job.sweeper(model, 1.0, values, rows)
        guide = base if attempt else -distance.astype(float) if values is None else None
        for _ in methods.fastest(sweeper, target, guide, job.direct):
            yield step_of(sweeper, math.inf, so_far)
        if sweeper.gap == math.inf:
            return
        found, rows = np.where(terminal, model.terminal_value, sweeper.fetch().before), sweeper.fetch().rows
        model, added_noise = shaped(model, 1.0, found)
        base, noise, values = base + found, noise + added_noise, None
        proof = _prove(model, rows, noise, job, base)
        if proof is None and attempt:
            proof = _prove_with_loops(merged, model, base, rows, noise, job)
        if proof is not None:
            bound = proof.error_bound + (attempt + 1) * EPSILON * float(np.abs(base).max())
            yield Step(bound, proof.residual, 0, functools.partial(_lifted, merged, base, proof.rows, bound))
            if bound <= job.tolerance or proof.residual <= noise or (attempt and bound == math.inf):
                return
        target = noise / 2 if proof is None else max(noise / 2, proof.residual * job.tolerance / bound / 100)


def _prove(model: Dynamics, rows: Indices, noise: float, job: Job, guide: Floats) -> Proof | None:
    """The bound for values whose advantages are this model's rewards. None if a loop is too near to free."""
    residual = float(np.abs(first_best(model, model.reward)[1]).max())
    slack = max(residual + noise, 1e-200)
    rows, ending, bonus = first_best(model, model.reward, slack)[0], rows, 8 * slack
    sweeper = job.sweeper(model._replace(reward=model.reward + bonus), 1.0, rows=ending)
    try:
        for _ in methods.fastest(sweeper, 2 * slack, guide, job.direct):
            pass
    except methods.EndlessGain:
        return None
    # Chosen advantages are above -2 slack, so V - u rises by more than bonus - 4 slack - (high + noise).
    if not sweeper.high + sweeper.noise < 3.5 * slack:
        return Proof(ending, math.inf, residual)
    return Proof(rows, float(np.abs(sweeper.fetch().before).max()), residual)


def _prove_with_loops(
    merged: Merged, model: Dynamics, values: Floats, rows: Indices, noise: float, job: Job
) -> Proof | None:
    """The same where the amounts round a loop cancel to within rounding, which is taken as exactly.

    A policy that stays in such a loop has gained, at any time, its first state's value less its last one's.
    If no value there is negative, staying is never better than the best way to end.
    """
    residual = float(np.abs(of_rows(model, model.reward, rows)).max())
    loops = find_loops(model, model.reward >= -16 * (residual + noise))
    if (doubtful := (loops.member >= 0) & (values < -job.tolerance / 4)).any():
        raise Unbounded(
            f"at discount 1, state {job.name(merged.original(doubtful.argmax()))} has no definite value: it "
            f"can go round a loop whose amounts cancel, so the total rises and falls for ever. {_ADVICE}"
        )
    inner = Merged(model, loops, stop=None)
    proof = _prove(inner.dynamics, head_for(inner.dynamics)[1], noise, job, values[inner.kept])
    if proof is None:
        return Proof(rows, math.inf, residual)
    below = -float(values[loops.member >= 0].min(initial=0.0))
    return Proof(inner.lift(proof.rows), proof.error_bound + below, proof.residual)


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
        own = own if on_source else _lifted(merged, values[merged.kept], rows, bound)
        # A greedy policy may loop for ever; the proven one earns these values.
        return (
            own._replace(rows=optimum.rows) if bound <= max(job.tolerance, 2 * optimum.error_bound) else own
        )

    for _ in sweeps:
        values = sweeper.fetch().before if job.method == "policy_iteration" else sweeper.fetch().after
        values = values if on_source else values[merged.state]
        miss = float(np.abs(values - optimum.values).max())
        bound = (miss + optimum.error_bound) * (1 + 2 * EPSILON)
        yield step_of(sweeper, bound, functools.partial(plan, values, bound))
        if (
            job.method != "policy_iteration"
            and miss <= max(job.tolerance / 4, optimum.error_bound / 2) < math.inf
        ):
            return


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
