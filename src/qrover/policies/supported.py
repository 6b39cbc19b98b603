"""The policy of a Q-network that was fitted to a log, held to the actions that the log supports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices, nest, unnest
from qrover.core.labels import Labels
from qrover.policies.base import StoredPolicy, named_actions
from qrover.policies.boosted import MeasuredPolicy, log_rarity, within_extent
from qrover.policies.features import Features
from qrover.policies.network import Network, standardise
from qrover.rl.exploration import greedy

ROWS_AT_ONCE = 1024  # which stay in the cache


class Trained(NamedTuple):
    network: Network
    weights: Array  # flat
    scaling: Array  # applied before the inputs are rounded to float32, which would lose a large offset
    unit: float = 1.0

    def __call__(self, inputs: Array) -> Floats:
        weights = self.network.unflatten(self.weights)
        parts = np.split(inputs, range(ROWS_AT_ONCE, len(inputs), ROWS_AT_ONCE))
        return self.unit * np.concatenate(
            [self.network(weights, standardise(x, self.scaling).astype(np.float32)) for x in parts]
        )


@dataclasses.dataclass(eq=False, repr=False)
class SupportedPolicy(MeasuredPolicy):
    """The action with the best Q-value, less `pull` for each factor e by which past practice made it rarer.

    One that it took less than `support` times as often as its likeliest is never chosen.
    """

    kind = "supported"

    features: Features
    actions: Labels
    q: Trained  # to be maximised
    practice: Trained  # logits
    support: float
    pull: float
    extent: Floats  # the lowest and highest point of the log
    cost: bool
    origin: dict[str, Any] | None = None  # as for a `FittedTable`

    def covers(self, state: Any) -> bool:
        """Whether each measurement is within the range that the log shows. Outside it, advice is a guess."""
        points = self.features.points([state])
        return bool(within_extent(points, self.extent)[0] and not np.isnan(points).any())

    def best(self, q: Floats, logits: Floats, mask: Flags | None = None) -> Indices:
        """From what the two networks say of some states."""
        rarity = log_rarity(logits, mask)
        return greedy(q + self.pull * rarity, np.exp(rarity) >= max(self.support, 1e-30))

    def choose(self, inputs: Array, mask: Flags | None = None) -> Indices:
        return self.best(self.q(inputs), self.practice(inputs), mask)

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        return named_actions(self.actions, self.choose(self._inputs(states), self._mask(mask, len(states))))

    def q_values(self, state: Any) -> Array:
        """An action that the log does not support is worth -inf, or costs inf."""
        inputs = self._inputs([state])
        supported = np.exp(log_rarity(self.practice(inputs))) >= self.support
        (q,) = np.where(supported, self.q(inputs), -np.inf)
        return -q if self.cost else q

    def to_stored(self) -> StoredPolicy:
        spec = {name: getattr(self, name) for name in ("support", "pull", "cost", "origin")}
        arrays = {"extent": self.extent}
        for name in ("features", "actions"):
            spec[name], own = getattr(self, name).to_stored()
            arrays |= nest(name, own)
        for name, each in (("q", self.q), ("practice", self.practice)):
            spec[name] = {"network": dataclasses.asdict(each.network), "unit": each.unit}
            arrays |= nest(name, {"weights": each.weights, "scaling": each.scaling})
        return StoredPolicy(spec, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        q, practice = (
            Trained(Network.from_json(spec[name]["network"]), **unnest(name, arrays), unit=spec[name]["unit"])
            for name in ("q", "practice")
        )
        features = Features.from_stored(spec["features"], unnest("features", arrays))
        actions = Labels.from_stored(spec["actions"], unnest("actions", arrays))
        rest = spec["support"], spec["pull"], arrays["extent"], spec["cost"], spec["origin"]
        return cls(features, actions, q, practice, *rest)

    def __repr__(self) -> str:
        return f"<SupportedPolicy {self.q.network}>"

    def _inputs(self, states: Sequence[Any] | Array) -> Array:
        points = self.features.points(states)
        self.features.refuse(
            np.isnan(points) | self.features.unseen(points), points, "which a network cannot take"
        )
        return self.features.inputs(points)
