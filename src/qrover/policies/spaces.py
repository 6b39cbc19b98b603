"""Observation and action spaces as plain data, so that a saved policy needs no Gymnasium."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Flags, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Label
from qrover.core.serialization import JsonObject

Observation = Any  # whatever a simulator shows: a number, an array, or a tuple or dict of those
Action = Any  # whatever it takes
Mask = Any  # flags for the allowed actions, in any of the forms that `Space.flags` reads; or None
Values = Sequence[Any] | Array  # several observations, or several actions

NO_BOUND = 1e30  # simulators often declare the largest float where they mean none
MOST_LISTED = 100_000  # values of a finite space; a larger one is handled choice by choice
_WIDE_TYPES = {"float64", "int64", "uint64", "int32", "uint32"}


class Space(ABC):
    """Turns a simulator's values into rows of features and, where they are finite in number, into indices."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features."""

    @property
    def leaves(self) -> list["Space"]:
        """The simple spaces inside, in the order of their features."""
        return [self]

    @property
    def declared(self) -> "Space":
        """The space as its simulator declares it, before any encoding was chosen for it."""
        return self

    @abstractmethod
    def encode(self, values: Values) -> Array:
        """A new array with a row of features for each value, in the least type that holds them."""

    def digits(self, values: Values) -> Indices:
        """For a finite space, a row for each value: every choice in it, counted from 0."""
        raise InputError("A continuous space has no list of values.")

    def from_digits(self, digits: Sequence[int]) -> Action:
        """The value as the simulator takes it."""
        raise InputError("A continuous space has no list of values.")

    def from_leaves(self, parts: Iterator[Any]) -> Any:
        """A value of this space, from one for each of its leaves."""
        return next(parts)

    def by_leaf(self, values: Values) -> list[Values]:
        """For each leaf, its part of each value."""
        return [values]

    @abstractmethod
    def to_json(self) -> JsonObject: ...

    @functools.cached_property
    def dtype(self) -> type:
        """The type that `encode` gives."""
        types = {leaf.type for leaf in self.leaves if isinstance(leaf, Box)}
        return np.uint8 if types <= {"uint8", "bool"} else np.float64 if types & _WIDE_TYPES else np.float32

    @functools.cached_property
    def measured(self) -> Flags:
        """Which features are numbers, and not the flags of a choice."""
        return np.concatenate([np.full(leaf.width, isinstance(leaf, Box)) for leaf in self.leaves])

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each discrete choice in it."""
        return tuple(size for leaf in self.leaves if isinstance(leaf, Discrete) for size in leaf.options)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of options of each choice; empty unless the space is finite."""
        return self.choices if all(isinstance(leaf, Discrete) for leaf in self.leaves) else ()

    @functools.cached_property
    def count(self) -> int:
        """The number of values; 0 unless the space is finite."""
        return math.prod(self.sizes) if self.sizes else 0

    @functools.cached_property
    def listed(self) -> bool:
        """Whether its `values` are few enough to list."""
        return 0 < self.count <= MOST_LISTED

    @functools.cached_property
    def mask_width(self) -> int:
        """A mask has a flag for each value of a listed space, and else for each option of each choice."""
        return self.count if self.listed else sum(self.choices)

    @functools.cached_property
    def values(self) -> list[Action]:
        """Every value of a finite space, in the order of `indices`."""
        return [self.from_digits(digits) for digits in np.ndindex(self.sizes)]

    def indices(self, values: Values) -> Indices:
        return np.ravel_multi_index(tuple(self.digits(values).T), self.sizes)

    def flags(self, mask: Mask) -> Flags:
        """`mask_width` flags, from those or from a mask for each choice, nested or side by side."""
        if isinstance(mask, JointFlags):
            return np.asarray(mask)
        parts = self._flags_by_choice(mask, self.listed)
        if len(parts) == 1:
            return parts[0]
        return functools.reduce(np.logical_and.outer, parts).ravel() if self.listed else np.concatenate(parts)

    def _flags_by_choice(self, mask: Mask, joint: bool) -> list[Flags]:
        """With `joint`, the flags may instead be one for each value, unless those would be as many."""
        flat, options = _flatten(mask), sum(self.choices)
        if len(self.choices) > 1 and flat.size == options:
            return np.split(flat, np.cumsum(self.choices)[:-1])
        if flat.size != (self.count if joint else options):
            choices = f"choices with {options} options in all"
            actions = f"{self.count} actions" + f", in {choices}" * (len(self.choices) > 1)
            raise InputError(
                f"The action mask has {flat.size} flags, but there are {actions if joint else choices}."
            )
        return [flat]

    def allows_any(self, flags: Flags) -> bool:
        """Whether one mask, or each of several, leaves an action to take."""
        if self.listed:
            return bool(flags.any() if flags.ndim == 1 else flags.any(-1).all())
        return bool(np.logical_or.reduceat(flags, np.cumsum((0, *self.choices[:-1])), axis=-1).all())

    @functools.cached_property
    def ambiguous_masks(self) -> bool:
        """Whether it has as many values as its choices have options."""
        return len(self.sizes) > 1 and self.count == sum(self.sizes)


