"""What every policy can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels


class StoredPolicy(NamedTuple):
    """A policy as plain data: nothing in it is code."""

    spec: dict[str, Any]  # JSON
    arrays: Arrays


class Policy(ABC):
    """A rule that picks an action in each state.

    A `mask` has one flag for each action, in the policy's order of actions; only flagged ones are picked.
    """

    kind: ClassVar[str]

    def __call__(self, state: Any, mask: Any = None) -> Any:
        """The best action."""
        (action,) = self.batch([state], None if mask is None else [mask])
        return action.item() if isinstance(action, np.generic) else action

    @abstractmethod
    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        """The best action in each state. `mask` has a row for each."""

    @abstractmethod
    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        """The chance of each action."""

    @abstractmethod
    def q_values(self, state: Any) -> Array:
        """The value of each action, in the policy's order of actions."""

    def sample(
        self, states: Sequence[Any] | Array, rng: np.random.Generator, mask: Any = None
    ) -> Sequence[Any] | Array:
        """An action for each state, drawn by `probabilities`. A random policy overrides this."""
        return self.batch(states, mask)

    @abstractmethod
    def to_stored(self) -> StoredPolicy: ...

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: StoredPolicy) -> Self: ...


def named_actions(actions: Labels, chosen: Indices) -> Sequence[Any] | Array:
    """What `batch` gives: an array where the actions are integers, and otherwise a list."""
    named = actions.take_array(chosen)
    return named.tolist() if named.dtype == object else named


def sample_categorical(chances: Floats, rng: np.random.Generator) -> Indices:
    """An action for each row of chances, by the Gumbel-max trick."""
    return (chances / rng.exponential(size=chances.shape)).argmax(axis=1)


def checked_mask(mask: Any, actions: Labels, leading: tuple[int, ...]) -> Flags | None:
    """A row of flags for each state. `leading` is empty for one state, and else holds their number."""
    if mask is None:
        return None
    shape = (*leading, len(actions))
    try:
        flags = np.asarray(mask)
    except ValueError:  # rows of different lengths
        flags = np.empty(0)
    if flags.shape != shape or flags.dtype.kind not in "biuf":
        raise InputError(f"mask must have the shape {shape}: a flag for each of {actions!r}.")
    return flags.astype(bool).reshape(-1, len(actions))
