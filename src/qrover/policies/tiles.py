"""Tile coding: several coarse grids, each shifted a little, lie over the observation."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.policies.basis import Active, Basis
from qrover.policies.spaces import Box, Space, Values

HASHED_TILES = 65_521  # a prime; more tiles than this share their weights


def measurements(observations: Space) -> Flags:
    """Which columns of an encoded observation are numbers, and not the flags of a choice."""
    return np.concatenate([np.full(leaf.width, isinstance(leaf, Box)) for leaf in observations.leaves])


@dataclasses.dataclass(frozen=True)
class Tiles(Basis):
    """One feature of each tiling is 1. A measurement outside `low` to `high` counts as being at the edge.

    Each value of a discrete part of the observation has tilings of its own.
    """

    kind = "tiles"

    tilings: int
    tiles: int  # across the range of each measurement
    low: list[float]
    high: list[float]

    @property
    def size(self) -> int:
        return self._count * self.actions.count

    def active(self, states: Values, mask: Flags | None) -> Active:
        if self.observations.count:
            tile: Indices = (self.observations.digits(states) @ self._strides[1:])[:, None]
        else:
            tile = self._tiles_at(self.observations.encode(states))
        return Active(
            tile[:, None] % self._count + self._first_of_action, np.ones((1, 1, self.tilings)), mask
        )

    def _tiles_at(self, rows: Floats) -> Indices:
        measured, low, gain, shifts, codes = self._grid
        position = np.minimum(np.maximum((rows[:, measured] - low) * gain, 0), self.tiles)
        tile = (position[:, None] + shifts).astype(np.int64) @ self._strides[1 : len(low) + 1]
        tile += np.arange(self.tilings)
        return tile + (rows[:, ~measured].astype(np.int64) @ codes)[:, None] if len(codes) else tile

    @functools.cached_property
    def _choices(self) -> list[int]:
        return [size for leaf in self.observations.leaves for size in leaf.sizes]

    @functools.cached_property
    def _extents(self) -> list[int]:
        """A tile is a number with these digits: its tiling, its place on each axis, and each choice."""
        return [self.tilings, *[self.tiles + 1] * len(self.low), *self._choices]

    @functools.cached_property
    def _count(self) -> int:
        return min(math.prod(self._extents), HASHED_TILES)

    @functools.cached_property
    def _strides(self) -> Indices:
        strides = itertools.accumulate(self._extents[:-1], lambda a, b: a * b % self._count, initial=1)
        return np.array(list(strides))

    @functools.cached_property
    def _first_of_action(self) -> Indices:
        return self._count * np.arange(self.actions.count)[:, None]

    @functools.cached_property
    def _grid(self) -> tuple[Flags, Floats, Floats, Floats, Indices]:
        low, high = np.array(self.low), np.array(self.high)
        # Shifts of 1, 3, 5... steps on successive axes avoid the streaks that equal shifts leave.
        shifts = np.outer(np.arange(self.tilings), 2 * np.arange(len(low)) + 1) % self.tilings / self.tilings
        choices = zip(self._choices, self._strides[len(low) + 1 :], strict=True)
        codes = np.array([option * stride for size, stride in choices for option in range(size)], np.int64)
        return measurements(self.observations), low, self.tiles / (high - low), shifts, codes
