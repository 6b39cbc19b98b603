"""The states that have no finite value at discount 1, and the model that is left without them.

A total is infinite if it is earned in an end component whose gain is not 0. It has no limit if the gain is 0
only because rewards of both signs cancel.
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics, Outcomes, row_sums
from qrover.planning.bellman import MACHINE_EPSILON, q_values
from qrover.planning.end_components import EndComponents, Quotient, gain_signs, maximal_end_components
from qrover.planning.graph import (
    attractor,
    can_reach,
    extend_policy,
    leads_to,
    nearest_goal,
    stays_in_group,
    take_rows,
)
from qrover.planning.plan import Plan, SolverOptions, Unbounded

_ADVICE = "Use a discount below 1, a horizon or the long-run average."
_GAINS = "the value of state {} is unbounded: a policy can go round a loop for ever, and gain on every round."
_CANCELS = (
    "state {} has no definite value: it can go round a loop whose amounts cancel, so the total rises and "
    "falls for ever."
)
_LOSES = (
    "state {} has no finite value: no policy ends from there, and the amounts never stop. Is a terminal "
    "state missing?"
)


class NonnegativeGains(NamedTuple):
    """For each state of such an end component, a row of a policy that earns its gain; otherwise -1."""

    positive: Indices
    cancelling: Indices  # the best gain is 0, although rewards are paid


class InfiniteValues(NamedTuple):
    values: Floats  # inf, -inf, NaN where the total has no limit, or 0 where it is finite
    rows: Indices  # a policy for all states, which earns the infinite values
    causes: tuple[tuple[Flags, str], ...]  # the states that are to blame, each kind with its message


def zero_fair_bets(model: Dynamics, outcomes: Outcomes) -> Dynamics:
    """The model in which an end component pays 0 if the outcomes of each step cancel to within rounding.

    To win 9 with a chance of 0.1 and otherwise lose 1 would gain 3e-17 a step, and so be worth an infinity.
    """
    if not len(outcomes.reward) or not outcomes.reward.min() < 0 < outcomes.reward.max():
        return model
    stakes = row_sums(outcomes.row_start, outcomes.probability * np.abs(outcomes.reward))
    fair = np.abs(model.reward) <= 2 * MACHINE_EPSILON * stakes
    if not model.reward[fair].any():
        return model
    reward = model.reward.copy()
    reward[maximal_end_components(model, fair).rows] = 0.0
    return model._replace(reward=reward)


def nonnegative_gains(model: Dynamics, strong_component: Indices, options: SolverOptions) -> NonnegativeGains:
    """For a model in which every end component pays something.

    Each is judged by its own rewards, so a huge value outside it cannot hide a small gain.
    """
    positive, cancelling = np.full((2, model.state_count), -1)
    paying: Indices = np.flatnonzero((model.reward > 0) & (model.ending == 0))
    if not len(paying) or not stays_in_group(take_rows(model, paying), strong_component).any():
        return NonnegativeGains(positive, cancelling)
    row_state, lossless = model.row_states(), maximal_end_components(model, model.reward >= 0).rows
    if len(paying := lossless[model.reward[lossless] > 0]):
        positive[row_state[paying]] = paying
        positive = extend_policy(model, lossless, positive)
    component, rows = maximal_end_components(model)
    pays = np.isin(component, component[row_state[rows[model.reward[rows] > 0]]])
    if (undecided := pays & ~np.isin(component, component[positive >= 0])).any():
        mixed = EndComponents(np.where(undecided, component, -1), rows[undecided[row_state[rows]]])
        sign, best = gain_signs(model, mixed, options)
        positive, cancelling = np.where(sign > 0, best, positive), np.where(sign == 0, best, -1)
    return NonnegativeGains(positive, cancelling)


def optimal_infinite_values(
    model: Dynamics, gains: NonnegativeGains, distance: Indices, rows: Indices
) -> InfiniteValues:
    """`distance` and `rows` are those of the model's `reaching_policy`."""
    gaining, losing = gains.positive >= 0, np.zeros(len(rows), bool)
    if distance.min() < 0:
        # In the quotient every policy terminates: in a terminal state, or in a component with no way out.
        rest = take_rows(model, np.flatnonzero(~model.for_rows(gaining)))
        quotient = Quotient(rest, maximal_end_components(rest), stop_reward=None)
        merged = quotient.dynamics
        harmless = merged.is_terminal() & (model.is_terminal() | gaining)[quotient.original_state]
        exits = np.where(harmless, 1, merged.action_counts())
        losing = attractor(merged, exits, usable=np.ones(merged.row_count, bool))[quotient.merged_state]
    values, cancelling = np.where(losing, -np.inf, 0.0), losing & (gains.cancelling >= 0)
    if gaining.any() or cancelling.any():
        values[can_reach(model, gaining | cancelling)] = np.nan
        towards_gain = extend_policy(model, np.flatnonzero(~leads_to(model, losing)), gains.positive)
        values[towards_gain >= 0], rows = np.inf, np.where(towards_gain >= 0, towards_gain, rows)
    return InfiniteValues(values, rows, ((gaining, _GAINS), (cancelling, _CANCELS), (distance < 0, _LOSES)))