class JointFlags(np.ndarray[Any, Any]):
    """Marks flags that are known to be one for each value of a space."""


def _is_nested(mask: Mask) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.dtype == object
    return isinstance(mask, dict) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))


def _flatten(mask: Mask) -> Flags:
    if _is_nested(mask):
        parts = [mask[key] for key in sorted(mask)] if isinstance(mask, dict) else mask
        return np.concatenate([_flatten(part) for part in parts])
    given = np.asarray(mask).ravel()
    flags = given.astype(bool)
    if given.dtype != bool and np.count_nonzero(flags != given):
        raise InputError(
            f"An action mask has 1 for an allowed action and 0 for a forbidden one, not {mask!r:.80}."
        )
    return flags


def as_rows(values: Values, shape: tuple[int, ...], dtype: type | None) -> Array:
    try:
        return np.array(values, dtype=dtype).reshape(len(values), math.prod(shape))
    except (TypeError, ValueError):
        fix = " If it has parts, such as a mask, declare a Dict space." * isinstance(values[0], dict)
        raise InputError(f"Expected numbers of shape {shape}, but got {values[0]!r:.80}.{fix}") from None


@dataclass(frozen=True)
class Box(Space):
    """An array of numbers. `low` and `high` have one entry for all, or one for each."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    type: str = "float32"

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Of each entry; infinite where it has none."""
        low, high = (np.broadcast_to(bound, self.width) for bound in (self.low, self.high))
        return np.where(low > -NO_BOUND, low, -np.inf), np.where(high < NO_BOUND, high, np.inf)

    def encode(self, values: Values) -> Array:
        rows = as_rows(values, self.shape, self.dtype)
        if self.dtype is not np.uint8 and np.count_nonzero(np.isfinite(rows)) < rows.size:
            row, column = np.argwhere(~np.isfinite(rows))[0]
            raise InputError(
                f"Entry {column} of the observation is {rows[row, column]}, not a finite number."
            )
        return rows

    def to_json(self) -> JsonObject:
        low, high = ([str(x) for x in bound] for bound in (self.low, self.high))  # JSON has no infinity
        return {"kind": "box", "shape": self.shape, "low": low, "high": high, "type": self.type}


@dataclass(frozen=True)
class Discrete(Space):
    """One whole number (`shape` is empty) or an array of them, each from its `start`. Encoded one-hot."""

    options: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...] = ()
    type: str = "int64"

    @property
    def width(self) -> int:
        return sum(self.options)

    def encode(self, values: Values) -> Array:
        rows = np.zeros((len(values), self.width), np.uint8)
        rows[np.arange(len(values))[:, None], self.digits(values) + self._first_feature] = 1
        return rows

    @functools.cached_property
    def _first_feature(self) -> Indices:
        return np.cumsum((0, *self.options[:-1]))

    def digits(self, values: Values) -> Indices:
        digits = as_rows(values, self.shape, float) - self.start
        inside = (digits >= 0) & (digits < self.options) & (digits == np.floor(digits))
        if not inside.all():
            row, column = np.argwhere(~inside)[0]
            first, last = self.start[column], self.start[column] + self.options[column] - 1
            raise InputError(f"{values[row]} is outside its space, the whole numbers from {first} to {last}.")
        return digits.astype(np.int64)

    def from_digits(self, digits: Sequence[int]) -> Action:
        value = np.add(digits, self.start)
        return value.reshape(self.shape).astype(self.type) if self.shape else int(value[0])

    def _flags_by_choice(self, mask: Mask, joint: bool) -> list[Flags]:
        """Gymnasium masks a MultiBinary with an int8 for each entry: 0 or 1 fixes it, and 2 frees it."""
        entries = getattr(mask, "shape", None) == self.shape and mask.dtype == np.int8
        if entries and set(self.options) == {2}:
            return [np.array([entry != 1, entry != 0]) for entry in mask.ravel()]
        return super()._flags_by_choice(mask, joint)

    def to_json(self) -> JsonObject:
        fields = {"options": self.options, "start": self.start, "shape": self.shape, "type": self.type}
        return {"kind": "choice", **fields}


