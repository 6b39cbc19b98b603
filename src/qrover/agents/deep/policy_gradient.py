"""Advantages, and the updates of REINFORCE and PPO."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qrover.agents.deep.programs import cached
from qrover.agents.deep.q_learning import fresh_adam, of_action
from qrover.core.arrays import Array, Floats
from qrover.envs.rollout import Rollout
from qrover.policies.actor import log_softmax
from qrover.policies.network import Network, standardise

GRADIENT_LIMIT = 0.5
CRITIC_PACE = 3.0  # its learning rate, as a multiple of the actor's
SPREAD_PACE, SPREAD_RANGE = 2.0, (-5.0, 1.2)  # of a state's own part in the log of the spread


def advantages(rollout: Rollout, value: Floats, next_value: Floats, discount: float, decay: float) -> Floats:
    """Generalised advantage estimation. At a `decay` of 1, the return minus the value."""
    errors = (rollout.reward + discount * next_value * ~rollout.terminated - value) * rollout.live
    carried = discount * decay * ~rollout.ended
    for now in reversed(range(len(errors) - 1)):
        errors[now] += carried[now] * errors[now + 1]
    return errors


def clipped_objective(ratio: Any, advantage: Any, clip: Any) -> jax.Array:
    """PPO's objective. Where the ratio is 1, as in a first step, its gradient is that of REINFORCE."""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


class Samples(NamedTuple):
    observation: Array
    action: Array
    mask: Array | None
    log_probability: Floats  # under the policy that acted
    advantage: Floats
    value_target: Floats
    weight: Floats  # 0 for padding


class Rates(NamedTuple):
    learning_rate: Any
    clip: Any
    entropy: Any


class Weights(NamedTuple):
    """The actor's flat vector ends with the log of each continuous action's spread."""

    actor: Any
    critic: Any
    optimiser: Any


@dataclass(frozen=True)
class PolicyGradient:
    actor: Network
    critic: Network
    continuous: bool

    def initial(self, rng: np.random.Generator, spread: float) -> Weights:
        log_spread = np.full(self.actor.outputs * self.continuous, math.log(spread), np.float32)
        actor = np.concatenate([self.actor.initial(rng, 0.05), log_spread])
        critic = self.critic.initial(rng, 0.1)
        return Weights(actor, critic, fresh_adam((actor, critic)))

    def split(self, flat: Any) -> tuple[dict[str, Any], Any]:
        return self.actor.unflatten(flat), flat[self.actor.size :]

    def distribution(self, actor: Any, x: Any, xp: Any = np) -> tuple[Any, Any]:
        """The preferences for discrete actions; or the means of continuous ones, and their log spreads.

        With one spread for all states, an agent that must explore in flight can never hold still on landing.
        """
        weights, log_spread = actor
        outputs, own = self.actor.heads(weights, x, xp)
        if self.actor.side_outputs:
            log_spread = log_spread + xp.clip(SPREAD_PACE * own, *SPREAD_RANGE)
        return outputs, log_spread

    def likelihood(self, actor: Any, x: Any, action: Any, mask: Any, xp: Any = np) -> tuple[Any, Any]:
        """The log probability of each action and the entropy, but for constants."""
        outputs, log_spread = self.distribution(actor, x, xp)
        if self.continuous:
            distance = (action - outputs) / xp.exp(log_spread)
            return (-0.5 * distance**2 - log_spread).sum(-1), log_spread.sum(-1)
        logs = log_softmax(outputs, mask, xp)
        return of_action(logs, action, xp), -(xp.exp(logs) * logs).sum(-1)

    def loss(self, both: Any, batch: Samples, scaling: Any, rates: Rates) -> tuple[jax.Array, jax.Array]:
        actor, critic = both
        x = standardise(batch.observation, scaling, jnp)
        log_probability, entropy = self.likelihood(actor, x, batch.action, batch.mask, jnp)
        ratio = jnp.exp(jnp.minimum(log_probability - batch.log_probability, 10.0))
        gain = clipped_objective(ratio, batch.advantage, rates.clip) + rates.entropy * entropy
        error = (self.critic(critic, x, jnp)[:, 0] - batch.value_target) ** 2
        return jnp.mean(batch.weight * (error - gain)), jnp.mean(batch.weight * error)

    def update(self, weights: Weights, batch: Samples, scaling: Any, rates: Rates) -> tuple[Weights, Any]:
        both = self.split(weights.actor), self.critic.unflatten(weights.critic)
        ((actor, log_spread), critic), error = jax.grad(self.loss, has_aux=True)(both, batch, scaling, rates)
        flat = jnp.concatenate([self.actor.flatten(actor, jnp), log_spread]), self.critic.flatten(critic, jnp)
        limited = tuple(optax.projections.projection_l2_ball(each, GRADIENT_LIMIT) for each in flat)
        steps, optimiser = optax.scale_by_adam().update(limited, weights.optimiser)
        actor, critic = (rates.learning_rate * step for step in steps)
        new = weights.actor - actor, weights.critic - CRITIC_PACE * critic
        return Weights(*new, optimiser), error

    def updates(self, weights: Weights, samples: Samples, rows: Any, scaling: Any, rates: Any) -> Any:
        """An update for each mini-batch of `rows`."""

        def step(weights: Weights, rows: Any) -> tuple[Weights, Any]:
            return self.update(weights, jax.tree.map(lambda x: x[rows], samples), scaling, Rates(*rates))

        return jax.lax.scan(step, weights, rows)


updates = cached(PolicyGradient.updates)
