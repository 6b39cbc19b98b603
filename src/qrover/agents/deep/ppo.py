"""Policy gradients with a learned critic: PPO (Schulman et al., 2017) and REINFORCE (Williams, 1992).

Each collects experience with the current policy, estimates advantages, learns from them, and drops them.
The loss is the policy's (`ppo_loss` or `reinforce_loss`), less an entropy bonus, plus the critic's squared
error.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, NamedTuple

import numpy as np

from qrover.agents.deep.collector import Trajectories, concatenated
from qrover.agents.deep.network_learner import NetworkLearner, NetworkSettings, check_size, network_for
from qrover.agents.deep.optimisation import AdamState, adamw_step, cached_on_disk
from qrover.agents.deep.replay import one_step_transitions
from qrover.agents.deep.scaling import Moments, offset_correction
from qrover.agents.tabulation import tabulate
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError
from qrover.core.objective import discount_setting
from qrover.core.settings import setting, with_default
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.heads import ActionHeads, log_softmax
from qrover.policies.network import Network, standardise
from qrover.policies.neural import (
    ActorPolicy,
    FactoredPolicy,
    NetworkPolicy,
    QNetworkPolicy,
    correction_of,
)
from qrover.policies.spaces import Action, Observation, Values
from qrover.rl import Tensor
from qrover.rl.losses import of_action, ppo_loss, reinforce_loss
from qrover.rl.returns import generalised_advantage, td_error

STEPS_PER_ADVANCE = 256
MOST_JOINT_ACTIONS = 32
IMITATION_UPDATES, IMITATION_BATCH = 4_000, 128
GRADIENT_LIMIT = 0.5  # on the norm of each network's gradient
CRITIC_RATE = 3.0  # its learning rate, as a multiple of the actor's
LOG_STD_GAIN, LOG_STD_RANGE = 2.0, (-5.0, 1.2)  # of a state's own part in the log standard deviation


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(NetworkSettings):
    entropy: float = setting(0.01, "a bonus that keeps the policy exploring", at_least=0)
    action_noise: float = setting(0.5, "the spread of continuous actions at first, in half-ranges", above=0)
    noise_by_state: bool = setting(True, "learn that spread for each state, and not one for all")
    stochastic: bool = setting(False, "the trained policy draws discrete actions, not always the likeliest")
    factored: bool | None = setting(
        None,
        "give each part of a discrete action its own head (default: where they have over 32 combinations)",
    )

    FINE_TUNING: ClassVar[Mapping[str, object]] = {"learning_rate": 0.0007, "action_noise": 0.3}

    @classmethod
    def defaults_like(cls, policy: NetworkPolicy) -> dict[str, object]:
        like = super().defaults_like(policy)
        if isinstance(policy, FactoredPolicy) and policy.heads.continuous:
            return like | {"noise_by_state": bool(policy.network.side_outputs)}
        return (
            like
            if isinstance(policy, QNetworkPolicy)
            else like | {"factored": isinstance(policy, FactoredPolicy)}
        )

    def heads_for(self, simulator: Simulator) -> ActionHeads:
        actions = simulator.actions
        factored = actions.count > MOST_JOINT_ACTIONS if self.factored is None else self.factored
        return ActionHeads(actions, joint=actions.listed and not (factored and len(actions.sizes) > 1))


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PolicyGradientSettings):
    discount: float = discount_setting(0.995)
    learning_rate_steps: int = with_default(NetworkSettings, "learning_rate_steps", 60_000)
    average_steps: int = with_default(NetworkSettings, "average_steps", 10_000)
    learning_rate: float = with_default(NetworkSettings, "learning_rate", 0.0013)
    envs: int = with_default(NetworkSettings, "envs", 16)
    train_every: int = with_default(NetworkSettings, "train_every", 512)
    batch_size: int = setting(128, "transitions in each update", at_least=1, at_most=65_536)
    epochs: int = setting(
        6, "passes over each batch of experience; 10 for continuous actions", at_least=1, at_most=1000
    )
    clip: float = setting(0.25, "ε: an update clips each action's probability ratio to 1 ± ε", above=0)
    gae_lambda: float = setting(
        0.96,
        "the λ of GAE: advantages trust rewards at 1, and the critic at 0; 0.98 for continuous actions, and "
        "0.75 for those of many parts",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs * self.train_every > 10**8:  # every pass is shuffled in advance
            raise InputError("epochs × train_every must be at most 100,000,000. Lower one of them.")

    @staticmethod
    def defaults_for(simulator: Simulator) -> dict[str, object]:
        actions = simulator.actions
        mixed = actions.choices and not actions.count
        if mixed or (len(actions.sizes) > 1 and actions.count > MOST_JOINT_ACTIONS):
            # Each part's advantage is blurred by what the others did, so it needs less noise and more steps.
            return {"train_every": 1024, "batch_size": 256, "gae_lambda": 0.75, "average_steps": 50_000}
        # A small change of force shows its effect late, so advantages need more experience.
        return {} if actions.count else {"train_every": 1024, "epochs": 10, "gae_lambda": 0.98}


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(PolicyGradientSettings):
    learning_rate: float = with_default(NetworkSettings, "learning_rate", 0.004)
    train_every: int = with_default(NetworkSettings, "train_every", 64)
    # With nothing to clip its steps, it learns less surely when each state has its own spread.
    noise_by_state: bool = with_default(PolicyGradientSettings, "noise_by_state", False)


class Samples(NamedTuple):
    observation: Array
    action: Array  # its continuous entries, and then the option of each choice
    mask: Tensor  # the allowed options of each choice
    log_probability: Floats  # under the policy that acted
    advantage: Floats
    value_target: Floats
    weight: Tensor  # 0 for padding


class ActorCriticParameters(NamedTuple):
    """Each network is a flat vector. The actor's ends with each continuous action's `log_std`."""

    actor: Tensor
    critic: Tensor
    actor_optimiser: AdamState
    critic_optimiser: AdamState


class PolicyGradientHyperparameters(NamedTuple):
    """Numbers that can change without compiling again."""

    learning_rate: Tensor
    clip: Tensor
    entropy: Tensor


ActorWeights = tuple[Arrays, Tensor]  # the network's, and the `log_std` that all states share


@dataclass(frozen=True)
class PolicyGradientUpdate:
    """The learning step as pure functions. It is hashable, so equal settings share a compiled program."""

    actor: Network
    critic: Network
    heads: ActionHeads
    clipped: bool = True  # PPO, or else REINFORCE

    def initial(self, rng: np.random.Generator, std: float) -> ActorCriticParameters:
        log_std = np.full(self.heads.continuous, math.log(std), np.float32)
        actor = np.concatenate([self.actor.initial(rng, 0.05), log_std])
        critic = self.critic.initial(rng, 0.1)
        return ActorCriticParameters(actor, critic, AdamState.initial(actor), AdamState.initial(critic))

    def actor_weights(self, flat: Tensor) -> ActorWeights:
        return self.actor.unflatten(flat), flat[self.actor.size :]

    def distribution(self, actor: ActorWeights, x: Tensor, xp: ModuleType = np) -> tuple[Tensor, Tensor]:
        """The outputs of the heads, and the `log_std` of those that are continuous.

        A spread that depends on the state allows little noise where precision matters.
        """
        weights, log_std = actor
        outputs, own = self.actor.heads(weights, x, xp)
        if self.actor.side_outputs:
            log_std = log_std + xp.clip(LOG_STD_GAIN * own, *LOG_STD_RANGE)
        return outputs, log_std

    def log_probability_and_entropy(
        self, actor: ActorWeights, x: Tensor, action: Tensor, mask: Tensor, xp: ModuleType = np
    ) -> tuple[Tensor, Tensor]:
        """Sums over the heads, each a Gaussian or a softmax. A Gaussian's additive constants are left out."""
        (outputs, log_std), continuous = self.distribution(actor, x, xp), self.heads.continuous
        log_probability = entropy = 0.0
        if continuous:
            distance = (action[:, :continuous] - outputs[:, :continuous]) / xp.exp(log_std)
            log_probability, entropy = (-0.5 * distance**2 - log_std).sum(-1), log_std.sum(-1)
        if self.heads.choices:
            logs = log_softmax(self.heads.by_choice(outputs[:, continuous:]), mask, xp)
            log_probability += of_action(logs, action[:, continuous:], xp).sum(-1)
            entropy -= (xp.exp(logs) * logs).sum((1, 2))
        return log_probability, entropy

    def loss(
        self,
        actor: ActorWeights,
        critic: Arrays,
        batch: Samples,
        scaling: Tensor,
        hyper: PolicyGradientHyperparameters,
    ) -> tuple[Tensor, Tensor]:
        """The whole loss, and the critic's part of it."""
        from jax import numpy as jnp

        x = standardise(batch.observation, scaling, jnp)
        log_probability, entropy = self.log_probability_and_entropy(actor, x, batch.action, batch.mask, jnp)
        if self.clipped:
            policy_loss = ppo_loss(log_probability, batch.log_probability, batch.advantage, hyper.clip, jnp)
        else:
            policy_loss = reinforce_loss(log_probability, batch.advantage)
        value_loss = (self.critic(critic, x, jnp)[:, 0] - batch.value_target) ** 2
        total = value_loss + (policy_loss - hyper.entropy * entropy)
        return jnp.mean(batch.weight * total), jnp.mean(batch.weight * value_loss)

    def step(
        self,
        parameters: ActorCriticParameters,
        batch: Samples,
        scaling: Tensor,
        hyper: PolicyGradientHyperparameters,
    ) -> tuple[ActorCriticParameters, Tensor]:
        import jax
        from jax import numpy as jnp
        from optax.projections import projection_l2_ball

        weights = self.actor_weights(parameters.actor), self.critic.unflatten(parameters.critic)
        ((by_actor, by_log_std), by_critic), value_loss = jax.grad(self.loss, (0, 1), has_aux=True)(
            *weights, batch, scaling, hyper
        )
        gradient = jnp.concatenate([self.actor.flatten(by_actor, jnp), by_log_std])
        gradient, rate = projection_l2_ball(gradient, GRADIENT_LIMIT), hyper.learning_rate
        actor, actor_optimiser = adamw_step(parameters.actor, gradient, parameters.actor_optimiser, rate)
        gradient, rate = (
            projection_l2_ball(self.critic.flatten(by_critic, jnp), GRADIENT_LIMIT),
            CRITIC_RATE * rate,
        )
        critic, critic_optimiser = adamw_step(parameters.critic, gradient, parameters.critic_optimiser, rate)
        return ActorCriticParameters(actor, critic, actor_optimiser, critic_optimiser), value_loss

    def scan(
        self,
        parameters: ActorCriticParameters,
        samples: Samples,
        minibatches: Tensor,
        scaling: Tensor,
        hyper: Tensor,
    ) -> tuple[ActorCriticParameters, Tensor]:
        """A step for each row of `minibatches`, which holds positions among the samples."""
        import jax

        def step(now: ActorCriticParameters, rows: Tensor) -> tuple[ActorCriticParameters, Tensor]:
            batch = jax.tree.map(lambda column: column[rows], samples)
            return self.step(now, batch, scaling, PolicyGradientHyperparameters(*hyper))

        return jax.lax.scan(step, parameters, minibatches)

    steps = cached_on_disk(scan)


