"""Simulators written in JAX, with gymnax's interface."""

import dataclasses
import functools
import hashlib
import os
from typing import Any, NamedTuple, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from qrover.core.concurrency import environment_variables, refuse_if_forked
from qrover.core.errors import InputError, did_you_mean, require
from qrover.envs.inspection import Env, Info
from qrover.envs.vector_env import simulator_error
from qrover.rl import Tensor

PyTree = Any  # nested containers of arrays, whose form is the simulator's own
GymnaxEnv = Any  # gymnax is optional, and its interface has no base class that all simulators share

_GYMNAX_BASE = "gymnax.environments.environment"


class JaxStep(NamedTuple):
    observation: PyTree
    state: PyTree
    reward: Tensor
    terminated: Tensor
    done: Tensor


class EnvAttributes(NamedTuple):
    """A simulator or a wrapper as it is now. gymnax's wrappers cannot be copied or unpickled as they are."""

    kind: type[Any]
    values: dict[str, object]

    @classmethod
    def of(cls, env: GymnaxEnv) -> object:
        if isinstance(env, type) or not (hasattr(env, "default_params") and hasattr(env, "__dict__")):
            return env
        return cls(type(env), {name: cls.of(value) for name, value in vars(env).items()})

    @classmethod
    def rebuilt(cls, given: object) -> GymnaxEnv:
        if not isinstance(given, cls):
            return given
        env = object.__new__(given.kind)
        vars(env).update({name: cls.rebuilt(value) for name, value in given.values.items()})
        return env


@dataclasses.dataclass(frozen=True)
class JaxFunctions:
    """A simulator as pure functions of its `params`. Equal ones share compiled programs.

    JAX keeps what it compiled for an object although the object changes. So this holds a new copy, and is
    equal to another if both trace to the same `program`.
    """

    attributes: object = dataclasses.field(compare=False)
    program: str = ""

    @classmethod
    def of(cls, env: GymnaxEnv, params: PyTree = None) -> Self:
        _start_jax()
        functions = cls(EnvAttributes.of(env))
        try:
            params = env.default_params if params is None else params
            action = _space(env.action_space(params)).sample()

            def first_step(key: Tensor, action: Tensor, params: PyTree) -> PyTree:
                observation, state = functions.reset(key, params)
                return observation, functions.step(key, state, action, params)

            text = jax.jit(first_step).lower(np.zeros(2, np.uint32), action, params).as_text()
        except Exception as error:
            raise simulator_error(getattr(env, "name", type(env).__name__), error) from error
        return cls(functions.attributes, hashlib.sha256(text.encode()).hexdigest())

    def __reduce__(self) -> tuple[PyTree, ...]:
        return type(self), (self.attributes, self.program)

    @functools.cached_property
    def env(self) -> GymnaxEnv:
        return EnvAttributes.rebuilt(self.attributes)

    def reset(self, key: Tensor, params: PyTree) -> tuple[PyTree, PyTree]:
        return (self.env.reset if self._wrapped else self.env.reset_env)(key, params)

    def step(self, key: Tensor, state: PyTree, action: Tensor, params: PyTree) -> JaxStep:
        """gymnax's own `step` resets at once, and before version 1 reports a time limit as an ending."""
        step = self._outer_step if self._wrapped else self._inner_step
        observation, state, reward, terminated, done = step(key, state, action, params)
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        return JaxStep(observation, state, reward, jnp.asarray(terminated, bool), jnp.asarray(done, bool))

    @functools.cached_property
    def _wrapped(self) -> bool:
        """Whether a wrapper or a subclass has a `reset` or `step` of its own, which `step_env` would miss."""
        methods = [getattr(self.env, name, None) for name in ("reset", "step")]
        return all(methods) and any(getattr(method, "__module__", "") != _GYMNAX_BASE for method in methods)

    def _outer_step(self, key: Tensor, state: PyTree, action: Tensor, params: PyTree) -> tuple[PyTree, ...]:
        """At a time limit it has reset, so the same step with time to spare shows what was reached."""
        observation, following, reward, *flags, _ = self.env.step(key, state, action, params)
        terminated, done = flags[0], jnp.logical_or(flags[0], flags[-1])
        if hasattr(params, "max_steps_in_episode"):
            longer = _with_limit(params, params.max_steps_in_episode + 1)
            reached, _, _, ends_anyway, *_ = self.env.step(key, state, action, longer)
            observation = jax.tree.map(functools.partial(jnp.where, done), reached, observation)
            terminated = jnp.logical_and(terminated, ends_anyway)
        return observation, following, reward, terminated, done

    def _inner_step(self, key: Tensor, state: PyTree, action: Tensor, params: PyTree) -> tuple[PyTree, ...]:
        observation, state, reward, done, _ = self.env.step_env(key, state, action, params)
        done = terminated = jnp.asarray(done, bool)
        if hasattr(state, "time") and hasattr(params, "max_steps_in_episode"):
            late = state.time >= params.max_steps_in_episode
            cut = self.env.is_truncated(state, params) if hasattr(self.env, "is_truncated") else late
            done, terminated = done | cut, done & (~late | self._ends_anyway(state, params))
        return observation, state, reward, terminated, done

    def _ends_anyway(self, state: PyTree, params: PyTree) -> PyTree:
        """Whether the state would be terminal with time to spare."""
        if hasattr(self.env, "is_truncated"):  # then `step_env` knows nothing of the limit
            return True
        if not hasattr(self.env, "is_terminal"):
            return False
        return self.env.is_terminal(state, _with_limit(params, state.time + 1))


