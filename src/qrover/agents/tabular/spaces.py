"""A simulator's finite spaces as labels, and the table policy that gives its own kind of action."""

from typing import Any

import numpy as np

from qrover.core.labels import Labels
from qrover.policies.spaces import Composite, Discrete, Space, hashable


def labels_of(space: Space, name: str) -> Labels:
    """In the order of `space.indices`. Tuples are also found by the array or dict that they stand for."""
    if isinstance(space, Composite):
        parts, keys = list(space.parts), space.keys
    else:
        assert isinstance(space, Discrete)
        if not space.shape:
            return Labels(range(space.start[0], space.start[0] + space.options[0]))
        options, starts = (np.reshape(x, (space.shape[0], -1)).tolist() for x in (space.options, space.start))
        parts = [Discrete(tuple(n), tuple(x), space.shape[1:]) for n, x in zip(options, starts, strict=True)]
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
