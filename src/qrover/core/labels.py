"""The user's names for states and actions, and the numbers that kernels know them by."""

import collections
import contextlib
import datetime as dt
import functools
import math
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats, Indices, nest, unnest
from qrover.core.concurrency import refuse_if_forked
from qrover.core.errors import InputError, did_you_mean
from qrover.core.interpolation import bracket, weighted_sum
from qrover.core.serialization import JsonObject, as_text, dumps, json_label, loads, made_distinct

if TYPE_CHECKING:
    import polars as pl

MOST_SUGGESTED_FROM = 5_000  # labels that are searched for a near spelling
MOST_OPTIONS = 1_000_000
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 80
_SHORT_REPR.maxtuple = 20

Label = Any  # the user's name for a state or an action: any hashable value


def short_repr(label: object) -> str:
    """A label as an error quotes it."""
    try:
        return _SHORT_REPR.repr(label.tolist() if isinstance(label, np.generic | np.ndarray) else label)
    except ValueError:  # Python will not write out an integer of thousands of digits
        return "a huge number"


class Labels(Sequence[Label]):
    """Distinct hashable labels in a fixed order. Equal to a list of the same labels.

    A range or an array of integers is kept as it is, so millions cost little. A label is also found
    by another spelling, if no label is spelled that way: 3 by "3", a tuple by a list or an array.
    """

    columns: tuple[str, ...] = ()  # where each label is a tuple from several columns, their names
    grid: tuple[str, ...] = ()  # the columns between whose values there are others

    def __init__(self, labels: Iterable[Label]) -> None:
        self._items: Any  # a range, an array of integers or a list
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu":
            consecutive = len(labels) and (np.diff(labels) == 1).all()
            self._items = range(labels[0], int(labels[-1]) + 1) if consecutive else labels.copy()
        elif isinstance(labels, np.ndarray):
            self._items = [tuple(x) for x in labels.tolist()] if labels.ndim == 2 else labels.tolist()
        else:
            self._items = labels if isinstance(labels, range) else list(labels)

    @staticmethod
    def of(labels: "Iterable[Label] | int") -> "Labels":
        """Labels as they are, those of a collection, or 0 to n - 1 for a count."""
        if isinstance(labels, Labels):
            return labels
        return Labels(range(labels) if isinstance(labels, int | np.integer) else labels)

    @staticmethod
    def of_columns(
        columns: Mapping[str, "Labels"], codes: Indices, kind: type = tuple, grid: Sequence[str] = ()
    ) -> "Labels":
        """Tuples: label i has, from column j, the value at `codes[i, j]`. No two rows are the same.

        `kind` may be a named tuple's class. With a `grid`, all combinations must be there, in order.
        """
        return _TupleLabels(columns, codes, kind, grid)

    @staticmethod
    def of_named_tuples(labels: Sequence[Label]) -> "Labels":
        """With a column for each field, if all are named tuples of one class."""
        kinds = set(map(type, labels))
        if (
            len(kinds) != 1
            or not (issubclass(kind := kinds.pop(), tuple) and hasattr(kind, "_fields"))
            or not labels[0]
        ):
            return Labels(labels)
        columns, codes = {}, []
        for name, values in zip(labels[0]._fields, zip(*labels, strict=True), strict=True):
            columns[name] = Labels(dict.fromkeys(values))
            codes.append(np.fromiter(map(columns[name]._positions.__getitem__, values), np.int32))
        return _TupleLabels(columns, np.stack(codes, axis=1), kind)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: SupportsIndex | slice) -> Label:
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        item = self._items[index]
        return item.item() if isinstance(self._items, np.ndarray) else item

    def __iter__(self) -> Iterator[Label]:
        return iter(self._items.tolist() if isinstance(self._items, np.ndarray) else self._items)

    def __contains__(self, label: object) -> bool:
        return self.find(label) >= 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels | list | tuple | range):
            return NotImplemented
        mine, theirs = self._items, getattr(other, "_items", other)
        if isinstance(mine, range) and isinstance(theirs, range):
            return mine == theirs
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        more = f", ... {len(self):,} in all" if len(self) > 10 else ""
        return f"[{', '.join(map(short_repr, self[:10]))}{more}]"

    def find(self, label: Label) -> int:
        """The position of a label, or -1."""
        found = self._find_exactly(label)
        if found < 0:
            found = next((i for i in map(self._find_exactly, _spellings(label)) if i >= 0), -1)
        if found < 0 and isinstance(label, float):
            found = self._rounded.get(f"{label:.14g}", -1)
        return found

    def index(self, label: Label, what: str = "label") -> int:  # type: ignore[override]
        """The position of a label. `what` names it in the error: a state, or an action."""
        if (found := self.find(label)) < 0:
            raise InputError(f"there is no {what} {short_repr(label)}. {self._suggest(label)}")
        return found

    def find_all(self, labels: Iterable[Label]) -> Indices:
        """The position of each label, or -1."""
        if isinstance(labels, Labels) and labels == self:
            return np.arange(len(self))
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind == "i":
            if isinstance(self._items, range) and self._items.step == 1:
                found = labels.astype(np.int64) - self._items.start
                return np.where((found >= 0) & (found < len(self)), found, -1)
            distinct, inverse = np.unique(labels, return_inverse=True)
            return self.find_all(distinct.tolist())[inverse]
        return np.fromiter(map(self.find, labels.tolist() if isinstance(labels, np.ndarray) else labels), int)

    def indices(self, labels: Iterable[Label], what: str = "label") -> Indices:
        """The position of each label; an unknown one is refused."""
        known = labels if isinstance(labels, Sequence | np.ndarray) else list(labels)
        found = self.find_all(known)
        if len(found) and found.min() < 0:
            self.index(known[int(found.argmin())], what)
        return found

    def neighbours(self, labels: Iterable[Label], what: str = "label") -> tuple[Indices, Floats]:
        """A row of positions and of weights for each label: its own, or on a grid the corners of its cell."""
        positions = self.indices(labels, what)[:, None]
        return positions, np.ones(positions.shape)

    def describe(self, index: int) -> str:
        """A label in words, with the names of its parts: "stock 3 and ordered 0"."""
        if not self.columns:
            return short_repr(self[index])
        texts = (f"{x:.6g}" if isinstance(x, float) else short_repr(x) for x in self[index])
        return " and ".join(map("{} {}".format, self.columns, texts))

    def interpolate(self, values: Array, label: Label, what: str = "label") -> float:
        """The entry of a label, given one for each."""
        positions, weights = self.neighbours([label], what)
        return float(weighted_sum(weights, values[positions])[0])

    def take(self, indices: Indices) -> list[Label]:
        """The labels at some positions."""
        if isinstance(self._items, list):
            return list(map(self._items.__getitem__, np.asarray(indices).tolist()))
        return list(self.take_array(indices).tolist())

    def take_array(self, indices: Indices) -> Array:
        """The same as an array: of integers where the labels are, and otherwise of objects."""
        if isinstance(self._items, range):
            return self._items.start + self._items.step * np.asarray(indices, np.int64)
        return self._array[indices]

    def as_numbers(self) -> Floats | None:
        """If each is a number, or text that spells one. A blank is NaN."""
        if not all(type(x) in (int, float, str, type(None)) for x in self):
            return None
        try:
            numbers = np.array([math.nan if x is None else float(x) for x in self])
        except (ValueError, OverflowError):
            return None
        return None if np.isinf(numbers).any() else numbers

    def parts(self) -> dict[str, tuple["Labels", Any]]:
        """For tuples from named columns: each column's own labels, and which of them each tuple has."""
        return {}

    def to_columns(
        self, name: str, indices: Indices | None = None, prefix: str = "", taken: Sequence[str] = ()
    ) -> dict[str, "pl.Series"]:
        """The labels at `indices` (null at -1) as a column `name`; what no column can hold becomes text.

        Tuples from named columns go back into those, after `prefix`, and clear of the names in `taken`.
        """
        import polars as pl

        refuse_if_forked("polars")
        if indices is None:
            return {name: self._series.alias(name)}
        positions = pl.Series(indices, dtype=pl.Int64)
        return {name: self._series.gather(positions.set(positions < 0, None)).alias(name)}

    def to_stored(self) -> tuple[JsonObject, Arrays]:
        """JSON and arrays. An object of the user's own class is kept as text, by which it is still found."""
        if isinstance(self._items, range):
            return {"range": [self._items.start, self._items.stop, self._items.step]}, {}
        if isinstance(self._items, np.ndarray):
            return {}, {"integers": self._items}
        return {}, {"json": np.frombuffer(dumps(self._items), np.uint8)}

    @staticmethod
    def from_stored(spec: JsonObject, arrays: Arrays) -> "Labels":
        if "columns" in spec:
            parts = enumerate(spec["columns"])
            columns = {name: Labels.from_stored(part, unnest(str(j), arrays)) for j, (name, part) in parts}
            kind = named_tuple("Label", tuple(columns)) if spec.get("named") else tuple
            return _TupleLabels(columns, arrays["codes"], kind, spec.get("grid", ()))
        if "range" in spec:
            return Labels(range(*spec["range"]))
        return Labels(arrays["integers"] if "integers" in arrays else loads(arrays["json"].tobytes()))

    def _find_exactly(self, label: Label) -> int:
        try:
            if isinstance(self._items, range):  # for anything but an int, a range is searched one by one
                whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
                return self._items.index(int(label)) if whole else -1
            return self._positions.get(label, -1)
        except (TypeError, ValueError):
            return -1

    def _suggest(self, label: Label) -> str:
        if isinstance(self._items, range) and len(self) > 2 and self._items.step == 1:
            return f"They run from {self[0]} to {self[-1]}."
        if isinstance(label, str):
            return did_you_mean(label[:200], self[:MOST_SUGGESTED_FROM])
        return f"Choose from {self!r}."

    @functools.cached_property
    def _positions(self) -> dict[Label, int]:
        return dict(zip(self, range(len(self)), strict=True))

    @functools.cached_property
    def _rounded(self) -> dict[str, int]:
        """Floats by their first digits, so that 0.3 finds the 0.30000000000000004 of `linspace`."""
        floats = isinstance(self._items, list) and all(isinstance(x, float) for x in self._items)
        found = {f"{x:.14g}": place for place, x in enumerate(self._items)} if floats else {}
        return found if len(found) == len(self) else {}

    @functools.cached_property
    def _array(self) -> Array:
        if isinstance(self._items, np.ndarray):
            return self._items
        if all(type(x) is int and abs(x) < 2**63 for x in self):
            return np.array(self._items, np.int64)
        return np.fromiter(self, object, len(self))

    @functools.cached_property
    def _series(self) -> "pl.Series":
        import polars as pl

        if not isinstance(self._items, list):
            return pl.Series(self.take_array(np.arange(len(self))))
        values = self._items if set(map(type, self)) == {str} else [json_label(x) for x in self]
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) == 1 and not kinds & {tuple, frozenset, bytes}:
            with contextlib.suppress(OverflowError, TypeError):
                if (series := pl.Series(values)).dtype != pl.Object and series.n_unique() == len(series):
                    return series
        return pl.Series(made_distinct([as_text(x) for x in values]), dtype=pl.String)


