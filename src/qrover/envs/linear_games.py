"""Whole episodes of linear policies, in a simulator's own compiled code."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.core.concurrency import core_count
from qrover.core.errors import InputError
from qrover.envs.lanes import simulator_error
from qrover.envs.simulator import Simulator
from qrover.policies.basis import Basis, Offered, offered_features
from qrover.rl.returns import discounted_sum

# From weights, a seed and the most steps to the rewards of an episode, and whether it ended by itself.
Compiled = Callable[[Floats, int, int], tuple[Any, bool]]

_HARMLESS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def compiled(simulator: Simulator, basis: Basis) -> Compiled | None:
    """The simulator's `play_linear`, unless a wrapper or a subclass may have changed the game."""
    env = simulator.env
    while type(env) in _HARMLESS:
        env = env.env
    if not isinstance(basis, Offered) or isinstance(env, gym.Wrapper) or simulator.variation:
        return None
    if simulator.watched:
        return None
    if getattr(offered_features(simulator.observations), "shape", None) != (basis.actions.count, basis.size):
        return None
    for owner in type(env).__mro__:
        if "play_linear" in vars(owner):
            return env.play_linear
        if {"step", "reset"} & vars(owner).keys():
            break
    return None


def play_compiled(
    simulator: Simulator, game: Compiled, weights: Sequence[Floats], seeds: Sequence[int], discount: float
) -> tuple[Array, Array, Array, Array]:
    """The return, discounted return, length and capping of an episode for each row of weights.

    They are played on all cores, and do not depend on their number.
    """
    cap = simulator.max_episode_steps

    def one(own: Floats, seed: int) -> tuple[float, float, int, bool]:
        if seed != seeds[0]:  # an episode cannot be cut, so at least one is played
            simulator.deadline.check()
        try:
            rewards, ended = game(own, int(seed), cap)
            rewards = np.asarray(rewards, float)
        except Exception as error:
            raise simulator_error(simulator.name, error) from error
        if not (np.isfinite(total := rewards.sum()) and rewards.ndim == 1 and 1 <= len(rewards) <= cap):
            raise InputError(f"{simulator.name}: play_linear must give a finite reward for each step taken.")
        return total, discounted_sum(rewards, discount), len(rewards), bool(ended)

    with ThreadPoolExecutor(core_count()) as pool:
        returns, discounted, lengths, ended = map(np.array, zip(*pool.map(one, weights, seeds), strict=True))
    return returns, discounted, lengths, simulator.capped(lengths, ended)
