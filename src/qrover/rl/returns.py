"""Returns and advantages: sums of rewards over time."""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from qrover.core.arrays import Flags, Floats
from qrover.rl import Tensor


def discounted_sum(rewards: Floats, discount: float) -> float:
    """G = r₀ + γ r₁ + γ² r₂ + …"""
    return float((rewards if discount == 1 else rewards * discount ** np.arange(len(rewards))).sum())


def returns_to_go(rewards: Sequence[float], discount: float) -> Floats:
    """The return from each step on: Gₜ = rₜ + γ Gₜ₊₁."""
    returns = list(rewards)
    for t in reversed(range(len(returns) - 1)):
        returns[t] += discount * returns[t + 1]
    return np.array(returns)


def n_step_return(
    rewards: Sequence[Tensor], discounts: Sequence[Tensor], continues: Sequence[Tensor], xp: ModuleType = np
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of G = r₀ + γ r₁ + … + γᵏ⁻¹ rₖ₋₁ + γᵏ V(sₖ): the rewards' sum, γᵏ, and k.

    `rewards` and `discounts` have an entry for each of n steps, and a discount is 0 after a termination.
    `continues[i]` tells whether step i + 1 may be joined to step i, so k is at most n.
    Sutton and Barto (2018), equation 7.1.
    """
    total, bootstrap, steps = rewards[-1], discounts[-1], xp.ones(xp.shape(rewards[-1]), int)
    for i in reversed(range(len(rewards) - 1)):
        total = rewards[i] + discounts[i] * continues[i] * total
        bootstrap = xp.where(continues[i], discounts[i] * bootstrap, discounts[i])
        steps = 1 + continues[i] * steps
    return total, bootstrap, steps


def generalised_advantage(
    td_errors: Tensor, done: Tensor, discount: float, gae_lambda: float, xp: ModuleType = np
) -> Tensor:
    """GAE: Aₜ = δₜ + γλ Aₜ₊₁, along the first axis. The sum stops at a step that is `done`.

    At λ = 0 it is the TD error δ, and at λ = 1 the Monte Carlo return less the value.
    Schulman, Moritz, Levine, Jordan and Abbeel (2016).
    """
    # The recurrence is unrolled by doubling: after each round, a sum reaches twice as many steps ahead.
    advantages, weights, ahead = td_errors, discount * gae_lambda * ~done, 1
    while ahead < len(td_errors):
        later, onward = (xp.concatenate([x[ahead:], 0 * x[:ahead]]) for x in (advantages, weights))
        advantages, weights, ahead = advantages + weights * later, weights * onward, 2 * ahead
    return advantages


def td_error(value: Floats, reward: Floats, next_value: Floats, discount: float, terminated: Flags) -> Floats:
    """δ = r + γ V(s') - V(s), for arrays of transitions. Nothing follows a termination."""
    return reward + discount * next_value * ~terminated - value


def discount_rate(discount: float) -> float:
    """β = -ln γ, for continuous time."""
    return -math.log(discount) if discount else math.inf


def mean_discount(discount: float, duration: Floats) -> Floats:
    """The mean of γᵗ over a duration: what an amount is worth if it is spread evenly over that time."""
    with np.errstate(invalid="ignore"):
        exponent = discount_rate(discount) * duration
        return np.where(exponent > 0, -np.expm1(-exponent) / exponent, 1.0)
