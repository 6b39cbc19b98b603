"""The agent of each tabular method, and the step that they all take. Simulators and `qr.Agent` call this."""

import functools
from collections.abc import Callable

from qrover.agents.tabular.exploration import NOVELTY, OPTIMISM, select_row, update_novelty
from qrover.agents.tabular.model_based import CertaintyEquivalenceAgent, OptimisticAgent, update_optimistic_q
from qrover.agents.tabular.settings import ModelBasedSettings, QLearningSettings, TableSettings
from qrover.agents.tabular.table import (
    NO_ROW,
    TERMINATED,
    QTable,
    TabularAgent,
    borrowed_table,
    rows_of,
)
from qrover.agents.tabular.td_control import TDAgent, td_control_step, uses_next_action
from qrover.core.arrays import Indices
from qrover.core.jit import inner_kernel, kernel, specialised

# `update_and_act` on one agent: from a row, its reward, its next state and the present state to a row.
StepFunction = Callable[[int, float, int, int], int]


def make_agent(
    state_start: Indices,
    settings: TableSettings,
    discount: float,
    seed: int,
    steps: int | None = None,
    cost: bool = False,
) -> TabularAgent:
    if isinstance(settings, QLearningSettings):
        return TDAgent(state_start, settings, discount, seed, steps, cost)
    if isinstance(settings, ModelBasedSettings):
        return OptimisticAgent(state_start, discount, seed, settings.optimism)
    return CertaintyEquivalenceAgent(state_start, discount, seed)


@inner_kernel
def learn(table: QTable, td_rule: int | None, row: int, reward: float, next_state: int) -> None:
    """Learn from one real transition. `next_state` is TERMINATED only for a real ending.

    Numba compiles this apart for a `td_rule` of None, so a model-based method does not wait for the TD rules.
    """
    variables, entry, exploration = table.variables[0], table.entries[row], table.parameters.exploration
    first, last = rows_of(table.state_start, next_state)
    entry["visits"] += 1
    if not entry["has_effect"]:
        entry["has_effect"] = reward != 0 or not first <= row < last
    if exploration == NOVELTY:
        update_novelty(entry, table.entries[first:last])
    if len(table.memory):
        slot = table.memory[variables["steps"] & (len(table.memory) - 1)]
        slot["row"], slot["next_state"], slot["reward"] = row, next_state, reward
    variables["steps"] += 1
    if td_rule is not None:
        if uses_next_action(td_rule, exploration) and next_state != TERMINATED:
            variables["next_row"] = select_row(table, next_state)
        td_control_step(table, td_rule, row, reward, next_state)
    elif exploration == OPTIMISM:
        next_entries, next_plan, discount = (
            table.entries[first:last],
            table.plan[first:last],
            table.parameters.discount,
        )
        update_optimistic_q(entry, table.plan[row], reward, next_entries, next_plan, discount)


@kernel
def update_and_act(
    table: QTable, td_rule: int | None, row: int, reward: float, next_state: int, state: int
) -> int:
    """`learn`, unless `row` is NO_ROW, and then choose a row in `state`, unless that is TERMINATED.

    They are one kernel because a call from Python takes longer than both.
    """
    table = borrowed_table(table)
    if row != NO_ROW:
        learn(table, td_rule, row, reward, next_state)
    return NO_ROW if state == TERMINATED else select_row(table, state)


def step_function(agent: TabularAgent) -> StepFunction:
    """It is good until the agent grows, or is restored."""
    bound = agent.table, agent.td_rule
    return functools.partial(specialised(update_and_act, *bound, 0, 0.0, 0, 0), *bound)
