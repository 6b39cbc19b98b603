"""What every policy can do."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.serialization import JsonObject
from qrover.policies.spaces import Action, Mask, Observation, Values, hashable


class StoredPolicy(NamedTuple):
    """A policy as plain data: nothing in it is code."""

    spec: JsonObject
    arrays: Arrays


class Policy(ABC):
    """A rule π that picks an action in each state. A subclass of your own needs only `batch`.

    A `mask` has one flag for each action, in the policy's order of actions; only flagged ones are picked.
    """

    kind: ClassVar[str] = "function"  # the name that a run folder knows the class by
    stochastic: bool = False  # whether `sample` draws at random
    has_memory: bool = False  # whether actions depend on earlier steps; it then gets one episode at a time

    def __call__(self, state: Observation, mask: Mask = None) -> Action:
        """The best action."""
        (action,) = self.batch([state], None if mask is None else [mask])
        return action.item() if isinstance(action, np.generic) else action

    @abstractmethod
    def batch(self, states: Values, mask: Mask = None) -> Values:
        """The best action in each state. `mask` has a row for each."""

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        """The chance of each action."""
        return {hashable(self(state, mask)): 1.0}

    def q_values(self, state: Observation) -> Array:
        """The value of each action, in the policy's order of actions."""
        raise InputError("This policy has no Q-values.")

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        """An action for each state, drawn by `probabilities`. A stochastic policy overrides this."""
        return self.batch(states, mask)

    def reset(self) -> None:  # noqa: B027
        """Start an episode. A policy with memory overrides this."""

    def to_stored(self) -> StoredPolicy:
        """Code is never saved, so by default a run folder keeps nothing of a policy."""
        return StoredPolicy({}, {})

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> "Policy":
        return UnsavedPolicy()


class UnsavedPolicy(Policy):
    """What a run folder gives back in place of a policy that was the user's own code."""

    def batch(self, states: Values, mask: Mask = None) -> Values:
        raise InputError(
            "This run's policy was your own code, and code is never saved. "
            "Save your agent yourself, or have it give a qr.TablePolicy."
        )


def named_actions(actions: Labels, chosen: Indices) -> Values:
    """What `batch` gives: an array where the actions are integers, and otherwise a list."""
    named = actions.take_array(chosen)
    return named.tolist() if named.dtype == object else named


def sample_categorical(chances: Floats, rng: np.random.Generator) -> Indices:
    """An action for each row of chances, by the Gumbel-max trick."""
    return (chances / rng.exponential(size=chances.shape)).argmax(axis=1)


def checked_mask(mask: Mask, actions: Labels, leading: tuple[int, ...]) -> Flags | None:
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
