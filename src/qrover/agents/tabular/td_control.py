"""Temporal-difference control on a table: Q-learning, SARSA, expected SARSA, double Q-learning and Dyna-Q.

    Q(s, a) ← Q(s, a) + α (target − Q(s, a))

The targets and the update are in `rl/temporal_difference.py`. A stated learning rate gives the textbook's
algorithm. The default rate adds refinements of our own: iterate averaging (`table.update_entry`),
`_averaged_q_target` and `_shorten_rate_delay`. At discount 1 there is also `_zero_reward_discount`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from qrover.agents.tabular.exploration import EPSILON_GREEDY, SOFTMAX, STRATEGIES, epsilon_at
from qrover.agents.tabular.settings import DynaSettings, QLearningSettings, RateSchedule
from qrover.agents.tabular.table import (
    MEMORY,
    TERMINATED,
    QTable,
    TableParameters,
    TabularAgent,
    TransitionBatch,
    estimated_values,
    named_fields,
    new_entries,
    nonnegative,
    restore_fields,
    rows_of,
    update_entry,
)
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.jit import borrowed, inner_kernel, kernel
from qrover.core.objective import signed
from qrover.policies.table import best_rows
from qrover.rl.temporal_difference import (
    double_q_target,
    expected_sarsa_target,
    max_q,
    q_learning_target,
    sarsa_target,
    td_target,
    uniform,
)

Q_LEARNING, SARSA, EXPECTED_SARSA, DOUBLE_Q = range(4)
_RULES = {
    "q_learning": Q_LEARNING,
    "dyna": Q_LEARNING,
    "sarsa": SARSA,
    "expected_sarsa": EXPECTED_SARSA,
    "double_q": DOUBLE_Q,
}

EPSILON_STEPS = 100_000
EXTRA_DISCOUNT = 0.3
SHORTEST_DELAY = 10.0


@inner_kernel
def td_control_step(table: QTable, rule: int, row: int, reward: float, next_state: int) -> None:
    """Update from a real transition and then, for Dyna-Q (Sutton, 1990), from some remembered ones."""
    variables, parameters, rate = table.variables[0], table.parameters, table.parameters.rate
    if next_state == TERMINATED and rate.averaged:
        _shorten_rate_delay(variables, rate.delay)
    rate = RateSchedule(
        first=rate.first, power=rate.power, delay=variables["rate_delay"], averaged=rate.averaged
    )
    for planning_step in range(parameters.planning_steps + 1):
        if planning_step:  # a remembered transition is a draw from the empirical model
            past = table.memory[int(uniform(variables) * min(variables["steps"], len(table.memory)))]
            row, reward, next_state = past["row"], past["reward"], past["next_state"]
        first, last = rows_of(table.state_start, next_state)
        updated, other = table.entries, table.second
        if rule == DOUBLE_Q and uniform(variables) < 0.5:
            updated, other = other, updated
        entry, discount, terminated = updated[nonnegative(row)], parameters.discount, next_state == TERMINATED
        next_q, allowed = updated[first:last]["q"], table.entries[first:last]["allowed"]

        if rule == Q_LEARNING and not rate.averaged:
            target = q_learning_target(reward, next_q, allowed, discount, terminated)
        elif rule == Q_LEARNING:
            target = _averaged_q_target(reward, updated[first:last], discount, terminated)
        elif rule == DOUBLE_Q:
            target = double_q_target(reward, next_q, other[first:last]["q"], allowed, discount, terminated)
        elif uses_next_action(rule, parameters.exploration):
            target = sarsa_target(reward, next_q, variables["next_row"] - first, discount, terminated)
        elif parameters.exploration == EPSILON_GREEDY:  # this and the last branch are expected SARSA
            epsilon = epsilon_at(parameters, variables["steps"])
            target = expected_sarsa_target(reward, next_q, allowed, epsilon, discount, terminated)
        else:
            next_value = _softmax_mean(next_q, allowed, parameters.temperature)
            target = td_target(reward, next_value, discount, terminated)

        if discount == 1 and reward == 0 and target > 0:
            variables["free_self_loop"] |= rate.averaged and first <= row < last
            target *= _zero_reward_discount(variables, table.entries[row]["has_effect"], entry["updates"])
        update_entry(entry, target, rate)


@inner_kernel
def uses_next_action(rule: int, exploration: int) -> bool:
    """Expected SARSA is SARSA where the exploration has no simple expectation."""
    return rule == SARSA or (
        rule == EXPECTED_SARSA and exploration != EPSILON_GREEDY and exploration != SOFTMAX
    )


@inner_kernel
def _softmax_mean(q: Floats, allowed: Flags, temperature: float) -> float:
    """Σ_a π(a) Q(a), where π = softmax(Q / τ)."""
    best, total, weights = max_q(q, allowed), 0.0, 0.0
    for action in range(len(q)):
        if allowed[action]:
            weight = math.exp((q[action] - best) / temperature)
            total += weight * q[action]
            weights += weight
    return total / max(weights, 1.0)  # the best action's weight is 1


@inner_kernel
def _averaged_q_target(reward: float, next_entries: Array, discount: float, terminated: bool) -> float:
    """r + γ Q(s', argmax_a Q̄(s', a)), where Q̄ is the iterate average.

    The highest of many noisy Q-values is too high. As in double Q-learning, one estimate chooses the action
    and another values it, but here that needs no second table.
    """
    average, q, allowed = next_entries["average"], next_entries["q"], next_entries["allowed"]
    return double_q_target(reward, average, q, allowed, discount, terminated)


@inner_kernel
def _shorten_rate_delay(variables: np.void, horizon: float) -> None:
    """In short episodes values have less far to propagate, so the learning rate may fall sooner."""
    variables["terminations"] += 1
    mean_length = variables["steps"] / variables["terminations"]
    variables["rate_delay"] = min(horizon, max(mean_length / 2, SHORTEST_DELAY))


@inner_kernel
def _zero_reward_discount(variables: np.void, has_effect: bool, updates: float) -> float:
    """At discount 1, a loop that costs nothing would keep any overestimate, and look as good as finishing.

    So a step with no reward that never leaves its state has the target 0. Once one has been seen, the
    default rate also discounts other steps without reward, by an amount that vanishes as the noise does.
    """
    if not has_effect:
        return 0.0
    return (
        1 - EXTRA_DISCOUNT / math.sqrt(variables["rate_delay"] + updates)
        if variables["free_self_loop"]
        else 1.0
    )


class TDAgent(TabularAgent):
    """`steps` is the length of the run, if it is known."""

    def __init__(
        self,
        state_start: Indices,
        settings: QLearningSettings,
        discount: float,
        seed: int,
        steps: int | None,
        cost: bool,
    ) -> None:
        self.td_rule = _RULES[settings.method]
        self.initial_value = signed(settings.initial_value, cost)
        epsilon_start, epsilon_end = settings.epsilon_range
        parameters = TableParameters(
            discount=float(discount),
            exploration=STRATEGIES[settings.strategy],
            epsilon_start=epsilon_start,
            epsilon_end=epsilon_end,
            epsilon_steps=float(settings.epsilon_steps or (steps / 2 if steps else EPSILON_STEPS)),
            exponential_decay=settings.epsilon_decay == "exponential",
            temperature=settings.temperature or 0.0,
            bonus=settings.bonus or 0.0,
            rate=settings.rate(discount),
            planning_steps=settings.planning_steps if isinstance(settings, DynaSettings) else 0,
        )
        super().__init__(state_start, parameters, seed, MEMORY if parameters.planning_steps else 0)
        if self.td_rule == DOUBLE_Q:
            self.table = self.table._replace(second=self.table.entries.copy())

    def _q_and_preference(self) -> tuple[Floats, Floats]:
        table, tried = self.table, self.visits > 0
        q = estimated_values(table.entries, table.parameters.rate)
        if len(table.second):
            q = (q + estimated_values(table.second, table.parameters.rate)) / 2
        if table.parameters.discount < 1 or not (still := tried & ~table.entries["has_effect"]).any():
            return q, q
        # A self-loop without reward is trained towards 0, but its true Q-value is that of its state.
        best = q[best_rows(table.state_start, np.where(tried, q, -np.inf))]
        return np.where(still, best.repeat(np.diff(table.state_start)), q), q

    def state(self) -> Arrays:
        """ε's schedule may follow from the length of the run, and must not change when that is extended."""
        table = self.table
        return (
            super().state()
            | {"epsilon_steps": np.array(table.parameters.epsilon_steps)}
            | nest("second", named_fields(table.second))
            | nest("memory", named_fields(table.memory[: self.steps]))
        )

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        restore_fields(self.table.second, unnest("second", state))
        restore_fields(self.table.memory, unnest("memory", state))
        parameters = self.table.parameters._replace(epsilon_steps=state["epsilon_steps"].item())
        self.table = self.table._replace(parameters=parameters)


