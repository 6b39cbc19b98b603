"""Policies that hold a network: the greedy one of a Q-network, and those of actors."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats
from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject
from qrover.policies.base import StoredPolicy
from qrover.policies.encodings import Computed, space_from_json
from qrover.policies.heads import ActionHeads, log_softmax
from qrover.policies.memory import Memory
from qrover.policies.network import Network, standardise
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Action, Composite, Mask, Observation, Space, Values, hashable
from qrover.rl.exploration import greedy


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy(ScoringPolicy):
    """A subclass's own fields are stored as JSON."""

    observations: Space
    actions: Space
    network: Network
    weights: Arrays
    scaling: Array | None = None  # of the observations: see `standardise`
    memory: Memory | None = None
    _carried: list[Array] = dataclasses.field(default_factory=list, init=False)  # empty between episodes

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_memory", self.memory is not None)

    def scores(self, features: Array) -> Floats:
        return self.network(self.weights, standardise(features, self.scaling))

    def reset(self) -> None:
        self._carried.clear()

    def batch(self, states: Values, mask: Mask = None) -> Values:
        """With memory, the states are the next ones of as many episodes, which run side by side."""
        return self._act(states, mask, None)

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        return self._act(states, mask, rng if self.stochastic else None)

    def q_values(self, state: Observation) -> Array:
        return self._scores_of(state)[0]

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        carried = list(self._carried)
        try:
            return super().probabilities(state, mask)
        finally:
            self._carried[:] = carried

    def same_shape(self, other: "NetworkPolicy") -> bool:
        """Whether its weights would mean the same in the other policy."""

        def shape(x: NetworkPolicy) -> tuple[object, ...]:
            squashed, unscaled = getattr(x, "squashed", False), x.scaling is None
            return x.kind, x.observations, x.actions, x.network, x.has_memory, squashed, unscaled

        return shape(self) == shape(other)

    def with_features(self, function: Callable[[Observation], object]) -> Self:
        """This policy with its feature function, which a run folder does not hold."""
        if not isinstance(self.observations, Computed):
            raise InputError("This policy was trained without a feature function, so it takes none.")
        return dataclasses.replace(
            self, observations=dataclasses.replace(self.observations, function=function)
        )

    def _act(self, states: Values, mask: Mask, rng: np.random.Generator | None) -> Values:
        flags, encoded = self._flags(mask, states), self.observations.encode(states)
        if self.memory is None:
            return self._choose(self.scores(encoded), flags, rng)
        state = self._observe(self.memory, encoded)
        actions = self._choose(self.scores(self.memory.read(state)), flags, rng)
        self._carried[:] = [self.memory.carry(state, self.actions.encode(actions))]
        return actions

    def _choose(self, scores: Floats, flags: Flags | None, rng: np.random.Generator | None) -> Values:
        """With `rng`, it draws by softmax, through the Gumbel-max trick."""
        return self._named(greedy(scores + rng.gumbel(size=scores.shape) if rng else scores, flags))

    def _scores_of(self, state: Observation) -> Floats:
        """One row. Asking takes no step, so the memory stays as it is."""
        encoded, memory = self.observations.encode([state]), self.memory
        return self.scores(memory.read(self._observe(memory, encoded)) if memory else encoded)

    def _observe(self, memory: Memory, encoded: Array) -> Array:
        carried = self._carried[0] if self._carried else memory.initial(len(encoded))
        if len(carried) != len(encoded):
            raise InputError(
                f"This policy remembers {len(carried)} episodes, and was given {len(encoded)} states. "
                "Call reset() to start new ones."
            )
        return memory.observe(carried, encoded)

    def to_stored(self) -> StoredPolicy:
        spec = {
            "observations": self.observations.to_json(),
            "actions": self.actions.to_json(),
            "network": dataclasses.asdict(self.network),
            "memory": self.memory and [self.memory.lags, self.memory.time_scales],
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
        memory = Memory(*spaces, size[0], tuple(size[1])) if (size := spec.get("memory")) else None
        return cls(*spaces, network, weights, arrays.get("scaling"), memory, **own)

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ActorPolicy(NetworkPolicy):
    """The network gives a preference for each discrete action.

    In a simulator it takes the likeliest action or, if `stochastic`, draws one by its `probabilities`.
    """

    kind = "actor"

    stochastic: bool = False

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        flags = self._flags(None if mask is None else [mask], [state])
        chances = np.exp(log_softmax(self._scores_of(state).astype(float), flags))[0].tolist()
        return dict(zip(map(hashable, self.actions.values), chances, strict=True))

    def q_values(self, state: Observation) -> Array:
        raise InputError("A policy gradient learns no Q-values. See probabilities(), or train with dqn.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FactoredPolicy(NetworkPolicy):
    """The network has a head for each part of an action: see `ActionHeads`.

    A continuous part is the head's mean, without the noise that explored in training. A discrete one is
    the likeliest option or, if `stochastic`, a drawn one.
    """

    kind = "factored"

    stochastic: bool = False
    squashed: bool = False  # whether the continuous outputs pass through tanh, as those of SAC do
    any_unit: bool = False  # see `ActionScale.of`

    @functools.cached_property
    def heads(self) -> ActionHeads:
        return ActionHeads(self.actions, any_unit=self.any_unit)

    def means_and_logits(self, scores: Floats) -> tuple[Floats, Floats]:
        means = scores[:, : self.heads.continuous]
        return np.tanh(means) if self.squashed else means, scores[:, self.heads.continuous :]

    def _choose(self, scores: Floats, flags: Flags | None, rng: np.random.Generator | None) -> Values:
        means, logits = self.means_and_logits(scores)
        digits, _ = self.heads.choose(logits + rng.gumbel(size=logits.shape) if rng else logits, flags)
        actions = self.heads.actions(means, digits)
        return actions if isinstance(self.actions, Composite) else np.array(actions)

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        flags, scores = self._flags(None if mask is None else [mask], [state]), self._scores_of(state)
        if self.actions.listed:
            chances = self.heads.joint_probabilities(scores[0].astype(float), flags).tolist()
            return dict(zip(map(hashable, self.actions.values), chances, strict=True))
        if self.stochastic and self.actions.choices:
            raise InputError(
                "This policy has too many actions to list their chances. Draw one with sample()."
            )
        return {hashable(self._choose(scores, flags, None)[0]): 1.0}

    def q_values(self, state: Observation) -> Array:
        raise InputError("A policy for continuous actions, or for actions of several parts, has no Q-values.")
