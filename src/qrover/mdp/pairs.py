"""Grouping the lines of a table by their state and action."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrover.core.arrays import Indices
from qrover.mdp import kernels
from qrover.tables.codes import COMPILED_FROM, ranks


@dataclass(frozen=True)
class Pairs:
    keys: Indices  # the different ones, in rising order
    row_start: Indices  # where the outcomes of each begin
    places: Indices | None  # which outcome each line becomes; None if the lines are in order

    def arranged(self, column: Any) -> Any:
        """A column in the order of the outcomes. To scatter is twice as quick as to gather."""
        if column is None or self.places is None:
            return column
        moved = np.empty_like(column)
        moved[self.places] = column
        return moved

    def lines(self, outcomes: Indices) -> Indices:
        return outcomes if self.places is None else self._lines[outcomes]

    @functools.cached_property
    def _lines(self) -> Indices:
        return self.arranged(np.arange(self.row_start[-1]))


def by_pair(key: Indices) -> Pairs:
    """Lines with the same key keep their order."""
    if (key[1:] >= key[:-1]).all():
        row_start = np.concatenate([[0], np.flatnonzero(key[1:] != key[:-1]) + 1, [len(key)]])
        return Pairs(key[row_start[:-1]], row_start, None)
    keys, (row,) = ranks([key])
    row_start, places = np.zeros(len(keys) + 1, np.int64), np.empty(len(key), np.int64)
    if len(key) >= COMPILED_FROM:
        kernels.counting_sort(row, row_start, places)
    else:
        row_start[1:], places[row.argsort(kind="stable")] = np.bincount(row).cumsum(), np.arange(len(key))
    return Pairs(keys, row_start, places)
