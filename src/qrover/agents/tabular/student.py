"""What a method knows, whatever its experience comes from."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.agents.tabular import table as kernels
from qrover.agents.tabular.counts import ALMOST_ONE, Counts, best_plan
from qrover.agents.tabular.rules import estimates, new_entries
from qrover.agents.tabular.settings import Dyna, ModelBased, QLearning, TableSettings
from qrover.agents.tabular.table import CONTROL, TRANSITION, Table
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.jit import specialised
from qrover.core.seeds import derive_seed
from qrover.planning.plan import Plan
from qrover.policies.table import best_rows

MEMORY = 2**19  # transitions
EPSILON_STEPS = 100_000
DOUBT = 0.1  # of the logarithm of the steps
TRIES = 16  # before a row counts as known
RETRIES = 1 / 8  # tries of each action, by the root of its state's visits, so that a rare prize is not missed
_RULES = {"sarsa": kernels.SARSA, "expected_sarsa": kernels.EXPECTED_SARSA, "double_q": kernels.DOUBLE_Q}
_WAYS = {
    "novelty": kernels.NOVELTY,
    "epsilon": kernels.EPSILON,
    "softmax": kernels.SOFTMAX,
    "bonus": kernels.BONUS,
}


class Knowledge(NamedTuple):
    q: Floats  # for each row; -inf where no mask has allowed it
    chosen: Indices  # the row of each state, or -1 where it has none; a tried one where any has been


class Student(ABC):
    """Kernels teach its `table`. Whoever calls them calls `review` by step `due`, and before `knowledge`."""

    due: float = math.inf

    def __init__(self, state_start: Indices, discount: float, seed: int, memory: int, twins: bool = False):
        self.discount, self.initial_value = discount, 0.0
        entries, control = new_entries(int(state_start[-1])), np.zeros(1, CONTROL)
        second, ring = new_entries(len(entries) * twins), np.zeros(memory, TRANSITION)
        self.table = Table(state_start, entries, second, ring, np.empty(0), control)
        self.set(random=derive_seed(seed, "table") << 32, discount=discount, promised=-1, known_from=1)

    @property
    def steps(self) -> int:
        return int(self.table.control["steps"][0])

    @property
    def visits(self) -> Floats:
        return self.table.entries["visits"]

    @property
    def rule(self) -> int | None:
        """As the kernels take it."""
        rule = int(self.table.control["rule"][0])
        return None if rule == kernels.PLANNED else rule

    @functools.cached_property
    def react(self) -> Callable[[int, float, int, int], int]:
        """The kernel of that name, on this table."""
        own = self.table, self.rule
        return functools.partial(specialised(kernels.react, *own, 0, 0.0, 0, 0), *own)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "react"}

    def set(self, **fields: float) -> None:
        for name, value in fields.items():
            self.table.control[name] = value

    def allow(self, first: int, mask: Flags) -> None:
        """Note the mask of the rows from `first`."""
        entries = self.table.entries[first : first + len(mask)]
        entries["barred"] = ~mask
        entries["offered"] |= mask

    def grow(self, state_start: Indices) -> None:
        """Add states at the end."""
        table = self.table
        more = new_entries(int(state_start[-1]) - len(table.entries), self.initial_value)
        entries, twins = (np.append(x, more).astype(x.dtype) if len(x) else x for x in table[1:3])
        planned = np.pad(table.planned, (0, len(table.planned) and len(state_start) - len(table.state_start)))
        self.table = table._replace(state_start=state_start, entries=entries, twins=twins, planned=planned)
        vars(self).pop("react", None)

    def review(self) -> None:  # noqa: B027
        """Do what is too slow to do at every step."""

    def knowledge(self) -> Knowledge:
        """The estimates as they stand. Asking changes nothing."""
        entries, (q, preference) = self.table.entries, self._estimates()
        q[entries["barred"] & ~entries["offered"]] = -np.inf
        untried = np.where(np.isneginf(q), -np.inf, -np.finfo(float).max)
        return Knowledge(q, best_rows(self.table.state_start, np.where(self.visits > 0, preference, untried)))

    @abstractmethod
    def _estimates(self) -> tuple[Floats, Floats]:
        """For each row, its Q-value and how much it is preferred."""

    def state(self) -> Arrays:
        arrays = self.table._replace(memory=self.table.memory[: self.steps])._asdict()
        return {name: array.view(np.uint8) for name, array in arrays.items()}

    def restore(self, state: Arrays) -> None:
        if not np.array_equal(state["state_start"], self.table.state_start.view(np.uint8)):
            raise InputError("the problem's states or actions have changed since the run began")
        for name in state.keys() & Table._fields[1:]:
            getattr(self.table, name).view(np.uint8)[: len(state[name])] = state[name]


class TemporalDifferences(Student):
    """Q-learning and its relatives, which learn at every step."""

    def __init__(
        self,
        state_start: Indices,
        settings: QLearning,
        discount: float,
        seed: int,
        steps: int | None,
        sign: float,
    ) -> None:
        replays = settings.planning_steps if isinstance(settings, Dyna) else 0
        super().__init__(state_start, discount, seed, MEMORY * bool(replays), settings.method == "double_q")
        self.rate = rate = settings.rate(discount)
        self.set(
            first_rate=rate.first,
            power=rate.power,
            delay=rate.delay,
            horizon=rate.delay,
            averaged=rate.averaged,
        )
        self.set(rule=_RULES.get(settings.method, kernels.Q_LEARNING), planning_steps=replays)
        self.set(
            exploration=_WAYS[settings.way], temperature=settings.temperature or 0, bonus=settings.bonus or 0
        )
        first, last = settings.epsilon_range
        length = settings.epsilon_steps or (steps / 2 if steps else EPSILON_STEPS)
        self.set(epsilon=first, epsilon_end=last, epsilon_factor=1, epsilon_slope=(first - last) / length)
        if settings.epsilon_decay == "exponential":
            self.set(epsilon_factor=0.01 ** (1 / length), epsilon_slope=0)
        if settings.initial_value:
            self.initial_value = sign * settings.initial_value
            for entries in (self.table.entries, self.table.twins):
                entries["q"] = entries["mean"] = self.initial_value

    def _estimates(self) -> tuple[Floats, Floats]:
        q = estimates(self.table.entries, self.rate)
        if len(self.table.twins):
            q = (q + estimates(self.table.twins, self.rate)) / 2
        if self.discount < 1 or not (still := (self.visits > 0) & ~self.table.entries["moves"]).any():
            return q, q
        # Standing still was learned as worthless, but one free step of it loses nothing.
        best = q[best_rows(self.table.state_start, np.where(self.visits > 0, q, -np.inf))]
        return np.where(still, best.repeat(np.diff(self.table.state_start)), q), q


class Planner(Student):
    """Counts what follows each action, and from time to time solves the counted model to act on it."""

    def __init__(self, state_start: Indices, discount: float, seed: int) -> None:
        super().__init__(state_start, discount, seed, MEMORY)
        self.set(rule=kernels.PLANNED, exploration=kernels.NOVELTY)
        self.counts, self.due, self._counted, self._plan_due, self._known = Counts(), 1, 0, 1, 0
        self._values: Floats = np.zeros(1)

    def review(self) -> None:
        table, steps = self.table, self.steps
        first = self._counted % MEMORY
        self.counts.add(table.memory[first : first + steps - self._counted], len(table.entries))
        self._counted = steps
        if steps >= self._plan_due:
            tried = self.visits > 0
            found = self._plan(tried)
            self._values, effort = found.values, (len(self.counts.pairs) + len(tried) // 8) // 4
            self._plan_due = steps + max(effort, self._act_on(found, tried))
        self.due = min(self._plan_due, (steps // MEMORY + 1) * MEMORY)

    def _plan(self, tried: Flags) -> Plan:
        """A state that was reached but never acted in is worth no more than any other."""
        worst = self._values[self._by_state(tried)[: len(self._values)] > 0].min(initial=0)
        model = self.counts.model(self.table.state_start, tried, float(worst))
        return best_plan(model, self.discount, self._values)

    def _act_on(self, found: Plan, tried: Flags) -> int:
        """Gives the steps until the next plan."""
        self.table.entries["q"][tried] = found.q
        return max(100, self.steps // 6)

    def _by_state(self, amounts: Array) -> Floats:
        return np.diff(np.append(0.0, amounts.cumsum())[self.table.state_start])

    def _estimates(self) -> tuple[Floats, Floats]:
        tried = self.visits > 0
        q, preference = np.zeros((2, len(tried)))
        if tried.any():
            found = self._plan(tried)
            q[tried], taken = found.q, found.rows[found.rows >= 0]  # at discount 1, not any best q will do
            preference[np.flatnonzero(tried)[taken]] = 1
        return q, preference

    def state(self) -> Arrays:
        schedule = np.array([self._plan_due, self._known])
        own = {"memory": np.empty(0, np.uint8), "schedule": schedule, "values": self._values}
        return super().state() | own | nest("counts", self.counts.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.counts.restore(unnest("counts", state))
        self._values, self._counted = state["values"], self.steps
        self._plan_due, self._known = state["schedule"].tolist()
        if len(self.table.planned) and "planned" not in state:  # format 1 does not require it
            self._plan_due = 0
        self.review()


class Optimist(Planner):
    """Acts on a more hopeful model than the counted one. Its kernels keep each plan up to date."""

    def __init__(self, state_start: Indices, discount: float, seed: int, optimism: float) -> None:
        super().__init__(state_start, discount, seed)
        self.optimism, self.table = optimism, self.table._replace(planned=np.zeros(len(state_start) - 1))
        self.set(exploration=kernels.OPTIMISM, discount=min(discount, ALMOST_ONE))
        self.set(known_from=max(math.ceil(TRIES * optimism), 1))

    def _act_on(self, found: Plan, tried: Flags) -> int:
        """Plans come sooner while new ground is being covered."""
        table, sizes, known = self.table, np.diff(self.table.state_start), self._known
        plan, rows = self._hopeful_plan(tried) if self.optimism else (found, tried)
        q = plan.values.repeat(sizes)
        q[rows], table.planned[:] = plan.q, plan.values
        table.entries["q"] = table.entries["mean"] = q
        table.entries["age"] = (self.optimism * RETRIES * np.sqrt(self._by_state(self.visits))).repeat(sizes)
        self._known = max(known, int(rows.sum()))
        return max(10, self.steps // (100 if self._known > known else 10))

    def _hopeful_plan(self, tried: Flags) -> tuple[Plan, Flags]:
        """And its rows. A state with an action that is not yet known has none, and is worth going far for."""
        table = self.table
        unknown = (self.visits < table.control["known_from"]) & ~table.entries["barred"]
        kept = tried & (self._by_state(unknown) == 0).repeat(np.diff(table.state_start))
        doubt = self.optimism * DOUBT * math.log(self.steps + 1)
        model = self.counts.hopeful_model(table.state_start, kept, self._values, self.discount, doubt)
        return best_plan(model, min(self.discount, ALMOST_ONE), table.planned), kept


def student_for(
    state_start: Indices,
    settings: TableSettings,
    discount: float,
    seed: int,
    steps: int | None,
    sign: float = 1,
) -> Student:
    if isinstance(settings, QLearning):
        return TemporalDifferences(state_start, settings, discount, seed, steps, sign)
    if isinstance(settings, ModelBased):
        return Optimist(state_start, discount, seed, settings.optimism)
    return Planner(state_start, discount, seed)