def value_scale(moments: Tensor, xp: ModuleType = np) -> Tensor:
    """The return that a critic's output of 1 stands for, from the moments of the returns."""
    count, mean, squares = moments[:, 0]
    size = xp.sqrt(squares / xp.maximum(count, 1) + 1e-4 * mean**2)
    return xp.where(size > 0, size, 1.0)


class ActorCritic(NetworkLearner[ActorCriticParameters]):
    """What PPO and REINFORCE share. REINFORCE is the one that waits for `whole_episodes`."""

    settings: PolicyGradientSettings
    max_steps = 1_000_000

    def __init__(
        self, simulator: Simulator, settings: PolicyGradientSettings, seed: int, whole_episodes: bool
    ) -> None:
        super().__init__(simulator, settings, seed, whole_episodes=whole_episodes)
        self.settings, self.heads = settings, settings.heads_for(simulator)
        actor = network_for(
            simulator, settings, self.heads.outputs, self.heads.continuous * settings.noise_by_state
        )
        critic = network_for(simulator, settings, 1)
        self.update = PolicyGradientUpdate(actor, critic, self.heads)
        self.parameters = self.update.initial(self.rng, settings.action_noise)
        self.average = self.parameters.actor
        self.collected: list[Trajectories] = []
        self._latest: Trajectories | None = None  # the last that were learned from
        self._correction: list[float] = []
        self._fetch_weights()

    @property
    def collected_steps(self) -> int:
        return sum(int(each.valid.sum()) for each in self.collected)

    def collect(self, until: int) -> None:
        if self.collected and self.collector.rollout.needs_reset:
            self.collected[-1].done[-1] = True
        envs = self.collector.envs.num_envs
        steps = min(envs * max(1, STEPS_PER_ADVANCE // envs), until - self.steps)
        trajectories = self.collector.collect(self._act, steps, self.steps)
        with uninterrupted():
            self.collected.append(trajectories)
            self.steps += int(trajectories.valid.sum())

    def _act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Action]]:
        """It records each action, and then the options that were allowed."""
        outputs, log_std = self.update.distribution(self._actor, standardise(features, self._scaling))
        heads, rng = self.heads, self.rng
        drawn, logits = outputs[:, : heads.continuous], outputs[:, heads.continuous :]
        if heads.continuous:
            drawn = drawn + np.exp(log_std) * rng.standard_normal(drawn.shape, np.float32)
        digits, allowed = heads.choose(logits + rng.gumbel(size=logits.shape), mask)  # the Gumbel-max trick
        return self._with_allowed(np.concatenate([drawn, digits], axis=1), allowed), heads.actions(
            drawn, digits
        )

    def _with_allowed(self, actions: Array, allowed: Flags | None) -> Array:
        exists, width = self.heads.exists, actions.shape[-1]
        recorded = np.empty((len(actions), width + exists.size), np.float32)
        recorded[:, :width] = actions
        recorded[:, width:] = (
            exists.ravel() if allowed is None else (allowed & exists).reshape(len(actions), -1)
        )
        return recorded

    def samples(self, gae_lambda: float, size: int) -> Samples:
        """What was collected, padded to `size` rows so that one compiled update serves every batch."""
        seen, self.collected = concatenated(self.collected), []
        if self.offset.update(seen.reward[seen.valid]):
            self.output_moments = Moments(1)  # the critic's values no longer hold
        self._latest = seen = self.centred(seen)
        value, next_value = self._values(seen.observation), self._values(seen.next_observation)
        errors = td_error(value, seen.reward, next_value, self.discount, seen.terminated) * seen.valid
        advantage = generalised_advantage(errors, seen.done, self.discount, gae_lambda)[seen.valid]
        returns = advantage + value[seen.valid]
        observation, heads = seen.observation[seen.valid], self.heads
        action, flags = np.hsplit(seen.action[seen.valid], [heads.continuous + len(heads.choices)])
        mask = flags.astype(bool).reshape(len(flags), *heads.exists.shape)
        scaled = standardise(observation, self._scaling)
        log_probability, _ = self.update.log_probability_and_entropy(self._actor, scaled, action, mask)
        self.scaler.add(observation)
        self.output_moments.add(returns[:, None])
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() or 1.0)
        rows = np.arange(size) % len(action)
        return Samples(
            observation=observation[rows],
            action=action[rows],
            mask=mask[rows],
            log_probability=log_probability.astype(np.float32)[rows],
            advantage=advantage.astype(np.float32)[rows],
            value_target=((returns - self.output_moments.mean) / self._value_scale).astype(np.float32)[rows],
            weight=(np.arange(size) < len(action)) * np.float32(size / len(action)),
        )

    def learn(self, samples: Samples, minibatches: Indices, clip: float | None = None) -> None:
        """With `clip` by the loss of PPO, and otherwise by that of REINFORCE."""
        settings, update = self.settings, dataclasses.replace(self.update, clipped=clip is not None)
        hyper = PolicyGradientHyperparameters(self.learning_rate, clip or math.inf, settings.entropy)
        self.parameters, losses = update.steps(
            self.parameters, samples, minibatches, self.scaler.scaling(), np.array(hyper, np.float32)
        )
        self.losses.append(losses)
        self.average = settings.polyak_average(self.average, np.asarray(self.parameters.actor), self.steps)
        self._fetch_weights()

    def copy_weights(self, policy: NetworkPolicy) -> None:
        """The spread that it had learned is too narrow to find a change with, so that starts anew."""
        assert isinstance(policy, ActorPolicy | FactoredPolicy)
        self.parameters.actor[: self.update.actor.size] = self.update.actor.flatten(policy.weights)
        for last_layer in list(self.update.actor.unflatten(self.parameters.actor).values())[-2:]:
            last_layer[..., self.heads.outputs :] = 0
        self.heads = dataclasses.replace(self.heads, any_unit=getattr(policy, "any_unit", True))
        self._fetch_weights()

    def imitate(self, demonstrations: Trajectories) -> None:
        """Behaviour cloning is REINFORCE with every advantage at 1. The critic learns the returns."""
        action = self._with_allowed(demonstrations.action[:, 0], None)[:, None]
        self.collected, count = [demonstrations._replace(action=action)], len(action)
        self.offset.disable()
        samples = self.samples(1.0, count)._replace(advantage=np.ones(count, np.float32))
        self.learn(samples, self.rng.integers(count, size=(IMITATION_UPDATES, IMITATION_BATCH)))
        self.average = np.asarray(self.parameters.actor)

    def _fetch_weights(self) -> None:
        """Copy to NumPy all that acting needs."""
        self._actor = self.update.actor_weights(np.array(self.parameters.actor))
        self._critic = self.update.critic.unflatten(np.array(self.parameters.critic))
        self._scaling = self.scaler.scaling()

    @property
    def _value_scale(self) -> float:
        return float(value_scale(self.output_moments.state))

    def _values(self, features: Array) -> Floats:
        if not self.output_moments.count:  # before the first update there is no scale to guess on
            return np.zeros(features.shape[:-1])
        rows = standardise(features.reshape(-1, features.shape[-1]), self._scaling)
        outputs = self.update.critic(self._critic, rows).reshape(features.shape[:-1])
        return self.output_moments.mean + self._value_scale * outputs

    def _hidden(self, features: Array) -> Array:
        return self.update.critic.last_hidden(self._critic, standardise(features, self._scaling))

    def _fit_correction(self) -> None:
        """It rests on the critic's hidden layer, and so is fitted to the critic as it now is."""
        if self._latest:
            seen, offset = one_step_transitions(self._latest, self.discount), self.offset.value
            self._latest, self._correction = None, []
            if offset:
                hidden, next_hidden = self._hidden(seen.observation), self._hidden(seen.next_observation)
                self._correction = offset_correction(offset, hidden, next_hidden, seen.discount)

    def _reported_values(self, observations: Values) -> Floats:
        """The critic's values, with what the rewards' offset adds to them."""
        self._fit_correction()
        features, memory = self.simulator.encoding.encode(observations), self.memory
        if memory:  # they are taken as the first of their episodes
            features = memory.read(memory.observe(memory.initial(len(features)), features))
        features = self.scaler.centred(features)
        added = correction_of(self._hidden(features), self._correction)[:, 0] if self._correction else 0.0
        return self._values(features) + added

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        return float(self._reported_values([observation])[0])

    def policy(self) -> Policy:
        simulator, actor, stochastic = self.simulator, self.update.actor, self.settings.stochastic
        weights, scaling, heads = (
            actor.unflatten(self.average),
            self.scaler.for_policy(self._scaling),
            self.heads,
        )
        parts = simulator.encoding, simulator.actions, actor, weights, scaling, self.memory
        if not heads.joint:
            stochastic &= bool(heads.choices)
            return FactoredPolicy(*parts, stochastic=stochastic, any_unit=heads.any_unit)
        policy = ActorPolicy(*parts, stochastic=stochastic)
        if simulator.mdp is None:
            return policy
        return tabulate(
            simulator.mdp,
            lambda states, _: policy.scores(policy.observations.encode(states)),
            are_q_values=False,
            state_values=self._reported_values,
            stochastic=stochastic,
        )

    def state(self) -> Arrays:
        self._fit_correction()
        return super().state() | {
            "any_unit": np.array(self.heads.any_unit),
            "baseline": np.array(self._correction),
        }

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.heads = dataclasses.replace(self.heads, any_unit=bool(state["any_unit"]))
        self._correction = state["baseline"].tolist()
        self._fetch_weights()


