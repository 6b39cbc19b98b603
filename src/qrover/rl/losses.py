"""The targets and losses of deep reinforcement learning, for a batch of transitions.

`xp` is NumPy or `jax.numpy`. Q-values have a row for each transition and a column for each action.
"""

import math
from types import ModuleType

import numpy as np

from qrover.rl import Tensor

LARGEST_LOG_RATIO = 10.0  # far beyond any clip, and it keeps the ratio finite
LOG_2, LOG_2_PI = math.log(2), math.log(2 * math.pi)


def of_action(scores: Tensor, action: Tensor, xp: ModuleType = np) -> Tensor:
    """Each row's entry for its action."""
    # Unlike indexing, a product has a gradient with no scatter in it, which is slow on every device.
    return (scores * (action[..., None] == xp.arange(scores.shape[-1]))).sum(-1)


def dqn_target(
    reward: Tensor, discount: Tensor, target_q: Tensor, mask: Tensor, xp: ModuleType = np
) -> Tensor:
    """y = r + γ max over allowed a' of Q⁻(s', a'), where Q⁻ is the target network. Mnih et al. (2015).

    `discount` is γ, or 0 after a termination.
    """
    return reward + discount * xp.where(mask, target_q, -xp.inf).max(-1)


def double_dqn_target(
    reward: Tensor, discount: Tensor, target_q: Tensor, online_q: Tensor, mask: Tensor, xp: ModuleType = np
) -> Tensor:
    """y = r + γ Q⁻(s', argmax over allowed a' of Q(s', a')). Van Hasselt, Guez and Silver (2016)."""
    best = xp.where(mask, online_q, -xp.inf).argmax(-1)
    return reward + discount * of_action(target_q, best, xp)


def dqn_loss(q: Tensor, action: Tensor, target: Tensor, xp: ModuleType = np) -> Tensor:
    """The mean of (Q(s, a) - y)². Mnih et al. (2015)."""
    return xp.mean((of_action(q, action, xp) - target) ** 2)


def reinforce_loss(log_probability: Tensor, advantage: Tensor) -> Tensor:
    """-A log π(a|s) for each transition, whose gradient is the policy gradient. Williams (1992)."""
    return -advantage * log_probability


def ppo_loss(
    log_probability: Tensor, old_log_probability: Tensor, advantage: Tensor, clip: Tensor, xp: ModuleType = np
) -> Tensor:
    """-min(ρ A, clip(ρ, 1 - ε, 1 + ε) A) for each transition, where ρ = π(a|s) / π_old(a|s).

    This is the clipped surrogate objective of Schulman, Wolski, Dhariwal, Radford and Klimov (2017), negated.
    The ratio is capped at exp(10), so that it cannot overflow.
    """
    ratio = xp.exp(xp.minimum(log_probability - old_log_probability, LARGEST_LOG_RATIO))
    return -xp.minimum(ratio * advantage, xp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def squashed_gaussian(
    mean: Tensor, log_std: Tensor, noise: Tensor, xp: ModuleType = np
) -> tuple[Tensor, Tensor]:
    """a = tanh(μ + σ ξ) for standard normal `noise` ξ, and log π(a|s). Haarnoja et al. (2018), appendix C."""
    drawn = mean + xp.exp(log_std) * noise
    log_slope = 2 * (LOG_2 - drawn - xp.logaddexp(0.0, -2 * drawn))  # log(1 - tanh²), without cancellation
    return xp.tanh(drawn), (-0.5 * noise**2 - log_std - LOG_2_PI / 2 - log_slope).sum(-1)


def soft_q_target(
    reward: Tensor, discount: Tensor, next_q: Tensor, next_log_probability: Tensor, temperature: Tensor
) -> Tensor:
    """y = r + γ (Q⁻(s', a') - α log π(a'|s')), with a' drawn from π. Haarnoja et al. (2018)."""
    return reward + discount * (next_q - temperature * next_log_probability)


def sac_actor_loss(q: Tensor, log_probability: Tensor, temperature: Tensor) -> Tensor:
    """α log π(a|s) - Q(s, a) for each transition, with a drawn from π. Haarnoja et al. (2018)."""
    return temperature * log_probability - q


def large_margin_loss(q: Tensor, action: Tensor, margin: float, xp: ModuleType = np) -> Tensor:
    """max over a of (Q(s, a) + margin [a ≠ a*]) - Q(s, a*) for each demonstrated a*. Hester et al. (2018)."""
    others = action[..., None] != xp.arange(q.shape[-1])
    return (q + margin * others).max(-1) - of_action(q, action, xp)
