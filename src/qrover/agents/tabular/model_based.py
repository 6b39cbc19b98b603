"""Model-based learning on a table: count the transitions, and plan in the empirical MDP.

`explore_and_plan` is certainty equivalence: it explores by novelty, and solves the empirical MDP as if that
were true. `model_based` is optimistic in the face of uncertainty, as R-max (Brafman and Tennenholtz, 2002)
and MBIE (Strehl and Littman, 2008) are, with a bonus of our own.
"""

import math

import numpy as np

from qrover.agents.tabular.exploration import NOVELTY, OPTIMISM
from qrover.agents.tabular.table import (
    MEMORY,
    PLAN_ENTRY,
    TERMINATED,
    TableParameters,
    TabularAgent,
    named_fields,
    restore_fields,
)
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import NotConverged
from qrover.core.jit import inner_kernel
from qrover.mdp.dynamics import Dynamics
from qrover.mdp.empirical import TransitionCounts
from qrover.planning.plan import Plan, Unbounded
from qrover.planning.solvers import plan
from qrover.rl.temporal_difference import max_q, td_target

ALMOST_ONE = 0.999  # stands in for discount 1 while the counts show no way to end
KNOWN_VISITS = 16  # before a row counts as known
REVISITS = 1 / 8  # of each action, times the root of its state's visits, so that a rare reward is not missed
CONFIDENCE_SCALE = 0.1  # times the logarithm of the steps
NOISE_WEIGHT = 2.0  # an action that was unlucky at first must get its second chance
UNKNOWN_VALUE = 100.0  # in spans of value, so that an unknown state draws the agent from far away
TRACKING_RATE = 0.3  # at which Q-values follow those of the next states, between two plans
_STATE_BITS = 32


class TransitionCounter:
    """The counts of an empirical MDP, kept up to date as transitions arrive."""

    def __init__(self) -> None:
        self.keys = np.empty(0, np.int64)  # each (row, next state) as one number, in rising order
        self.count = np.empty(0)  # for each key
        self.visits, self.reward_sum, self.reward_squares = np.empty((3, 0))  # for each row
        self.max_reward = 0.0

    def add(self, row: Indices, reward: Floats, next_state: Indices, rows: int) -> None:
        """`rows` is the size of the table, which may have grown."""
        row, reward = row.astype(np.int64), reward.copy()  # fields of records are slow to read many times
        self.visits, self.reward_sum, self.reward_squares = (
            np.append(total, np.zeros(rows - len(total))) + np.bincount(row, weights, rows)
            for total, weights in (
                (self.visits, None),
                (self.reward_sum, reward),
                (self.reward_squares, reward**2),
            )
        )
        self.max_reward = float(reward.max(initial=self.max_reward))
        keys, count = np.unique(
            ((row << _STATE_BITS) + next_state)[next_state != TERMINATED], return_counts=True
        )
        places = self.keys.searchsorted(keys)
        seen = np.append(self.keys, -1)[places] == keys
        self.count[places[seen]] += count[seen]
        self.keys = np.insert(self.keys, places[~seen], keys[~seen])
        self.count = np.insert(self.count, places[~seen], count[~seen])

    def counts(self) -> TransitionCounts:
        return TransitionCounts(
            visits=self.visits,
            reward_sum=self.reward_sum,
            row=self.keys >> _STATE_BITS,
            next_state=self.keys & (2**_STATE_BITS - 1),
            count=self.count,
        )

    def state(self) -> Arrays:
        rewards = {"reward_squares": self.reward_squares, "max_reward": np.array(self.max_reward)}
        return vars(self.counts()) | rewards

    def restore(self, state: Arrays) -> None:
        self.keys, self.count = (state["row"] << _STATE_BITS) + state["next_state"], state["count"].copy()
        self.visits, self.reward_sum = state["visits"], state["reward_sum"]
        self.reward_squares, self.max_reward = state["reward_squares"], state["max_reward"].item()


