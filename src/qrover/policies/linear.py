"""Linear function approximation: the features x(s, a), and the policy that maximises w · x(s, a)."""

import dataclasses
import functools
import inspect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.serialization import JsonObject
from qrover.policies.base import StoredPolicy
from qrover.policies.encodings import missing_function, numbers_from, space_from_json
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Box, Composite, Mask, Observation, Space, Values

FEATURES_KEY = "action_features"
HASHED_TILES = 65_521  # a prime; more tiles than this share their weights

FeatureFunction = Callable[..., object]  # of a state, or of a state and an action


class ActiveFeatures(NamedTuple):
    """Feature vectors in sparse form: `indices` into the weights, and the `value` of each.

    Both go by state, action and feature. The first two axes broadcast.
    """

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
    """The feature vectors x(s, a). The fields that a subclass adds are JSON."""

    kind: ClassVar[str]

    observations: Space
    actions: Space

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of weights."""

    @abstractmethod
    def active(self, states: Values, mask: Flags | None) -> ActiveFeatures: ...

    def to_json(self) -> JsonObject:
        stored = [field.name for field in dataclasses.fields(self) if field.compare]
        return {name: getattr(self, name) for name in stored if name not in ("observations", "actions")}

    @functools.cached_property
    def _in_order(self) -> Indices:
        return np.arange(self.size)

    def _shared(self, value: Floats, mask: Flags | None) -> ActiveFeatures:
        """Each action has features of its own, and all share one set of weights."""
        return ActiveFeatures(self._in_order.reshape(1, 1, -1), value, mask)

    def _separate(self, value: Floats, mask: Flags | None) -> ActiveFeatures:
        """The state has features, and each action has weights of its own."""
        return ActiveFeatures(self._in_order.reshape(1, self.actions.count, -1), value[:, None], mask)


@dataclasses.dataclass(frozen=True)
class ObservationBasis(Basis):
    """The observation less an `origin`, followed by a constant 1."""

    kind = "plain"

    origin: list[float] | float = 0.0

    @property
    def size(self) -> int:
        return (self.observations.width + 1) * self.actions.count

    @functools.cached_property
    def _origin(self) -> Floats:
        return np.array(self.origin, float)

    def active(self, states: Values, mask: Flags | None) -> ActiveFeatures:
        value = np.ones((len(states), self.observations.width + 1))
        value[:, :-1] = self.observations.encode(states) - self._origin
        return self._separate(value, mask)


def offered_features(observations: Space) -> Space | None:
    """The part of an observation that holds the features of each action, if it has one."""
    if not (isinstance(observations, Composite) and observations.keys):
        return None
    return dict(zip(observations.keys, observations.parts, strict=True)).get(FEATURES_KEY)


@dataclasses.dataclass(frozen=True)
class OfferedBasis(Basis):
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

    def active(self, states: Values, mask: Flags | None) -> ActiveFeatures:
        if not all(isinstance(state, dict) and FEATURES_KEY in state for state in states):
            raise InputError(f"Expected an observation with {FEATURES_KEY!r}, but got {states[0]!r:.80}.")
        value = self._matrix.encode([state[FEATURES_KEY] for state in states])
        return self._shared(value.reshape(len(states), *self._matrix.shape).astype(float), mask)


class ModelLabels(NamedTuple):
    """A feature function takes a model's labels, whereas the model's simulator numbers them."""

    states: Labels
    actions: Labels
    terminal: Flags


@dataclasses.dataclass(frozen=True)
class FunctionBasis(Basis):
    """The user's function. Only its name is saved."""

    kind = "computed"

    name: str
    shape: list[int]  # of what one call gives
    by_action: bool  # it takes the action too
    function: FeatureFunction | None = dataclasses.field(default=None, compare=False)
    model: ModelLabels | None = dataclasses.field(default=None, compare=False)

    @property
    def size(self) -> int:
        return self.shape[-1] * (1 if self._shares_weights else self.actions.count)

    @property
    def _shares_weights(self) -> bool:
        return self.by_action or len(self.shape) == 2

    def active(self, states: Values, mask: Flags | None) -> ActiveFeatures:
        if self.function is None:
            raise missing_function(self.name)
        actions: Values | Labels = self.actions.values
        acting: Flags | bool = True
        if (model := self.model) is not None:  # its simulator allows any action in a terminal state
            acting = ~model.terminal[np.array(states), None]
            states, actions = model.states.take(np.array(states)), model.actions
        if self.by_action:
            allowed = np.ones((len(states), self.actions.count), bool) if mask is None else mask
            value: Floats = np.zeros((*allowed.shape, self.size))
            for row, action in np.argwhere(allowed & acting).tolist():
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

    def _call(self, *arguments: object) -> Floats:
        assert self.function is not None
        value = numbers_from(self.name, self.function(*arguments))
        if list(value.shape) != self.shape:
            raise InputError(
                f"{self.name} gave features of shape {value.shape} for the state {arguments[0]!r:.80}, "
                f"but the weights are for shape {tuple(self.shape)}. Always give the same features."
            )
        return value


def takes_action(function: object) -> bool:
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