class BatchQLearning:
    """Q-learning by experience replay (Lin, 1992) of recorded transitions, over the pairs that were seen.

    Those of state s are the rows from `state_start[s]`, and no other action is in any maximum. A state
    without rows is worth its `leaf_values`, or 0.
    """

    def __init__(
        self, state_start: Indices, discount: float, rate: RateSchedule, leaf_values: ArrayLike | None = None
    ) -> None:
        self.state_start, self.discount, self.rate = np.array(state_start, np.int64), float(discount), rate
        self.leaves = np.zeros(len(state_start) - 1) if leaf_values is None else np.array(leaf_values, float)
        self.entries = new_entries(int(state_start[-1]))

    def learn(self, row: Indices, batch: TransitionBatch, order: Indices | None = None) -> None:
        """One pass, in `order` or as recorded. `row` is the pair that each transition took."""
        order = np.arange(len(row)) if order is None else order
        row, order = (np.require(x, np.int64, ["C", "W"]) for x in (row, order))
        _replay(self.entries, self.state_start, self.leaves, row, batch, order, self.discount, self.rate)

    @property
    def q(self) -> Floats:
        return estimated_values(self.entries, self.rate)


@kernel
def _replay(
    entries: Array,
    state_start: Indices,
    leaves: Floats,
    row: Indices,
    batch: TransitionBatch,
    order: Indices,
    discount: float,
    rate: RateSchedule,
) -> None:
    entries, state_start = borrowed(entries), borrowed(state_start)
    for t in order:
        reward, terminated = batch.reward[t], batch.terminated[t]
        next_state = TERMINATED if terminated else batch.next_state[t]
        first, last = rows_of(state_start, next_state)
        if terminated or last > first:
            next_entries = entries[first:last]
            target = q_learning_target(
                reward, next_entries["q"], next_entries["allowed"], discount, terminated
            )
        else:
            target = td_target(reward, leaves[next_state], discount, terminated)
        update_entry(entries[row[t]], target, rate)
