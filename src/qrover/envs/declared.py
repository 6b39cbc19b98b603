"""What a Gymnasium environment, or a vector of them, says about itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from qrover.core.errors import InputError
from qrover.envs.spaces import translate
from qrover.policies.spaces import Space

_PLAIN_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_LIMIT = "_max_episode_steps"


def space(env: Any, role: str) -> Space:
    """Of one copy. `role` is "observation" or "action"."""
    single = "single_" if isinstance(env, VectorEnv) else ""
    if (given := getattr(env, f"{single}{role}_space", None)) is None:
        raise InputError(f"{name(env, [])} has no {single}{role}_space. Set it in __init__.")
    return translate(given, role)


def wrappers(env: Any) -> Iterator[Any]:
    """From the outside in."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env


@contextlib.contextmanager
def copies(env: Any) -> Iterator[list[Any]]:
    """The envs inside a vector, as far as they can be looked at.

    Those of an AsyncVectorEnv are in other processes, which die if they are asked for anything that does
    not pickle. So one more is made here, as Gymnasium itself does to learn the spaces.
    """
    inner = env.unwrapped
    found = list(getattr(inner, "envs", [])) if isinstance(inner, VectorEnv) else []
    with contextlib.ExitStack() as stack:
        if isinstance(inner, AsyncVectorEnv):
            with contextlib.suppress(Exception):  # the workers may hold something that it needs
                found.append(stack.enter_context(inner.env_fns[0]()))
        yield [each for each in found if isinstance(each, gym.Env)]


def spec(env: Any) -> EnvSpec | None:
    """The registration. A wrapper's own `spec` copies the keywords, which can be slow or impossible."""
    return env.unwrapped.spec if isinstance(env.unwrapped.spec, EnvSpec) else None


def name(env: Any, inside: list[Any]) -> str:
    """`inside` are a vector's `copies`."""
    first = inside[0] if inside else env
    registered = spec(env) or spec(first)
    return registered.id if registered else type(first.unwrapped).__name__


def time_limit(env: Any, inside: list[Any]) -> int | None:
    """The longest that an episode can last, if that is declared."""
    inner = env.unwrapped
    if not isinstance(env, VectorEnv):
        limits = [getattr(layer, _LIMIT, None) for layer in (*wrappers(env), inner)]
        return min((int(limit) for limit in limits if limit), default=None)
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", _LIMIT)):
        return max(inner.get_attr(_LIMIT))
    if inside or isinstance(inner, AsyncVectorEnv):
        limits = [time_limit(each, []) for each in inside]
        return None if None in limits else max(filter(None, limits), default=None)
    # Of simulators that are written as vectors, Gymnasium's take it as a keyword, and EnvPool's in a config.
    keywords = getattr(inner, "config", None) or getattr(spec(env), "kwargs", None)
    limit = keywords.get("max_episode_steps") if isinstance(keywords, dict) else None
    return getattr(inner, "max_episode_steps", limit or getattr(spec(env), "max_episode_steps", None))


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