def distinct_labels(labels_or_count: Iterable[Label] | int, what: str) -> Labels:
    """The labels of a user's collection or count, checked. `what` names them in the error."""
    try:
        labels = Labels.of(() if isinstance(labels_or_count, str) else labels_or_count)
        valid = 0 < len(labels) <= MOST_OPTIONS and len(set(labels)) == len(labels)
    except (TypeError, OverflowError):
        valid = False
    if not valid:
        raise InputError(
            f"{what} must be a list of 1 to {MOST_OPTIONS:,} different names, or a count, "
            f"not {short_repr(labels_or_count)}."
        )
    return labels


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class of named tuples. It is in no module, so they are pickled as plain ones."""
    methods = {
        "__slots__": (),
        "__reduce__": lambda self: (tuple, (tuple(self),)),
        "__repr__": lambda self: f"({', '.join(map('{}={!r}'.format, fields, self))})",
    }
    return type(name, (collections.namedtuple(name, fields, rename=True),), methods)


def is_blank(cell: object) -> bool:
    """Whether a value stands for an empty cell: None, NaN, pandas' NA, or text of spaces alone."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float | np.floating) and cell != cell) or repr(cell) == "<NA>"


def _as_number(label: Label) -> float:
    try:
        return float(label)
    except (TypeError, ValueError):
        return math.nan


