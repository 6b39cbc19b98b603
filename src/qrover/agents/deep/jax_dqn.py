"""Deep Q-learning as one JAX program, simulator included, for any number of seeds at once.

The update is that of `dqn.py`. Here the rollout and the replay buffer are compiled around it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from qrover.agents.deep.dqn import DQNHyperparameters, DQNParameters, DQNSettings, DQNUpdate
from qrover.agents.deep.jax_simulator import (
    CompiledSimulator,
    EnvState,
    EpisodeArrays,
    PolicyArrays,
    episode_limits,
)
from qrover.agents.deep.replay import batch_at, column_shapes, n_step_transitions
from qrover.agents.deep.scaling import ObservationScaler, merged_moments, reward_scale
from qrover.agents.reward_offset import OffsetStatistics
from qrover.envs.jax_env import PyTree
from qrover.policies.network import standardise
from qrover.rl import Tensor

S = TypeVar("S")
T = TypeVar("T")

RANDOM_WORDS_PER_STEP = 6  # random words: two for ε-greedy, and a key each for the step and for a reset


class TrainState(NamedTuple):
    """One seed's whole state."""

    parameters: DQNParameters
    average: jax.Array
    envs: EnvState
    replay: jax.Array  # the columns side by side, so that one gather draws a batch
    observation_moments: jax.Array
    reward_moments: jax.Array
    key: jax.Array
    totals: jax.Array  # episodes, the sum of their returns, and the last loss
    offset: OffsetStatistics


def map_seeds(function: Callable[[S], T], trees: S) -> T:
    """An accelerator runs the seeds side by side. A CPU is faster with one at a time, in its cache."""
    if jax.default_backend() == "cpu":
        return jax.lax.map(function, trees)
    return jax.vmap(function)(trees)


def epsilon_greedy_from_bits(best: jax.Array, actions: int, epsilon: Tensor, bits: jax.Array) -> jax.Array:
    """As `rl.exploration.epsilon_greedy`, for one env and from two random words."""
    explores = (bits[0] >> 8) / 2**24 < epsilon
    return jnp.where(explores, (bits[1] % actions).astype(int), best)


