"""Short random play on a spare copy of a simulator, to learn what it does not declare."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from qrover.envs.lanes import checked_start
from qrover.envs.masks import mask_reader, masking_of
from qrover.policies.scoring import greedy

Env = gym.Env[Any, Any]

PROBE_STEPS = 200


def _random_steps(env: Env) -> Iterator[tuple[Any, float]]:
    """Observations and rewards, under the same allowed actions each time."""
    env.action_space.seed(0)
    masking, read_mask, rng = masking_of(env), mask_reader(env), np.random.default_rng(0)
    observation, info = checked_start(env.reset(seed=0))
    for _ in range(PROBE_STEPS):
        if (mask := masking.flags(read_mask(info), observation)) is None:
            action = env.action_space.sample()
        else:
            action = masking.actions.values[greedy(rng.random(len(mask)), mask)]
        observation, reward, terminated, truncated, info = env.step(action)
        yield observation, float(reward)
        if terminated or truncated:
            observation, info = env.reset()


def trace(env: Env) -> list[tuple[Any, float]]:
    """Flat observations and their rewards. It closes the env."""
    with contextlib.closing(env):
        space = env.observation_space
        return [(np.array(spaces.flatten(space, seen)), reward) for seen, reward in _random_steps(env)]


def differ_in_dynamics(one: Env, other: Env) -> bool:
    """Whether the same actions lead them to other observations, and pay the same until they do."""
    for (seen, reward), (other_seen, other_reward) in zip(trace(one), trace(other), strict=True):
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
