"""Whether a simulator is still the task that its reward threshold was registered for."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from qrover.envs.checks import differ_in_dynamics, make_env
from qrover.envs.inspection import (
    AnyEnv,
    Env,
    is_from_gymnasium,
    spec_of,
    wrappers_of,
)
from qrover.envs.randomisation import default_keywords

# Their `step` passes on each reward and ending as it is. Of any other, that is not known.
_KEEPING_REWARDS = (
    gym.Wrapper,
    gym.ObservationWrapper,
    gym.ActionWrapper,
    gym.vector.VectorWrapper,
    gym.vector.VectorObservationWrapper,
    gym.vector.VectorActionWrapper,
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
    wrappers.FrameStackObservation,
    wrappers.TimeAwareObservation,
    wrappers.vector.RecordEpisodeStatistics,
    wrappers.vector.DictInfoToList,
    wrappers.vector.VectorizeTransformObservation,
)
_NOT_OF_THE_TASK = {"render_mode", "max_episode_steps", "num_envs", "vectorization_mode", "vector_kwargs"}


class Threshold(NamedTuple):
    """The registered `value`, and the `change` to the simulator, if any, that keeps it from applying."""

    value: float | None = None
    change: str | None = None


def reward_threshold(env: AnyEnv, inside: list[Env], limit: int | None, by_id: bool) -> Threshold:
    """`inside` are a vector's copies, and `limit` is the time limit in force. An id has no added wrappers."""
    copies: Sequence[AnyEnv] = inside or [env]
    own = spec_of(copies[0])
    registered = gym.registry.get(own.id) if own else _registered_like(env)
    if registered is None or registered.reward_threshold is None:
        return Threshold()
    if isinstance(env.unwrapped, gym.vector.AsyncVectorEnv) and not inside:
        return Threshold(registered.reward_threshold, "a wrapper in its workers")
    changes = itertools.chain(
        [f"the time limit of {limit:,} steps" if limit else "the lack of a time limit"]
        * (limit != registered.max_episode_steps),
        () if by_id else (_wrapper_change(each, registered) for each in (env, *inside)),
        (_keyword_change(each, registered) for each in _distinct(copies)),
    )
    return Threshold(registered.reward_threshold, next(filter(None, changes), None))


def _distinct(envs: Sequence[AnyEnv]) -> list[AnyEnv]:
    return list({repr(spec_of(env)): env for env in envs}.values())


def _registered_like(env: AnyEnv) -> EnvSpec | None:
    """EnvPool's simulators have no id, but carry the name and the threshold of the one that they copy."""
    config, title = getattr(env.unwrapped, "config", None), type(env.unwrapped).__name__
    if not (isinstance(config, dict) and "reward_threshold" in config):
        return None
    alike = (spec for spec in gym.registry.values() if title == f"{spec.name}GymnasiumEnvPool")
    return next((spec for spec in alike if spec.reward_threshold == config["reward_threshold"]), None)


def _wrapper_change(env: AnyEnv, registered: EnvSpec) -> str | None:
    layers = list(wrappers_of(env))
    # What lies inside the first wrapper that `gym.make` adds is a part of the registered simulator.
    made = [place for place, layer in enumerate(layers) if isinstance(layer, wrappers.OrderEnforcing)]
    steps = {known.step for known in _KEEPING_REWARDS}
    for layer in layers[: made[-1]] if made else layers:
        if getattr(layer.step, "__func__", None) not in steps:
            return f"the wrapper {type(layer).__name__}"
    return "a replaced step" if "step" in vars(env.unwrapped) else None


def _keyword_change(env: AnyEnv, registered: EnvSpec) -> str | None:
    """A keyword of Gymnasium's own simulators sets the dynamics or the rewards, and play tells which."""
    if (own := spec_of(env)) is None or own.id != registered.id:
        return None if _registered_like(env) else "a copy of another simulator"
    kind = type(env.unwrapped)
    makers = [maker for maker in (kind, registered.entry_point) if callable(maker)]
    usual = default_keywords(*makers) | registered.kwargs
    keywords = {name: x for name, x in own.kwargs.items() if name not in _NOT_OF_THE_TASK}
    for name, value in keywords.items():
        if name in usual and _same(usual[name], value):
            continue
        others = {key: x for key, x in keywords.items() if key != name}
        if not (is_from_gymnasium(env.unwrapped) and _only_dynamics(own.id, keywords, others)):
            return f"the keyword {name}"
    return None


def _only_dynamics(name: str, keywords: dict[str, object], others: dict[str, object]) -> bool:
    with contextlib.suppress(Exception):  # the other keywords may not work without this one
        return differ_in_dynamics(make_env(name, keywords), make_env(name, others))
    return False


def _same(usual: object, value: object) -> bool:
    """`gym.make` copies the registered keywords, and not every object can be compared with its copy."""
    with contextlib.suppress(Exception):
        if usual is value or usual == value:
            return True
    with contextlib.suppress(Exception):
        return pickle.dumps(copy.deepcopy(usual)) == pickle.dumps(value)
    return False
