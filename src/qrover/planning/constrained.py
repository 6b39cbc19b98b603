"""The best policy among those that keep some measures within limits (Altman, 1999).

The problem is a linear program in the occupancy measure, whose corners are the deterministic policies. It is
solved by column generation (Dantzig and Wolfe, 1960). A small master program finds the best mixture of the
policies so far, and a price for each limit. The ordinary solver then finds the best policy at those prices,
which either improves the mixture or proves, by weak duality, that nothing can.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Floats, Indices
from qrover.core.errors import InputError, NotConverged, did_you_mean
from qrover.core.labels import short_repr
from qrover.core.settings import finite_number
from qrover.planning import occupancy
from qrover.planning.bellman import greedy_rows, q_values, residual_mdp
from qrover.planning.discounted import evaluate_over_horizon
from qrover.planning.graph import policy_chain
from qrover.planning.measures import measure_values
from qrover.planning.plan import Iterate, Plan, SolverOptions, Unbounded, default_tolerance, largest_finite
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.semi_markov import DiscreteTimeModel
from qrover.planning.solvers import SolverResult, evaluate_chain, run_solver

MAX_COLUMNS = 2_000
MASTER_SCALE = 1e4  # of the master's coefficients, as HiGHS takes those below 1e-9 for 0
SLACK = 1e-9  # of a measure's size: by how much rounding may make a policy miss a limit
LINKING_SHARES = 0.9, 0.5, 0.1, 0.01
NEGLIGIBLE = 1e-30  # the weight of a visit to a transient state, beside a long-run share
INFINITE_TOTAL = (
    "at discount 1, a policy that never ends can have an infinite total of a constrained measure. Give a "
    "discount just below 1 or a horizon, or ask for the average."
)

Limits = Mapping[str, tuple[float | None, float | None]]  # the lowest and the highest, by measure


class Constraint(NamedTuple):
    """sign × measure ≤ level."""

    measure: str
    sign: float
    level: float

    def __str__(self) -> str:
        return f"{self.measure} {'at most' if self.sign > 0 else 'at least'} {self.sign * self.level:z,.10g}"


class RandomChoices(NamedTuple):
    """The rows of the states in which a policy draws at random. Without a horizon, every step is 0."""

    step: Indices
    row: Indices
    chance: Floats

    def chances(self, state_start: Indices, rows: Indices, step: int) -> Floats:
        """The chance of every row, for a policy that takes `rows` in all other states."""
        chances, now = np.zeros(state_start[-1]), self.step == step
        chances[rows[rows >= 0]] = 1.0
        chances[rows[state_start.searchsorted(self.row[now], "right") - 1]] = 0.0
        chances[self.row[now]] = self.chance[now]
        return chances


NOT_RANDOM = RandomChoices(np.empty(0, int), np.empty(0, int), np.empty(0))


class ConstrainedResult(NamedTuple):
    result: SolverResult  # its rows are the likeliest ones
    random: RandomChoices
    measures: Arrays  # from each state
    shadow_prices: dict[str, float]  # what the optimum gains for each unit by which a binding limit rises


class _Column(NamedTuple):
    """A deterministic policy. Its arrays have a row for each step of a horizon, and otherwise one."""

    rows: Indices
    visits: Floats  # the occupancy of each state
    totals: Floats  # from the start: the objective, and then sign × measure for each constraint


class _Mixture(NamedTuple):
    weights: Floats  # of the columns
    value: float
    prices: Floats  # of the constraints, 0 or more


def checked_limits(given: object, measures: Sequence[str]) -> dict[str, tuple[float | None, float | None]]:
    form = 'as in constraints={"fuel": (None, 3.5)} (--constraints fuel=:3.5)'
    if not isinstance(given, Mapping):
        raise InputError(f"constraints maps a measure to its lowest and highest level, {form}.")
    limits = {}
    for name, pair in given.items():
        if name not in measures:
            none = "Name its column in measures=, or have the function return it."
            hint = did_you_mean(name, measures) if measures else none
            raise InputError(f"the model has no measure {short_repr(name)}. {hint}")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"the constraint on {name} must be a pair, with None for no limit, {form}.")
        low, high = (
            None if x is None or x == infinite else finite_number(x, f"a limit on {name}")
            for x, infinite in zip(pair, (-math.inf, math.inf), strict=True)
        )
        if low is not None and high is not None and low > high:
            raise InputError(f"the lowest {name}, {low:g}, is above the highest, {high:g}. Swap them.")
        limits[name] = low, high
    return limits


class ColumnGeneration:
    def __init__(
        self,
        model: DiscreteTimeModel,
        limits: Limits,
        start: Floats,
        options: SolverOptions,
        max_sweeps: int,
        on_sweep: Callable[[int, Iterate], None],
    ) -> None:
        self.model, self.start, self.options = model, start, options
        self.max_sweeps, self.on_sweep, self.sweeps = max_sweeps, on_sweep, 0
        self.names = list(limits)
        self.constraints = [
            Constraint(name, sign, sign * level)
            for name, pair in limits.items()
            for sign, level in zip((-1.0, 1.0), pair, strict=True)
            if level is not None
        ]
        self.levels = np.array([each.level for each in self.constraints])
        self.amounts = np.array(
            [model.dynamics.reward, *(each.sign * model.measures[each.measure] for each in self.constraints)]
        )
        self.columns: list[_Column] = []
        self._values: Floats | None = None  # of the last priced model, from which the next solve starts

    def solve(self) -> ConstrainedResult:
        objective = np.eye(len(self.amounts))[0]
        self._add_best_policy(objective, self.options.tolerance / 8)
        for count in range(len(self.constraints)):
            self._meet(count)
        mixture, ceiling = self._maximise(objective, len(self.constraints), self.options.tolerance)
        rows, random = self._as_policy(*self._simplified(mixture, objective))
        found = self._verified(rows, random, mixture.prices, ceiling)
        for share in LINKING_SHARES if found.result.failure and self.model.average else ():
            if linked := self._linked(share, objective):
                return self._verified(*linked, mixture.prices, ceiling)
        return found

    def _linked(self, share: float, aim: Floats) -> tuple[Indices, RandomChoices] | None:
        """A mixture whose loops may never meet, with a `share` of the policy that draws from all best rows.

        At the final prices that policy is as good as any, and it joins all the loops that can be joined.
        """
        dynamics, plan = self.model.dynamics, self._last_plan
        state = dynamics.row_states()
        best = plan.q >= plan.values[state] - self.options.tolerance / 4
        chances = best / np.maximum(np.bincount(state, best), 1)[state]
        flow = (
            share * chances * occupancy.long_run_shares(induced_chain(dynamics, chances), self.start)[state]
        )
        columns = [x._replace(totals=(1 - share) * x.totals + self.amounts @ flow) for x in self.columns]
        if (mixture := self._master(columns, aim, len(self.constraints))) is None:
            return None
        for weight, (rows, visits, _) in zip(mixture.weights, self.columns, strict=True):
            flow[rows[rows >= 0]] += (1 - share) * weight * visits[rows >= 0]
        flow = np.where(np.bincount(state, flow)[state] > 0, flow, chances)
        mixed = np.flatnonzero((flow > 0) & (np.bincount(state, flow > 0)[state] > 1))
        random = RandomChoices(0 * mixed, mixed, (flow / np.bincount(state, flow)[state])[mixed])
        return greedy_rows(dynamics, flow)[None], random

    def _meet(self, count: int) -> None:
        """Find a mixture that meets one more constraint as well as the first `count`, or refuse."""
        constraint, aim = self.constraints[count], -np.eye(len(self.amounts))[count + 1]
        tolerance = default_tolerance(self.model.with_reward(self.amounts[count + 1])) / 100
        best = -self._maximise(aim, count, tolerance, enough=-constraint.level)[0].value
        if best > constraint.level + self._slack(count):
            others = " and ".join(str(x) for x in self.constraints[:count] if x.measure != constraint.measure)
            raise InputError(
                f"no policy has {constraint}. {f'With {others}, the' if others else 'The'} "
                f"{'lowest' if constraint.sign > 0 else 'highest'} possible is "
                f"{constraint.sign * best:z,.7g}. Loosen the constraint."
            )
        self.levels[count] = max(constraint.level, best)

    def _slack(self, index: int) -> float:
        return SLACK * max(abs(column.totals[index + 1]) for column in self.columns)

    def _maximise(
        self, aim: Floats, count: int, tolerance: float, enough: float = math.inf
    ) -> tuple[_Mixture, float]:
        """The best mixture for `aim` × totals under the first `count` constraints, and a bound on all others.

        It goes on past the tolerance, since the policies then differ in fewer states.
        """
        ceiling = math.inf
        while True:
            mixture = self._master(self.columns, aim, count)
            assert mixture is not None
            if mixture.value >= enough or len(self.columns) >= MAX_COLUMNS:
                return mixture, ceiling
            weights = aim.copy()
            weights[1 : count + 1] -= mixture.prices
            is_new, priced, best = self._add_best_policy(weights, tolerance / 8)
            paid = float(mixture.prices @ self.levels[:count])
            ceiling = min(ceiling, best + paid)
            if not is_new or priced + paid - mixture.value <= max(tolerance / 1e4, 1e-13 * abs(priced)):
                return mixture._replace(weights=np.append(mixture.weights, [0.0] * is_new)), ceiling

    def _master(self, columns: Sequence[_Column], aim: Floats, count: int) -> _Mixture | None:
        """The best mixture of these columns, or None if none meets the first `count` constraints."""
        from scipy.optimize import linprog

        totals = np.array([column.totals for column in columns])
        values, excess = totals @ aim, (totals[:, 1 : count + 1] - self.levels[:count]).T
        value_unit = (np.ptp(values) or 1.0) / MASTER_SCALE
        sizes = np.maximum(np.abs(excess).max(axis=1, initial=0.0), 1e-6 * np.abs(self.levels[:count]))
        units = np.where(sizes > 0, sizes, 1.0) / MASTER_SCALE
        found = linprog(
            (values.max() - values) / value_unit,
            A_ub=excess / units[:, None],
            b_ub=np.zeros(count),
            A_eq=np.ones((1, len(values))),
            b_eq=[1.0],
            method="highs-ds",
            options={"primal_feasibility_tolerance": 1e-8, "dual_feasibility_tolerance": 1e-9},
        )
        if not found.success:
            return None
        weights = np.where(found.x > 1e-13, found.x, 0.0)
        weights /= weights.sum()
        prices = np.maximum(-found.ineqlin.marginals, 0.0) * value_unit / units
        return _Mixture(weights, float(weights @ values), prices)

    def _add_best_policy(self, weights: Floats, tolerance: float) -> tuple[bool, float, float]:
        """Solve for the reward `weights` × amounts.

        Gives whether the policy is new, what it earns of that reward, and the most that any policy does.
        """
        model, options = self.model, self.options
        # At discount 1, a trace of the objective keeps a policy from waiting for ever to save a measure.
        trace = tolerance * 1e-6 * (model.discount == 1 and not (model.average or model.horizon))
        share = weights[0] or trace / (largest_finite(model.dynamics.reward) or 1.0)
        dynamics = model.dynamics._replace(
            reward=share * self.amounts[0] + weights[1:] @ self.amounts[1:],
            terminal_value=share * model.dynamics.terminal_value,
        )
        final = None if options.initial_values is None else share * options.initial_values
        options = options._replace(
            tolerance=tolerance,
            initial_values=final if model.horizon else self._values,
            refine_small_values=False,
            relaxable=True,
        )
        try:
            plan, sweeps, failure = run_solver(
                dynamics,
                options,
                horizon=model.horizon,
                average=model.average,
                max_sweeps=self.max_sweeps,
                on_sweep=lambda number, iterate: self.on_sweep(self.sweeps + number, iterate),
            )
        except Unbounded:
            if not self.columns:  # the model itself is, whatever the constraints
                raise
            raise InputError(INFINITE_TOTAL) from None
        if failure:
            raise NotConverged(failure)
        self.sweeps += sweeps
        self._last_plan = plan
        self._values = plan.values if model.discount < 1 else None
        rows = plan.rows_by_step(dynamics)
        known = [column for column in self.columns if np.array_equal(column.rows, rows)]
        if not known:
            self.columns.append(self._column(rows))
        priced = float(weights @ (known or self.columns)[-1].totals)
        return not known, priced, self._from_start(plan.values) + plan.error_bound

    def _from_start(self, values: Floats) -> float:
        return float(self.start[self.start > 0] @ values[self.start > 0])

    def _column(self, rows: Indices) -> _Column:
        model, dynamics, after_horizon = self.model, self.model.dynamics, 0.0
        chain = policy_chain(dynamics, rows[0])
        visits: Floats
        if model.horizon:
            visits, ahead = np.empty(rows.shape), self.start
            for step, own in enumerate(rows):
                matrix = occupancy.transition_matrix(policy_chain(dynamics, own))
                visits[step], ahead = ahead, model.discount * (ahead @ matrix)
            final = self.options.initial_values
            after_horizon = 0.0 if final is None else float(ahead @ final)
        elif model.discount < 1:
            guess = self.columns[-1].visits[0] if self.columns else None
            visits = occupancy.discounted_visits(chain, model.discount, self.start, guess)[None]
        else:
            classes = occupancy.ClosedClasses.of(chain)
            visits = occupancy.visits_before_absorption(chain, classes, self.start)[None]
            if model.average:
                visits = occupancy.long_run_shares(chain, self.start) + NEGLIGIBLE * visits
            else:
                self._refuse_infinite_measure(rows[0], classes, visits[0])
        acting = rows >= 0
        totals = np.einsum("ij,j", self.amounts[:, rows[acting]], visits[acting])
        if not model.average:
            totals[0] += after_horizon + visits.sum(axis=0) @ dynamics.terminal_value
        return _Column(rows, visits, totals)

    def _refuse_infinite_measure(
        self, rows: Indices, classes: occupancy.ClosedClasses, visits: Floats
    ) -> None:
        entered = np.isin(classes.component, classes.component[classes.recurrent & (visits > 0)])
        if self.amounts[:, rows[entered & (rows >= 0)]].any():
            raise InputError(INFINITE_TOTAL)

    def _simplified(self, mixture: _Mixture, aim: Floats) -> tuple[list[_Column], Floats]:
        """As good a mixture whose policies differ in few states. One for each binding constraint is enough.

        The policies are made to agree in all but their most visited states, and then in ever fewer.
        """
        used = np.flatnonzero(mixture.weights)
        columns, weights = [self.columns[i] for i in used], mixture.weights[used]
        base = columns[int(weights.argmax())].rows
        disagreement = sum(w * x.visits * (x.rows != base) for w, x in zip(weights, columns, strict=True))
        order, kept = np.argsort(-np.ravel(disagreement)), len(columns) - 1
        while 0 < kept < np.count_nonzero(disagreement):
            free = np.zeros(base.shape, bool)
            free.flat[order[:kept]] = True
            simpler = [self._column(np.where(free, x.rows, base)) for x in columns]
            found = self._master(simpler, aim, len(self.constraints))
            if found and found.value >= mixture.value - self.options.tolerance / 8:
                return simpler, found.weights
            kept *= 4
        return columns, weights

    def _as_policy(self, columns: list[_Column], weights: Floats) -> tuple[Indices, RandomChoices]:
        """The one policy with the mixture's occupancy: it takes each row as often as the mixture does."""
        rows = np.array([column.rows for column in columns])
        visits = np.array([w * column.visits for w, column in zip(weights, columns, strict=True)])
        visits[weights.argmax(), visits.sum(axis=0) == 0] = 1.0
        likeliest = np.take_along_axis(rows, visits.argmax(axis=0)[None], 0)[0]
        mixed = ((rows != likeliest) & (visits > 1e-12 * visits.max(axis=0))).any(axis=0)
        column, step, state = np.nonzero(mixed & (visits > 0))
        chance = visits[column, step, state] / visits.sum(axis=0)[step, state]
        pairs, same = np.unique(np.stack([step, rows[column, step, state]]), axis=1, return_inverse=True)
        random = RandomChoices(pairs[0], pairs[1], np.bincount(same.ravel(), chance).astype(float))
        return likeliest, random

    def _verified(
        self, rows: Indices, random: RandomChoices, prices: Floats, ceiling: float
    ) -> ConstrainedResult:
        """Evaluate the policy afresh. Its bound trusts only that, and the solves that gave the `ceiling`."""
        model = self.model

        def chances(step: int) -> Floats:
            return random.chances(model.dynamics.state_start, rows[step], step)

        plan = self._evaluate(chances, rows)
        measures = measure_values(model, chances if model.horizon else chances(0))
        totals = np.array([each.sign * self._from_start(measures[each.measure]) for each in self.constraints])
        excess, value = np.maximum(totals - self.levels, 0.0), self._from_start(plan.values)
        bound = plan.error_bound + max(ceiling - value, float(prices @ excess))
        missed = [str(x) for i, x in enumerate(self.constraints) if excess[i] > 100 * self._slack(i) + 1e-9]
        failure = None
        if missed or not bound <= self.options.accepted_error(largest_finite(plan.values)):
            fault = f"misses {missed[0]}" if missed else f"is proven only within {bound:.2g} of the best"
            failure = f"the policy that was found {fault}. " + (
                "The best mixture needs loops that never meet, so no one policy follows it. Use a discount "
                "just below 1."
                if model.discount == 1 and not model.horizon
                else "Raise the tolerance."
            )
        shadow_prices = dict.fromkeys(self.names, 0.0)
        for each, price in zip(self.constraints, prices.tolist(), strict=True):
            shadow_prices[each.measure] += each.sign * price
        result = SolverResult(plan._replace(error_bound=bound), self.sweeps, failure)
        return ConstrainedResult(result, random, measures, shadow_prices)

    def _evaluate(self, chances: Callable[[int], Floats], rows: Indices) -> Plan:
        """The values of the objective, and the Q-values of leaving the policy for one step."""
        model, dynamics, final = self.model, self.model.dynamics, self.options.initial_values
        if model.horizon:
            chains = (induced_chain(dynamics, chances(step)) for step in reversed(range(model.horizon)))
            steps = list(evaluate_over_horizon(chains, model.discount, final))[::-1]
            values = np.array([each for each, _ in steps])
            ahead = values[1] if len(values) > 1 else np.zeros(len(self.start)) if final is None else final
            choices = np.maximum(rows - dynamics.state_start[:-1], 0)
            q = q_values(dynamics, model.discount, ahead)
            return Plan(values[0], rows[0], q, steps[0][1], stage_values=values, stage_choices=choices)
        options = self.options._replace(tolerance=self.options.tolerance / 8, method="auto")
        plan = evaluate_chain(induced_chain(dynamics, chances(0)), options, average=model.average).plan
        if plan.bias is None:
            q = q_values(dynamics, model.discount, plan.values)
        else:
            q = residual_mdp(dynamics, 1.0, plan.bias)[0].reward
        return Plan(plan.values, rows[0], q, plan.error_bound, bias=plan.bias)