def best_effort_plan(model: Dynamics, discount: float, values: Floats) -> Plan:
    """The optimal plan, or the nearest thing to one: a model of few samples may have none.

    It starts from the `values` of an earlier plan, unless there are more states by now.
    """
    states = len(model.terminal_value)
    if not len(model.reward):
        return Plan(model.terminal_value, np.full(states, -1), model.reward, 0.0)
    try:
        return plan(model, discount, values=values.copy() if len(values) == states else None)
    except NotConverged as error:
        if discount == 1 and (isinstance(error, Unbounded) or not math.isfinite(error.partial.error_bound)):
            return best_effort_plan(model, ALMOST_ONE, values)
        return error.partial


class CertaintyEquivalenceAgent(TabularAgent):
    """From time to time it solves the empirical MDP, and acts on those Q-values until the next time."""

    def __init__(self, state_start: Indices, discount: float, seed: int) -> None:
        super().__init__(state_start, TableParameters(float(discount), NOVELTY), seed, MEMORY)
        self.discount, self.counter = discount, TransitionCounter()
        self.replan_due, self._next_plan, self._counted_steps = 1, 1, 0
        self._values: Floats = np.zeros(1)  # of the latest plan

    def replan(self) -> None:
        """Count the transitions in memory before it is written over, and plan if that is due."""
        table, steps, first = self.table, self.steps, self._counted_steps % MEMORY
        new = table.memory[first : first + steps - self._counted_steps]
        self.counter.add(new["row"], new["reward"], new["next_state"], len(table.entries))
        self._counted_steps = steps
        if steps >= self._next_plan:
            tried = self.visits > 0
            solution = self._solve(tried)
            self._values = solution.values
            cost_in_steps = (len(self.counter.keys) + len(tried) // 8) // 4
            self._next_plan = steps + max(cost_in_steps, self._adopt(solution, tried))
        self.replan_due = min(self._next_plan, (steps // MEMORY + 1) * MEMORY)

    def _solve(self, tried: Flags) -> Plan:
        """A state that was reached but never acted in is worth no more than any other."""
        worst = self._values[self._sum_by_state(tried)[: len(self._values)] > 0].min(initial=0)
        model = self.counter.counts().dynamics(self.table.state_start, tried, float(worst))
        return best_effort_plan(model, self.discount, self._values)

    def _adopt(self, solution: Plan, tried: Flags) -> int:
        """Put a plan into the table, and give the steps until the next."""
        self.table.entries["q"][tried] = solution.q
        return max(100, self.steps // 6)

    def _sum_by_state(self, amounts: Array) -> Floats:
        return np.diff(np.append(0.0, amounts.cumsum())[self.table.state_start])

    def _q_and_preference(self) -> tuple[Floats, Floats]:
        """The plan's own rows are preferred: at discount 1, a row with the best Q-value may be a loop."""
        tried = self.visits > 0
        q, preference = np.zeros((2, len(tried)))
        if tried.any():
            solution = self._solve(tried)
            q[tried] = solution.q
            preference[np.flatnonzero(tried)[solution.rows[solution.rows >= 0]]] = 1
        return q, preference

    def state(self) -> Arrays:
        own = {"next_plan": np.array(self._next_plan), "values": self._values}
        return super().state() | own | nest("counts", self.counter.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.counter.restore(unnest("counts", state))
        self._values, self._next_plan = state["values"], state["next_plan"].item()
        self._counted_steps = self.steps
        self.replan()


class OptimisticAgent(CertaintyEquivalenceAgent):
    """It acts on `optimistic_model`. The policy that it reports is still that of the empirical MDP."""

    def __init__(self, state_start: Indices, discount: float, seed: int, optimism: float) -> None:
        super().__init__(state_start, discount, seed)
        self.optimism, self._known_rows = optimism, 0
        parameters = TableParameters(
            discount=float(min(discount, ALMOST_ONE)),
            exploration=OPTIMISM,
            min_visits=max(math.ceil(KNOWN_VISITS * optimism), 1),
        )
        self.table = self.table._replace(plan=np.zeros(len(self.visits), PLAN_ENTRY), parameters=parameters)

    def _adopt(self, solution: Plan, tried: Flags) -> int:
        """Plans come sooner while more rows are becoming known."""
        table, actions, known_before = self.table, np.diff(self.table.state_start), self._known_rows
        solution, known = self._solve_optimistically(tried) if self.optimism else (solution, tried)
        q = table.plan["state_value"] = solution.values.repeat(actions)
        q[known] = solution.q
        table.entries["q"] = table.plan["q"] = q
        state_visits = self._sum_by_state(self.visits)
        table.plan["min_visits"] = (self.optimism * REVISITS * np.sqrt(state_visits)).repeat(actions)
        self._known_rows = max(known_before, int(known.sum()))
        return max(10, self.steps // (100 if self._known_rows > known_before else 10))

    def _solve_optimistically(self, tried: Flags) -> tuple[Plan, Flags]:
        """The plan, and its rows: those of the states in which every allowed action is known."""
        table, actions = self.table, np.diff(self.table.state_start)
        unknown = (self.visits < table.parameters.min_visits) & table.entries["allowed"]
        known = tried & (self._sum_by_state(unknown) == 0).repeat(actions)
        confidence = self.optimism * CONFIDENCE_SCALE * math.log(self.steps + 1)
        model = optimistic_model(
            self.counter, table.state_start, known, self._values, self.discount, confidence
        )
        earlier = np.append(table.plan["state_value"], 0.0)[table.state_start[:-1]]
        return best_effort_plan(model, table.parameters.discount, earlier), known

    def state(self) -> Arrays:
        own = {"known_rows": np.array(self._known_rows)} | nest("plan", named_fields(self.table.plan))
        return super().state() | own

    def restore(self, state: Arrays) -> None:
        self._known_rows = state["known_rows"].item()
        if len(state["plan/q"]) == len(self.table.plan):  # or else the problem has changed, which is refused
            restore_fields(self.table.plan, unnest("plan", state))
        super().restore(state)


def optimistic_model(
    counter: TransitionCounter,
    state_start: Indices,
    known: Flags,
    values: Floats,
    discount: float,
    confidence: float,
) -> Dynamics:
    """The empirical MDP of the `known` rows, where each may also end with a reward above any value.

    The probability of that is c / N + 2 (σ / span) √(c / N), which has the form of Bernstein's bound: c is
    `confidence`, N the row's visits, and σ the standard deviation of its targets. As in R-max, a state with
    no known rows is worth far more still. The span comes from the plain model's `values` and the highest
    reward seen, so the unit of reward does not matter.
    """
    model, visits = counter.counts().dynamics(state_start, known), counter.visits[known]
    has_rows = np.diff(model.state_start) > 0
    known_values = values[has_rows] if len(visits) else np.zeros(1)
    span = max(np.ptp(known_values), np.abs(model.reward).max(initial=0), counter.max_reward) or 1.0
    row, next_value = (
        np.arange(len(visits)).repeat(np.diff(model.row_start)),
        discount * values[model.next_state],
    )
    mean, square = (np.bincount(row, model.probability * x, len(visits)) for x in (next_value, next_value**2))
    variance = square - mean**2 + counter.reward_squares[known] / visits - model.reward**2
    noise = NOISE_WEIGHT * np.sqrt(np.maximum(variance, 0)) / span
    jump = np.minimum(confidence / visits + noise * np.sqrt(confidence / visits), 0.5)
    return model._replace(
        reward=model.reward + jump * (known_values.max() + span - model.reward),
        ending=model.ending + jump * (1 - model.ending),
        probability=model.probability * (1 - jump[row]),
        terminal_value=np.where(has_rows, 0.0, max(known_values.max(), 0.0) + UNKNOWN_VALUE * span),
    )


@inner_kernel
def update_optimistic_q(
    entry: np.void, planned: np.void, reward: float, next_entries: Array, next_plan: Array, discount: float
) -> None:
    """Keep a plan up to date until the next, or the agent would alternate between actions of outdated value.

    The plan's Q-value takes the transition into its running mean, which wears its bonus away. The table's
    Q-value is that, plus a quick estimate of how far the next states' values have drifted since the plan.
    """
    next_value, next_drift, terminated = 0.0, 0.0, len(next_entries) == 0
    if not terminated:
        next_value = next_plan[0]["state_value"]
        next_drift = max_q(next_entries["q"], next_entries["allowed"]) - next_value
    drift = entry["q"] - planned["q"]
    planned["q"] += (td_target(reward, next_value, discount, terminated) - planned["q"]) / entry["visits"]
    entry["q"] = planned["q"] + drift + TRACKING_RATE * (discount * next_drift - drift)
