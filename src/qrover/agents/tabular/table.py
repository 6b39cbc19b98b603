"""The Q-table that every tabular method keeps, and the update of one of its entries.

A row is a (state, action). Compiled kernels read and write the table, whose arrays are records so that all
that is known of a row comes from memory in one fetch.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from qrover.agents.tabular.settings import DEFAULT_POWER, RateSchedule
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.jit import borrowed, inner_kernel
from qrover.core.seeds import derive_seed
from qrover.policies.table import best_rows
from qrover.rl.temporal_difference import td_update

TERMINATED = -1  # the next state of a transition that terminated
NO_ROW = -1
MEMORY = 2**19  # transitions
RECENCY = 4.0  # the n-th Q-value has a weight of about n ** (RECENCY - 1) in the iterate average

ENTRY = np.dtype(
    [
        ("q", "f8"),
        ("average", "f8"),  # the iterate average of q
        ("updates", "f8"),  # that its learning rate has counted
        ("visits", "f8"),
        ("novelty", "f4"),  # how little tried it is, or what it leads to
        ("allowed", "?"),  # by the mask that its state last came with
        ("ever_allowed", "?"),  # by any mask that its state came with
        ("has_effect", "?"),  # it has been seen to pay something, or to lead to another state
    ],
    align=True,
)
# What the latest optimistic plan says of a row.
PLAN_ENTRY = np.dtype([("q", "f8"), ("state_value", "f8"), ("min_visits", "f8")])
TRANSITION = np.dtype([("row", "i8"), ("next_state", "i8"), ("reward", "f8")])
VARIABLES = np.dtype(
    [
        ("random", "u8"),  # the state of the random number generator
        ("steps", "i8"),
        ("terminations", "i8"),
        ("next_row", "i8"),  # the one that SARSA's last target used, and that must now be taken
        ("mode", "i8"),  # of exploration by novelty
        ("mode_steps", "i8"),  # that are left in that mode
        ("rate_delay", "f8"),  # the learning rate's delay, which shortens where episodes are short
        ("free_self_loop", "?"),  # a step that pays nothing and changes nothing has been seen
    ],
    align=True,
)


class TableParameters(NamedTuple):
    """The settings, as kernels take them. Each keeps to its type, or they would be compiled again."""

    discount: float
    exploration: int
    epsilon_start: float = 0.0
    epsilon_end: float = 0.0
    epsilon_steps: float = 1.0
    exponential_decay: bool = False
    temperature: float = 0.0
    bonus: float = 0.0
    min_visits: int = 1  # under a bonus or optimism, rows with fewer visits are taken first
    rate: RateSchedule = RateSchedule()
    planning_steps: int = 0


class QTable(NamedTuple):
    """An array is empty where the method has no use for it."""

    state_start: Indices  # int64, states + 1: the rows of a state, one for each of its actions
    entries: Array  # an ENTRY for each row
    second: Array  # double Q-learning's second ENTRY for each row
    plan: Array  # under optimism, a PLAN_ENTRY for each row
    memory: Array  # a ring of the latest TRANSITIONs, for Dyna and the model-based methods
    scores: Floats  # working space, with room for the actions of any state
    variables: Array  # one record of VARIABLES
    parameters: TableParameters


class TransitionBatch(NamedTuple):
    """Recorded transitions, in order of time, one episode after another. Make them with `of`."""

    state: Indices
    reward: Floats
    next_state: Indices  # not read where `terminated`
    terminated: Flags
    done: Flags  # the last of its episode, whether terminated or truncated

    @classmethod
    def of(
        cls,
        state: ArrayLike,
        reward: ArrayLike,
        next_state: ArrayLike,
        terminated: ArrayLike,
        done: ArrayLike,
    ) -> Self:
        """With the one set of types that the kernels are compiled for."""
        columns = (state, reward, next_state, terminated, done)
        types = (np.int32, float, np.int32, bool, bool)
        return cls._make(np.require(x, kind, ["C", "W"]) for x, kind in zip(columns, types, strict=True))


def new_entries(count: int, value: float = 0.0) -> Array:
    blank = np.zeros(1, ENTRY)
    blank["q"], blank["average"], blank["novelty"], blank["allowed"] = value, value, 1, True
    return np.tile(blank.view(np.int64), count).view(ENTRY)  # far quicker than copying field by field


def estimated_values(entries: Array, rate: RateSchedule) -> Floats:
    return entries["average" if rate.averaged else "q"].copy()


def named_fields(records: Array) -> Arrays:
    """A copy of each field, for a checkpoint."""
    return {name: records[name].copy() for name in records.dtype.names or ()}


def restore_fields(records: Array, fields: Arrays) -> None:
    """Fill the first records with what `named_fields` gave."""
    for name in records.dtype.names or ():
        records[name][: len(fields[name])] = fields[name]


@inner_kernel
def borrowed_table(table: QTable) -> QTable:
    """The same table, without reference counts. An outer kernel starts with this."""
    return QTable(
        state_start=borrowed(table.state_start),
        entries=borrowed(table.entries),
        second=borrowed(table.second),
        plan=borrowed(table.plan),
        memory=borrowed(table.memory),
        scores=borrowed(table.scores),
        variables=borrowed(table.variables),
        parameters=table.parameters,
    )


@inner_kernel
def nonnegative(index: int) -> int:
    """The same index, which the compiler can now tell does not count from the end."""
    return index & (2**62 - 1)


@inner_kernel
def rows_of(state_start: Indices, state: int) -> tuple[int, int]:
    """The first row of a state, and one past its last. TERMINATED has none."""
    if state < 0:
        return 0, 0
    return nonnegative(state_start[state]), nonnegative(state_start[state + 1])


@inner_kernel
def step_size(rate: RateSchedule, updates: float) -> float:
    """α, for an entry that has had so many updates."""
    if rate.power == 0:
        return rate.first
    base = rate.delay / (rate.delay + updates)
    if rate.power == DEFAULT_POWER:  # a general power would take as long as the rest of the step
        return rate.first * math.sqrt(base * math.sqrt(base))
    return rate.first * base**rate.power


@inner_kernel
def update_entry(entry: np.void, target: float, rate: RateSchedule) -> None:
    """The TD update and, under the default rate, iterate averaging (Polyak and Juditsky, 1992)."""
    before, updates = entry["q"], entry["updates"]
    entry["q"] = td_update(before, target, step_size(rate, updates))
    if rate.averaged:
        entry["average"] += (entry["q"] - entry["average"]) * (RECENCY / (RECENCY + updates))
        if updates == 0 and target == before:  # no reward has propagated here yet, so save the high rate
            return
    entry["updates"] = updates + 1


class QEstimates(NamedTuple):
    q: Floats  # for each row; -inf where no mask has allowed it
    chosen: Indices  # the row of each state, or -1 where it has none; a tried one where any has been


class TabularAgent(ABC):
    """A table, and the work on it that Python does between steps. The kernels of `agent.py` take the steps.

    Whoever calls those must call `replan` by step `replan_due`, and before `estimates` or `state`.
    """

    td_rule: int | None = None  # None for a model-based method
    replan_due: float = math.inf
    initial_value = 0.0

    def __init__(self, state_start: Indices, parameters: TableParameters, seed: int, memory: int) -> None:
        variables = np.zeros(1, VARIABLES)
        variables["random"], variables["next_row"] = derive_seed(seed, "table") << 32, NO_ROW
        variables["rate_delay"] = parameters.rate.delay
        self.table = QTable(
            state_start=state_start,
            entries=new_entries(int(state_start[-1]), self.initial_value),
            second=new_entries(0),
            plan=np.zeros(0, PLAN_ENTRY),
            memory=np.zeros(memory, TRANSITION),
            scores=np.zeros(np.diff(state_start).max()),
            variables=variables,
            parameters=parameters,
        )

    @property
    def steps(self) -> int:
        return int(self.table.variables["steps"][0])

    @property
    def visits(self) -> Floats:
        return self.table.entries["visits"]

    def set_mask(self, first: int, mask: Flags) -> None:
        """Note which of the rows from `first` on are allowed."""
        entries = self.table.entries[first : first + len(mask)]
        entries["allowed"] = mask
        entries["ever_allowed"] |= mask

    def grow(self, state_start: Indices) -> None:
        """Add states at the end. They have no more actions than the others."""
        table, added = self.table, int(state_start[-1]) - len(self.table.entries)

        def extended(records: Array, more: Array) -> Array:
            return np.append(records, more).astype(records.dtype) if len(records) else records

        self.table = table._replace(
            state_start=state_start,
            entries=extended(table.entries, new_entries(added, self.initial_value)),
            second=extended(table.second, new_entries(added, self.initial_value)),
            plan=extended(table.plan, np.zeros(added, PLAN_ENTRY)),
        )

    def replan(self) -> None:  # noqa: B027
        """Do what is too slow to do at every step."""

    def estimates(self) -> QEstimates:
        """The Q-values and the greedy policy as they stand. Asking changes nothing."""
        entries, (q, preference) = self.table.entries, self._q_and_preference()
        q[~entries["allowed"] & ~entries["ever_allowed"]] = -np.inf
        untried = np.where(np.isneginf(q), -np.inf, -np.finfo(float).max)
        return QEstimates(
            q, best_rows(self.table.state_start, np.where(self.visits > 0, preference, untried))
        )

    @abstractmethod
    def _q_and_preference(self) -> tuple[Floats, Floats]:
        """For each row, its Q-value, and the score by which the policy chooses."""

    def state(self) -> Arrays:
        table = self.table
        return (
            {"state_start": table.state_start}
            | nest("entries", named_fields(table.entries))
            | nest("variables", named_fields(table.variables))
        )

    def restore(self, state: Arrays) -> None:
        if not np.array_equal(state["state_start"], self.table.state_start):
            raise InputError("the problem's states or actions have changed since the run began")
        restore_fields(self.table.entries, unnest("entries", state))
        restore_fields(self.table.variables, unnest("variables", state))