def indefinite_values(model: Dynamics, cancelling: Flags, rows: Indices) -> InfiniteValues:
    """For where staying among rewards that cancel may beat every way to terminate."""
    return InfiniteValues(
        np.where(can_reach(model, cancelling), np.nan, 0.0), rows, ((cancelling, _CANCELS),)
    )


def refuse_infinite_start(quotient: Quotient, infinite: InfiniteValues, options: SolverOptions) -> None:
    """Raise `Unbounded` if the start has no finite value, or if there is no start."""
    start, name = options.start, options.state_name
    affected = (infinite.values != 0)[quotient.merged_state] & (True if start is None else start)
    if not affected.any():
        return
    state = int(affected.argmax())
    for blamed, message in infinite.causes:
        blamed = blamed[quotient.merged_state]
        if can_reach(quotient.original, blamed)[state]:
            cause = nearest_goal(quotient.original, state, blamed)
            way = "" if start is None or cause == state else f" The start, {name(state)}, leads there."
            raise Unbounded(f"at discount 1, {message.format(name(cause))}{way} {_ADVICE}")


class FinitePart:
    """A model without the rows that risk an infinite value. The states that have one are terminal in it."""

    def __init__(self, original: Dynamics, infinite_values: Floats, infinite_rows: Indices) -> None:
        self._original, self._values, self._rows = original, infinite_values, infinite_rows
        infinite = infinite_values != 0
        self._kept = np.flatnonzero(~original.for_rows(infinite) & ~leads_to(original, infinite))
        self.dynamics = take_rows(original, self._kept)

    def restrict(self, rows: Indices) -> Indices:
        """A policy for this model. Where its row is gone, a state takes a neighbouring one."""
        nearest = np.minimum(self._kept.searchsorted(rows), self.dynamics.state_start[1:] - 1)
        return np.where(self.dynamics.is_terminal(), -1, nearest)

    def lift(self, plan: Plan) -> Plan:
        """The same plan for the original model."""

        def lifted(rows: Indices) -> Indices:
            return np.where(self._values != 0, self._rows, np.append(self._kept, -1)[rows])

        values = plan.values + self._values
        q = q_values(self._original, 1.0, values)
        q[self._kept], greedy = plan.q, None if plan.greedy is None else lifted(plan.greedy)
        return plan._replace(values=values, rows=lifted(plan.rows), q=q, greedy=greedy)


def split_off_infinite(chain: Dynamics, options: SolverOptions) -> tuple[Dynamics, Floats | float]:
    """A Markov chain without the states that have no finite total, and what to add to its values."""
    if can_reach(chain).all():
        return chain, 0.0
    components = maximal_end_components(chain)
    component, rows = components
    row_component, reward = component[chain.row_states()[rows]], chain.reward[rows]
    if not reward.any():
        return chain, 0.0
    gaining, losing = (np.isin(component, row_component[which]) for which in (reward > 0, reward < 0))
    if (mixed := gaining & losing).any():  # the gain tells which side wins
        sign = gain_signs(chain, components, options)[0]
        gaining &= ~(mixed & (sign < 0))
        losing &= ~(mixed & (sign > 0))
    up, down = can_reach(chain, gaining), can_reach(chain, losing)
    infinite = np.select([up & down, up, down], [np.nan, np.inf, -np.inf], 0.0)
    return take_rows(chain, np.flatnonzero(~chain.for_rows(up | down))), infinite
