"""A simulator's finite spaces as labels, and the table policy that gives its own kind of action."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Flags, Indices
from qrover.core.labels import Labels
from qrover.policy.base import Stored
from qrover.policy.spaces import Choice, Composite, Space, hashable, space_from_json
from qrover.policy.table import TablePolicy


def labels_of(space: Space, name: str) -> Labels:
    """In the order of `space.indices`. Tuples are also found by the array or dict that they stand for."""
    if isinstance(space, Composite):
        parts, keys = list(space.parts), space.keys
    else:
        assert isinstance(space, Choice)
        if not space.shape:
            return Labels(range(space.start[0], space.start[0] + space.options[0]))
        options, starts = (np.reshape(x, (space.shape[0], -1)).tolist() for x in (space.options, space.start))
        parts = [Choice(tuple(n), tuple(x), space.shape[1:]) for n, x in zip(options, starts, strict=True)]
        keys = None
    names = list(map(str, keys)) if keys else [f"{name}_{place}" for place in range(len(parts))]
    columns = {name: labels_of(part, name) for name, part in zip(names, parts, strict=True)}
    codes = np.indices([len(column) for column in columns.values()], np.int32).reshape(len(parts), -1)
    return Labels.of_columns(columns, codes.T)


class Positions(dict[Any, int]):
    """From an observation to its place among the labels, remembered because that is far quicker."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def __missing__(self, observation: Any) -> int:
        self[observation] = position = self.labels.index(observation, "observation")
        return position

    def of(self, observation: Any) -> int:
        try:
            return self[observation]
        except TypeError:
            return self[hashable(observation)]


class CompoundActionPolicy(TablePolicy):
    """For actions that are arrays, tuples or dicts. A mask may also flag the options of each part."""

    kind = "compound_table"
    space: Space

    def __call__(self, state: Any, mask: Any = None) -> Any:
        return self.batch([state], None if mask is None else [mask])[0]

    def _named(self, rows: Indices) -> Sequence[Any]:
        digits = np.transpose(np.unravel_index(self.action[rows], self.space.sizes))
        return [self.space.from_digits(each) for each in digits.tolist()]

    def _mask(self, mask: Any, leading: tuple[int, ...]) -> Flags | None:
        if mask is not None:
            mask = [self.space.flags(each) for each in mask] if leading else self.space.flags(mask)
        return super()._mask(mask, leading)

    def to_stored(self) -> Stored:
        spec, arrays = super().to_stored()
        return Stored(spec | {"space": self.space.to_json()}, arrays)

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        policy = super().from_stored(stored)
        policy.space = space_from_json(stored.spec["space"])
        return policy
