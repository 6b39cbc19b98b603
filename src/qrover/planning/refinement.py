"""Proving values where a small residual does not, and solving again for the digits that they lack.

The proof: pay each step its advantage Q - V, the rounding in that, and a bonus. Pay a step of the policy the
size of its advantage, whatever the sign. Let u be values that no sweep of that model raises by as much as
the bonus. Then no sweep of the true model raises V + u, so the optimum lies below it. The policy raises V - u
at every step, so at discount 1 it ends, and it earns at least V - u. The bound is the largest u. It counts
the rounding in a row only as often as a near-optimal policy takes that row.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning import methods
from qrover.planning.components import Components
from qrover.planning.graph import never_ending
from qrover.planning.steps import Job, Plan, Step, step_of
from qrover.planning.sweeps import (
    EPSILON,
    Sweeper,
    best_of,
    first_within,
    is_terminal,
    look_ahead,
    of_rows,
    shaped,
)
from qrover.planning.tolerance import too_coarse

ROUNDS = 4
# The bonus as a share of the largest rounding. A large one is quick to prove; a small one sees a loop that
# loses little beside a huge amount.
SHARES = 1.0, 1e-5, 1e-10


class Proof(NamedTuple):
    rows: Indices
    error_bound: float
    steps: float  # about the most that a near-optimal policy takes


class Refinement:
    """Values that are built up round by round, and the model of what they still lack."""

    least_target = 0.0  # a residual that no round can get below

    def __init__(self, dynamics: Dynamics, job: Job, components: Components | None = None) -> None:
        self.dynamics, self.job, self.components = dynamics, job, components
        self.remainder, self.values = dynamics, np.zeros(len(dynamics.terminal_value))
        self.noise: Floats = np.zeros(len(dynamics.reward))  # in the remainder's rewards
        self._rounding = 0.0  # in the values

    def improve(self, step: Step) -> Iterator[Step]:
        """Go on from a step whose bound is proven."""
        found = step.plan()
        self._add(found.values)
        return self._rounds(found.rows, None, self.values, 0.0, step)

    def solve(self, rows: Indices, values: Floats | None, guide: Floats | None) -> Iterator[Step]:
        """At discount 1, from a policy that ends, and either values or a guide as `methods.fastest` takes."""
        return self._rounds(rows, values, guide, self.job.tolerance * 1e-5, None)

    def _rounds(
        self, rows: Indices, values: Floats | None, guide: Floats | None, target: float, proven: Step | None
    ) -> Iterator[Step]:
        job = self.job
        for _ in range(ROUNDS):
            first = self.remainder is self.dynamics
            sweeper = job.sweeper(self.remainder, job.discount, values, rows, relative=True)
            so_far = Step(math.inf, 0.0, 0, functools.partial(self._unproven, self.values, sweeper))
            aim = max(target, self.least_target)
            for _ in methods.fastest(sweeper, aim, guide, job.direct, self.components):
                yield step_of(sweeper, (proven or so_far).error_bound, (proven or so_far).plan)
            if sweeper.gap == math.inf:
                return
            self._add(sweeper.centred())
            rows, values, guide = sweeper.fetch().rows, None, self.values
            residual, proof = self._residual(rows), self._best_proof(rows, first)
            bound, error = proof.error_bound + self._rounding, residual * proof.steps
            if bound == math.inf:
                if not (first or target or 0 < self.least_target < residual):  # more digits would not help
                    return
                target = 0.0
                continue
            plan = functools.cache(functools.partial(self._plan, self.values, proof.rows, bound))
            # Later values are better in the small states, even if the bound on all states is no better.
            before = proven.error_bound if proven else math.inf
            if bound <= (job.tolerance if before <= job.tolerance else 2 * before):
                yield (proven := Step(bound, residual, 0, plan))
            coarse = job.relative and too_coarse(self.dynamics, job, plan(), error)
            only_rounding = error <= job.tolerance / 100 and not first
            if residual <= self.least_target or (not coarse and (bound <= job.tolerance or only_rounding)):
                return
            target = 0.0 if coarse else job.tolerance / proof.steps / 1000

    def _residual(self, rows: Indices) -> float:
        """How far the advantages of a policy, and the best ones, are from 0."""
        model = self.remainder
        own, best = of_rows(model, model.reward, rows), best_of(model, model.reward)
        return float(max(best.max(), -own.min()))

    def prove(self, rows: Indices, share: float) -> Proof:
        return prove(self.remainder, self.noise, rows, self.values, self.job, share, self.components)

    def _best_proof(self, rows: Indices, first: bool) -> Proof:
        best, noise = Proof(rows, math.inf, math.inf), float(self.noise[rows[rows >= 0]].max(initial=0.0))
        for share in SHARES[: 1 if first else None]:
            proof = self.prove(rows, share)
            if best.error_bound / 2 < proof.error_bound < math.inf:
                break
            best = min(best, proof, key=lambda each: each.error_bound)
            good = best.error_bound <= max(self.job.tolerance - self._rounding, 64 * self._rounding)
            if good or share * noise <= self._residual(rows):
                break
        return best

    def _add(self, found: Floats) -> None:
        found = np.where(is_terminal(self.dynamics), self.remainder.terminal_value, found)
        self.remainder, noise = shaped(self.remainder, self.job.discount, found)
        self.values = self.values + found
        self.noise += noise
        self._rounding += EPSILON / 2 * float(np.abs(self.values).max())

    def _unproven(self, values: Floats, sweeper: Sweeper) -> Plan:
        return self._plan(values + sweeper.fetch().after, sweeper.fetch().rows.copy(), math.inf)

    def _plan(self, values: Floats, rows: Indices, bound: float) -> Plan:
        return Plan(values, rows, look_ahead(self.dynamics, self.job.discount, values), bound)


def prove(
    model: Dynamics,
    noise: Floats,
    rows: Indices,
    values: Floats,
    job: Job,
    share: float = 1.0,
    components: Components | None = None,
) -> Proof:
    """The bound for `values`, whose advantages are this model's rewards. At discount 1, `rows` must end."""
    best = best_of(model, model.reward)
    residual, rounding = float(np.abs(best).max()), float(noise[rows[rows >= 0]].max(initial=0.0))
    # Of actions that only the residual or rounding tells apart, the first wins, unless all else has failed.
    margin = residual + np.minimum(rounding, 16 * EPSILON * np.abs(values)) * (share > SHARES[-1])
    chosen = first_within(model, model.reward, best - margin)
    if job.discount == 1 and (chosen != rows).any():
        chosen = np.where(never_ending(model, chosen), rows, chosen)
    bonus, pay, taken = (
        max(4 * (residual + share * rounding), 1e-290),
        model.reward.copy(),
        chosen[chosen >= 0],
    )
    pay[taken] = np.abs(pay[taken])
    pay += noise + bonus
    sweeper = job.sweeper(model._replace(reward=pay), job.discount, rows=chosen, relative=True)
    for _ in methods.fastest(sweeper, bonus / 2, values, job.direct, components):
        pass
    bound = float(np.abs(sweeper.centred()).max())
    if (
        not (sweeper.gap if sweeper.relative else sweeper.high) + sweeper.noise_at(bound + sweeper.size)
        < bonus
    ):
        return Proof(rows, math.inf, math.inf)
    steps = bound / bonus if job.discount == 1 else min(bound / bonus, 1 / (1 - job.discount))
    return Proof(chosen, bound, max(steps, 1.0))
