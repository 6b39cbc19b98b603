"""End components: finding them, merging each into one state, and the best gain inside each.

An end component is a set of states in which some policy can stay for ever and visit each (de Alfaro, 1997).
Messages to users call one a loop. The gain is the long-run average reward for each step.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.accelerated import adaptive_policy_iteration
from qrover.planning.bellman import MACHINE_EPSILON, chosen_values, greedy_rows, greedy_values, residual_mdp
from qrover.planning.graph import (
    attractor,
    policy_chain,
    reaching_policy,
    stays_in_group,
    strong_components,
    take_rows,
)
from qrover.planning.plan import TOLERANCE, SolverOptions
from qrover.planning.policy_evaluation import MULTIGRID_FROM, PolicyEvaluator

FIRST_HORIZON, LONGEST_HORIZON = 1e4, 1e14  # 1 / (1 - γ), in the discounted models that stand for the average
LARGE_FIRST_HORIZON = 1e9


class EndComponents(NamedTuple):
    representative: Indices  # for each state, a state that stands for its component, or -1 if it is in none
    rows: Indices  # the rows that stay inside their component

    @property
    def inside(self) -> Flags:
        """Whether each state is in one."""
        return self.representative >= 0

    def groups(self) -> Indices:
        """The representative of each state, where one that is in no component stands for itself."""
        return np.where(self.inside, self.representative, np.arange(len(self.representative), dtype=np.int32))


def maximal_end_components(dynamics: Dynamics, usable: Flags | bool = True) -> EndComponents:
    """Drop each usable row that may leave its strong component, until none does."""
    rows, states = np.flatnonzero(usable & (dynamics.ending == 0)), np.arange(dynamics.state_count)
    while len(rows):
        part = dynamics if len(rows) == dynamics.row_count else take_rows(dynamics, rows)
        edges = part.row_start[part.state_start]
        component = strong_components(edges[:-1], edges[1:], part.next_state)[0]
        kept = stays_in_group(part, component)
        if kept.all():
            return EndComponents(np.where(part.is_terminal(), -1, component), rows)
        # Nothing comes back from a state that can no longer move, so the rows that lead there go at once.
        # Otherwise a long chain would lose just its two ends in each round.
        self_loop = stays_in_group(part, states)
        moves = kept & ~self_loop
        attractor(part, exits=np.bincount(part.row_states()[moves], minlength=len(states)), usable=moves)
        rows = rows[moves | self_loop]
    return EndComponents(np.full(len(states), -1, np.int32), rows)


class Quotient:
    """A model in which each end component is one state, with every row that leaves it, and a last that stops.

    `stop_reward` is what stopping pays, in all or for each state. With None there is no row that stops.
    """

    def __init__(
        self, original: Dynamics, components: EndComponents, stop_reward: Floats | float | None = 0.0
    ) -> None:
        self.original, self.components = original, components
        states = np.arange(original.state_count, dtype=np.int32)
        self.dynamics = original
        self.original_state = states  # for each state of the quotient, one of the original's
        self.merged_state = states  # for each state of the original, its state in the quotient
        if components.inside.any():
            groups = components.groups()
            self.original_state = states[groups == states]
            self.merged_state = self.original_state.searchsorted(groups).astype(np.int32)
            self.dynamics, self._original_row = self._merge(stop_reward)

    def lift(self, rows: Indices) -> Indices:
        """A policy for the original. In a component it walks to the chosen way out, or else stays."""
        if self.dynamics is self.original:
            return rows.copy()
        chosen = self._original_row[rows[rows >= 0]]
        chosen = chosen[chosen < self.original.row_count]
        lifted = np.full(self.original.state_count, -1, np.int64)
        lifted[self.original.row_states()[chosen]] = chosen
        inner_rows = self.components.rows
        walk = reaching_policy(take_rows(self.original, inner_rows), lifted >= 0)[1]
        return np.where((lifted < 0) & (walk >= 0), inner_rows[walk], lifted)

    def _merge(self, stop_reward: Floats | float | None) -> tuple[Dynamics, Indices]:
        original, kept = self.original, self.original_state
        stopping = kept[:0] if stop_reward is None else kept[self.components.inside[kept]]
        paid = np.broadcast_to(0.0 if stop_reward is None else stop_reward, original.state_count)[stopping]
        with_stops = original._replace(
            action=np.append(original.action, np.full(len(paid), -1, np.int32)),
            reward=np.append(original.reward, paid),
            ending=np.append(original.ending, np.ones(len(paid))),
            row_start=np.append(original.row_start, np.full(len(paid), original.row_start[-1])),
            terminal_value=original.terminal_value[kept],
        )
        row_state = self.merged_state[np.append(original.row_states(), stopping)]
        rows = np.delete(np.arange(len(row_state)), self.components.rows)
        rows = rows[np.argsort(row_state[rows], kind="stable")]
        merged = take_rows(with_stops, rows, row_state[rows].searchsorted(np.arange(len(kept) + 1)))
        if len(kept) == original.state_count:  # each component is one state already
            return merged, rows
        return merged._replace(next_state=self.merged_state[merged.next_state]), rows


class ComponentGains(NamedTuple):
    """The best that each state can do without leaving its end component. Other states have 0 and no row."""

    gain: Floats
    bias: Floats  # the relative values
    rows: Indices
    error: Floats  # a bound on that of the gain, for each state


def component_gains(
    dynamics: Dynamics, components: EndComponents, options: SolverOptions
) -> Iterator[ComponentGains]:
    """Improve the bias until the gain of every end component is known to a quarter of the tolerance.

    All states of one have the same best gain. For any bias h, it lies between the least and the greatest of
    T h - h there, and the greedy policy earns at least the least (Odoni, 1969; Puterman, section 8.5).
    """
    inner = dynamics if len(components.rows) == dynamics.row_count else take_rows(dynamics, components.rows)
    group, original_row = components.groups(), np.append(components.rows, -1)
    for found in _improve_bias(inner, group, options):
        yield found._replace(rows=original_row[found.rows])
    if (found.error > _wanted_error(found.gain, options)).any() and np.isfinite(found.error).all():
        finer = _refine_gains(inner, group, found, options._replace(method="auto"))
        better = finer.error < found.error
        found = ComponentGains._make(np.where(better, *pair) for pair in zip(finer, found, strict=True))
        yield found._replace(rows=original_row[found.rows])


def gain_signs(
    dynamics: Dynamics, components: EndComponents, options: SolverOptions
) -> tuple[Floats, Indices]:
    """The sign of the best gain in each state's end component, and a policy that earns it.

    The sign is 0 if the gain is lost in the rounding of the rewards that make it up.
    """
    for found in component_gains(dynamics, components, options.for_subproblem(tolerance=0.0)):
        sign = np.sign(found.gain) * (np.abs(found.gain) > found.error)
        if (sign != 0)[components.inside].all():
            break
    return sign, found.rows


def _wanted_error(gain: Floats, options: SolverOptions) -> Floats:
    """A rare reward makes a gain far smaller than the rewards that the tolerance was fitted to."""
    least = MACHINE_EPSILON * options.tolerance if options.refine_small_values else options.tolerance
    return np.clip(TOLERANCE * np.abs(gain), least, options.tolerance) / 4


def _improve_bias(inner: Dynamics, group: Indices, options: SolverOptions) -> Iterator[ComponentGains]:
    """Each round corrects the bias by solving a discounted model, with a discount nearer to 1 than the last.

    The value methods are relative value iteration (White, 1963) instead. They take half of each change, which
    is the aperiodicity transformation (Puterman, section 8.5): a whole one would swing in a periodic chain.
    """
    by_sweeps = options.method in ("value_iteration", "q_iteration")
    bias, horizon, least_error, idle = np.zeros(len(group)), FIRST_HORIZON, math.inf, 0
    finest, evaluator = options.tolerance / 4, None
    if len(group) >= MULTIGRID_FROM:  # each round then costs many slow solves, so the early ones are left out
        horizon, evaluator = LARGE_FIRST_HORIZON, PolicyEvaluator(inner, 1.0)

    def group_max(by_state: Floats) -> Floats:
        out = np.full(len(group), -np.inf)
        np.maximum.at(out, group, by_state)
        return out[group]

    while idle < (1000 + len(group) if by_sweeps else 6):
        model, reward_rounding = residual_mdp(inner, 1.0, bias)
        rows = greedy_rows(model, model.reward, margin=min(finest / 2, least_error))
        change, highest = (
            greedy_values(model, model.reward),
            greedy_values(model, model.reward + reward_rounding),
        )
        policy_rounding = chosen_values(model, reward_rounding, rows)
        low = -group_max(policy_rounding - chosen_values(model, model.reward, rows))
        gain, error = _midpoint(low, group_max(highest))
        yield ComponentGains(gain, bias, rows, error)
        rounding = group_max(np.maximum(policy_rounding, highest - change))
        wanted = np.maximum(_wanted_error(gain, options), 3 * rounding)
        if not (rough := error > wanted).any() or not np.isfinite(error).all():
            return
        largest_error, finest = float(error[rough].max()), float(wanted[rough].min())
        idle = 0 if largest_error < least_error * (1 if by_sweeps else 0.9) else idle + 1
        least_error = min(largest_error, least_error)
        if by_sweeps:
            bias = bias + change / 2
        else:
            model = model._replace(reward=model.reward - model.for_rows(np.where(rough, gain, change)))
            sweeper = options.sweeper(model, 1 - 1 / horizon, use_span=True)
            if evaluator:
                evaluator.potential = bias
            target = max(finest / 16, largest_error / horizon / 10)
            for _ in adaptive_policy_iteration(sweeper, target, evaluator=evaluator):
                pass
            bias, horizon = bias + sweeper.arrays().values, min(100 * horizon, LONGEST_HORIZON)
        bias -= bias[group]


def _refine_gains(
    inner: Dynamics, group: Indices, found: ComponentGains, options: SolverOptions
) -> ComponentGains:
    """Bounds that count the rounding in a row only as often as it is taken, which may be never.

    The residual MDP of the bias has the same gains. It is solved with each reward rounded up, and the policy
    is then evaluated with each one rounded down.
    """
    model, rounding = residual_mdp(inner, 1.0, found.bias)
    options = options._replace(tolerance=options.tolerance / 2)
    *_, upper = _improve_bias(model._replace(reward=model.reward + rounding), group, options)
    chain = policy_chain(model._replace(reward=model.reward - rounding), upper.rows)
    *_, lower = _improve_bias(chain, group, options)
    gain, error = _midpoint(lower.gain - lower.error, upper.gain + upper.error)
    return ComponentGains(gain, found.bias + upper.bias, upper.rows, error)


def _midpoint(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The middle of each interval, and the distance to its ends, rounded up."""
    return (low + high) / 2, (high - low) / 2 + 2 * MACHINE_EPSILON * np.maximum(np.abs(low), np.abs(high))