def _start_jax() -> None:
    """Unless told otherwise as it starts, JAX takes most of a GPU's memory, and leaves none for workers."""
    refuse_if_forked("jax")
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    with environment_variables({name: os.environ.get(name, "false")}):
        jax.devices()


def _with_limit(params: PyTree, limit: Tensor) -> PyTree:
    replace = getattr(params, "_replace", None) or functools.partial(dataclasses.replace, params)
    return replace(max_steps_in_episode=limit)


_reset, _step = jax.jit(JaxFunctions.reset, static_argnums=0), jax.jit(JaxFunctions.step, static_argnums=0)


class JaxEnv(Env):
    """Lets every method step it. DQN and PPO instead compile `jax_functions` into their own loops."""

    def __init__(self, functions: JaxFunctions, params: PyTree = None, /, **changes: object) -> None:
        _start_jax()
        self.jax_functions, env = functions, functions.env
        self.params = _changed(env.default_params if params is None else params, changes)
        self.observation_space = _space(env.observation_space(self.params))
        self.action_space = _space(env.action_space(self.params))
        limit = getattr(self.params, "max_steps_in_episode", None)
        self.spec = gym.envs.registration.EnvSpec("compiled", max_episode_steps=limit and int(limit))
        self.spec.id = getattr(env, "name", type(env).__name__)
        self.spec.kwargs = {name: x for name, x in _fields(self.params).items() if np.isscalar(x)}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[PyTree, Info]:
        super().reset(seed=seed)
        observation, self._state = _reset(self.jax_functions, self._key(), self.params)
        return jax.device_get(observation), {}

    def step(self, action: Tensor) -> tuple[PyTree, float, bool, bool, Info]:
        step = _step(self.jax_functions, self._key(), self._state, action, self.params)
        self._state = step.state
        observation, _, reward, terminated, done = jax.device_get(step._replace(state=None))
        return observation, float(reward), bool(terminated), bool(done and not terminated), {}

    def _key(self) -> Tensor:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


@functools.cache
def gymnax_functions(name: str) -> JaxFunctions:
    _start_jax()
    gymnax = require("gymnax", "gymnax", f"gymnax:{name}")
    if name not in gymnax.registered_envs:
        raise InputError(f"gymnax has no simulator {name!r}. {did_you_mean(name, gymnax.registered_envs)}")
    return JaxFunctions(gymnax.make(name)[0], name)


def _fields(params: PyTree) -> dict[str, object]:
    return params._asdict() if hasattr(params, "_asdict") else dict(getattr(params, "__dict__", {}))


def _changed(params: PyTree, changes: dict[str, object]) -> PyTree:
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