@dataclasses.dataclass(frozen=True)
class TileCoding(Basis):
    """Several coarse grids, each shifted a little (Sutton and Barto, 2018, section 9.5.4).

    One feature of each tiling is 1. A measurement outside `low` to `high` counts as being at the edge.
    Each value of a discrete part of the observation has tilings of its own.
    """

    kind = "tiles"

    tilings: int
    tiles: int  # across the range of each measurement
    low: list[float]
    high: list[float]

    @property
    def size(self) -> int:
        return self._count * self.actions.count

    def active(self, states: Values, mask: Flags | None) -> ActiveFeatures:
        if self.observations.count:
            tile: Indices = (self.observations.digits(states) @ self._strides[1:])[:, None]
        else:
            tile = self._tiles_at(self.observations.encode(states))
        return ActiveFeatures(
            tile[:, None] % self._count + self._first_of_action, np.ones((1, 1, self.tilings)), mask
        )

    def _tiles_at(self, rows: Floats) -> Indices:
        measured, low, gain, shifts, codes = self._grid
        position = np.minimum(np.maximum((rows[:, measured] - low) * gain, 0), self.tiles)
        tile = (position[:, None] + shifts).astype(np.int64) @ self._strides[1 : len(low) + 1]
        tile += np.arange(self.tilings)
        return tile + (rows[:, ~measured].astype(np.int64) @ codes)[:, None] if len(codes) else tile

    @functools.cached_property
    def _choices(self) -> list[int]:
        return [size for leaf in self.observations.leaves for size in leaf.sizes]

    @functools.cached_property
    def _extents(self) -> list[int]:
        """A tile is a number with these digits: its tiling, its place on each axis, and each choice."""
        return [self.tilings, *[self.tiles + 1] * len(self.low), *self._choices]

    @functools.cached_property
    def _count(self) -> int:
        return min(math.prod(self._extents), HASHED_TILES)

    @functools.cached_property
    def _strides(self) -> Indices:
        strides = itertools.accumulate(self._extents[:-1], lambda a, b: a * b % self._count, initial=1)
        return np.array(list(strides))

    @functools.cached_property
    def _first_of_action(self) -> Indices:
        return self._count * np.arange(self.actions.count)[:, None]

    @functools.cached_property
    def _grid(self) -> tuple[Flags, Floats, Floats, Floats, Indices]:
        low, high = np.array(self.low), np.array(self.high)
        # Shifts of 1, 3, 5... steps on successive axes avoid the streaks that equal shifts leave.
        shifts = np.outer(np.arange(self.tilings), 2 * np.arange(len(low)) + 1) % self.tilings / self.tilings
        choices = zip(self._choices, self._strides[len(low) + 1 :], strict=True)
        codes = np.array([option * stride for size, stride in choices for option in range(size)], np.int64)
        return self.observations.measured, low, self.tiles / (high - low), shifts, codes


BASES: dict[str, type[Basis]] = {
    each.kind: each for each in (ObservationBasis, TileCoding, OfferedBasis, FunctionBasis)
}


class LinearPolicy(ScoringPolicy):
    """A policy that scores each action by a weighted sum of its features.

    `q_values` are Q-values after `linear_q`; after `cross_entropy` they only rank the actions.

    Where rewards were learned less an offset, `baseline` gives back what that adds to every Q-value of a
    state: weights on the features of its best action, and a constant.
    """

    kind = "linear"

    def __init__(self, basis: Basis, weights: Floats, baseline: Floats | None = None) -> None:
        self.basis, self.weights, self.baseline = basis, np.array(weights, float), baseline
        self.observations, self.actions = basis.observations, basis.actions
        if self.weights.shape != (basis.size,):
            raise InputError(f"The features take {basis.size:,} weights, not {self.weights.size:,}.")

    def with_features(self, function: FeatureFunction) -> Self:
        """This policy with its feature function, which a run folder does not hold."""
        basis = self.basis
        if not isinstance(basis, FunctionBasis):
            raise InputError("This policy was trained without a feature function, so it takes none.")
        if takes_action(function) != basis.by_action:
            arguments = "(state, action)" if basis.by_action else "(state)"
            raise InputError(f"The policy was trained on {basis.name}{arguments}. Give that function.")
        return type(self)(dataclasses.replace(basis, function=function), self.weights, self.baseline)

    def scores(self, features: Values) -> Floats:
        """Takes observations as they are, since a basis does its own encoding."""
        return self.values(self.basis.active(features, self._flags(None, features)))

    def values(self, active: ActiveFeatures) -> Floats:
        scores = active.scores(self.weights)
        if self.baseline is None:
            return scores
        of_best = np.take_along_axis(active.scores(self.baseline[:-1]), scores.argmax(-1)[:, None], -1)
        return scores + of_best + self.baseline[-1]

    def q_values(self, state: Observation) -> Array:
        return self.scores([state])[0]

    def batch(self, states: Values, mask: Mask = None) -> Values:
        return self._named(
            self.basis.active(states, self._flags(mask, states)).scores(self.weights).argmax(-1)
        )

    def to_stored(self) -> StoredPolicy:
        spaces = {"observations": self.observations.to_json(), "actions": self.actions.to_json()}
        spec = {**spaces, "basis": self.basis.kind, "fields": self.basis.to_json()}
        baseline = {} if self.baseline is None else {"baseline": self.baseline}
        return StoredPolicy(spec, {"weights": self.weights} | baseline)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        spaces = space_from_json(spec["observations"]), space_from_json(spec["actions"])
        return cls(BASES[spec["basis"]](*spaces, **spec["fields"]), arrays["weights"], arrays.get("baseline"))

    def __repr__(self) -> str:
        return f"<LinearPolicy: {self.basis.size:,} weights on {self.basis.kind} features>"
