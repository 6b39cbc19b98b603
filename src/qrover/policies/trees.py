"""Sums of decision trees, evaluated with NumPy alone.

Every column is first put in bins. For each bin and tree, a bit mask tells which leaves a state in that bin
can reach. The masks of a state's columns have one bit in common, and that is its leaf. So no tree is walked
(Lucchese and others, "QuickScorer", 2015).
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats, Indices

BINS = 256  # for each column
BLANK = BINS - 1  # the bin of a blank measurement, and of a label that has no bin of its own
MOST_LEAVES = 16
# A perfect hash of a leaf's bit: the powers of two below 2**16 all have different remainders modulo 19.
SLOTS = 19
CELLS_AT_ONCE = 100_000  # states times trees, which stay in the cache


@dataclass(frozen=True)
class Quantiser:
    """Puts each column of a point in a bin."""

    edges: tuple[Floats | None, ...]  # between the bins of a measurement
    ranks: tuple[Indices | None, ...]  # the bin of each label, and last that of an unseen one

    def __call__(self, points: Floats) -> Array:
        codes = np.empty(points.shape, np.uint8, order="F")
        for column, (edges, ranks) in enumerate(zip(self.edges, self.ranks, strict=True)):
            cells = points[:, column]
            if edges is not None:
                codes[:, column] = np.where(np.isnan(cells), BLANK, edges.searchsorted(cells))
            elif ranks is not None:
                codes[:, column] = ranks[cells.astype(int)]
        return codes

    def to_stored(self) -> Arrays:
        parts = {"edges": self.edges, "ranks": self.ranks}
        return {
            f"{name}/{column}": array
            for name, arrays in parts.items()
            for column, array in enumerate(arrays)
            if array is not None
        }

    @classmethod
    def from_stored(cls, arrays: Arrays) -> Self:
        columns = range(len(arrays))  # each has either edges or ranks
        return cls(
            edges=tuple(arrays.get(f"edges/{column}") for column in columns),
            ranks=tuple(arrays.get(f"ranks/{column}") for column in columns),
        )


class Lookup(NamedTuple):
    """The tables by which trees are evaluated."""

    masks: dict[int, Array]  # for each column that is split on: bins by trees
    slots: Floats  # for each tree, SLOTS values of leaves
    owners: Floats  # trees by outputs: 1 where the tree adds to the output

    def __call__(self, columns: Sequence[Array] | Array) -> Floats:
        """The sums of the leaves, from the bins of each column."""
        reachable = (masks.take(columns[column], 0) for column, masks in self.masks.items())
        reached = functools.reduce(operator.and_, reachable)
        slot = reached - reached // SLOTS * SLOTS  # the remainder, which NumPy finds sooner this way
        return self.slots.take(slot + np.arange(0, len(self.slots), SLOTS), 0) @ self.owners


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Several outputs, each a constant plus the leaves of some trees."""

    intercept: Floats  # for each output
    output: Indices  # for each tree
    leaf_values: Floats  # trees by MOST_LEAVES
    tree: Indices  # for each split
    column: Indices
    goes_left: Array  # splits by BINS, as packed bits
    leaves: Array  # splits by 2: the masks of the leaves on the left and on the right

    @classmethod
    def constant(cls, intercept: Floats) -> Self:
        empty = np.empty(0, np.int32)
        return cls(
            intercept=np.asarray(intercept, float),
            output=empty,
            leaf_values=np.empty((0, MOST_LEAVES)),
            tree=empty,
            column=empty,
            goes_left=np.empty((0, BINS // 8), np.uint8),
            leaves=np.empty((0, 2), np.uint16),
        )

    @classmethod
    def sum(cls, parts: Sequence["Ensemble"], scale: float = 1.0) -> Self:
        first = np.cumsum([0, *(len(part.output) for part in parts)], dtype=np.int32)
        parts = [replace(part, tree=part.tree + start) for part, start in zip(parts, first, strict=False)]
        joined = {x.name: np.concatenate([getattr(part, x.name) for part in parts]) for x in fields(cls)}
        joined["intercept"] = scale * np.sum([part.intercept for part in parts], axis=0)
        joined["leaf_values"] *= scale
        return cls(**joined)

    def as_output(self, output: int, outputs: int) -> Self:
        """An ensemble of one output as one of several, of which the others are 0."""
        intercept = np.where(np.arange(outputs) == output, self.intercept, 0.0)
        return replace(self, intercept=intercept, output=self.output + output)

    def __call__(self, codes: Array) -> Floats:
        """A row of outputs for each row of bins."""
        result = np.tile(self.intercept.astype(np.float32), (len(codes), 1))
        if len(self.tree):
            step = 1 + CELLS_AT_ONCE // len(self.output)
            for first in range(0, len(codes), step):
                result[first : first + step] += self.lookup(codes[first : first + step].T)
        return result

    @functools.cached_property
    def lookup(self) -> Lookup:
        trees, all_leaves = len(self.output), np.zeros(len(self.output), np.uint16)
        np.bitwise_or.at(all_leaves, self.tree, self.leaves.sum(axis=1, dtype=np.uint16))
        # A split rules out the leaves on the side that a bin does not go to.
        allowed = ~np.where(np.unpackbits(self.goes_left, axis=1), self.leaves[:, 1:], self.leaves[:, :1])
        masks = {column: np.tile(all_leaves[:, None], BINS) for column in np.unique(self.column).tolist()}
        for tree, column, mask in zip(self.tree.tolist(), self.column.tolist(), allowed, strict=True):
            masks[column][tree] &= mask
        slots = np.zeros((trees, SLOTS), np.float32)
        slots[:, 2 ** np.arange(MOST_LEAVES) % SLOTS] = self.leaf_values
        owners = (self.output[:, None] == np.arange(len(self.intercept))).astype(np.float32)
        return Lookup({column: mask.T.copy() for column, mask in masks.items()}, slots.ravel(), owners)

    def to_stored(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}
