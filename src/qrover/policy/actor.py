"""Policies that a policy gradient trains."""

import dataclasses
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.core.errors import InputError
from qrover.policy.q_network import NetworkPolicy
from qrover.policy.scoring import greedy
from qrover.policy.spaces import Box, Values, hashable


def log_softmax(logits: Any, mask: Any, xp: Any = np) -> Any:
    """A forbidden action gets a large finite penalty: -inf would turn gradients into NaN."""
    logits = logits if mask is None else xp.where(mask, logits, -1e9)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def to_box(outputs: Floats, box: Box) -> Array:
    """Rows of outputs as actions: -1 to 1 spans a bounded range, and all are clipped to their bounds."""
    centre, radius = box.centre_and_radius
    actions = np.minimum(np.maximum(centre + radius * outputs, box.low), box.high)
    return actions.astype(box.type).reshape(len(outputs), *box.shape)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ActorPolicy(NetworkPolicy):
    """The network gives a preference for each discrete action.

    In a simulator it takes the likeliest action or, if `stochastic`, draws one by its `probabilities`.
    """

    kind = "actor"

    stochastic: bool = False

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        flags = self._flags(None if mask is None else [mask], [state])
        logits = self.scores(self.observations.encode([state])).astype(float)
        chances = np.exp(log_softmax(logits, flags))[0].tolist()
        return dict(zip(map(hashable, self.actions.values), chances, strict=True))

    def sample(self, states: Values, rng: np.random.Generator, mask: Any = None) -> Values:
        if not self.stochastic:
            return self.batch(states, mask)
        logits = self.scores(self.observations.encode(states))
        return self._named(greedy(logits + rng.gumbel(size=logits.shape), self._flags(mask, states)))

    def q_values(self, state: Any) -> Array:
        raise InputError("A policy gradient learns no Q-values. See probabilities(), or train with dqn.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ContinuousPolicy(NetworkPolicy):
    """The network gives the action itself. The noise that explored in training is gone."""

    kind = "continuous"

    actions: Box

    def batch(self, states: Values, mask: Any = None) -> Array:
        if mask is not None:
            raise InputError("Continuous actions take no mask.")
        return to_box(self.scores(self.observations.encode(states)), self.actions)

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        return {hashable(self(state, mask)): 1.0}

    def q_values(self, state: Any) -> Array:
        raise InputError("A policy for continuous actions has no Q-values.")
