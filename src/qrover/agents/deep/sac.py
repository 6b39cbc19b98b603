"""Soft actor-critic (SAC), after Haarnoja et al. (2018), for continuous actions.

The critic moves Q(s, a) towards y = r + γ (Q⁻(s', a') - α log π(a'|s')) on batches from replay. The actor π,
a Gaussian that tanh squashes into the range of the actions, minimises α log π(a|s) - Q(s, a). The
temperature α is adjusted to hold the entropy of π at a target.

These parts are our own:

- There is one critic, with normalised layers, where the paper takes the lower of two at twice the cost. In
  a task whose episodes terminate, as by a fall, it learns by the `noise_weighted_loss`, and each target is
  lowered by a share of the error that the critic expects.
- Q has a learned cost of each action's square. Without it, the actor follows the critic's noise to the ends
  of the range, and pays for the effort.
- Exploration noise is correlated in time, and far more so while the rewards are sparse.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, NamedTuple

import numpy as np

from qrover.agents.deep.network_learner import NetworkSettings, check_weights, input_space, network_for
from qrover.agents.deep.off_policy import OffPolicyLearner, ReplaySettings, noise_weighted_loss
from qrover.agents.deep.optimisation import AdamState, adamw_step, cached_on_disk
from qrover.agents.deep.replay import NStep, ReplayBatch, ReplayBuffer
from qrover.agents.deep.sparse_rewards import SparseRewardTest
from qrover.core.arrays import Array, Arrays, Flags, Floats, nest, unnest
from qrover.core.settings import setting, with_default
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.network import Network, standardise
from qrover.policies.neural import FactoredPolicy, NetworkPolicy
from qrover.policies.spaces import Action
from qrover.rl import Tensor
from qrover.rl.exploration import autoregressive_noise
from qrover.rl.losses import sac_actor_loss, soft_q_target, squashed_gaussian

LOG_STD_RANGE = -5.0, 1.0
VALUE_UNIT = 2.5  # of the reward scale, since a robot's rewards add up over many steps
ACTION_COST_GAIN, TYPICAL_SQUARE = 0.3, 0.4  # the cost is learned slowly, and from a typical action's
CLONING = 4.0  # the weight of the squared distance from a demonstrated action
TEMPERATURE_RATE = 0.002
WARMUP_STD = 0.8
SPARSE_STD, SPARSE_CORRELATIONS = 1.2, np.array([0.95, 0.98, 0.9, 0.99])  # the envs take these in turn
CRITIC_WARMUP_ROUNDS = 30
STEPS_PER_ENTRY, LEAST_BUDGET, MOST_BUDGET = 125_000, 200_000, 1_000_000  # the budget grows with the action
EARLY_STEPS = 20_000  # rounds of updates come twice as often, while replay is small


@dataclass(frozen=True, kw_only=True)
class SACSettings(ReplaySettings):
    learning_rate: float = with_default(NetworkSettings, "learning_rate", 0.002)
    learning_rate_steps: int = with_default(NetworkSettings, "learning_rate_steps", 100_000)
    train_every: int = with_default(NetworkSettings, "train_every", 256)
    average_steps: int = with_default(NetworkSettings, "average_steps", 5_000)
    batch_size: int = with_default(ReplaySettings, "batch_size", 128)
    warmup_steps: int = with_default(ReplaySettings, "warmup_steps", 2_000)
    tau: float = with_default(ReplaySettings, "tau", 0.04)
    n_step: int = with_default(ReplaySettings, "n_step", 4)
    weight_decay: float = with_default(ReplaySettings, "weight_decay", 0.1)
    critic_hidden: tuple[int, ...] = setting(
        (128, 128), "the width of each hidden layer of the critic", at_least=1, at_most=8192
    )
    pessimism: float = setting(
        0.15,
        "where episodes terminate, targets are lowered by this share of their expected error",
        at_least=0,
    )
    policy_delay: int = setting(2, "updates of the critic for each one of the actor", at_least=1)
    target_entropy: float = setting(-0.5, "the policy's entropy, for each entry of an action", at_most=0.69)
    initial_temperature: float = setting(0.02, "α, the weight of the entropy bonus, at first", above=0)
    noise_correlation: float = setting(0.3, "of the exploration noise, between steps", at_least=0, below=1)

    FINE_TUNING: ClassVar[Mapping[str, object]] = {"learning_rate": 0.001, "initial_temperature": 0.003}
    IMITATION: ClassVar[Mapping[str, object]] = {"initial_temperature": 0.003}


class SACParameters(NamedTuple):
    """All that an update changes. Each network is a flat vector; the critic's ends with the action cost."""

    actor: Tensor
    critic: Tensor
    target_critic: Tensor
    log_temperature: Tensor
    actor_optimiser: AdamState
    critic_optimiser: AdamState
    temperature_optimiser: AdamState


