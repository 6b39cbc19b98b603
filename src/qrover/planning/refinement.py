"""Certifying values where a small residual does not, and solving again for the digits that they lack.

The certificate rests on one fact: values that no backup raises lie above the optimum, and values that a
policy's backup does not lower lie below what it earns (Puterman, theorem 6.2.2; for discount 1, Bertsekas and
Tsitsiklis, 1991). To certify V, make a model that pays each step its advantage Q - V, the rounding error in
that, and a bonus. A step of the policy is paid the size of its advantage, whatever the sign. Find values u
that no sweep of this model raises by as much as the bonus. Then:

1. No backup of the true model raises V + u, so the optimum lies below it.
2. The policy's backup raises V - u in every state, so the policy is proper and earns at least V - u.

The error bound is the largest u. It counts the rounding in a row only as often as a near-optimal policy takes
that row.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.accelerated import adaptive_policy_iteration
from qrover.planning.bellman import (
    MACHINE_EPSILON,
    chosen_values,
    greedy_rows,
    greedy_values,
    q_values,
    residual_mdp,
)
from qrover.planning.graph import StrongComponents, cannot_terminate
from qrover.planning.plan import Iterate, Plan, SolverOptions, needs_more_digits
from qrover.planning.sweeper import Sweeper

MAX_ROUNDS = 4
# The bonus, as a share of the largest rounding error. A large one is quick to certify. A small one sees a
# cycle that loses little beside a huge reward.
BONUS_SHARES = 1.0, 1e-5, 1e-10


class Certificate(NamedTuple):
    rows: Indices
    error_bound: float = math.inf
    expected_steps: float = math.inf  # about the most that a near-optimal policy takes


def certify(
    residual_model: Dynamics,
    rounding: Floats,
    rows: Indices,
    values: Floats,
    options: SolverOptions,
    bonus_share: float = 1.0,
    components: StrongComponents | None = None,
) -> Certificate:
    """The error bound for `values`, given their residual MDP. At discount 1, `rows` must be proper."""
    model = residual_model
    residual = float(np.abs(greedy_values(model, model.reward)).max())
    policy_rounding = float(rounding[rows[rows >= 0]].max(initial=0.0))
    # Of actions that only the residual or rounding tells apart, the first wins, unless all else has failed.
    tie = np.minimum(policy_rounding, 16 * MACHINE_EPSILON * np.abs(values)) * (
        bonus_share > BONUS_SHARES[-1]
    )
    chosen = greedy_rows(model, model.reward, residual + tie)
    if options.discount == 1 and (chosen != rows).any():
        chosen = np.where(cannot_terminate(model, chosen), rows, chosen)
    bonus = max(4 * (residual + bonus_share * policy_rounding), 1e-290)
    reward, taken = model.reward.copy(), chosen[chosen >= 0]
    reward[taken] = np.abs(reward[taken])
    reward += rounding + bonus
    sweeper = options.sweeper(model._replace(reward=reward), options.discount, rows=chosen, use_span=True)
    for _ in adaptive_policy_iteration(sweeper, bonus / 2, values, options.direct, components):
        pass
    bound = float(np.abs(sweeper.extrapolated_values()).max())
    largest_rise = sweeper.residual if sweeper.use_span else sweeper.max_change
    if not largest_rise + sweeper.rounding_at(bound + sweeper.magnitude) < bonus:
        return Certificate(rows)
    steps = bound / bonus if options.discount == 1 else min(bound / bonus, 1 / (1 - options.discount))
    return Certificate(chosen, bound, max(steps, 1.0))


class IterativeRefinement:
    """Solve, add the result to the values, and solve their residual MDP, as for a linear system."""

    least_residual = 0.0  # which no round can get below

    def __init__(
        self, dynamics: Dynamics, options: SolverOptions, components: StrongComponents | None = None
    ) -> None:
        self.dynamics, self.options, self.components = dynamics, options, components
        self.residual_model, self.values = dynamics, np.zeros(dynamics.state_count)
        self.reward_rounding: Floats = np.zeros(dynamics.row_count)  # in the residual model
        self._value_rounding = 0.0

    def improve(self, certified: Iterate) -> Iterator[Iterate]:
        """Go on from an iterate whose bound is proven."""
        plan = certified.plan()
        self._add(plan.values)
        return self._rounds(plan.rows, values=None, heuristic=self.values, target=0.0, certified=certified)

    def solve(self, rows: Indices, values: Floats | None, heuristic: Floats | None) -> Iterator[Iterate]:
        """At discount 1, from a proper policy and either values or a heuristic."""
        return self._rounds(rows, values, heuristic, target=self.options.tolerance * 1e-5, certified=None)

    def certify(self, rows: Indices, bonus_share: float) -> Certificate:
        model, rounding = self.residual_model, self.reward_rounding
        return certify(model, rounding, rows, self.values, self.options, bonus_share, self.components)

    def _rounds(
        self,
        rows: Indices,
        values: Floats | None,
        heuristic: Floats | None,
        target: float,
        certified: Iterate | None,
    ) -> Iterator[Iterate]:
        options, tolerance = self.options, self.options.tolerance
        for _ in range(MAX_ROUNDS):
            first = self.residual_model is self.dynamics
            sweeper = options.sweeper(self.residual_model, options.discount, values, rows, use_span=True)
            uncertified = functools.partial(self._uncertified_plan, self.values, sweeper)
            bound, plan = (certified.error_bound, certified.plan) if certified else (math.inf, uncertified)
            reachable = max(target, self.least_residual)
            for _ in adaptive_policy_iteration(
                sweeper, reachable, heuristic, options.direct, self.components
            ):
                yield Iterate.of_sweep(sweeper, bound, plan)
            if sweeper.residual == math.inf:
                return
            self._add(sweeper.extrapolated_values())
            rows, values, heuristic = sweeper.arrays().rows, None, self.values
            residual, certificate = self._residual(rows), self._best_certificate(rows, first)
            previous_bound, bound = bound, certificate.error_bound + self._value_rounding
            if bound == math.inf:
                if not (first or target or 0 < self.least_residual < residual):  # more digits would not help
                    return
                target = 0.0
                continue
            plan = functools.cache(functools.partial(self._plan, self.values, certificate.rows, bound))
            # Later values are better in the small states, even if the bound on all states is no better.
            if bound <= (tolerance if previous_bound <= tolerance else 2 * previous_bound):
                yield (certified := Iterate(bound, residual, 0, plan))
            error = residual * certificate.expected_steps
            coarse = options.refine_small_values and needs_more_digits(self.dynamics, options, plan(), error)
            only_rounding = error <= tolerance / 100 and not first
            if residual <= self.least_residual or (not coarse and (bound <= tolerance or only_rounding)):
                return
            target = 0.0 if coarse else tolerance / certificate.expected_steps / 1000

    def _residual(self, rows: Indices) -> float:
        """How far the advantages of a policy, and the best ones, are from 0."""
        model = self.residual_model
        return float(
            max(greedy_values(model, model.reward).max(), -chosen_values(model, model.reward, rows).min())
        )

    def _best_certificate(self, rows: Indices, first_round: bool) -> Certificate:
        best, rounding = Certificate(rows), float(self.reward_rounding[rows[rows >= 0]].max(initial=0.0))
        good_enough = max(self.options.tolerance - self._value_rounding, 64 * self._value_rounding)
        for share in BONUS_SHARES[: 1 if first_round else None]:
            certificate = self.certify(rows, share)
            if best.error_bound / 2 < certificate.error_bound < math.inf:
                break
            best = min(best, certificate, key=lambda each: each.error_bound)
            if best.error_bound <= good_enough or share * rounding <= self._residual(rows):
                break
        return best

    def _add(self, correction: Floats) -> None:
        correction = np.where(self.dynamics.is_terminal(), self.residual_model.terminal_value, correction)
        self.residual_model, rounding = residual_mdp(self.residual_model, self.options.discount, correction)
        self.values = self.values + correction
        self.reward_rounding += rounding
        self._value_rounding += MACHINE_EPSILON / 2 * float(np.abs(self.values).max())

    def _uncertified_plan(self, values: Floats, sweeper: Sweeper) -> Plan:
        return self._plan(values + sweeper.arrays().new_values, sweeper.arrays().rows.copy(), math.inf)

    def _plan(self, values: Floats, rows: Indices, bound: float) -> Plan:
        return Plan(values, rows, q_values(self.dynamics, self.options.discount, values), bound)
