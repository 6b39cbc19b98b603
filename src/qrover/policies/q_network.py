"""Policies that hold a network, and the greedy one of a Q-network."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats
from qrover.policies.base import StoredPolicy
from qrover.policies.network import Network, standardise
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Space, space_from_json


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy(ScoringPolicy):
    """A subclass's own fields are stored as JSON."""

    observations: Space
    actions: Space
    network: Network
    weights: Arrays
    scaling: Array | None = None  # of the observations: see `standardise`

    def scores(self, features: Array) -> Floats:
        return self.network(self.weights, standardise(features, self.scaling))

    def to_stored(self) -> StoredPolicy:
        spec = {
            "observations": self.observations.to_json(),
            "actions": self.actions.to_json(),
            "network": dataclasses.asdict(self.network),
            **{name: getattr(self, name) for name in self._own_fields()},
        }
        return StoredPolicy(spec, self.weights | ({} if self.scaling is None else {"scaling": self.scaling}))

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        network = Network.from_json(spec["network"])
        spaces = space_from_json(spec["observations"]), space_from_json(spec["actions"])
        weights = {name: arrays[name].reshape(shape) for name, shape in network.shapes.items()}
        own: dict[str, Any] = {name: spec[name] for name in cls._own_fields() if name in spec}
        return cls(*spaces, network, weights, arrays.get("scaling"), **own)

    @classmethod
    def _own_fields(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)[len(dataclasses.fields(NetworkPolicy)) :]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.network}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QNetworkPolicy(NetworkPolicy):
    """One forward pass gives every action's Q-value, in the units of the simulator's rewards."""

    kind = "q_network"

    unit: float = 1.0  # the return that an output of 1 stands for
    # Where rewards were learned less an offset: weights on the last hidden layer, and a constant, for what
    # the offset adds to every Q-value of a state.
    baseline: Sequence[float] = ()

    def scores(self, features: Array) -> Floats:
        hidden = self.network.last_hidden(self.weights, standardise(features, self.scaling))
        q = self.unit * self.network.from_hidden(self.weights, hidden)[0]
        return q + baseline_of(hidden, self.baseline) if self.baseline else q


def baseline_of(hidden: Array, weights: Sequence[float]) -> Floats:
    """A column, in float64: beside a large offset, float32 could not tell the actions apart."""
    return hidden.dot(np.array(weights[:-1])[:, None]) + weights[-1]
