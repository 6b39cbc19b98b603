"""Making a Gymnasium environment, and refusing what only looks like one or would give a false result.

What a simulator does not declare is learned from short random play on a spare copy.
"""

import contextlib
import copy
import random
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from qrover.core.errors import InputError, QroverError, did_you_mean, missing_extra
from qrover.envs.inspection import (
    AnyEnv,
    Env,
    Info,
    wrappers_of,
)
from qrover.envs.masks import mask_reader, masking_of
from qrover.envs.vector_env import checked_start, simulator_error
from qrover.mdp.env import failure_reason
from qrover.policies.heads import ActionHeads
from qrover.policies.spaces import Action, Observation

_NORMALISERS = (
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeObservation,
    wrappers.vector.NormalizeReward,
)
_STATISTICS = re.compile("norm|mean|rms|std|var|running|stats|avg|average|sigma|scal", re.IGNORECASE)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SCRIPT_STEPS = 8


def why_no_env(given: object) -> str | None:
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


def check_env(name: str, env: AnyEnv, inside: list[Env]) -> None:
    """`inside` are a vector's copies."""
    for layer in (layer for each in (env, *inside[:1]) for layer in wrappers_of(each)):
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


def _keeps_statistics(layer: AnyEnv) -> bool:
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


class _ScriptedEnv(Env):
    """The same episode every time."""

    def __init__(self, like: Env) -> None:
        self.observation_space, self.action_space = copy.deepcopy((like.observation_space, like.action_space))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=0)
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


def _around_script(layer: gym.Wrapper[Any, Any, Any, Any], draws: int) -> Env:
    """A copy whose random generators have moved on by some `draws`, or all copies would share their noise."""
    memo: dict[int, object] = {id(layer.env): _ScriptedEnv(layer.env)}
    duplicate = copy.deepcopy(layer, memo)
    for generator in [each for each in memo.values() if isinstance(each, _GENERATORS)] * draws:
        generator.random()
    return duplicate


def _played(env: Env) -> list[object]:
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    first = copy.deepcopy(env.reset(seed=0)[0])
    return [first, *(copy.deepcopy(env.step(actions.sample())[:2]) for _ in range(SCRIPT_STEPS))]


def make_env(name: str, keywords: Mapping[str, Any]) -> Env:
    """`name` is `Env-v0`, or `module:Env-v0` to import the module that registers it; or `gymnax:Env-v0`."""
    if name.startswith("gymnax:"):
        from qrover.envs.jax_env import JaxEnv, gymnax_functions

        return JaxEnv(gymnax_functions(name.removeprefix("gymnax:")), **keywords)
    try:
        with warnings.catch_warnings():
            # Box2D's import crashes the interpreter if its deprecation warnings are turned into errors.
            warnings.simplefilter("ignore", DeprecationWarning)
            # The boundary checks every step itself.
            return gym.make(name, **{"disable_env_checker": True, **keywords})
    except Exception as error:
        raise _explain(name, keywords, error) from error


def _explain(name: str, keywords: Mapping[str, object], error: Exception) -> QroverError:
    module, _, short = name.rpartition(":")
    reason = failure_reason(error)
    if isinstance(error, gym.error.DependencyNotInstalled):
        return missing_extra("box2d", name) if "box2d" in reason.lower() else InputError(f"{name}: {reason}")
    if isinstance(error, ImportError):
        return InputError(
            f"{name}: {error.__cause__ or error}. Install it, or run from the folder that holds it."
        )
    if isinstance(error, gym.error.DeprecatedEnv):
        return InputError(reason)
    if short not in gym.registry and (isinstance(error, gym.error.Error) or ":" in module):
        hint = did_you_mean(short, gym.registry, most=0) or "For one of your own, write module:Env-v0."
        return InputError(f"No simulator is registered as {short!r}. {hint}")
    if isinstance(error, TypeError) and "gymnasium.Env" in reason:  # an env of gym or of PettingZoo
        return InputError(f"{name} cannot be used. {reason}")
    if keywords and isinstance(error, TypeError | ValueError | AssertionError | KeyError):
        return InputError(f"{name} cannot be made with {dict(keywords)}: {reason}")
    return simulator_error(name, error)


PROBE_STEPS = 200


def _random_steps(env: Env) -> Iterator[tuple[Observation, float]]:
    """Observations and rewards, under the same allowed actions each time."""
    env.action_space.seed(0)
    masking, read_mask, rng = masking_of(env), mask_reader(env), np.random.default_rng(0)
    heads = ActionHeads(masking.actions, joint=masking.actions.listed)
    observation, info = checked_start(env.reset(seed=0))
    for _ in range(PROBE_STEPS):
        if (mask := masking.flags(read_mask(info), observation)) is None:
            action = env.action_space.sample()
        else:
            action = heads.random_actions(1, mask[None], rng)[0]
        observation, reward, terminated, truncated, info = env.step(action)
        yield observation, float(reward)
        if terminated or truncated:
            observation, info = env.reset()


def random_trajectory(env: Env) -> list[tuple[Observation, float]]:
    """Flat observations and their rewards. It closes the env."""
    with contextlib.closing(env):
        space = env.observation_space
        return [(np.array(spaces.flatten(space, seen)), reward) for seen, reward in _random_steps(env)]


def differ_in_dynamics(one: Env, other: Env) -> bool:
    """Whether the same actions lead them to other observations, and pay the same until they do."""
    for (seen, reward), (other_seen, other_reward) in zip(
        random_trajectory(one), random_trajectory(other), strict=True
    ):
        if not np.array_equal(seen, other_seen):
            return True
        if reward != other_reward:
            break
    return False


def overwrites_observations(env: Env) -> bool:
    """Whether a reset changes the observation that the last step gave."""
    for steps in (1, 4, 16):
        *_, (_, (observation, _)) = zip(range(steps), _random_steps(env), strict=False)
        before = copy.deepcopy(observation)
        env.reset()
        if not data_equivalence(before, observation, exact=True):
            return True
    return False