def _spellings(label: Label) -> Iterator[Label]:
    """What else a label that was not found may be known as."""
    if is_blank(label):
        yield None
    # pandas holds a date as a datetime at midnight.
    if isinstance(label, dt.datetime) and label == label and label.time() == dt.time():
        yield from (label.date(), label.date().isoformat())
    yield (label := json_label(label))
    if isinstance(label, str):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                if str(number(label)) == label:
                    yield number(label)
    else:
        yield as_text(label)
        if type(label) in (int, float) and abs(label) < 2**53 and label == int(label):
            yield from (str(int(label)), str(float(label)))
        if isinstance(label, tuple) and len(label) == 1:
            yield label[0]


class _TupleLabels(Labels):
    """Tuples from named columns, stored as an integer code for each column."""

    def __init__(
        self, columns: Mapping[str, Labels], codes: Indices, kind: type = tuple, grid: Sequence[str] = ()
    ) -> None:
        self.columns, self._parts, self.grid = tuple(columns), list(columns.values()), tuple(grid)
        self._kind = kind
        self._items = self._codes = np.ascontiguousarray(codes, np.int32)

    def __getitem__(self, index: SupportsIndex | slice) -> Label:
        if isinstance(index, slice):
            return super().__getitem__(index)
        return tuple.__new__(self._kind, map(operator.getitem, self._parts, self._codes[index].tolist()))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kind": tuple}  # pickle cannot name a class that was made for the columns

    def __iter__(self) -> Iterator[Label]:
        return iter(self[:])

    def take(self, indices: Indices) -> list[Label]:
        rows = zip(*(part.take(self._codes[indices, j]) for j, part in enumerate(self._parts)), strict=True)
        return list(rows if self._kind is tuple else map(functools.partial(tuple.__new__, self._kind), rows))

    def take_array(self, indices: Indices) -> Array:
        return np.fromiter(self.take(indices), object, len(indices))

    def parts(self) -> dict[str, tuple[Labels, Any]]:
        return {name: (self._parts[j], self._codes[:, j]) for j, name in enumerate(self.columns)}

    def find(self, label: Label) -> int:
        if len(label := self._as_row(label)) != len(self._parts):
            return -1
        return int(self._search(np.array([[p.find(x) for p, x in zip(self._parts, label, strict=True)]]))[0])

    def neighbours(self, labels: Iterable[Label], what: str = "label") -> tuple[Indices, Floats]:
        if not self.grid:
            return super().neighbours(labels, what)
        rows = [self._as_row(label) for label in labels]
        for row in (row for row in rows if len(row) != len(self._parts)):
            self.index(row, what)
        positions, weights = np.zeros((len(rows), 1), np.int64), np.ones((len(rows), 1))
        for j, (name, part) in enumerate(zip(self.columns, self._parts, strict=True)):
            values, positions = [row[j] for row in rows], positions * len(part)
            if name not in self.grid:
                positions += part.indices(values, name)[:, None]
                continue
            below, weight = bracket(np.array(part[:]), np.fromiter(map(_as_number, values), float)[:, None])
            if np.isnan(weight).any():
                raise InputError(
                    f"the {what} {short_repr(tuple(rows[np.isnan(weight).argmax()]))} is off the grid: "
                    f"{name} runs from {part[0]:,.10g} to {part[-1]:,.10g}."
                )
            positions = np.hstack([positions + below, positions + below + 1])
            weights = np.hstack([weights * (1 - weight), weights * weight])
        return positions, weights

    def _as_row(self, label: Label) -> Sequence[Label]:
        """The parts of a label that is given by name, as an array, or as its only part."""
        if isinstance(label, Mapping):
            by_name = {str(key): part for key, part in label.items()}
            return [by_name[name] for name in self.columns if name in by_name]
        label = label.tolist() if isinstance(label, np.ndarray | np.generic) else label
        return label if isinstance(label, tuple | list) else [label]

    def find_all(self, labels: Iterable[Label]) -> Indices:
        width = len(self._parts)
        if isinstance(labels, _TupleLabels) and len(labels._parts) == width:
            theirs = labels.parts()
            names = self.columns if set(self.columns) == set(theirs) else labels.columns
            pairs = zip(self._parts, (theirs[name] for name in names), strict=True)
            codes = [mine.find_all(own)[code] for mine, (own, code) in pairs]
        elif isinstance(labels, np.ndarray) and labels.shape[1:] == (width,):
            codes = [part.find_all(labels[:, j]) for j, part in enumerate(self._parts)]
        else:
            rows = list(labels)
            if not rows or not all(isinstance(row, tuple | list) and len(row) == width for row in rows):
                return np.fromiter(map(self.find, rows), int)
            codes = [part.find_all([row[j] for row in rows]) for j, part in enumerate(self._parts)]
        return self._search(np.stack(codes, axis=1))

    def to_columns(
        self, name: str, indices: Indices | None = None, prefix: str = "", taken: Sequence[str] = ()
    ) -> dict[str, "pl.Series"]:
        codes = self._codes if indices is None else np.where(indices[:, None] < 0, -1, self._codes[indices])
        if any(prefix + column in taken for column in self.columns):
            prefix = f"{name}_"
        columns: dict[str, pl.Series] = {}
        for j, part in enumerate(self._parts):
            columns |= part.to_columns(prefix + self.columns[j], codes[:, j])
        return columns

    def to_stored(self) -> tuple[JsonObject, Arrays]:
        specs, arrays = [], {"codes": self._codes}
        for j, (spec, stored) in enumerate(part.to_stored() for part in self._parts):
            specs.append([self.columns[j], spec])
            arrays |= nest(str(j), stored)
        optional = {"grid": list(self.grid), "named": self._kind is not tuple}
        return {"columns": specs} | {name: x for name, x in optional.items() if x}, arrays

    def _suggest(self, label: Label) -> str:
        return f"Each is ({', '.join(self.columns)}), as in {self!r}."

    def _search(self, codes: Indices) -> Indices:
        keys, order = self._sorted
        if not len(keys):
            return np.full(len(codes), -1)
        wanted = self._keys(np.maximum(codes, 0))
        places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
        return np.where((keys[places] == wanted) & (codes >= 0).all(axis=1), order[places], -1)

    def _keys(self, codes: Indices) -> Array:
        """One sortable value for each row of codes."""
        sizes = [len(part) for part in self._parts]
        if math.prod(sizes) < 2**63:
            return codes @ np.array([math.prod(sizes[j + 1 :]) for j in range(len(sizes))], np.int64)
        return np.ascontiguousarray(codes, np.int32).view(f"V{4 * len(sizes)}")[:, 0]

    @functools.cached_property
    def _sorted(self) -> tuple[Array, Indices]:
        keys = self._keys(self._codes)
        order = keys.argsort()
        return keys[order], order
