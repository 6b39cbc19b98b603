"""The features of each action that a linear policy weighs. They all take one sparse form."""

import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.policies.spaces import Box, Composite, Space, Values

FEATURES_KEY = "action_features"


class Active(NamedTuple):
    """`indices` into the weights, and `value`, by state, action and feature. The first two axes broadcast."""

    indices: Indices
    value: Floats
    allowed: Flags | None

    def scores(self, weights: Floats) -> Floats:
        """By state and action, and -inf where not allowed. `weights` may have a row for each state."""
        if weights.ndim == 1:
            taken = weights[self.indices]
        else:
            taken = weights[np.arange(len(weights))[:, None, None], self.indices]
        scores = (taken * self.value).sum(-1)
        return scores if self.allowed is None else np.where(self.allowed, scores, -np.inf)

    def of_actions(self, actions: Indices) -> tuple[Indices, Floats]:
        """The indices and values of one action in each state."""
        states = np.arange(len(actions))
        return (
            self.indices[states % len(self.indices), actions % self.indices.shape[1]],
            self.value[states % len(self.value), actions % self.value.shape[1]],
        )

    def dense(self, size: int) -> Floats:
        """For a single state, a row of all `size` features for each allowed action."""
        index, value = np.broadcast_arrays(self.indices[0], self.value[0])
        rows = np.zeros((len(index), size))
        np.put_along_axis(rows, index, value, axis=1)
        return rows if self.allowed is None else rows[self.allowed[0]]


@dataclasses.dataclass(frozen=True)
class Basis(ABC):
    """The fields after the two spaces are JSON."""

    kind: ClassVar[str]

    observations: Space
    actions: Space

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of weights."""

    @abstractmethod
    def active(self, states: Values, mask: Flags | None) -> Active: ...

    def to_json(self) -> dict[str, Any]:
        own = [field.name for field in dataclasses.fields(self)[2:] if field.compare]
        return {name: getattr(self, name) for name in own}

    @functools.cached_property
    def _in_order(self) -> Indices:
        return np.arange(self.size)

    def _shared(self, value: Floats, mask: Flags | None) -> Active:
        """Each action has features of its own, and all share one set of weights."""
        return Active(self._in_order.reshape(1, 1, -1), value, mask)

    def _separate(self, value: Floats, mask: Flags | None) -> Active:
        """The state has features, and each action has weights of its own."""
        return Active(self._in_order.reshape(1, self.actions.count, -1), value[:, None], mask)


@dataclasses.dataclass(frozen=True)
class Plain(Basis):
    """The observation less an `origin`, followed by a constant 1."""

    kind = "plain"

    origin: list[float] | float = 0.0

    @property
    def size(self) -> int:
        return (self.observations.width + 1) * self.actions.count

    @functools.cached_property
    def _origin(self) -> Floats:
        return np.array(self.origin, float)

    def active(self, states: Values, mask: Flags | None) -> Active:
        value = np.ones((len(states), self.observations.width + 1))
        value[:, :-1] = self.observations.encode(states) - self._origin
        return self._separate(value, mask)


def offered_features(observations: Space) -> Space | None:
    """The part of an observation that holds the features of each action, if it has one."""
    if not (isinstance(observations, Composite) and observations.keys):
        return None
    return dict(zip(observations.keys, observations.parts, strict=True)).get(FEATURES_KEY)


@dataclasses.dataclass(frozen=True)
class Offered(Basis):
    """The observation's "action_features"."""

    kind = "offered"

    names: list[str]

    @functools.cached_property
    def _matrix(self) -> Box:
        part, count = offered_features(self.observations), self.actions.count
        if not (isinstance(part, Box) and len(part.shape) == 2 and part.shape[0] == count):
            raise InputError(f"{FEATURES_KEY} must be a Box with a row for each of the {count} actions.")
        return dataclasses.replace(part, type="float32") if part.dtype is np.uint8 else part

    @property
    def size(self) -> int:
        return self._matrix.shape[1]

    def active(self, states: Values, mask: Flags | None) -> Active:
        if not all(isinstance(state, dict) and FEATURES_KEY in state for state in states):
            raise InputError(f"Expected an observation with {FEATURES_KEY!r}, but got {states[0]!r:.80}.")
        value = self._matrix.encode([state[FEATURES_KEY] for state in states])
        return self._shared(value.reshape(len(states), *self._matrix.shape).astype(float), mask)


@dataclasses.dataclass(frozen=True)
class Computed(Basis):
    """The user's function. Only its name is saved."""

    kind = "computed"

    name: str
    shape: list[int]  # of what one call gives
    by_action: bool  # it takes the action too
    function: Callable[..., Any] | None = dataclasses.field(default=None, compare=False)
    model: Any = dataclasses.field(default=None, compare=False)  # an MDP, whose labels the function takes

    @property
    def size(self) -> int:
        return self.shape[-1] * (1 if self._shares_weights else self.actions.count)

    @property
    def _shares_weights(self) -> bool:
        return self.by_action or len(self.shape) == 2

    def active(self, states: Values, mask: Flags | None) -> Active:
        if self.function is None:
            raise InputError(
                f"This policy needs its feature function, {self.name}, and code is never saved. "
                f"In Python, give it again: policy.with_features({self.name})."
            )
        actions: Any = self.actions.values
        live: Any = True
        if (model := self.model) is not None:  # its simulator numbers them, and takes any action at an end
            live = ~are_terminal(model, states)[:, None]
            states, actions = model.states.take(np.array(states)), model.actions
        if self.by_action:
            allowed = np.ones((len(states), self.actions.count), bool) if mask is None else mask
            value: Floats = np.zeros((*allowed.shape, self.size))
            for row, action in np.argwhere(allowed & live).tolist():
                value[row, action] = self._call(states[row], actions[action])
        else:
            value = np.array([self._call(state) for state in states]).reshape(len(states), *self.shape)
        if not np.isfinite(value).all():
            place = np.argwhere(~np.isfinite(value))[0]
            raise InputError(
                f"{self.name} gave {value[tuple(place)]} as feature {place[-1]} of the state "
                f"{states[place[0]]!r:.80}. A feature must be a finite number."
            )
        return self._shared(value, mask) if self._shares_weights else self._separate(value, mask)

    def _call(self, *arguments: Any) -> Floats:
        assert self.function is not None
        value = numbers_from(self.name, self.function(*arguments))
        if list(value.shape) != self.shape:
            raise InputError(
                f"{self.name} gave features of shape {value.shape} for the state {arguments[0]!r:.80}, "
                f"but the weights are for shape {tuple(self.shape)}. Always give the same features."
            )
        return value


def are_terminal(model: Any, states: Values) -> Flags:
    start, at = model.dynamics.state_start, np.asarray(states)
    return start[at] == start[at + 1]


def numbers_from(name: str, features: Any) -> Floats:
    try:
        if features is not None:  # NumPy would read it as NaN
            return np.array(features, float, ndmin=1)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must return a list or array of numbers, not {features!r:.80}.")


def takes_action(function: Any) -> bool:
    """Whether a feature function is `f(state, action)` rather than `f(state)`."""
    if not callable(function):
        raise InputError(f"features must be a function of (state) or (state, action), not {function!r:.80}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return False
    for count in (1, 2):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count == 2
    raise InputError(f"features must take (state) or (state, action), not {signature}.")
