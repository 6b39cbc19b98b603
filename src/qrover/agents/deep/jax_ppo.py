"""PPO as one JAX program, simulator included. Its update, policy and checkpoint are those of `ppo.py`."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.jax_simulator import (
    EPISODES_PER_CALL,
    CompiledSimulator,
    EnvState,
    EpisodeArrays,
    PolicyArrays,
    accumulated,
    call_program,
    check_finite,
    episode_limits,
    keys_of,
)
from qrover.agents.deep.optimisation import jitted
from qrover.agents.deep.ppo import (
    PPO,
    ActorCriticParameters,
    PolicyGradientHyperparameters,
    PolicyGradientUpdate,
    PPOSettings,
    Samples,
    value_scale,
)
from qrover.agents.deep.scaling import Moments, ObservationScaler, merged_moments
from qrover.core.concurrency import uninterrupted
from qrover.core.seeds import derive_seed
from qrover.envs.evaluation import Episodes
from qrover.envs.jax_env import PyTree
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.heads import ActionScale
from qrover.policies.network import standardise
from qrover.policies.neural import NetworkPolicy
from qrover.policies.spaces import Box
from qrover.rl import Tensor
from qrover.rl.returns import generalised_advantage, td_error

UPDATES_PER_ADVANCE = 512


class TrainState(NamedTuple):
    parameters: ActorCriticParameters
    average: Tensor
    observation_moments: Tensor
    return_moments: Tensor
    envs: EnvState


class Summary(NamedTuple):
    """Of some iterations."""

    last: Trajectories
    totals: Tensor  # episodes, the sum of their returns, and the last loss
    ending: Tensor  # the earliest step at which an episode terminated
    survival: Tensor  # the latest at which one did not


@dataclass(frozen=True)
class CompiledPPO:
    """An iteration collects `train_every` steps, and then makes `epochs` passes over them."""

    simulator: CompiledSimulator
    update: PolicyGradientUpdate
    settings: PPOSettings

    @functools.cached_property
    def scaler(self) -> ObservationScaler:
        return ObservationScaler(self.simulator.observations, self.settings.scale_observations)

    @property
    def minibatches(self) -> int:
        """In one pass."""
        return math.ceil(self.settings.iteration_steps / self.settings.batch_size)

    def first_envs(self, keys: Tensor, params: PyTree) -> EnvState:
        return jax.vmap(self.simulator.reset, (0, None))(keys, params)

    def iterate(
        self, state: TrainState, params: PyTree, key: Tensor, steps: Tensor, count: Tensor, offset: Tensor
    ) -> tuple[TrainState, Summary]:
        """`count` iterations after so many `steps`. The `offset` is taken out of each reward."""

        def iteration(number: Tensor, now: tuple[TrainState, Summary]) -> tuple[TrainState, Summary]:
            (state, so_far), (acting, shuffling) = now, jax.random.split(jax.random.fold_in(key, number))
            state, (seen, returns, lengths) = self._collect(state, params, acting)
            centred = seen._replace(reward=seen.reward - offset)
            state, loss = self._learn(
                state, centred, shuffling, steps + (number + 1) * self.settings.iteration_steps
            )
            return state, Summary(
                last=seen,
                totals=so_far.totals.at[2].set(0) + jnp.array([seen.done.sum(), returns.sum(), loss]),
                **episode_limits(so_far, lengths, seen.terminated),
            )

        shapes = jax.eval_shape(self._collect, state, params, key)[1][0]
        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        first = Summary(nothing, jnp.zeros(3), jnp.float32(jnp.inf), jnp.float32(0))
        return jax.lax.fori_loop(0, count, iteration, (state, first))

    def play(self, policy: PolicyArrays, keys: Tensor, params: PyTree) -> EpisodeArrays:
        weights = self.update.actor.unflatten(policy.weights)

        def act(features: Tensor) -> Tensor:
            outputs, _ = self.update.actor.heads(weights, standardise(features, policy.scaling, jnp), jnp)
            return self._action(outputs if self.update.heads.continuous else outputs.argmax(-1)[:, None])[0]

        return jax.vmap(lambda key: self.simulator.episode(act, key, params, self.settings.discount))(keys)

    def _action(self, drawn: Tensor) -> Tensor:
        """What the simulator takes, for rows of what the heads drew."""
        space = self.update.heads.space
        return ActionScale.of(space)(drawn, jnp) if isinstance(space, Box) else drawn[:, 0].astype(int)

    def _collect(self, state: TrainState, params: PyTree, key: Tensor) -> tuple[TrainState, PyTree]:
        update, envs, (noise_key, step_key) = self.update, self.settings.envs, jax.random.split(key)
        actor, scaling = (
            update.actor_weights(state.parameters.actor),
            self.scaler.of(state.observation_moments, jnp),
        )

        def step(now: EnvState, random: tuple[Tensor, Tensor]) -> tuple[EnvState, PyTree]:
            (noise, bits), inputs = random, standardise(now.features, scaling, jnp)
            outputs, log_std = update.distribution(actor, inputs, jnp)
            if update.heads.continuous:
                drawn = outputs + jnp.exp(log_std) * noise
            else:  # the Gumbel-max trick
                drawn = (outputs + noise).argmax(-1)[:, None].astype(jnp.float32)
            step_all = jax.vmap(self.simulator.step_and_reset, (0, 0, 0, None))
            following, made, *episode = step_all(now, self._action(drawn), bits, params)
            return following, (made._replace(action=drawn), *episode)

        shape = self.settings.iteration_steps // envs, envs
        draw = jax.random.normal if update.heads.continuous else jax.random.gumbel
        random = (
            draw(noise_key, (*shape, update.heads.outputs)),
            jax.random.bits(step_key, (*shape, 4), jnp.uint32),
        )
        following, collected = jax.lax.scan(step, state.envs, random)
        return state._replace(envs=following), collected

    def _samples(self, state: TrainState, seen: Trajectories) -> tuple[TrainState, Samples]:
        update, settings, moments = self.update, self.settings, state.return_moments
        critic, scaling = (
            update.critic.unflatten(state.parameters.critic),
            self.scaler.of(state.observation_moments, jnp),
        )

        def rows(by_time_and_env: Tensor) -> Tensor:
            return by_time_and_env.reshape(settings.iteration_steps, -1)

        def values(features: Tensor) -> Tensor:
            outputs = update.critic(critic, standardise(rows(features), scaling, jnp), jnp).reshape(
                seen.reward.shape
            )
            return (moments[0, 0] > 0) * (moments[1, 0] + value_scale(moments, jnp) * outputs)

        value, observation, action = values(seen.observation), rows(seen.observation), rows(seen.action)
        errors = td_error(
            value, seen.reward, values(seen.next_observation), settings.discount, seen.terminated
        )
        advantage = generalised_advantage(
            errors, seen.done, settings.discount, settings.gae_lambda, jnp
        ).ravel()
        returns, actor = advantage + value.ravel(), update.actor_weights(state.parameters.actor)
        mask = jnp.ones((len(action), *update.heads.exists.shape), bool)
        inputs, moments = (
            standardise(observation, scaling, jnp),
            merged_moments(moments, returns[:, None], jnp),
        )
        if self.scaler.running:
            state = state._replace(
                observation_moments=merged_moments(state.observation_moments, observation, jnp)
            )
        return state._replace(return_moments=moments), Samples(
            observation=observation,
            action=action,
            mask=mask,
            log_probability=update.log_probability_and_entropy(actor, inputs, action, mask, jnp)[0],
            advantage=(advantage - advantage.mean()) / jnp.where(advantage.std() > 0, advantage.std(), 1),
            value_target=(returns - moments[1, 0]) / value_scale(moments, jnp),
            weight=jnp.ones(len(action)),
        )

    def _learn(
        self, state: TrainState, seen: Trajectories, key: Tensor, steps: Tensor
    ) -> tuple[TrainState, Tensor]:
        settings, (state, samples) = self.settings, self._samples(state, seen)
        orders = jnp.argsort(jax.random.bits(key, (settings.epochs, self.minibatches * settings.batch_size)))
        minibatches = (orders % settings.iteration_steps).reshape(-1, settings.batch_size)
        hyper = PolicyGradientHyperparameters(
            settings.learning_rate_at(steps), settings.clip, settings.entropy
        )
        scaling = self.scaler.of(state.observation_moments, jnp)
        parameters, losses = self.update.scan(state.parameters, samples, minibatches, scaling, hyper)
        average = settings.polyak_average(state.average, parameters.actor, steps, jnp)
        return state._replace(parameters=parameters, average=average), losses.mean()


class JaxPPO(PPO):
    """Steps come in whole iterations, so `advance` may pass its limit by part of one."""

    def __init__(self, simulator: Simulator, settings: PPOSettings, seed: int, steps: int | None) -> None:
        super().__init__(simulator, settings, seed, steps)
        self.program = CompiledPPO(CompiledSimulator.of(simulator), self.update, settings)
        self._envs: EnvState | None = None
        self._episodes = self._earned = 0.0  # since the last row of the history

    def advance(self, until: int) -> None:
        program, simulator, size = self.program, self.simulator, self.settings.iteration_steps
        key, params = keys_of(derive_seed(self.seed, "training", self.steps)), simulator.env.params
        count = min(
            UPDATES_PER_ADVANCE // (self.settings.epochs * program.minibatches), self.steps // size // 4
        )
        count = min(max(count, 1), math.ceil((until - self.steps) / size))
        with uninterrupted():
            if self._envs is None:
                keys = keys_of(key[0], 1 + np.arange(self.settings.envs))
                self._envs = call_program(simulator, jitted(CompiledPPO.first_envs), program, keys, params)
            moments = (x.state.astype(np.float32) for x in (self.scaler, self.output_moments))
            state = TrainState(self.parameters, self.average, next(moments), next(moments), self._envs)
            numbers = np.float32(self.steps), count, np.float32(self.offset.value)
            state, summary = call_program(
                simulator, jitted(CompiledPPO.iterate), program, state, params, key, *numbers
            )
            summary = jax.device_get(summary)
            check_finite(summary.totals, simulator, self.steps + count * size)
            self.steps += count * size
            self._take(state, summary)

    def _take(self, state: TrainState, summary: Summary) -> None:
        self.parameters, self.average, self._envs = state.parameters, np.asarray(state.average), state.envs
        self.scaler.state = np.array(state.observation_moments, float)
        self.output_moments.state = np.array(state.return_moments, float)
        episodes, earned, loss = summary.totals.tolist()
        self._episodes, self._earned = self._episodes + episodes, self._earned + earned
        self.collector.rollout.episodes += int(episodes)
        self.losses.append(np.array([loss]))
        self.offset.reached(int(summary.survival))
        if summary.ending < math.inf:
            self.offset.reached(int(summary.ending), terminated=True)
        if self.offset.update(summary.last.reward.ravel().astype(float)):
            self.output_moments = Moments(1)  # the critic's values no longer hold
        self._fetch_weights()

    def metrics(self) -> dict[str, float]:
        mean = self._earned / self._episodes if self._episodes else math.nan
        self._episodes = self._earned = 0.0
        return super().metrics() | {"return": mean}

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        assert isinstance(policy, NetworkPolicy)
        simulator, arrays = (
            self.simulator,
            PolicyArrays(self.update.actor.flatten(policy.weights), policy.scaling),
        )

        def play(done: int) -> Episodes:
            keys, params = keys_of(seed, done + np.arange(EPISODES_PER_CALL)), simulator.env.params
            return call_program(
                simulator, jitted(CompiledPPO.play), self.program, arrays, keys, params
            ).on_host(simulator)

        return accumulated(play, count)
