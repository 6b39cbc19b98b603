"""What a Gymnasium environment, or a vector of them, says about itself: its spaces, name and time limit."""

import contextlib
import copy
import pickle
from collections.abc import Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv

from qrover.core.arrays import Array
from qrover.core.errors import InputError
from qrover.policies.spaces import Box, Composite, Discrete, Opaque, Space

Env = gym.Env[Any, Any]
GymVector = gym.vector.VectorEnv[Any, Any, Any]
AnyEnv = Env | GymVector
Info = dict[str, Any]

# `gym.make` adds these, and they change no observation or reward.
PLAIN_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def space_of(env: AnyEnv, role: str) -> Space:
    """Of one copy. `role` is "observation" or "action"."""
    single = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
    if (given := getattr(env, f"{single}{role}_space", None)) is None:
        raise InputError(f"{name_of_env(env, [])} has no {single}{role}_space. Set it in __init__.")
    return translate(given, role)


def wrappers_of(env: AnyEnv) -> Iterator[AnyEnv]:
    """From the outside in."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env


@contextlib.contextmanager
def inner_envs(env: AnyEnv) -> Iterator[list[Env]]:
    """The envs inside a vector, as far as they can be looked at.

    Those of an AsyncVectorEnv are in other processes, which die if they are asked for anything that does
    not pickle. So one more is made here, as Gymnasium itself does to learn the spaces.
    """
    inner = env.unwrapped
    found = list(getattr(inner, "envs", [])) if isinstance(inner, gym.vector.VectorEnv) else []
    with contextlib.ExitStack() as stack:
        if isinstance(inner, AsyncVectorEnv):
            with contextlib.suppress(Exception):  # the workers may hold something that it needs
                found.append(stack.enter_context(inner.env_fns[0]()))
        yield [each for each in found if isinstance(each, gym.Env)]


def spec_of(env: AnyEnv) -> EnvSpec | None:
    """The registration. A wrapper's own `spec` copies the keywords, which can be slow or impossible."""
    return env.unwrapped.spec if isinstance(env.unwrapped.spec, EnvSpec) else None


def name_of_env(env: AnyEnv, inside: list[Env]) -> str:
    """`inside` are a vector's `inner_envs`."""
    first = inside[0] if inside else env
    registered = spec_of(env) or spec_of(first)
    return registered.id if registered else type(first.unwrapped).__name__


def without_plain_wrappers(env: AnyEnv) -> AnyEnv:
    while type(env) in PLAIN_WRAPPERS and isinstance(env, gym.Wrapper):
        env = env.env
    return env


def time_limit_of(env: AnyEnv, inside: list[Env]) -> int | None:
    """The longest that an episode can last, if that is declared."""
    inner = env.unwrapped
    if not isinstance(env, gym.vector.VectorEnv):
        limits = [_limit_of(layer) for layer in wrappers_of(env) if isinstance(layer, gym.wrappers.TimeLimit)]
        return min(filter(None, [*limits, getattr(spec_of(env), "max_episode_steps", None)]), default=None)
    if isinstance(inner, AsyncVectorEnv) and inside and _has_plain_spec(inside[0]):
        limits = [spec and spec.max_episode_steps for spec in inner.get_attr("spec")]
    else:
        limits = [time_limit_of(each, []) for each in inside]
    if inside or isinstance(inner, AsyncVectorEnv):
        return None if None in limits else max(filter(None, limits), default=None)
    # Of simulators that are written as vectors, Gymnasium's take it as a keyword, and EnvPool's in a config.
    keywords = getattr(inner, "config", None) or getattr(spec_of(env), "kwargs", None)
    limit = keywords.get("max_episode_steps") if isinstance(keywords, dict) else None
    return getattr(inner, "max_episode_steps", limit or getattr(spec_of(env), "max_episode_steps", None))


def _limit_of(wrapper: Env) -> int | None:
    """A `TimeLimit` shows its limit only in its spec, so a copy of it is put around an env that has one."""
    probe, registered = copy.copy(cast("gym.Wrapper[Any, Any, Any, Any]", wrapper)), Env()
    registered.spec, probe.env = EnvSpec("probe-v0"), registered
    return probe.spec.max_episode_steps if probe.spec else None


def _has_plain_spec(env: Env) -> bool:
    """Whether a worker can safely be asked for this env's spec."""
    with contextlib.suppress(Exception):
        return env.spec is not None and bool(pickle.dumps(env.spec))
    return False


def is_from_gymnasium(env: AnyEnv) -> bool:
    """Whether it is one of the simulators that come with Gymnasium."""
    return type(env).__module__.startswith("gymnasium.envs.")


@contextlib.contextmanager
def not_rendering(env: AnyEnv) -> Iterator[None]:
    """Gymnasium's own simulators run many times slower with a render mode, and act the same without."""
    with contextlib.ExitStack() as stack:
        for each in map(without_plain_wrappers, getattr(env, "envs", [env])):
            if is_from_gymnasium(each) and each.render_mode:
                stack.callback(setattr, each, "render_mode", each.render_mode)
                each.render_mode = None
        yield


MOST_NESTING = 16


def translate(space: spaces.Space[Any], role: str, depth: int = 0) -> Space:
    """`role` is "observation" or "action". Whole-number actions are choices, even in a Box."""
    if depth > MOST_NESTING:
        raise InputError(f"The {role} space is nested more than {MOST_NESTING} deep. Flatten it.")
    match space:
        case spaces.Discrete():
            return Discrete((int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            return _discrete(space, space.nvec, space.start)
        case spaces.MultiBinary():
            return _discrete(space, np.full(space.shape, 2), np.zeros(space.shape, int))
        case spaces.Box() if role == "action" and space.dtype.kind in "iub" and space.is_bounded():
            return _discrete(space, space.high.astype(int) - space.low + 1, space.low.astype(int))
        case spaces.Box():
            return Box(space.shape, _bound(space.low), _bound(space.high), str(space.dtype))
        case spaces.Tuple():
            return Composite(tuple(translate(part, role, depth + 1) for part in space.spaces))
        case spaces.Dict():
            keys = tuple(sorted(space.spaces))
            return Composite(tuple(translate(space[key], role, depth + 1) for key in keys), keys)
    if type(space).__module__.startswith("gym."):
        raise InputError(f"The {role} space is from the old gym package. Take it from gymnasium.spaces.")
    if role == "observation" and isinstance(space, spaces.Space):
        return Opaque(type(space).__name__)
    raise InputError(
        f"A {type(space).__name__} {role} space is not supported. Wrap the simulator so that it uses "
        "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )


def _discrete(space: spaces.Space[Any], options: Array, start: Array) -> Discrete:
    return Discrete(
        tuple(options.ravel().tolist()), tuple(start.ravel().tolist()), space.shape or (), str(space.dtype)
    )


def _bound(bound: Array) -> tuple[float, ...]:
    flat = bound.ravel().astype(float)
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())