@dataclass(frozen=True)
class Composite(Space):
    """A tuple of spaces or, with `keys`, a dict of them."""

    parts: tuple[Space, ...]
    keys: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def leaves(self) -> list[Space]:
        return [leaf for part in self.parts for leaf in part.leaves]

    @property
    def declared(self) -> Space:
        return Composite(tuple(part.declared for part in self.parts), self.keys)

    def from_leaves(self, parts: Iterator[Any]) -> Any:
        values = tuple(part.from_leaves(parts) for part in self.parts)
        return dict(zip(self.keys, values, strict=True)) if self.keys else values

    def by_leaf(self, values: Values) -> list[Values]:
        return [own for part, column in self.by_part(values) for own in part.by_leaf(column)]

    def by_part(self, values: Values) -> list[tuple[Space, Values]]:
        keys: Sequence[str | int] = self.keys or range(len(self.parts))
        try:
            return [
                (part, [value[key] for value in values]) for key, part in zip(keys, self.parts, strict=True)
            ]
        except (LookupError, TypeError):
            raise InputError(f"Expected the parts {list(keys)}, but got {values[0]!r:.80}.") from None

    def encode(self, values: Values) -> Array:
        return np.hstack([part.encode(column) for part, column in self.by_part(values)], dtype=self.dtype)

    def digits(self, values: Values) -> Indices:
        return np.hstack([part.digits(column) for part, column in self.by_part(values)])

    def from_digits(self, digits: Sequence[int]) -> Action:
        remaining = iter(digits)
        return self.from_leaves(
            leaf.from_digits([next(remaining) for _ in leaf.sizes]) for leaf in self.leaves
        )

    def _flags_by_choice(self, mask: Mask, joint: bool) -> list[Flags]:
        """A mask for each part may leave one free, with None."""
        if isinstance(mask, dict) and self.keys:
            for key in mask.keys() - set(self.keys):
                raise InputError(f"The action mask has the part {key!r}, but actions have {list(self.keys)}.")
            mask = [mask.get(key) for key in self.keys]
        if not (isinstance(mask, tuple | list) and _is_nested(mask) and len(mask) == len(self.parts)):
            return super()._flags_by_choice(mask, joint)
        flags: list[Flags] = []
        for part, own in zip(self.parts, mask, strict=True):
            free = [np.ones(size, bool) for size in part.choices]
            flags += free if own is None else part._flags_by_choice(own, joint)
        return flags

    def to_json(self) -> JsonObject:
        return {"kind": "composite", "parts": [part.to_json() for part in self.parts], "keys": self.keys}


@dataclass(frozen=True)
class Opaque(Space):
    """A space that does not say how its values become numbers, such as text or a graph."""

    name: str = field(default="Text", compare=False)

    @property
    def width(self) -> int:
        return 0

    def encode(self, values: Values) -> Array:
        raise self.refusal()

    def refusal(self) -> InputError:
        return InputError(
            f"A {self.name} observation space is not supported as it is. Give features=, a function from an "
            "observation to a list of numbers."
        )

    def to_json(self) -> JsonObject:
        return {"kind": "opaque"}


def hashable(value: Observation) -> Label:
    """An array, tuple or dict value in a form that can be the key of a mapping."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
