"""States that are rows of measurements, perhaps with some columns of labels among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Labels, shown


@dataclass(frozen=True)
class Features:
    """Turns states into points: a number for each column, which for a label is its position."""

    names: tuple[str, ...]
    labels: tuple[Labels | None, ...]  # None for a measurement

    def points(self, states: Sequence[Any] | Array) -> Floats:
        """A state is a sequence in the order of the columns, a mapping by column, or a lone number.

        A data frame, or a row of one, that has all the columns is read by their names.
        """
        if set(self.names) <= set(getattr(states, "columns", ())):
            frame: Any = states
            columns = [frame[name].to_list() if any(self.labels) else frame[name] for name in self.names]
            states = list(zip(*columns, strict=True)) if any(self.labels) else np.column_stack(columns)
        shape = len(states), len(self.names)
        try:
            if any(self.labels) or (len(states) and (isinstance(states[0], tuple) or _has_keys(states[0]))):
                states = [self._point(state) for state in states]
            points = np.asarray(states, float).reshape(shape)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"a state is ({', '.join(self.names)}), not {shown(states[0])}.") from None
        if not (finite := np.isfinite(points)).all():
            row, column = np.argwhere(~finite)[0]
            raise InputError(f"{self.names[column]} is {points[row, column]}, not a finite number.")
        return points

    def states(self, points: Floats) -> Sequence[Any] | Array:
        """The inverse of `points`."""
        if not any(self.labels):
            return points if len(self.names) > 1 else points[:, 0]
        pairs = zip(self.labels, points.T, strict=True)
        return list(zip(*(own.take(x.astype(int)) if own else x.tolist() for own, x in pairs), strict=True))

    def inputs(self, points: Floats) -> Array:
        """What a network takes: the measurements, and a flag for each label."""
        if not any(self.labels):
            return points.astype(np.float32)
        pairs = zip(self.labels, points.T[:, :, None], strict=True)
        return np.hstack([x == np.arange(len(own)) if own else x for own, x in pairs], dtype=np.float32)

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

    def _point(self, state: Any) -> list[Any]:
        if _has_keys(state) and all(name in state for name in self.names):
            state = [state[name] for name in self.names]
        elif isinstance(state, Mapping) and len(state) > 1 and self.names[0] != "x0":
            # Only a log that was recorded from a simulator has its columns, x0 on, in the order of the keys.
            missing = next(name for name in self.names if name not in state)
            raise InputError(f"the state {shown(state)} has no {missing!r}. Give {', '.join(self.names)}.")
        elif _has_keys(state) and not isinstance(state, Mapping):
            state = list(state)
        columns = zip(self.names, self.labels, flattened(state), strict=True)
        return [labels.index(cell, name) if labels else cell for name, labels, cell in columns]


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
