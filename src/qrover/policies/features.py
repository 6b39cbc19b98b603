"""States that are rows of measurements, perhaps with some columns of labels among them, and their bins."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, is_blank, short_repr

UNSEEN = "(unseen)"  # the bin of any label that the log does not show


@dataclass(frozen=True)
class Features:
    """Turns states into points: a number for each column, which for a label is its position."""

    names: tuple[str, ...]
    labels: tuple[Labels | None, ...]  # None for a measurement

    def points(self, states: Sequence[Label] | Array) -> Floats:
        """A state is a sequence in the order of the columns, a mapping by column, or a lone number.

        A data frame, or a row of one, that has all the columns is read by their names. A blank measurement is
        NaN, and a label that is not known is -1.
        """
        try:
            columns = zip(self.labels, self._columns(states), strict=True)
            cells = [_positions(labels, column) if labels else _numbers(column) for labels, column in columns]
            points = np.stack(cells, axis=1, dtype=float)
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, IndexError):
            given = (
                f"the columns {short_repr(list(states.columns))}"
                if hasattr(states, "columns")
                else short_repr(states[0])
            )
            raise InputError(f"a state is ({', '.join(self.names)}), not {given}.") from None
        self.refuse(np.isinf(points), points, "not a finite number")
        return points

    def renamed(self, names: Sequence[str] | None) -> "Features":
        if names is None:
            return self
        if isinstance(names, str) or not len(self.names) == len(names) == len(set(map(str, names))):
            raise InputError(
                f"names must have a different one for each of {', '.join(self.names)}, not "
                f"{short_repr(names)}."
            )
        return Features(tuple(map(str, names)), self.labels)

    def refuse(self, wrong: Flags, points: Floats, cause: str) -> None:
        """Raise an error that names the first of the `wrong` cells."""
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            cell = "a label that the log does not show" if self.labels[column] else points[row, column]
            raise InputError(f"{self.names[column]} is {cell}, {cause}.")

    def unseen(self, points: Floats) -> Flags:
        """For each cell, whether it is a label that is not known."""
        return (points < 0) & np.array([labels is not None for labels in self.labels])

    def states(self, points: Floats) -> Sequence[Label] | Array:
        """The inverse of `points`."""
        if not any(self.labels):
            return points if len(self.names) > 1 else points[:, 0]
        pairs = zip(self.labels, points.T, strict=True)
        columns = [labels.take(cells.astype(int)) if labels else cells.tolist() for labels, cells in pairs]
        return list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]

    def inputs(self, points: Floats) -> Array:
        """What a network takes: the measurements, and a one-hot encoding of each label."""
        if not any(self.labels):
            return points
        pairs = zip(self.labels, points.T[:, :, None], strict=True)
        columns = [cells == np.arange(len(labels)) if labels else cells for labels, cells in pairs]
        return np.hstack(columns, dtype=float)

    def to_stored(self) -> tuple[list[list[Any]], Arrays]:
        """The JSON part has a name and the stored labels, if any, for each column."""
        specs = []
        arrays: Arrays = {}
        for column, (name, labels) in enumerate(zip(self.names, self.labels, strict=True)):
            spec, stored = labels.to_stored() if labels else (None, {})
            specs.append([name, spec])
            arrays |= nest(str(column), stored)
        return specs, arrays

    @classmethod
    def from_stored(cls, specs: list[list[Any]], arrays: Arrays) -> Self:
        labels = [
            None if spec is None else Labels.from_stored(spec, unnest(str(column), arrays))
            for column, (_, spec) in enumerate(specs)
        ]
        return cls(tuple(name for name, _ in specs), tuple(labels))

    def _columns(self, states: Any) -> Sequence[Sequence[Label] | Array]:
        """`states` may be a frame of any library, an array or a list."""
        width, headers = len(self.names), list(getattr(states, "columns", ()))
        if set(self.names) <= set(headers):
            return [states[name] for name in self.names]
        if self._roots <= set(headers):
            columns = (states[name].to_list() for name in self._roots)
            states = [dict(zip(self._roots, row, strict=True)) for row in zip(*columns, strict=True)]
        elif set(headers) & set(self.names):
            missing = next(name for name in self.names if name not in headers)
            raise InputError(f"the frame has no column {missing!r}. Give {', '.join(self.names)}.")
        elif headers:
            states = states.to_numpy()
        if not len(states):
            return [[]] * width
        if any(self.labels) or isinstance(states[0], tuple) or _has_keys(states[0]):
            return list(zip(*map(self._cells, states), strict=True))
        return list(np.asarray(states).reshape(len(states), width).T)

    @functools.cached_property
    def _roots(self) -> set[str]:
        """The table's own columns, where a nested one was split into several."""
        return {re.split(r"[.\[]", name)[0] for name in self.names}

    @property
    def _unnamed(self) -> bool:
        """A log that was recorded from a simulator numbers its columns, in the order of `flattened`."""
        return all(name == f"x{column}" for column, name in enumerate(self.names))

    def _cells(self, state: Label) -> list[Label]:
        if not _has_keys(state):
            whole = len(self.labels) == 1 and isinstance(state, tuple) and state in (self.labels[0] or ())
            return [state] if whole else list(flattened(state))
        if all(name in state for name in self.names):
            return [state[name] for name in self.names]
        leaves = dict(_leaves("", dict(state)))
        for root in ("", *(f"{root}." for root in self._roots if len(self._roots) == 1)):
            if all(name.removeprefix(root) in leaves for name in self.names):
                return [leaves[name.removeprefix(root)] for name in self.names]
        if not isinstance(state, Mapping):
            return list(flattened(list(state)))
        if len(state) > 1 and not self._unnamed:
            missing = next(name for name in self.names if name not in leaves)
            raise InputError(
                f"the state {short_repr(state)} has no {missing!r}. Give {', '.join(self.names)}."
            )
        return list(flattened(state))


