"""Exploration: ε-greedy action selection, the schedules that lower ε, and noise for continuous actions.

Functions with an `xp` work on NumPy or, given `jax.numpy`, inside a JAX program.
"""

from types import ModuleType

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.rl import Tensor


def greedy(scores: Floats, mask: Flags | None) -> Indices:
    """The first allowed action with the highest score, in each row."""
    return (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(-1)


def epsilon_greedy(
    best: Indices, actions: int, mask: Flags | None, epsilon: float, rng: np.random.Generator
) -> Indices:
    """Each `best` action or, with chance ε, one that is drawn uniformly from those that `mask` allows.

    Sutton and Barto (2018), section 2.2.
    """
    explores = rng.random(len(best)) < epsilon
    if not np.count_nonzero(explores):
        return best
    return np.where(explores, greedy(rng.random((len(best), actions)), mask), best)


def linear_schedule(start: float, end: float, duration: float, step: Tensor, xp: ModuleType = np) -> Tensor:
    """From `start` to `end` in a straight line over `duration` steps, and `end` from then on."""
    return end + (start - end) * xp.maximum(0.0, 1 - step / duration)


def exponential_schedule(start: float, end: float, rate: float, step: Tensor, xp: ModuleType = np) -> Tensor:
    """end + (start - end) exp(-rate × step)."""
    return end + (start - end) * xp.exp(-rate * step)


def autoregressive_noise(previous: Floats, correlation: Floats, rng: np.random.Generator) -> Floats:
    """ξ ← ρ ξ + √(1 - ρ²) N(0, 1): standard normal noise with the correlation ρ between steps.

    It is the Ornstein-Uhlenbeck process in discrete time.
    """
    return correlation * previous + np.sqrt(1 - correlation**2) * rng.standard_normal(previous.shape)
