"""Simulators written in JAX, with gymnax's interface."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from qrover.core.errors import InputError, did_you_mean, require
from qrover.core.forks import refuse_if_forked

# Unless told otherwise, JAX takes most of a GPU's memory at once, and would leave none for a sweep's workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Moved(NamedTuple):
    observation: Any
    state: Any
    reward: Any
    terminated: Any
    ended: Any


@dataclasses.dataclass(frozen=True)
class Functions:
    """A simulator as pure functions of its `params`. Equal ones share compiled programs."""

    env: Any

    def reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self.env.reset_env(key, params)

    def step(self, key: Any, state: Any, action: Any, params: Any) -> Moved:
        """gymnax's own `step` resets at once, and before version 1 reports a time limit as an ending."""
        observation, state, reward, done, _ = self.env.step_env(key, state, action, params)
        done = terminated = jnp.asarray(done, bool)
        if hasattr(state, "time") and hasattr(params, "max_steps_in_episode"):
            late = state.time >= params.max_steps_in_episode
            done, terminated = done | late, done & (~late | self._ends_anyway(state, params))
        return Moved(observation, state, jnp.asarray(reward, jnp.float32).reshape(()), terminated, done)

    def _ends_anyway(self, state: Any, params: Any) -> Any:
        """Whether the state would be terminal with time to spare."""
        if hasattr(self.env, "is_truncated"):  # then `step_env` knows nothing of the limit
            return True
        if not hasattr(self.env, "is_terminal"):
            return False
        longer = getattr(params, "_replace", None) or functools.partial(dataclasses.replace, params)
        return self.env.is_terminal(state, longer(max_steps_in_episode=state.time + 1))


_reset, _step = jax.jit(Functions.reset, static_argnums=0), jax.jit(Functions.step, static_argnums=0)


class CompiledEnv(gym.Env[Any, Any]):
    """Lets every method step it. Deep Q-learning instead compiles `functions` into its own loop."""

    def __init__(self, env: Any, params: Any = None, /, **changes: Any) -> None:
        refuse_if_forked("jax")
        self.functions = Functions(env)
        self.params = _changed(env.default_params if params is None else params, changes)
        self.observation_space = _space(env.observation_space(self.params))
        self.action_space = _space(env.action_space(self.params))
        limit = getattr(self.params, "max_steps_in_episode", None)
        self._max_episode_steps = limit and int(limit)
        self.spec = gym.envs.registration.EnvSpec("compiled", max_episode_steps=self._max_episode_steps)
        self.spec.id = getattr(env, "name", type(env).__name__)
        self.spec.kwargs = {name: x for name, x in _fields(self.params).items() if np.isscalar(x)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, self._state = _reset(self.functions, self._key(), self.params)
        return jax.device_get(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        moved = _step(self.functions, self._key(), self._state, action, self.params)
        self._state = moved.state
        observation, _, reward, terminated, ended = jax.device_get(moved._replace(state=None))
        return observation, float(reward), bool(terminated), bool(ended and not terminated), {}

    def _key(self) -> Any:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


@functools.cache
def gymnax_env(name: str) -> Any:
    gymnax = require("gymnax", "gymnax", f"gymnax:{name}")
    if name not in gymnax.registered_envs:
        raise InputError(f"gymnax has no simulator {name!r}. {did_you_mean(name, gymnax.registered_envs)}")
    return gymnax.make(name)[0]


def _fields(params: Any) -> dict[str, Any]:
    return params._asdict() if hasattr(params, "_asdict") else dict(getattr(params, "__dict__", {}))


def _changed(params: Any, changes: dict[str, Any]) -> Any:
    for name in changes.keys() - _fields(params):
        raise InputError(f"there is no parameter {name!r}. {did_you_mean(name, _fields(params))}")
    return type(params)(**_fields(params) | changes) if changes else params


def _space(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _space(part) for key, part in space.spaces.items()})
    if hasattr(space, "spaces"):
        return spaces.Tuple(map(_space, space.spaces))
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    low, high = (np.broadcast_to(np.asarray(x, np.float32), shape) for x in (space.low, space.high))
    return spaces.Box(low, high, shape)