class PPO(ActorCritic):
    """Several epochs of clipped minibatch steps on each `train_every` steps of experience."""

    settings: PPOSettings

    def __init__(self, simulator: Simulator, settings: PPOSettings, seed: int, steps: int | None) -> None:
        super().__init__(simulator, settings, seed, whole_episodes=False)
        check_size(settings.batch_size, simulator, settings, "batch_size")

    def advance(self, until: int) -> None:
        settings = self.settings
        due = self.steps + settings.train_every - self.collected_steps
        self.collect(min(until, due))
        if self.steps >= due:
            with uninterrupted():
                size = settings.batch_size * math.ceil(settings.train_every / settings.batch_size)
                orders = self.rng.permuted(np.tile(np.arange(size), (settings.epochs, 1)), axis=1)
                minibatches = orders.reshape(-1, settings.batch_size)
                self.learn(self.samples(settings.gae_lambda, size), minibatches, settings.clip)


class Reinforce(ActorCritic):
    """One step up the gradient for each batch of whole episodes, with the critic as a baseline."""

    def __init__(
        self, simulator: Simulator, settings: ReinforceSettings, seed: int, steps: int | None
    ) -> None:
        super().__init__(simulator, settings, seed, whole_episodes=True)

    def advance(self, until: int) -> None:
        self.collect(until)
        if (
            not self.collector.rollout.running
            and (count := self.collected_steps) >= self.settings.train_every
        ):
            with uninterrupted():
                size = 4 ** math.ceil(math.log(count, 4))  # so that only a few sizes are ever compiled
                self.learn(self.samples(1.0, size), np.arange(size)[None])
