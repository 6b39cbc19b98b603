"""Policies that hold a network: the greedy one of a Q-network, and those that a policy gradient trains."""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats
from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject
from qrover.policies.base import StoredPolicy
from qrover.policies.network import Network, standardise
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Action, Box, Mask, Observation, Space, Values, hashable, space_from_json
from qrover.rl import Tensor
from qrover.rl.exploration import greedy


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
        own: JsonObject = {name: spec[name] for name in cls._own_fields() if name in spec}
        return cls(*spaces, network, weights, arrays.get("scaling"), **own)

    @classmethod
    def _own_fields(cls) -> list[str]:
        shared = {field.name for field in dataclasses.fields(NetworkPolicy)}
        return [field.name for field in dataclasses.fields(cls) if field.name not in shared]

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
        return q + correction_of(hidden, self.baseline) if self.baseline else q


def correction_of(hidden: Array, weights: Sequence[float]) -> Floats:
    """A column, in float64: beside a large offset, float32 could not tell the actions apart."""
    return hidden.dot(np.array(weights[:-1])[:, None]) + weights[-1]


LARGEST_EXPONENT = 40.0
GROWTH = 3.0  # a policy gradient moves its outputs by only a few units, and these must span many magnitudes


def log_softmax(logits: Tensor, mask: Tensor, xp: ModuleType = np) -> Tensor:
    """A forbidden action gets a large finite penalty: -inf would turn gradients into NaN."""
    logits = logits if mask is None else xp.where(mask, logits, -1e9)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


class ActionScale(NamedTuple):
    """An output x is the action `centre + radius * x + up * g - down / g`, where g = exp(GROWTH * x).

    From -1 to 1, x spans a bounded range. Towards a missing bound the action grows exponentially, since
    nothing tells its unit.
    """

    box: Box
    centre: Floats
    radius: Floats
    growth: tuple[Floats, Floats] | None  # up and down

    @classmethod
    def of(cls, box: Box, any_unit: bool = True) -> Self:
        """Without `any_unit`, as in early run folders, a range over a million wide is taken as -1 to 1."""
        low, high = box.bounds
        bounded = np.isfinite(high - low) if any_unit else high - low <= 1e6
        start, end = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        centre, radius = (start + end) / 2, (end - start) / 2
        if bounded.all() or not any_unit:
            return cls(box, centre, radius, None)
        up, down = np.isinf(high), np.isinf(low)
        centre = np.select([up & ~down, down & ~up], [low, high], centre)
        share = np.where(up & down, 1 / (2 * GROWTH), 1.0)  # with no bound at all, it is x while x is small
        return cls(box, centre, radius * bounded, (up * share, down * share))

    def __call__(self, outputs: Floats) -> Array:
        """Rows of outputs as actions, clipped to their bounds."""
        box, actions = self.box, self.centre + self.radius * outputs
        if self.growth is not None:
            up, down = self.growth
            grown = np.exp(np.minimum(np.maximum(GROWTH * outputs, -LARGEST_EXPONENT), LARGEST_EXPONENT))
            actions = actions + up * grown - down / grown
        actions = np.minimum(np.maximum(actions, box.low), box.high)
        return actions.astype(box.type).reshape(len(outputs), *box.shape)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ActorPolicy(NetworkPolicy):
    """The network gives a preference for each discrete action.

    In a simulator it takes the likeliest action or, if `stochastic`, draws one by its `probabilities`.
    """

    kind = "actor"

    stochastic: bool = False

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        flags = self._flags(None if mask is None else [mask], [state])
        logits = self.scores(self.observations.encode([state])).astype(float)
        chances = np.exp(log_softmax(logits, flags))[0].tolist()
        return dict(zip(map(hashable, self.actions.values), chances, strict=True))

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        if not self.stochastic:
            return self.batch(states, mask)
        logits = self.scores(self.observations.encode(states))
        return self._named(greedy(logits + rng.gumbel(size=logits.shape), self._flags(mask, states)))

    def q_values(self, state: Observation) -> Array:
        raise InputError("A policy gradient learns no Q-values. See probabilities(), or train with dqn.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ContinuousPolicy(NetworkPolicy):
    """The network gives the action itself. The noise that explored in training is gone."""

    kind = "continuous"

    actions: Box
    any_unit: bool = False  # see `ActionScale.of`

    @functools.cached_property
    def scale(self) -> ActionScale:
        return ActionScale.of(self.actions, self.any_unit)

    def batch(self, states: Values, mask: Mask = None) -> Array:
        if mask is not None:
            raise InputError("Continuous actions take no mask.")
        return self.scale(self.scores(self.observations.encode(states)))

    def q_values(self, state: Observation) -> Array:
        raise InputError("A policy for continuous actions has no Q-values.")
