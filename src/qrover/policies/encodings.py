"""Encodings that a declared space does not imply: labels, grids of codes, and the user's own features."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qrover.core.arrays import Array, Indices
from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject
from qrover.policies.spaces import Box, Composite, Discrete, Observation, Opaque, Space, Values, as_rows


@dataclass(frozen=True)
class Text(Space):
    """Text with few distinct values, encoded one-hot. A label that is not among them sets no flag."""

    labels: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.labels)

    @property
    def declared(self) -> Space:
        return Opaque()

    def encode(self, values: Values) -> Array:
        return np.array([[value == label for label in self.labels] for value in values], np.uint8)

    def to_json(self) -> JsonObject:
        return {"kind": "text", "labels": self.labels}


@dataclass(frozen=True)
class Codes(Space):
    """A grid of small whole numbers that name things, such as walls and doors.

    Each cell has a flag for each code that a channel is known to hold. One more feature for each channel
    holds any other code as a number, so that one which appears late is still told from the rest.
    """

    box: Box
    known: tuple[tuple[int, ...], ...]  # for each channel
    channel_axis: int | None  # of the box

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the features: the grid's sides, and then those of one cell."""
        return *entries_by_channel(self.box, self.channel_axis).shape[:-1], sum(
            len(x) + 1 for x in self.known
        )

    @property
    def declared(self) -> Space:
        return self.box

    def encode(self, values: Values) -> Array:
        return self.of_entries(as_rows(values, self.box.shape, np.float32)).astype(np.uint8)

    def of_entries(self, entries: Array) -> Array:
        """The features of rows of the box's entries, as floats. ONNX traces this."""
        source, code, known = self._layout
        other = np.minimum(np.abs(entries) + 1, 255)
        for codes in known:
            other = np.where(entries == codes, 0, other)
        return (entries[:, source] == code).astype(np.float32) + other[:, source] * np.isnan(code)

    @functools.cached_property
    def _layout(self) -> tuple[Indices, Array, Array]:
        """Each feature's entry, and its code or NaN; and a column for each entry, with its known codes."""
        entries = entries_by_channel(self.box, self.channel_axis).reshape(-1, len(self.known))
        channel, code = zip(
            *[(i, x) for i, own in enumerate(self.known) for x in (*own, math.nan)], strict=True
        )
        known = np.empty((max(map(len, self.known)), self.box.width), np.float32)
        for own, columns in zip(self.known, entries.T, strict=True):
            known[:, columns] = np.resize(own, len(known))[:, None]
        return entries[:, channel].ravel(), np.tile(np.array(code, np.float32), len(entries)), known

    def to_json(self) -> JsonObject:
        return {"kind": "codes", "box": self.box.to_json(), "known": self.known, "axis": self.channel_axis}


def entries_by_channel(box: Box, channel_axis: int | None) -> Indices:
    """The positions of a box's entries, in the shape of its grid, with the channels last."""
    positions = np.arange(box.width).reshape(box.shape)
    return positions[..., None] if channel_axis is None else np.moveaxis(positions, channel_axis, -1)


@dataclass(frozen=True)
class Computed(Space):
    """The numbers that a function of the user's makes of an observation. Only its name is saved."""

    source: Space
    name: str = field(compare=False)
    size: int
    function: Callable[[Observation], object] | None = None

    @property
    def width(self) -> int:
        return self.size

    @property
    def leaves(self) -> list[Space]:
        return [Box((self.size,), (-math.inf,), (math.inf,), "float64")]

    @property
    def declared(self) -> Space:
        return self.source

    def encode(self, values: Values) -> Array:
        if self.function is None:
            raise missing_function(self.name)
        rows = np.empty((len(values), self.size))
        for row, value in zip(rows, values, strict=True):
            numbers = numbers_from(self.name, self.function(value)).ravel()
            if len(numbers) != self.size or not np.isfinite(numbers).all():
                raise InputError(
                    f"{self.name} must always give {self.size} finite numbers, but gave {numbers!r:.80} for "
                    f"the state {value!r:.80}."
                )
            row[:] = numbers
        return rows

    def to_json(self) -> JsonObject:
        return {"kind": "computed", "source": self.source.to_json(), "name": self.name, "size": self.size}


def function_name(function: object) -> str:
    return getattr(function, "__name__", "features").replace("<lambda>", "features")


def missing_function(name: str) -> InputError:
    return InputError(
        f"This policy needs its feature function, {name}, and code is never saved. "
        f"In Python, give it again: policy.with_features({name})."
    )


def numbers_from(name: str, features: object) -> Array:
    try:
        if features is not None:  # NumPy would read it as NaN
            return np.array(features, float, ndmin=1)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must return a list or array of numbers, not {features!r:.80}.")


def space_from_json(spec: JsonObject) -> Space:
    match spec["kind"]:
        case "composite":
            return Composite(tuple(map(space_from_json, spec["parts"])), spec["keys"] and tuple(spec["keys"]))
        case "choice":
            return Discrete(tuple(spec["options"]), tuple(spec["start"]), tuple(spec["shape"]), spec["type"])
        case "opaque":
            return Opaque()
        case "text":
            return Text(tuple(spec["labels"]))
        case "codes":
            return Codes(_box_from_json(spec["box"]), tuple(map(tuple, spec["known"])), spec["axis"])
        case "computed":
            return Computed(space_from_json(spec["source"]), spec["name"], spec["size"])
    return _box_from_json(spec)


def _box_from_json(spec: JsonObject) -> Box:
    low, high = (tuple(map(float, spec[bound])) for bound in ("low", "high"))
    return Box(tuple(spec["shape"]), low, high, spec["type"])
