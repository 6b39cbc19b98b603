"""Figures from the theory of bandits."""

from collections.abc import Iterable

from qrover.agents.bandits.rules import bernoulli_divergence, upper_mean
from qrover.core.errors import InputError
from qrover.core.settings import finite_number


def kl_ucb_index(mean: float, divergence: float) -> float:
    """The highest Bernoulli mean within a Kullback-Leibler `divergence` of this one."""
    if finite_number(divergence, "divergence") < 0:
        raise InputError(f"divergence must be at least 0, not {divergence}.")
    return upper_mean(bernoulli_mean(mean), float(divergence))


def lai_robbins(means: Iterable[float], noise: float | None = None) -> float:
    """In the limit, no good method's regret is below this × ln(pulls). With `noise`, arms are Gaussian."""
    values = [finite_number(mean, "a mean") if noise else bernoulli_mean(mean) for mean in means]
    best = max(values, default=0.0)
    worse = [mean for mean in values if mean < best]
    if noise:
        return sum(2 * noise**2 / (best - mean) for mean in worse)
    return sum(
        (best - mean) / max(bernoulli_divergence(mean, best), 2 * (best - mean) ** 2) for mean in worse
    )


def bernoulli_mean(mean: float) -> float:
    if not 0 <= finite_number(mean, "a mean") <= 1:
        raise InputError(
            f"A Bernoulli mean is from 0 to 1, not {mean:g}. For Gaussian rewards, give their noise."
        )
    return float(mean)
