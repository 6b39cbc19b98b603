"""Refusing what only looks like a simulator, and what would give a result that does not hold."""

import contextlib
import copy
import random
import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from qrover.core.errors import InputError
from qrover.envs import declared
from qrover.envs.probing import overwrites_observations

_NORMALISERS = (
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeObservation,
    wrappers.vector.NormalizeReward,
)
_STATISTICS = re.compile("norm|mean|rms|std|var|running|stats|avg|average|sigma|scal", re.IGNORECASE)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SCRIPT_STEPS = 8


def why_no_env(given: Any) -> str | None:
    """The cause and the fix, if this is an environment of another library."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    if "gym" in libraries:
        return (
            "is written for the old gym package. Import gymnasium in its place, or wrap it in "
            "shimmy.GymV26CompatibilityV0(env=...), or GymV21CompatibilityV0 if its step gives four values."
        )
    if "pettingzoo" in libraries or hasattr(given, "possible_agents"):
        return (
            "has several agents, as in PettingZoo, and qrover trains one. Write a gymnasium.Env for one "
            "agent, whose step also plays the others."
        )
    if "stable_baselines3" in libraries or (hasattr(given, "step_async") and hasattr(given, "env_method")):
        return (
            "is a VecEnv of Stable-Baselines3. Give the id or a function that makes one env: qrover "
            "makes the copies and normalises by itself."
        )
    if hasattr(given, "reset") and hasattr(given, "step"):
        return "has reset and step, but is no gymnasium.Env. Make it a subclass of that, with its spaces."
    return None


def check_env(name: str, env: Any, inside: list[Any]) -> None:
    """`inside` are a vector's copies."""
    for layer in (layer for each in (env, *inside[:1]) for layer in declared.wrappers(each)):
        if _keeps_statistics(layer):
            raise InputError(
                f"{name} is wrapped in {type(layer).__name__}, whose running statistics change from episode "
                "to episode, so the policy and its score would not hold outside it. Remove that wrapper: "
                "qrover scales observations and rewards itself, and saves the scaling in the policy."
            )
    inner = env.unwrapped
    if getattr(inner, "is_async", False) is True:
        raise InputError(f"{name} steps only some of its copies at a time. Leave out its batch_size.")
    same_step = isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP
    if same_step and inside and overwrites_observations(inside[0]):
        raise InputError(
            f"{name} writes over its observation at a reset, so an AsyncVectorEnv in same-step mode loses "
            "the last one of each episode. Return a copy from step, or use the default autoreset_mode."
        )


def _keeps_statistics(layer: Any) -> bool:
    """Whether a wrapper turns one episode into different ones, and not by chance.

    Only a wrapper that has a name for such statistics is tried, in copies that wrap a scripted episode.
    """
    if isinstance(layer, _NORMALISERS):
        return bool(layer.update_running_mean)
    if not isinstance(layer, gym.Wrapper) or type(layer).__module__.startswith(("gymnasium.", "qrover.")):
        return False
    if not _STATISTICS.search(" ".join([type(layer).__name__, *vars(layer)])):
        return False
    with contextlib.suppress(Exception):  # it cannot be copied, or needs more of its env than a script has
        one, other = _around_script(layer, 0), _around_script(layer, 1)
        first, second = _played(one), _played(one)
        return data_equivalence(first, _played(other), exact=True) and not data_equivalence(first, second)
    return False


class _Script(gym.Env[Any, Any]):
    """The same episode every time."""

    def __init__(self, like: gym.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = copy.deepcopy((like.observation_space, like.action_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=0)
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


def _around_script(layer: gym.Wrapper[Any, Any, Any, Any], draws: int) -> gym.Env[Any, Any]:
    """A copy whose random generators have moved on by some `draws`, or all copies would share their noise."""
    memo: dict[int, Any] = {id(layer.env): _Script(layer.env)}
    twin = copy.deepcopy(layer, memo)
    for generator in [each for each in memo.values() if isinstance(each, _GENERATORS)] * draws:
        generator.random()
    return twin


def _played(env: gym.Env[Any, Any]) -> list[Any]:
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    first = copy.deepcopy(env.reset(seed=0)[0])
    return [first, *(copy.deepcopy(env.step(actions.sample())[:2]) for _ in range(SCRIPT_STEPS))]
