"""Policies that a policy gradient trains."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.core.errors import InputError
from qrover.policies.q_network import NetworkPolicy
from qrover.policies.scoring import greedy
from qrover.policies.spaces import Box, Values, hashable

LARGEST_EXPONENT = 40.0
PACE = 3.0  # a policy gradient moves its outputs by only a few units, and these must span many magnitudes


def log_softmax(logits: Any, mask: Any, xp: Any = np) -> Any:
    """A forbidden action gets a large finite penalty: -inf would turn gradients into NaN."""
    logits = logits if mask is None else xp.where(mask, logits, -1e9)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


class ActionScale(NamedTuple):
    """Turns an output x into the action `centre + radius * x + up * g - down / g`, where g is exp(PACE * x).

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
        share = np.where(up & down, 1 / (2 * PACE), 1.0)  # with no bound at all, it is x while x is small
        return cls(box, centre, radius * bounded, (up * share, down * share))

    def __call__(self, outputs: Floats) -> Array:
        """Rows of outputs as actions, clipped to their bounds."""
        box, actions = self.box, self.centre + self.radius * outputs
        if self.growth is not None:
            up, down = self.growth
            grown = np.exp(np.minimum(np.maximum(PACE * outputs, -LARGEST_EXPONENT), LARGEST_EXPONENT))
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
    any_unit: bool = False  # see `ActionScale.of`

    @functools.cached_property
    def scale(self) -> ActionScale:
        return ActionScale.of(self.actions, self.any_unit)

    def batch(self, states: Values, mask: Any = None) -> Array:
        if mask is not None:
            raise InputError("Continuous actions take no mask.")
        return self.scale(self.scores(self.observations.encode(states)))

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        return {hashable(self(state, mask)): 1.0}

    def q_values(self, state: Any) -> Array:
        raise InputError("A policy for continuous actions has no Q-values.")