@dataclass(frozen=True)
class CompiledDQN:
    """An iteration collects `train_every` steps, and then makes `updates` updates."""

    simulator: CompiledSimulator
    update: DQNUpdate
    settings: DQNSettings
    capacity: int  # a multiple of an iteration's steps, so that a write never wraps round

    @property
    def iteration_steps(self) -> int:
        return self.settings.iteration_steps

    @functools.cached_property
    def scaler(self) -> ObservationScaler:
        return ObservationScaler(self.simulator.observations, self.settings.scale_observations)

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """Where each column lies in a row of replay."""
        places, start = {}, 0
        for name, shape in column_shapes(
            self.simulator.observations.width, 0, self.settings.n_step > 1
        ).items():
            places[name], start = slice(start, start + math.prod(shape)), start + math.prod(shape)
        return places

    def initial(self, parameters: DQNParameters, keys: Tensor, params: PyTree) -> TrainState:
        def one(parameters: DQNParameters, key: jax.Array) -> TrainState:
            key, *firsts = jax.random.split(key, self.settings.envs + 1)
            unseen = OffsetStatistics(survival=0.0 if self.settings.scale_rewards else math.inf)
            return TrainState(
                parameters=parameters,
                average=parameters.online,
                envs=jax.vmap(self.simulator.reset, (0, None))(jnp.stack(firsts), params),
                replay=jnp.zeros((self.capacity, max(each.stop for each in self.columns.values()))),
                observation_moments=jnp.zeros(self.scaler.state.shape),
                reward_moments=jnp.zeros((3, 1)),
                key=key,
                totals=jnp.zeros(3),
                offset=OffsetStatistics(*jnp.array(unseen)),
            )

        return jax.vmap(one)(parameters, keys)

    def iterate(self, states: TrainState, params: PyTree, earlier: Tensor, count: Tensor) -> TrainState:
        """`count` iterations, after the `earlier` ones."""

        def iteration(number: jax.Array, state: TrainState) -> TrainState:
            # One draw serves the whole iteration: each call of the generator costs as much as a step.
            acting, sampling = (
                RANDOM_WORDS_PER_STEP * self.iteration_steps,
                self.settings.updates * self.settings.batch_size,
            )
            bits = jax.random.bits(state.key, (2 + acting + sampling,), jnp.uint32)
            key, acting_bits, sampling_bits = jnp.split(bits, [2, 2 + acting])
            state = self._collect(state._replace(key=key), params, number, acting_bits)
            return self._learn(state, (number + 1) * self.iteration_steps, sampling_bits)

        return map_seeds(lambda state: jax.lax.fori_loop(earlier, earlier + count, iteration, state), states)

    def play(self, policies: PolicyArrays, keys: Tensor, params: PyTree) -> EpisodeArrays:
        """An episode for each seed's policy and each of its keys."""
        network = self.update.network

        def episode(policy: PolicyArrays, key: jax.Array) -> EpisodeArrays:
            weights = network.unflatten(policy.weights)

            def act(features: Tensor) -> Tensor:
                return network(weights, standardise(features, policy.scaling, jnp), jnp)[0].argmax()

            return self.simulator.episode(act, key, params, self.settings.discount)

        return map_seeds(lambda given: jax.vmap(episode, (None, 0))(*given), (policies, keys))

    def _collect(self, state: TrainState, params: PyTree, number: jax.Array, bits: jax.Array) -> TrainState:
        settings, network, first_step = self.settings, self.update.network, number * self.iteration_steps
        weights = network.unflatten(state.parameters.online)
        scaling = self.scaler.of(state.observation_moments, jnp)
        epsilon = settings.epsilon_at(first_step, state.totals[0], jnp)

        def step_one(env: EnvState, best: Tensor, bits: jax.Array) -> tuple[EnvState, PyTree]:
            action: Tensor = epsilon_greedy_from_bits(best, network.outputs, epsilon, bits[:2])
            following, made, *episode = self.simulator.step_and_reset(env, action, bits[2:], params)
            return following, (made, action != best, *episode)

        def step_all(envs: EnvState, bits: jax.Array) -> tuple[EnvState, PyTree]:
            best = network(weights, standardise(envs.features, scaling, jnp), jnp).argmax(-1)
            return jax.vmap(step_one)(envs, best, bits)

        bits = bits.reshape(-1, settings.envs, RANDOM_WORDS_PER_STEP)
        envs, (seen, explored, returns, lengths) = jax.lax.scan(step_all, state.envs, bits)
        discounts = settings.discount * ~seen.terminated
        columns = [seen.observation, seen.action, seen.reward, discounts, seen.next_observation]
        if settings.n_step > 1:
            columns += n_step_transitions(seen, settings.discount, settings.n_step, explored, jnp)
        rows = jnp.hstack([x.reshape(self.iteration_steps, -1) for x in columns], dtype=state.replay.dtype)
        if self.scaler.running:
            moments = merged_moments(state.observation_moments, rows[:, self.columns["observation"]], jnp)
            state = state._replace(observation_moments=moments)
        offset = state.offset.with_rewards(seen.reward.ravel(), jnp)._replace(
            **episode_limits(state.offset, lengths, seen.terminated),
        )
        return state._replace(
            envs=envs,
            offset=offset,
            replay=jax.lax.dynamic_update_slice(state.replay, rows, (first_step % self.capacity, 0)),
            reward_moments=merged_moments(state.reward_moments, rows[:, self.columns["reward"]], jnp),
            totals=state.totals + jnp.array([seen.done.sum(), returns.sum(), 0]),
        )

    def _learn(self, state: TrainState, steps: jax.Array, bits: jax.Array) -> TrainState:
        settings = self.settings
        offset = state.offset.offset(settings.discount, jnp)
        discount_sums = jnp.cumsum(settings.discount ** jnp.arange(settings.n_step))  # of 1, 2, ... steps
        # A rate of 0 sits out the warm-up: a branch would make mapped seeds copy their replay.
        learning_rate = settings.learning_rate_at(steps) * (steps >= settings.warmup_steps)
        scale = reward_scale(state.reward_moments, jnp, offset) if settings.scale_rewards else 1.0
        hyper = DQNHyperparameters(scale, learning_rate, settings.weight_decay, settings.tau)

        def take(name: str, rows: jax.Array) -> Tensor:
            column = state.replay.at[rows].get(mode="promise_in_bounds")[..., self.columns[name]]
            match name:
                case "next_mask":
                    return True
                case "observation" | "next_observation":
                    return column
                case "reward":
                    return column[..., 0] - offset
                case "n_step_reward":
                    return (
                        column[..., 0] - offset * discount_sums[take("n_step_offset", rows) // settings.envs]
                    )
            return column[..., 0].astype(int if name == "n_step_offset" else float)

        def update(parameters: DQNParameters, bits: jax.Array) -> tuple[DQNParameters, Tensor]:
            age = (bits % jnp.minimum(steps, self.capacity).astype(bits.dtype)).astype(int)
            batch = batch_at(take, age, steps, self.capacity, settings.n_step > 1, jnp)
            return self.update.step(parameters, batch, self.scaler.of(state.observation_moments, jnp), hyper)

        parameters, losses = jax.lax.scan(update, state.parameters, bits.reshape(settings.updates, -1))
        steady = parameters.target if settings.average_steps else parameters.online
        average = settings.polyak_average(state.average, steady, steps - settings.warmup_steps, jnp)
        return state._replace(
            parameters=parameters, average=average, totals=state.totals.at[2].set(losses.mean())
        )