class SACHyperparameters(NamedTuple):
    """Numbers that can change without compiling again."""

    reward_scale: Tensor  # the return that an output of 1 stands for
    critic_rate: Tensor
    actor_rate: Tensor
    weight_decay: Tensor
    tau: Tensor
    pessimism: Tensor
    target_entropy: Tensor
    demonstrated: Tensor  # the first so many rows of a batch are imitated


CriticWeights = tuple[Arrays, Tensor]  # the network's, and the cost of each action's square


def gaussian(actor: Network, weights: Arrays, x: Tensor, xp: ModuleType = np) -> tuple[Tensor, Tensor]:
    """The mean and the log standard deviation, before tanh. An output of 0 gives a deviation of about 0.7."""
    mean, spread = actor.heads(weights, x, xp)
    low, high = LOG_STD_RANGE
    return mean, low + (high - low) * (1 + xp.tanh(0.5 * spread + 0.6)) / 2


@dataclass(frozen=True)
class SACUpdate:
    """The learning step as pure JAX functions. It is hashable, so equal settings share a compiled program."""

    actor: Network
    critic: Network
    policy_delay: int
    noise_weighting: bool = False

    def critic_weights(self, flat: Tensor) -> CriticWeights:
        return self.critic.unflatten(flat), flat[self.critic.size :]

    def q_value(self, critic: CriticWeights, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Q(s, a), and the logarithm of the size that its TD error is expected to have."""
        from jax import numpy as jnp

        weights, cost = critic
        q, log_noise = self.critic.heads(weights, jnp.concatenate([state, action], axis=1), jnp)
        return q[:, 0] - ACTION_COST_GAIN * (action**2 - TYPICAL_SQUARE) @ cost, log_noise[:, 0]

    def critic_step(
        self, now: SACParameters, batch: ReplayBatch, noise: Tensor, hyper: SACHyperparameters
    ) -> tuple[SACParameters, Tensor]:
        """One AdamW step, then a soft update of the target critic. Also gives the mean squared TD error."""
        import jax
        import optax
        from jax import numpy as jnp

        policy = gaussian(self.actor, self.actor.unflatten(now.actor), batch.next_observation, jnp)
        next_action, log_probability = squashed_gaussian(*policy, noise, jnp)
        next_q, log_noise = self.q_value(
            self.critic_weights(now.target_critic), batch.next_observation, next_action
        )
        if self.noise_weighting:
            next_q -= hyper.pessimism * jnp.exp(jnp.minimum(log_noise, 0.0))
        reward, temperature = batch.reward / hyper.reward_scale, jnp.exp(now.log_temperature)
        target = soft_q_target(reward, batch.discount, next_q, log_probability, temperature)

        def loss(critic: CriticWeights) -> tuple[Tensor, Tensor]:
            q, log_noise = self.q_value(critic, batch.observation, batch.action)
            squared_error = jnp.mean((q - target) ** 2)
            return noise_weighted_loss(
                q - target, log_noise
            ) if self.noise_weighting else squared_error, squared_error

        (by_weights, by_cost), squared_error = jax.grad(loss, has_aux=True)(self.critic_weights(now.critic))
        gradient = jnp.concatenate([self.critic.flatten(by_weights, jnp), by_cost])
        critic, optimiser = adamw_step(
            now.critic, gradient, now.critic_optimiser, hyper.critic_rate, hyper.weight_decay
        )
        target_critic = optax.incremental_update(critic, now.target_critic, hyper.tau)
        after = now._replace(critic=critic, target_critic=target_critic, critic_optimiser=optimiser)
        return after, squared_error * hyper.reward_scale**2

    def actor_step(
        self, now: SACParameters, batch: ReplayBatch, noise: Tensor, hyper: SACHyperparameters
    ) -> SACParameters:
        """One AdamW step for the actor, and one for the temperature."""
        import jax
        from jax import numpy as jnp

        temperature, demonstrated = jnp.exp(now.log_temperature), jnp.arange(len(noise)) < hyper.demonstrated

        def loss(actor: Arrays) -> tuple[Tensor, Tensor]:
            mean, log_std = gaussian(self.actor, actor, batch.observation, jnp)
            action, log_probability = squashed_gaussian(mean, log_std, noise, jnp)
            q, _ = self.q_value(self.critic_weights(now.critic), batch.observation, action)
            cloning = CLONING * demonstrated * jnp.square(jnp.tanh(mean) - batch.action).mean(-1)
            return jnp.mean(
                sac_actor_loss(q, log_probability, temperature) + cloning
            ), -log_probability.mean()

        by_weights, entropy = jax.grad(loss, has_aux=True)(self.actor.unflatten(now.actor))
        gradient, rate = self.actor.flatten(by_weights, jnp), hyper.actor_rate
        actor, actor_optimiser = adamw_step(
            now.actor, gradient, now.actor_optimiser, rate, hyper.weight_decay
        )
        excess = entropy - hyper.target_entropy * self.actor.outputs  # the gradient of the temperature's loss
        log_temperature, temperature_optimiser = adamw_step(
            now.log_temperature, excess, now.temperature_optimiser, TEMPERATURE_RATE * (rate > 0)
        )
        return now._replace(
            actor=actor,
            actor_optimiser=actor_optimiser,
            log_temperature=log_temperature,
            temperature_optimiser=temperature_optimiser,
        )

    @cached_on_disk
    def steps(
        self, parameters: SACParameters, batches: ReplayBatch, noise: Tensor, scaling: Tensor, numbers: Tensor
    ) -> tuple[SACParameters, Tensor]:
        """A step for each batch in turn. `noise` has a standard normal draw for each of their actions."""
        from jax import lax
        from jax import numpy as jnp

        hyper = SACHyperparameters(*numbers)

        def step(now: SACParameters, given: tuple[ReplayBatch, Tensor]) -> tuple[SACParameters, Tensor]:
            batch, noise = given
            state, next_state = (
                standardise(x, scaling, jnp) for x in (batch.observation, batch.next_observation)
            )
            batch = batch._replace(observation=state, next_observation=next_state)
            now, loss = self.critic_step(now, batch, noise, hyper)
            due = now.critic_optimiser.count % self.policy_delay == 0
            return lax.cond(due, lambda: self.actor_step(now, batch, noise[::-1], hyper), lambda: now), loss

        return lax.scan(step, parameters, (batches, noise))


class SAC(OffPolicyLearner[SACParameters]):
    settings: SACSettings

    def __init__(
        self, simulator: Simulator, settings: SACSettings, seed: int, steps: int | None = None
    ) -> None:
        entries, features = simulator.actions.width, input_space(simulator, settings).width
        actor = network_for(simulator, settings, entries, entries)
        critic = Network(features + entries, settings.critic_hidden, 1, settings.layer_norm, side_outputs=1)
        self.update = SACUpdate(actor, check_weights(critic, "critic_hidden"), settings.policy_delay)
        super().__init__(simulator, settings, seed, actor)
        self.max_steps = min(max(STEPS_PER_ENTRY * entries, LEAST_BUDGET), MOST_BUDGET)
        self.rewards = SparseRewardTest()
        self._noise: Floats = self.rng.standard_normal((self.collector.envs.num_envs, entries))

    def initial_parameters(self, weights: Array | None = None) -> SACParameters:
        actor = self.network.initial(self.rng, 0.1) if weights is None else weights
        critic = np.append(
            self.update.critic.initial(self.rng, 0.1), np.zeros(self.network.outputs, np.float32)
        )
        log_temperature = np.array(math.log(self.settings.initial_temperature), np.float32)
        optimisers = map(AdamState.initial, (actor, critic, log_temperature))
        return SACParameters(actor, critic, critic, log_temperature, *optimisers)

    def weights_of(self, parameters: SACParameters) -> tuple[Tensor, Tensor]:
        return parameters.actor, parameters.actor

    @property
    def period(self) -> int:
        return math.ceil(self.settings.train_every / (2 if self.steps < EARLY_STEPS else 1))

    def act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Action]]:
        settings, mean = self.settings, 0.0
        if self.rewards.sparse and not self.warm_started:
            turn = np.arange(len(features))[:, None] + self.collector.rollout.episodes
            std, correlation = SPARSE_STD, SPARSE_CORRELATIONS.take(turn, mode="wrap")
        elif self.steps < settings.warmup_steps and not self.warm_started:
            std, correlation = WARMUP_STD, np.zeros(1)  # long pushes could throw a robot on its back
        else:
            mean, log_std = gaussian(self.network, self.acting, standardise(features, self.scaling))
            std, correlation = np.exp(log_std), np.array(settings.noise_correlation)
        self._noise = autoregressive_noise(self._noise, correlation, self.rng)
        drawn = np.tanh(mean + std * self._noise)
        return drawn, self.heads.actions(drawn, np.empty((len(drawn), 0), int))

    def add(self, buffer: ReplayBuffer, transitions: ReplayBatch, n_step: NStep | None = None) -> None:
        super().add(buffer, transitions, n_step)
        if self.own_rewards:
            self.rewards.add(
                transitions.action, transitions.reward + self.offset.value, transitions.discount == 0
            )

    def learn(self, period: int) -> None:
        """A copied actor waits until the new critic has something to tell it."""
        if self.warm_started and not self.losses and not self.parameters.critic_optimiser.count:
            for _ in range(CRITIC_WARMUP_ROUNDS):
                batches = self.replay.sample(self.rng, (self.settings.updates, self.settings.batch_size))
                self.parameters, _ = self.run_updates(batches, 0, actor_learns=False)
        super().learn(period)

    def run_updates(
        self, batches: ReplayBatch, demonstrated: int, actor_learns: bool = True
    ) -> tuple[SACParameters, Tensor]:
        settings, rate = self.settings, self.learning_rate
        hyper = SACHyperparameters(
            reward_scale=self.reward_scale * (VALUE_UNIT if settings.scale_rewards else 1),
            critic_rate=rate,
            actor_rate=rate * actor_learns,
            weight_decay=settings.weight_decay,
            tau=settings.tau,
            pessimism=settings.pessimism,
            target_entropy=settings.target_entropy,
            demonstrated=demonstrated,
        )
        # Where rewards were sparse, a large error is the rare reward, and must keep its weight.
        falls = self.offset.ending < math.inf and not self.rewards.ever_sparse
        update = dataclasses.replace(self.update, noise_weighting=falls)
        noise = self.rng.standard_normal(batches.action.shape, np.float32)
        return update.steps(self.parameters, batches, noise, self.scaling, np.array(hyper, np.float32))

    def copy_weights(self, policy: NetworkPolicy) -> None:
        self.set_parameters(self.initial_parameters(self.network.flatten(policy.weights)))
        self.scaling = self.scaler.scaling()

    def policy(self) -> Policy:
        simulator = self.simulator
        return FactoredPolicy(
            simulator.encoding,
            simulator.actions,
            self.network,
            self.network.unflatten(self.average),
            self.scaler.for_policy(self.scaling),
            self.memory,
            squashed=True,
            any_unit=True,
        )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"temperature": math.exp(self.settled.log_temperature)}

    def state(self) -> Arrays:
        return super().state() | nest("rewards", self.rewards.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.rewards.restore(unnest("rewards", state))
