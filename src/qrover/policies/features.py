"""States that are rows of measurements, perhaps with some columns of labels among them."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Labels, is_blank, short_repr


@dataclass(frozen=True)
class Features:
    """Turns states into points: a number for each column, which for a label is its position."""

    names: tuple[str, ...]
    labels: tuple[Labels | None, ...]  # None for a measurement

    def points(self, states: Sequence[Any] | Array) -> Floats:
        """A state is a sequence in the order of the columns, a mapping by column, or a lone number.

        A data frame, or a row of one, that has all the columns is read by their names. A blank measurement is
        NaN, and a label that is not known is -1.
        """
        try:
            columns = zip(self.labels, self._columns(states), strict=True)
            cells = [_positions(own, x) if own else _numbers(x) for own, x in columns]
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

    def refuse(self, wrong: Flags, points: Floats, cause: str) -> None:
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            cell = "a label that the log does not show" if self.labels[column] else points[row, column]
            raise InputError(f"{self.names[column]} is {cell}, {cause}.")

    def unseen(self, points: Floats) -> Flags:
        """For each cell, whether it is a label that is not known."""
        return (points < 0) & np.array([labels is not None for labels in self.labels])

    def states(self, points: Floats) -> Sequence[Any] | Array:
        """The inverse of `points`."""
        if not any(self.labels):
            return points if len(self.names) > 1 else points[:, 0]
        pairs = zip(self.labels, points.T, strict=True)
        columns = [own.take(x.astype(int)) if own else x.tolist() for own, x in pairs]
        return list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]

    def inputs(self, points: Floats) -> Array:
        """What a network takes: the measurements, and a flag for each label."""
        if not any(self.labels):
            return points
        pairs = zip(self.labels, points.T[:, :, None], strict=True)
        return np.hstack([x == np.arange(len(own)) if own else x for own, x in pairs], dtype=float)

    def to_stored(self) -> tuple[list[Any], Arrays]:
        specs = []
        arrays: Arrays = {}
        for column, (name, labels) in enumerate(zip(self.names, self.labels, strict=True)):
            spec, stored = labels.to_stored() if labels else (None, {})
            specs.append([name, spec])
            arrays |= nest(str(column), stored)
        return specs, arrays

    @classmethod
    def from_stored(cls, specs: list[Any], arrays: Arrays) -> Self:
        labels = [
            None if spec is None else Labels.from_stored(spec, unnest(str(column), arrays))
            for column, (_, spec) in enumerate(specs)
        ]
        return cls(tuple(name for name, _ in specs), tuple(labels))

    def _columns(self, states: Any) -> Sequence[Any]:
        width, heads = len(self.names), list(getattr(states, "columns", ()))
        if set(self.names) <= set(heads):
            return [states[name] for name in self.names]
        if self._roots <= set(heads):
            columns = (states[name].to_list() for name in self._roots)
            states = [dict(zip(self._roots, row, strict=True)) for row in zip(*columns, strict=True)]
        elif set(heads) & set(self.names):
            missing = next(name for name in self.names if name not in heads)
            raise InputError(f"the frame has no column {missing!r}. Give {', '.join(self.names)}.")
        elif heads:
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

    def _cells(self, state: Any) -> list[Any]:
        if not _has_keys(state):
            return list(flattened(state))
        if all(name in state for name in self.names):
            return [state[name] for name in self.names]
        leaves = dict(_leaves("", dict(state)))
        for root in ("", *(f"{root}." for root in self._roots if len(self._roots) == 1)):
            if all(name.removeprefix(root) in leaves for name in self.names):
                return [leaves[name.removeprefix(root)] for name in self.names]
        if not isinstance(state, Mapping):
            return list(flattened(list(state)))
        if len(state) > 1 and self.names[0] != "x0":
            # Only a log that was recorded from a simulator has its columns, x0 on, in the order of the keys.
            missing = next(name for name in self.names if name not in leaves)
            raise InputError(
                f"the state {short_repr(state)} has no {missing!r}. Give {', '.join(self.names)}."
            )
        return list(flattened(state))


def _numbers(cells: Any) -> Floats:
    try:
        return np.asarray(cells, float)
    except (TypeError, ValueError):
        return np.array([np.nan if is_blank(cell) else cell for cell in cells], float)


def _positions(labels: Labels, cells: Any) -> Indices:
    cells = cells.to_list() if hasattr(cells, "to_list") else cells
    found = {cell: labels.find(cell) for cell in set(cells)}
    return np.array([found[cell] for cell in cells], int)


def _leaves(name: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """The cells of a nested value, named as the columns of a table that was split."""
    if isinstance(cell, Mapping):
        for key, part in cell.items():
            yield from _leaves(f"{name}.{key}" if name else str(key), part)
    elif isinstance(cell, list | tuple) or np.ndim(cell):
        for position, part in enumerate(cell):
            yield from _leaves(f"{name}[{position}]", part)
    else:
        yield name, cell


def _has_keys(state: Any) -> bool:
    return hasattr(state, "keys")  # a row of pandas has them too, and is no Mapping


def flattened(state: Any) -> Iterator[Any]:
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
