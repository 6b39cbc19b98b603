"""A table for states that are measurements: each number stands for its bin."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Floats, Indices, nest, unnest
from qrover.core.labels import Labels
from qrover.policies.base import StoredPolicy, named_actions
from qrover.policies.boosted import BehaviourModel, MeasuredPolicy, log_rarity
from qrover.policies.features import Features
from qrover.policies.fitted import FittedTable

UNSEEN = "(unseen)"  # stands for any label that the log does not show


@dataclass(frozen=True)
class Bins:
    features: Features
    edges: tuple[Floats | None, ...]  # for each column, between its bins. An edge belongs to the bin above it

    @functools.cached_property
    def labels(self) -> list[Labels]:
        """The names of each column's bins."""
        pairs = zip(self.features.labels, self.edges, strict=True)
        return [
            labels or Labels([]) if edges is None else Labels([*_names(edges), None])
            for labels, edges in pairs
        ]

    def codes(self, points: Floats) -> list[Indices]:
        """A blank measurement has the last bin."""

        def place(edges: Floats, cells: Floats) -> Indices:
            return edges.searchsorted(cells, "right") + np.isnan(cells)

        pairs = zip(self.edges, points.T, strict=True)
        return [(x if edges is None else place(edges, x)).astype(np.int32) for edges, x in pairs]

    def __call__(self, points: Floats) -> list[Any]:
        """The binned states."""
        pairs = zip(self.labels, self.codes(points), strict=True)
        columns = [Labels([*own, UNSEEN]).take(x) for own, x in pairs]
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


@dataclass(eq=False, repr=False)
class BinnedPolicy(MeasuredPolicy):
    """Takes the measurements themselves. `table` knows the states by the names of their bins.

    If past practice varied within the bins, `behaviour` is a model of it on the measurements. That is then
    followed where the table keeps past practice, and where the table's advice was never tried.
    """

    kind = "binned"

    bins: Bins
    table: FittedTable
    behaviour: BehaviourModel | None = None

    def __post_init__(self) -> None:
        self.features, self.actions = self.bins.features, self.table.actions

    def covers(self, state: Any) -> bool:
        return self.table.covers(self._binned([state])[0])

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        if self.behaviour is None:
            return self.table.batch(self._binned(states), mask)
        groups, flags = self.behaviour.groups, self._mask(mask, len(states))
        chosen = groups.totals(self.chances(states, mask)).argmax(axis=1)
        return named_actions(self.actions, groups.member(chosen, flags))

    def chances(self, states: Sequence[Any] | Array, mask: Any = None) -> Floats:
        points, flags = self.bins.features.points(states), self._mask(mask, len(states))
        if self.behaviour is None:
            return self.table.chances(self.bins(points), flags)
        groups = self.behaviour.groups
        rarity = log_rarity(self.behaviour.trees(self.behaviour.quantiser(points)), groups.allowed(flags))
        advised = groups.totals(self.table.chances(self.bins(points))) > 1 - 1e-6
        return groups.chances(self.behaviour.unless(advised, rarity.astype(float)), flags)

    def q_values(self, state: Any) -> Array:
        return self.table.q_values(self._binned([state])[0])

    def to_stored(self) -> StoredPolicy:
        table, (features, labels) = self.table.to_stored(), self.bins.features.to_stored()
        edges = {str(column): each for column, each in enumerate(self.bins.edges) if each is not None}
        arrays = nest("table", table.arrays) | nest("features", labels) | nest("edges", edges)
        arrays |= nest("behaviour", self.behaviour.to_stored()) if self.behaviour else {}
        return StoredPolicy({"table": table.spec, "features": features}, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        features = Features.from_stored(spec["features"], unnest("features", arrays))
        edges = tuple(arrays.get(f"edges/{column}") for column in range(len(features.names)))
        table = FittedTable.from_stored(StoredPolicy(spec["table"], unnest("table", arrays)))
        behaviour = BehaviourModel.from_stored(own) if (own := unnest("behaviour", arrays)) else None
        return cls(Bins(features, edges), table, behaviour)

    def _binned(self, states: Sequence[Any] | Array) -> list[Any]:
        return self.bins(self.bins.features.points(states))

    def __repr__(self) -> str:
        return f"<BinnedPolicy: {len(self.table.states):,} bins of {', '.join(self.bins.features.names)}>"