def labelled_points(
    states: Labels, positions: Indices | None = None, names: Sequence[str] = ()
) -> tuple[Features, Floats]:
    """Some labelled states as points, in which numbers are ordered. Tuples have a column for each part."""
    if parts := states.parts():
        columns = [(x, codes if positions is None else codes[positions]) for x, codes in parts.values()]
    else:
        kept = list(states) if positions is None else states.take(positions)
        split = all(isinstance(x, tuple) and len(x) == len(kept[0]) > 0 for x in kept)
        split = split and not any(isinstance(part, tuple) for part in kept[0])
        cells = list(zip(*kept, strict=True)) if split else []
        columns = [(own := Labels(dict.fromkeys(x)), own.find_all(x)) for x in cells]
        columns = columns or [(Labels(kept), np.arange(len(kept)))]
    numbers = [None if any(map(_is_code, labels[:1000])) else labels.as_numbers() for labels, _ in columns]
    if len(names) != len(columns):
        names = list(parts) or (["state"] if len(columns) == 1 else [f"x{j}" for j in range(len(columns))])
    own_labels = tuple(labels if x is None else None for x, (labels, _) in zip(numbers, columns, strict=True))
    points = [codes if x is None else x[codes] for x, (_, codes) in zip(numbers, columns, strict=True)]
    return Features(tuple(names), own_labels), np.stack(points, 1, dtype=float)


def _is_code(label: Label) -> bool:
    """Text such as "007" names something, and counts nothing."""
    return isinstance(label, str) and re.match(r"0\d", label) is not None


def observed_features(observations: Sequence[Label], named_parts: bool = False) -> Features:
    """Those of a simulator. They are numbered unless `named_parts` asks for the keys of a mapping."""
    named = named_parts and isinstance(observations[0], Mapping)

    def cells(observation: Label) -> list[Label]:
        return [cell for _, cell in _leaves("", observation)] if named else list(flattened(observation))

    first = cells(observations[0])
    columns = zip(*map(cells, observations), strict=True) if str in map(type, first) else zip(first)
    labels = tuple(Labels(sorted(set(x))) if isinstance(x[0], str) else None for x in columns)
    names = (
        [name for name, _ in _leaves("", observations[0])] if named else map("x{}".format, range(len(first)))
    )
    return Features(tuple(names), labels)


def _numbers(cells: Sequence[Label] | Array) -> Floats:
    try:
        return np.asarray(cells, float)
    except (TypeError, ValueError):
        return np.array([np.nan if is_blank(cell) else cell for cell in cells], float)


def _positions(labels: Labels, cells: Sequence[Label] | Array) -> Indices:
    cells = cells.to_list() if hasattr(cells, "to_list") else cells
    position = {cell: labels.find(cell) for cell in set(cells)}
    return np.array([position[cell] for cell in cells], int)


def _leaves(name: str, cell: Label) -> Iterator[tuple[str, Label]]:
    """The cells of a nested value, named as the columns of a table that was split."""
    if isinstance(cell, Mapping):
        for key, part in cell.items():
            yield from _leaves(f"{name}.{key}" if name else str(key), part)
    elif isinstance(cell, list | tuple) or np.ndim(cell):
        for position, part in enumerate(cell):
            yield from _leaves(f"{name}[{position}]", part)
    else:
        yield name, cell


def _has_keys(state: object) -> bool:
    return hasattr(state, "keys")  # a row of pandas has them too, and is no Mapping


def flattened(state: object) -> Iterator[Label]:
    """The cells of a nested observation, those of a mapping in the order of its keys."""
    if isinstance(state, Mapping):
        state = [state[key] for key in sorted(state)]
    if isinstance(state, np.ndarray):
        yield from state.ravel().tolist()
    elif isinstance(state, list | tuple):
        for part in state:
            yield from flattened(part)
    else:
        yield state


@dataclass(frozen=True)
class Bins:
    """State aggregation: each measurement is replaced by the name of its bin."""

    features: Features
    edges: tuple[Floats | None, ...]  # for each column, between its bins. An edge belongs to the bin above it

    @functools.cached_property
    def labels(self) -> list[Labels]:
        """The names of each column's bins."""
        return [
            labels or Labels([]) if edges is None else Labels([*_bin_names(edges), None])
            for labels, edges in zip(self.features.labels, self.edges, strict=True)
        ]

    def codes(self, points: Floats) -> list[Indices]:
        """For each column, the position of each point's bin. A blank measurement has the last one."""
        return [
            (cells if edges is None else edges.searchsorted(cells, "right") + np.isnan(cells)).astype(
                np.int32
            )
            for edges, cells in zip(self.edges, points.T, strict=True)
        ]

    def __call__(self, points: Floats) -> list[Label]:
        """The binned states."""
        pairs = zip(self.labels, self.codes(points), strict=True)
        columns = [Labels([*labels, UNSEEN]).take(codes) for labels, codes in pairs]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _bin_names(edges: Floats) -> list[str]:
    if not len(edges):
        return ["any"]
    for digits in range(6, 18):  # as few as tell the edges apart
        texts = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(texts)) == len(edges):
            break
    inner = [f"{low} to {high}" for low, high in itertools.pairwise(texts)]
    return [f"under {texts[0]}", *inner, f"{texts[-1]} and over"]
