"""A simulator that is written in JAX, as the steps and episodes that compiled learners are made of."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from qrover.agents.deep.collector import Trajectories
from qrover.core.arrays import Array
from qrover.core.errors import QroverError
from qrover.envs.evaluation import Episodes
from qrover.envs.jax_env import JaxFunctions, PyTree
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import simulator_error
from qrover.policies.spaces import Discrete, Space
from qrover.rl import Tensor

T = TypeVar("T")

EPISODES_PER_CALL = 32


class EnvState(NamedTuple):
    features: jax.Array
    state: PyTree  # the simulator's own
    length: jax.Array  # of the episode so far
    total: jax.Array  # its return so far


class PolicyArrays(NamedTuple):
    """What acting needs."""

    weights: Tensor
    scaling: Tensor


class EpisodeArrays(NamedTuple):
    total: Tensor
    discounted: Tensor
    length: Tensor
    terminated: Tensor
    digest: Tensor  # of the observations

    def on_host(self, simulator: Simulator) -> Episodes:
        total, discounted, length, terminated, digest = jax.device_get(self)
        capped = simulator.capped(length, terminated)
        return Episodes(total.astype(float), discounted, length, capped, digest.astype(float), [])


@dataclass(frozen=True)
class CompiledSimulator:
    """Each method is for one env."""

    functions: JaxFunctions
    observations: Space
    max_episode_steps: int

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        return cls(simulator.env.jax_functions, simulator.observations, simulator.max_episode_steps)

    def reset(self, key: jax.Array, params: PyTree) -> EnvState:
        observation, state = self.functions.reset(key, params)
        # A Python number in the state would change type at the first step, and compile the program again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return EnvState(self._encode(observation), state, jnp.zeros((), int), jnp.zeros(()))

    def step(
        self, env: EnvState, action: Tensor, key: jax.Array, params: PyTree
    ) -> tuple[EnvState, Tensor, Tensor, Tensor]:
        """The env that is reached, the reward, and the flags terminated and done."""
        step = self.functions.step(key, env.state, action, params)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), step.state, env.state)
        env = EnvState(self._encode(step.observation), state, env.length + 1, env.total + step.reward)
        return env, step.reward, step.terminated, step.done | (env.length >= self.max_episode_steps)

    def step_and_reset(
        self, env: EnvState, action: Tensor, keys: jax.Array, params: PyTree
    ) -> tuple[EnvState, Trajectories, Tensor, Tensor]:
        """The env to go on from, the transition, the return of an episode that ended, and its length so far.

        `keys` has four random words.
        """
        reached, reward, terminated, done = self.step(env, action, keys[:2], params)
        following = jax.tree.map(functools.partial(jnp.where, done), self.reset(keys[2:], params), reached)
        features: Tensor = env.features, reached.features
        made = Trajectories(features[0], action, reward, features[1], terminated, done, done | True, None)
        return following, made, reached.total * done, reached.length

    def episode(
        self, act: Callable[[Tensor], Tensor], key: jax.Array, params: PyTree, discount: float
    ) -> EpisodeArrays:
        """`act` takes a row of features."""
        width = self.observations.width

        def step(now: PyTree) -> PyTree:
            env, discounted, digest, _, _ = now
            digest = 31 * digest + jax.lax.bitcast_convert_type(env.features.astype(jnp.float32), jnp.uint32)
            weight, step_key = discount**env.length, jax.random.fold_in(key, env.length + 1)
            env, reward, terminated, done = self.step(env, act(env.features[None]), step_key, params)
            return env, discounted + weight * reward, digest, terminated, done

        env = self.reset(jax.random.fold_in(key, 0), params)
        first = env, jnp.zeros(()), jnp.zeros(width, jnp.uint32), False, False
        env, discounted, digest, terminated, _ = jax.lax.while_loop(lambda now: ~now[-1], step, first)
        odd = 2 * jnp.arange(width, dtype=jnp.uint32) + 1
        return EpisodeArrays(env.total, discounted, env.length, terminated, (digest * odd).sum())

    def _encode(self, observation: PyTree) -> jax.Array:
        if isinstance(self.observations, Discrete):
            return jax.nn.one_hot(observation, self.observations.width).reshape(-1)
        return jnp.asarray(observation, jnp.float32).reshape(self.observations.width)


def call_program(simulator: Simulator, program: Callable[..., T], *arguments: object) -> T:
    try:
        return program(*arguments)
    except jax.errors.JaxRuntimeError as error:
        raise QroverError(
            f"The device failed: {str(error)[:200]}. Try fewer seeds or less replay."
        ) from error
    except Exception as error:  # the simulator's own code runs while the program is traced
        raise simulator_error(simulator.name, error) from error


def check_finite(figures: Tensor, simulator: Simulator, steps: int) -> None:
    if not np.isfinite(figures).all():
        raise QroverError(
            f"{simulator.name} gave a NaN, or learning diverged, by step {steps:,}. "
            "Check the simulator, or try a lower learning_rate."
        )


def keys_of(seeds: ArrayLike, episodes: ArrayLike = 0) -> Array:
    return np.stack(np.broadcast_arrays(seeds, episodes), axis=-1).astype(np.uint32)


def accumulated(play: Callable[[int], Episodes], count: int) -> Iterator[Episodes]:
    """The episodes so far after each call of `play`, which takes the number of its first."""
    so_far = None
    for done in range(0, count, EPISODES_PER_CALL):
        so_far = play(done) if so_far is None else so_far.joined(play(done))
        yield so_far.first(count)


def episode_limits(earlier: Any, lengths: Tensor, terminated: Tensor) -> dict[str, Tensor]:
    """The earliest `ending` and the longest `survival` so far, as a `RewardOffset` needs them."""
    return {
        "ending": jnp.minimum(earlier.ending, jnp.where(terminated, lengths, jnp.inf).min()),
        "survival": jnp.maximum(earlier.survival, (lengths - terminated).max()),
    }
