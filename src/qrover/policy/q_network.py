"""The greedy policy of a Q-network."""

import dataclasses
from typing import Self

from qrover.core.arrays import Array, Arrays, Floats
from qrover.policy.base import Stored
from qrover.policy.network import Network, standardise
from qrover.policy.scoring import ScoringPolicy
from qrover.policy.spaces import Space, space_from_json


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QNetworkPolicy(ScoringPolicy):
    """One forward pass gives every action's Q-value, in the units of the simulator's rewards."""

    kind = "q_network"

    observations: Space
    actions: Space
    network: Network
    weights: Arrays
    scaling: Array | None = None  # of the observations: see `standardise`
    unit: float = 1.0  # the return that an output of 1 stands for

    def scores(self, features: Array) -> Floats:
        return self.unit * self.network(self.weights, standardise(features, self.scaling))

    def to_stored(self) -> Stored:
        spec = {
            "observations": self.observations.to_json(),
            "actions": self.actions.to_json(),
            "network": dataclasses.asdict(self.network),
            "unit": self.unit,
        }
        return Stored(spec, self.weights | ({} if self.scaling is None else {"scaling": self.scaling}))

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        spec, arrays = stored
        network = Network.from_json(spec["network"])
        return cls(
            space_from_json(spec["observations"]),
            space_from_json(spec["actions"]),
            network,
            {name: arrays[name] for name in network.shapes()},
            arrays.get("scaling"),
            spec["unit"],
        )

    def __repr__(self) -> str:
        widths = (self.network.inputs, *self.network.hidden, self.network.outputs)
        return f"<QNetworkPolicy {'-'.join(map(str, widths))}>"
