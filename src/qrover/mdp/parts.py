"""States and actions as every combination of named parts, and as the arrays that a user's function gets."""

import keyword
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.interpolation import bracket
from qrover.core.labels import Label, Labels, distinct_labels, named_tuple, short_repr

Argument = Any  # an array, or a tuple or named tuple of them


def as_argument(labels: Sequence[Label]) -> Argument:
    """Labels as an array, or tuples of one length as an array for each place."""
    if all(isinstance(x, tuple) for x in labels) and len(set(map(len, labels))) == 1:
        return _like(labels[0], map(as_argument, zip(*labels, strict=True)))
    return _as_array(labels)


def map_arrays(function: Callable[[Array], Any], argument: Argument) -> Argument:
    if isinstance(argument, tuple):
        return _like(argument, (map_arrays(function, each) for each in argument))
    return function(argument)


def _like(example: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return getattr(example, "_make", tuple)(items)


def _as_array(labels: Sequence[Label]) -> Array:
    for kind in (str, (int, float, np.number, np.bool_)):
        if all(isinstance(x, kind) for x in labels):
            return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def check_names(names: Iterable[object], what: str) -> tuple[str, ...]:
    """Names that can be attributes."""
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name[0] == "_":
            raise InputError(
                f"a part of the {what} cannot be called {short_repr(name)}. Give it a name that Python "
                "allows for an attribute, such as 'on_order'."
            )
    return tuple(map(str, names))


class Part:
    """The values of one part. Those of a state that are floats are a grid."""

    def __init__(self, name: str, values: Iterable[Label] | int, may_be_grid: bool) -> None:
        self.name = name
        self.labels = Labels(values) if isinstance(values, range) else distinct_labels(values, name)
        if not len(self.labels):
            raise InputError(f"{name} has no values. Give it at least one.")
        self.range = values if isinstance(values, range) else None
        self._listed = None if self.range else _as_array(list(self.labels))
        self.is_grid = may_be_grid and self._is_float and len(self.labels) > 1
        if self.is_grid:
            self.labels = Labels(self.values.tolist())
            if not (np.isfinite(self.values).all() and (np.diff(self.values) > 0).all()):
                raise InputError(f"{name} is a grid, so its points must be finite and in rising order.")

    @property
    def _is_float(self) -> bool:
        return self._listed is not None and self._listed.dtype.kind == "f"

    @property
    def values(self) -> Array:
        return self.at(np.arange(len(self.labels))) if self._listed is None else self._listed

    def at(self, codes: Indices) -> Array:
        return self.labels.take_array(codes) if self._listed is None else self._listed[codes]

    def locate(self, values: Array) -> tuple[Indices, Floats | None, Flags | None]:
        """The position of each value; on a grid, the weight of the next point; and any that do not exist.

        Those are given the first position.
        """
        codes: Indices
        numeric = values.dtype.kind in "biuf"
        if self.is_grid and numeric:
            below, weight = bracket(self.values, values)
            missing = np.isnan(weight)
            return (below, np.nan_to_num(weight), missing) if missing.any() else (below, weight, None)
        if self.range and self.range.step == 1 and values.dtype.kind in "bi":
            codes = values.astype(np.int64, copy=False)
            codes = codes - self.range.start if self.range.start else codes
            if codes.view(np.uint64).max() < len(self.range):  # a negative number is then a huge one
                return codes, None, None
            missing = (codes < 0) | (codes >= len(self.range))
        elif self.values.dtype.kind in ("biuf" if numeric else "U") and values.dtype.kind in "biufU":
            order = self.values.argsort()
            codes = order[np.minimum(self.values[order].searchsorted(values), len(order) - 1)]
            missing = self.values[codes] != values
        else:
            codes = self.labels.find_all(values.ravel().tolist()).reshape(values.shape)
            missing = codes < 0
        return (np.where(missing, 0, codes), None, missing) if missing.any() else (codes, None, None)

    def why_not(self, value: object) -> str:
        """What to do about a value that this part lacks."""
        if isinstance(value, float) and value != value:
            return "Is there a division by 0, or a root or logarithm of a negative number?"
        if not isinstance(value, int | float) or self.values.dtype.kind not in "iuf":
            return f"Its values are {self.labels!r}."
        low, high = self.values.min().item(), self.values.max().item()
        if low < value < high:
            return f"Its values are {self.labels!r}. Round it, or give them as floats to make a grid."
        return (
            f"It runs from {low:,.10g} to {high:,.10g}. Widen that, cap it with np.clip, or forbid the "
            "action with allowed=."
        )


class Product:
    """Every combination of some parts, with the last part changing fastest."""

    def __init__(self, parts: Mapping[str, Iterable[Label] | int], what: str) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise InputError(
                f'{what}s must map each part\'s name to its values, as in {{"stock": range(31)}}.'
            )
        self.names = check_names(parts, what)
        self.parts = [Part(name, values, may_be_grid=what == "state") for name, values in parts.items()]
        self.sizes = [len(part.labels) for part in self.parts]
        self.count = math.prod(self.sizes)
        self.strides = [math.prod(self.sizes[j + 1 :]) for j in range(len(self.sizes))]
        self.grid = tuple(part.name for part in self.parts if part.is_grid)
        self._kind = what.capitalize()

    def at(self, indices: Indices) -> Argument:
        """A named tuple of arrays, each with the shape of `indices`."""
        codes = np.unravel_index(indices, self.sizes)
        return named_tuple(self._kind, self.names)._make(map(Part.at, self.parts, codes))

    def labels(self) -> Labels:
        codes = np.indices(self.sizes, np.int32).reshape(len(self.sizes), -1).T
        columns = {part.name: part.labels for part in self.parts}
        return Labels.of_columns(columns, codes, named_tuple(self._kind, self.names), self.grid)
