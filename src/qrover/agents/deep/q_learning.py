"""The Q-learning update of a network, as pure JAX functions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qrover.agents.deep.programs import cached
from qrover.agents.deep.replay import Transitions
from qrover.core.arrays import Array
from qrover.policies.network import Network, standardise

NOISE_FLOOR = 0.1  # of the batch's mean: keeps exact targets from taking all of the weight
NOISE_LOSS_SHARE = 0.1


class Rates(NamedTuple):
    """Numbers that can change without compiling again."""

    unit: Any  # the return that an output of 1 stands for
    learning_rate: Any
    weight_decay: Any
    tau: Any


class Weights(NamedTuple):
    """Everything that an update changes. Each network is one flat vector."""

    online: Any
    target: Any
    optimiser: Any


def td_target(reward: Any, discount: Any, next_q: Any, choosing_q: Any, next_mask: Any) -> jax.Array:
    """The best allowed next action by `choosing_q`, valued by `next_q`. They differ in double Q-learning."""
    best = jnp.where(next_mask, choosing_q, -jnp.inf).argmax(-1)
    return reward + discount * of_action(next_q, best)


def of_action(scores: Any, action: Any, xp: Any = jnp) -> Any:
    # Unlike indexing, a product has a gradient with no scatter in it, which is slow on every device.
    return (scores * (action[..., None] == xp.arange(scores.shape[-1]))).sum(-1)


def fresh_adam(weights: Any) -> Any:
    state = jax.eval_shape(optax.scale_by_adam().init, weights)  # running it would compile a program
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)


def noise_weighted_loss(error: Any, log_noise: Any) -> jax.Array:
    """Squared errors, each divided by the square of the size that the network expects it to have.

    Large errors, as before a crash, then no longer drown the fine differences between actions. The Huber
    loss does the same, but shrinks rare losses and so favours risk; these weights depend only on the state
    and action, so Q stays a mean.
    """
    noise = jnp.exp(jnp.minimum(log_noise, 10.0)) + 1e-3
    size, expected = jax.lax.stop_gradient((jnp.abs(error), noise))
    weight = (expected + NOISE_FLOOR * expected.mean()) ** -2
    fit = (weight * error**2).sum() / (2 * (weight * size).sum() + 1e-12)
    return fit + NOISE_LOSS_SHARE * jnp.mean(jnp.log(noise) + size / noise)


@dataclass(frozen=True)
class QLearning:
    """The rule. It is hashable, so equal settings share one compiled program.

    A network with side outputs is trained by `noise_weighted_loss`, and any other by the squared error.
    """

    network: Network
    double: bool

    def initial(self, flat: Array) -> Weights:
        return Weights(flat, flat, fresh_adam(flat))

    def update(self, weights: Weights, batch: Transitions, scaling: Any, rates: Rates) -> tuple[Weights, Any]:
        """One AdamW step, then a soft update of the target. Also gives the mean squared error."""
        network = self.network
        online = network.unflatten(weights.online)
        here, there = (standardise(x, scaling, jnp) for x in (batch.observation, batch.next_observation))
        next_q = network(network.unflatten(weights.target), there, jnp)
        choosing_q = network(online, there, jnp) if self.double else next_q
        target = td_target(batch.reward / rates.unit, batch.discount, next_q, choosing_q, batch.next_mask)

        def loss(online: Any) -> tuple[jax.Array, jax.Array]:
            q, log_noise = network.heads(online, here, jnp)
            error = of_action(q, batch.action) - target
            squared = jnp.mean(error**2)
            if network.side_outputs:
                return noise_weighted_loss(error, of_action(log_noise, batch.action)), squared
            return squared, squared

        gradient, squared = jax.grad(loss, has_aux=True)(online)
        step, optimiser = optax.scale_by_adam().update(network.flatten(gradient, jnp), weights.optimiser)
        new = weights.online - rates.learning_rate * (step + rates.weight_decay * weights.online)
        target_weights = optax.incremental_update(new, weights.target, rates.tau)
        return Weights(new, target_weights, optimiser), squared * rates.unit**2

    def updates(
        self, weights: Weights, batches: Transitions, scaling: Any, rates: Any
    ) -> tuple[Weights, Any]:
        """An update for each batch in turn. `rates` is one array, which is quicker to pass than four."""
        return jax.lax.scan(lambda w, batch: self.update(w, batch, scaling, Rates(*rates)), weights, batches)


updates = cached(QLearning.updates)
