"""A table for states that are measurements: each number stands for its bin."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Floats, Indices, nest, unnest
from qrover.core.labels import Labels
from qrover.policy.base import Policy, Stored
from qrover.policy.features import Features
from qrover.policy.fitted import FittedTable


@dataclass(frozen=True)
class Bins:
    features: Features
    edges: tuple[Floats | None, ...]  # for each column, between its bins. An edge belongs to the bin above it

    @functools.cached_property
    def labels(self) -> list[Labels]:
        """The names of each column's bins."""
        pairs = zip(self.features.labels, self.edges, strict=True)
        return [
            Labels(_names(edges)) if edges is not None else labels or Labels([]) for labels, edges in pairs
        ]

    def codes(self, points: Floats) -> list[Indices]:
        pairs = zip(self.edges, points.T, strict=True)
        return [
            (x if edges is None else edges.searchsorted(x, "right")).astype(np.int32) for edges, x in pairs
        ]

    def __call__(self, states: Sequence[Any] | Array) -> list[Any]:
        """The binned states."""
        columns = [
            own.take(x) for own, x in zip(self.labels, self.codes(self.features.points(states)), strict=True)
        ]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _names(edges: Floats) -> list[str]:
    if not len(edges):
        return ["any"]
    marks = next(
        texts for n in range(6, 18) if len(set(texts := [f"{x:.{n}g}" for x in edges])) == len(edges)
    )
    return [
        f"under {marks[0]}",
        *(f"{a} to {b}" for a, b in itertools.pairwise(marks)),
        f"{marks[-1]} and over",
    ]


@dataclass(frozen=True, eq=False, repr=False)
class BinnedPolicy(Policy):
    """Takes the measurements themselves. `table` knows the states by the names of their bins."""

    kind = "binned"

    bins: Bins
    table: FittedTable

    @property
    def actions(self) -> Labels:
        return self.table.actions

    def covers(self, state: Any) -> bool:
        return self.table.covers(self.bins([state])[0])

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        return self.table.batch(self.bins(states), mask)

    def sample(
        self, states: Sequence[Any] | Array, rng: np.random.Generator, mask: Any = None
    ) -> Sequence[Any] | Array:
        return self.table.sample(self.bins(states), rng, mask)

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        return self.table.probabilities(self.bins([state])[0], mask)

    def q_values(self, state: Any) -> Array:
        return self.table.q_values(self.bins([state])[0])

    def to_stored(self) -> Stored:
        table, (features, labels) = self.table.to_stored(), self.bins.features.to_stored()
        edges = {str(column): each for column, each in enumerate(self.bins.edges) if each is not None}
        arrays = nest("table", table.arrays) | nest("features", labels) | nest("edges", edges)
        return Stored({"table": table.spec, "features": features}, arrays)

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        spec, arrays = stored
        features = Features.from_stored(spec["features"], unnest("features", arrays))
        edges = tuple(arrays.get(f"edges/{column}") for column in range(len(features.names)))
        return cls(
            Bins(features, edges), FittedTable.from_stored(Stored(spec["table"], unnest("table", arrays)))
        )

    def __repr__(self) -> str:
        return f"<BinnedPolicy: {len(self.table.states):,} bins of {', '.join(self.bins.features.names)}>"
