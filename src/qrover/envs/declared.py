"""What a Gymnasium environment, or a vector of them, says about itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from qrover.core.errors import InputError
from qrover.envs.spaces import translate
from qrover.policy.spaces import Space

_PLAIN_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper, gym.wrappers.NormalizeReward)


def space(env: Any, role: str) -> Space:
    """Of one copy. `role` is "observation" or "action"."""
    single = "single_" if isinstance(env, VectorEnv) else ""
    if (given := getattr(env, f"{single}{role}_space", None)) is None:
        raise InputError(f"{name(env)} has no {role}_space. Set it in __init__.")
    return translate(given, role)


def spec(env: Any) -> Any:
    """The registration. A wrapper's own `spec` copies the keywords, which can be slow or impossible."""
    inner = env.unwrapped
    if inner.spec or not isinstance(env, VectorEnv):
        return inner.spec
    return inner.get_attr("spec")[0] if hasattr(inner, "get_attr") else None


def name(env: Any) -> str:
    registered = spec(env)
    return registered.id if registered else type(getattr(env.unwrapped, "envs", [env])[0].unwrapped).__name__


def time_limit(env: Any) -> int | None:
    if isinstance(env, VectorEnv):
        return getattr(spec(env), "max_episode_steps", None)
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None


def threshold(env: Any) -> float | None:
    """The registered one, unless a wrapper has changed the rewards that it was set for."""
    if any(isinstance(layer, _REWARD_WRAPPERS) for layer in _layers(env)):
        return None
    return getattr(spec(env), "reward_threshold", None)


def _layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outside in, and then those of a vector's first copy."""
    while env is not None:
        yield env
        if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            env = env.env
        else:
            env = env.envs[0] if isinstance(env, gym.vector.SyncVectorEnv) else None


@contextlib.contextmanager
def not_rendering(env: Any) -> Iterator[None]:
    """Gymnasium's own simulators run many times slower with a render mode, and act the same without."""
    with contextlib.ExitStack() as stack:
        for copy in getattr(env, "envs", [env]):
            while isinstance(copy, _PLAIN_WRAPPERS):
                copy = copy.env
            if type(copy).__module__.startswith("gymnasium.envs.") and copy.render_mode:
                stack.callback(setattr, copy, "render_mode", copy.render_mode)
                copy.render_mode = None
        yield
