"""A tabular agent for the user's own loop."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from qrover.agents.tabular.agent import StepFunction, make_agent, step_function
from qrover.agents.tabular.settings import TABLE_METHODS, ModelBasedSettings
from qrover.agents.tabular.table import NO_ROW, TERMINATED
from qrover.api.results.base import Result
from qrover.core.arrays import Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Label, Labels, distinct_labels, short_repr
from qrover.core.settings import SeedSettings, finite_number
from qrover.policies.spaces import Mask, Observation, hashable
from qrover.policies.table import TablePolicy
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

FIRST_STATES = 16


class Agent(Result):
    """Call `act(state)`, do it, and report back with `observe`. States are any hashable values, or arrays.

    `actions` is a list of them, or their number. `method` and `settings` are those of `train`; the default
    is "model_based", which explores less and less, or "q_learning" if its settings are given. `save` keeps
    all that it has learned, and the agent that `load` gives goes on as this one would.
    """

    def __init__(
        self, actions: Iterable[Label] | int, *, method: str | None = None, seed: int = 0, **settings: object
    ) -> None:
        self.actions = distinct_labels(actions, "actions")
        self.method = method or (
            "model_based" if settings.keys() <= set(ModelBasedSettings.names()) else "q_learning"
        )
        if self.method not in TABLE_METHODS:
            raise InputError(f"There is no method {method!r}. {did_you_mean(method, TABLE_METHODS)}")
        self.settings, self.seed = (
            TABLE_METHODS[self.method].of(settings, self.method),
            SeedSettings(seed=seed).seed,
        )
        discount = self.settings.discount_for(model=False)
        self._agent = make_agent(self._layout(FIRST_STATES), self.settings, discount, self.seed)
        self._states: list[Label] = []
        self._positions: dict[Label, int] = {}
        self._saved_states = Labels([])  # an object of the user's own class comes back as text
        self._policy: TablePolicy | None = None
        self._step_function: StepFunction | None = None  # made when it is first needed
        self.steps = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_step_function": None}  # compiled code cannot be pickled

    def act(self, state: Observation, mask: Mask = None, *, explore: bool = True) -> Label:
        """The action to take. `mask` flags those that are allowed, and holds until the state gets another."""
        position = self._position(state, mask)
        if not explore:
            first = position * len(self.actions)
            allowed = self._agent.table.entries["allowed"][first : first + len(self.actions)]
            return self.policy(self._states[position], allowed)
        return self.actions[self._update_and_act(NO_ROW, 0.0, TERMINATED, position) % len(self.actions)]

    def observe(
        self,
        state: Observation,
        action: Label,
        reward: float,
        next_state: Observation,
        terminated: bool,
        next_mask: Mask = None,
    ) -> None:
        """Learn from one step. `terminated` is true only for a real ending, never for a time limit."""
        column, reward = self.actions.index(action, "action"), finite_number(reward, "reward")
        row = self._position(state, None) * len(self.actions) + column
        reached = TERMINATED if terminated else self._position(next_state, next_mask)
        self._update_and_act(row, reward, reached, TERMINATED)
        self.steps, self._policy = self.steps + 1, None
        if self.steps >= self._agent.replan_due:
            self._agent.replan()

    @property
    def policy(self) -> TablePolicy:
        """The best policy so far, over the states that it has seen. Later learning does not change it."""
        if self._policy is None:
            self._agent.replan()
            states, width = len(self._states), len(self.actions)
            q, chosen = self._agent.estimates()
            layout = self._layout(states), np.tile(np.arange(width, dtype=np.int32), states)
            self._policy = TablePolicy(
                self._states, self.actions, *layout, q[: states * width], chosen[:states]
            )
        return self._policy

    def _update_and_act(self, row: int, reward: float, next_state: int, state: int) -> int:
        self._step_function = self._step_function or step_function(self._agent)
        return self._step_function(row, reward, next_state, state)

    def _layout(self, states: int) -> Indices:
        return np.arange(states + 1) * len(self.actions)

    def _position(self, state: Observation, mask: Mask) -> int:
        try:
            position = self._positions[state]
        except (KeyError, TypeError):
            position = self._find_or_add(hashable(state))
        if mask is not None:
            flags = np.asarray(mask, bool)
            if flags.shape != (len(self.actions),) or not flags.any():
                raise InputError(f"A mask has a flag for each of {self.actions!r}, and allows at least one.")
            self._agent.set_mask(position * len(flags), flags)
            self._policy = None
        return position

    def _find_or_add(self, state: Observation) -> int:
        try:
            position = self._positions.get(state, -1)
        except TypeError:
            raise InputError(
                f"A state must be hashable, such as a number or a tuple, not {short_repr(state)}."
            ) from None
        if position < 0 and not isinstance(state, str | int | float):
            position = self._saved_states.find(state)
        if position < 0:
            position, self._policy = len(self._states), None
            self._states.append(state)
            if position == len(self._agent.table.state_start) - 1:
                self._agent.grow(self._layout(2 * position))
                self._step_function = None
        self._positions[state] = position
        return position

    def to_record(self) -> Record:
        policy, settings = self.policy, {"method": self.method, "seed": self.seed, **self.settings.as_dict()}
        result = {"method": self.method, "steps": self.steps, "states": len(self._states)}
        answer = f"A {self.method} agent that has seen {self.steps:,} steps in {len(self._states):,} states."
        arrays = {name: array.copy() for name, array in self._agent.state().items()}
        return Record(
            kind="agent",
            problem="your own loop",
            settings=settings,
            result=result,
            answer=answer,
            policy=policy,
            arrays=arrays,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        assert isinstance(record.policy, TablePolicy)
        agent = cls(record.policy.actions, **record.settings)
        agent._saved_states, agent._states = record.policy.states, list(record.policy.states)
        agent._positions = {state: position for position, state in enumerate(agent._states)}
        agent._agent.grow(record.arrays["state_start"].copy())
        agent._agent.restore(record.arrays)
        agent.steps = agent._agent.steps
        return agent

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"policy": self.policy.to_frame()}

    def __repr__(self) -> str:
        return f"<Agent: {self.method}, {self.steps:,} steps, {len(self._states):,} states>"
