"""How each bandit method chooses an arm. Live bandits and simulations share these kernels.

t is the number of pulls so far, and n that of one arm.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qrover.agents.bandits.settings import METHODS, BanditMethod, BanditSettings
from qrover.core.arrays import Array, Floats
from qrover.core.errors import InputError
from qrover.core.jit import borrowed, kernel
from qrover.core.settings import finite_number

THOMPSON, KL_UCB, UCB1, EPSILON_GREEDY, GREEDY = range(len(METHODS))
ARM = np.dtype(
    [
        ("pulls", "f8"),
        ("mean", "f8"),
        ("squares", "f8"),  # the sum of the rewards' squared distances from the mean
        ("pending", "f8"),  # choices whose rewards have not come yet
        ("posterior_mean", "f8"),
        ("posterior_sd", "f8"),
        ("index", "f8"),  # the score by which a method other than Thompson sampling ranks the arm
        ("probability", "f8"),  # of being chosen next
    ]
)

# For integrating the posteriors, in their standard deviations:
CELL = 0.4  # the width of a cell, by the narrowest posterior that reaches it
REACH = 5.5  # to each side of the mean
SKEWED_REACH = 8.0  # what a Beta's long tail adds to that, at most


class BanditRule(NamedTuple):
    """The settings, as kernels take them."""

    method: int
    gaussian: bool
    noise: float  # 0 where it is to be estimated
    epsilon: float
    untried: float  # the index of an arm that has not been pulled


def rule_of(method: BanditMethod, settings: BanditSettings) -> BanditRule:
    assumed = settings.initial_value if method.endswith("greedy") else None
    return BanditRule(
        method=METHODS.index(method),
        gaussian=settings.gaussian,
        noise=settings.noise or 0.0,
        epsilon=settings.epsilon if method == "epsilon_greedy" else 0.0,
        untried=math.inf if assumed is None else assumed,
    )


@kernel(inline=True)
def ucb1_index(mean: float, pulls: float, log_total: float) -> float:
    """mean + √(2 ln t / n). Auer, Cesa-Bianchi and Fischer (2002)."""
    return mean + math.sqrt(2 * log_total / pulls)


@kernel(inline=True)
def gaussian_ucb_index(mean: float, standard_error: float, log_total: float) -> float:
    """mean + σ √(2 ln t / n), where σ / √n is the standard error. For Gaussian arms, this is KL-UCB too."""
    return mean + standard_error * math.sqrt(2 * log_total)


@kernel(inline=True)
def kl_upper_bound(mean: float, divergence: float) -> float:
    """The highest q with KL(mean, q) ≤ divergence. At ln t / n, it is KL-UCB (Garivier and Cappé, 2011).

    Newton's method closes in from the lower of two bounds above it.
    """
    if mean >= 1 or divergence <= 0:
        return mean
    slack = divergence - (mean * math.log(mean) if mean > 0 else 0.0)
    q = min(mean + math.sqrt(divergence / 2), 1 - (1 - mean) * math.exp(-slack / (1 - mean)))
    while mean < q < 1:
        step = (bernoulli_divergence(mean, q) - divergence) * q * (1 - q) / (q - mean)
        q -= step
        if step < 1e-5 * min(q - mean, 1 - q) + 1e-15:  # the next would be 1e-10 of that
            break
    return q


@kernel(inline=True)
def bernoulli_divergence(p: float, q: float) -> float:
    """KL(p, q) = p ln(p / q) + (1 − p) ln((1 − p) / (1 − q))."""
    success = p * math.log(p / q) if p > 0 else 0.0
    return success + ((1 - p) * math.log((1 - p) / (1 - q)) if p < 1 else 0.0)


@kernel(inline=True)
def epsilon_greedy_probability(is_best: bool, best_arms: int, arms: int, epsilon: float) -> float:
    """All arms share ε, and the best ones share the rest."""
    return epsilon / arms + (1 - epsilon) / best_arms * is_best


@kernel
def thompson_sample(arms: Array, rule: BanditRule, rng: np.random.Generator) -> int:
    """The arm with the highest draw from its posterior (Thompson, 1933). The noise must be known."""
    best, highest = 0, -math.inf
    for index in range(len(arms)):
        arm = arms[index]
        if rule.gaussian:
            draw = arm["mean"] + rule.noise / math.sqrt(arm["pulls"]) * rng.standard_normal()
        else:
            a, b = _beta_posterior(arm)
            draw = rng.standard_gamma(a) / rng.standard_gamma(b)  # the odds of a Beta draw, which rank alike
        if draw > highest:
            best, highest = index, draw
    return best


@kernel(inline=True)
def update_arm(arms: Array, index: int, reward: float) -> None:
    """Welford's update of the mean, and of the sum of squares about it."""
    arm = arms[index]
    error = reward - arm["mean"]
    arm["pulls"] += 1
    arm["pending"] = max(arm["pending"] - 1, 0.0)
    arm["mean"] += error / arm["pulls"]
    arm["squares"] += error * (reward - arm["mean"])


@kernel
def choose_arm(arms: Array, rule: BanditRule, draw: float) -> tuple[int, float]:
    """Set every arm's `probability`, and choose by those with a uniform `draw`: the arm, and its own."""
    arms = borrowed(arms)
    if rule.method == THOMPSON and _total_pulls(arms)[1]:
        _set_posteriors(arms, rule)
        _set_thompson_probabilities(arms, rule.gaussian)
    else:
        set_index_probabilities(arms, rule)
    index = sample_arm(arms, draw)
    return index, arms[index]["probability"]


@kernel
def choose_by_posteriors(arms: Array, floor: float, draw: float) -> tuple[int, float]:
    """As `choose_arm`, by Thompson sampling from given Gaussians. All arms share the chance `floor`."""
    arms = borrowed(arms)
    _set_thompson_probabilities(arms, True)
    for arm in arms:
        arm["probability"] = (1 - floor) * arm["probability"] + floor / len(arms)
    index = sample_arm(arms, draw)
    return index, arms[index]["probability"]


@kernel(inline=True)
def set_index_probabilities(arms: Array, rule: BanditRule) -> None:
    """Set each arm's `index`, and its `probability` by that.

    A pending choice narrows an upper bound as a pull does, or one arm would lead until its rewards came.
    """
    total, all_tried = _total_pulls(arms)
    bounds = all_tried and rule.method in (UCB1, KL_UCB)
    if bounds and rule.gaussian:
        _set_posteriors(arms, rule)
    for arm in arms:
        total += arm["pending"]
    log_total, highest, ties = math.log(total) if bounds else 0.0, -math.inf, 0
    for arm in arms:
        index, choices = arm["mean"] if arm["pulls"] else rule.untried, arm["pulls"] + arm["pending"]
        if bounds and rule.gaussian:
            index = gaussian_ucb_index(index, arm["posterior_sd"], log_total * (arm["pulls"] / choices))
        elif bounds and rule.method == UCB1:
            index = ucb1_index(index, choices, log_total)
        elif bounds:
            index = kl_upper_bound(index, log_total / choices)
        arm["index"], ties = index, 1 if index > highest else ties + (index == highest)
        highest = max(highest, index)
    for arm in arms:
        arm["probability"] = epsilon_greedy_probability(
            arm["index"] == highest, ties, len(arms), rule.epsilon
        )


@kernel(inline=True)
def sample_arm(arms: Array, draw: float) -> int:
    """The arm that a uniform number falls on. It never has a probability of 0."""
    chosen = 0
    for index in range(len(arms)):
        if arms[index]["probability"] > 0 and draw >= 0:
            chosen, draw = index, draw - arms[index]["probability"]
    return chosen


@kernel(inline=True)
def _total_pulls(arms: Array) -> tuple[float, bool]:
    """Their number, and whether every arm has had one."""
    total, all_tried = 0.0, True
    for arm in arms:
        total, all_tried = total + arm["pulls"], all_tried and arm["pulls"] > 0
    return total, all_tried


@kernel(inline=True)
def _beta_posterior(arm: np.void) -> tuple[float, float]:
    """The parameters for a Bernoulli arm, from a uniform prior."""
    return 1 + arm["pulls"] * arm["mean"], 1 + arm["pulls"] * (1 - arm["mean"])


@kernel(inline=True)
def _set_posteriors(arms: Array, rule: BanditRule) -> None:
    """Set the mean and standard deviation of each arm's posterior. Every arm has been pulled."""
    prior = _prior_squares(arms) if rule.gaussian and not rule.noise else 0.0
    for arm in arms:
        if rule.gaussian:
            variance = rule.noise**2 if rule.noise else (arm["squares"] + prior) / (arm["pulls"] + 1)
            arm["posterior_mean"], arm["posterior_sd"] = arm["mean"], math.sqrt(variance / arm["pulls"])
        else:
            mean = arm["posterior_mean"] = _beta_posterior(arm)[0] / (arm["pulls"] + 2)
            arm["posterior_sd"] = math.sqrt(mean * (1 - mean) / (arm["pulls"] + 3))


@kernel(inline=True)
def _prior_squares(arms: Array) -> float:
    """The variance within arms and among them, with a weight that keeps growing.

    So an arm that seldom pays, and whose first rewards all agree, is never written off.
    """
    pulls, squares, grand_mean, among = 0.0, 0.0, 0.0, 0.0
    for arm in arms:
        pulls += arm["pulls"]
        squares += arm["squares"]
        grand_mean += arm["mean"] / len(arms)
    for arm in arms:
        among += (arm["mean"] - grand_mean) ** 2 / len(arms)
    return math.sqrt(pulls) * (max(squares / pulls + among, (1e-6 * grand_mean) ** 2) or 1.0)


@kernel
def _set_thompson_probabilities(arms: Array, gaussian: bool) -> None:
    """Set each arm's posterior probability of being the best, with which Thompson sampling chooses it.

    That is ∫ fᵢ(x) Πⱼ≠ᵢ Fⱼ(x) dx. It is integrated downwards, until some arm is surely above.
    """
    count = len(arms)
    work = np.empty((5, count))
    low, high, log_constant, mass, cdf = work[0], work[1], work[2], work[3], work[4]
    top, floor = -math.inf, -math.inf
    for i in range(count):
        low[i], high[i], log_constant[i] = _support(arms[i], gaussian)
        top, floor, cdf[i], arms[i]["probability"] = max(top, high[i]), max(floor, low[i]), 1.0, 0.0
    total, all_below = 0.0, 1.0  # the second is the probability that every arm is below `top`
    while top > floor and all_below > 1e-9:
        bottom = floor
        for i in range(count):
            bottom = max(bottom, min(top - CELL * arms[i]["posterior_sd"], high[i]))
        bottom = min(bottom, np.nextafter(top, -math.inf))
        _set_masses(arms, gaussian, bottom, top, high, log_constant, mass)
        # The probability that the maximum is in this cell is shared by how likely each arm is to be in it.
        below_cell, rates = 1.0, 0.0
        for i in range(count):
            taken = min(mass[i], cdf[i])
            mass[i], cdf[i] = taken / (cdf[i] - taken / 2), cdf[i] - taken
            below_cell, rates = below_cell * cdf[i], rates + mass[i]
        if rates > 0:
            for i in range(count):
                arms[i]["probability"] += (all_below - below_cell) / rates * mass[i]
        total, all_below, top = total + all_below - below_cell, below_cell, bottom
    if total == 0:  # the posteriors are narrower than rounding
        arms[high.argmax()]["probability"] = total = 1.0
    for i in range(count):
        arms[i]["probability"] /= total


@kernel(inline=True)
def _support(arm: np.void, gaussian: bool) -> tuple[float, float, float]:
    """Where a posterior begins and ends, and the logarithm of the constant in its density."""
    mean, sd = arm["posterior_mean"], arm["posterior_sd"]
    if gaussian:
        return mean - REACH * sd, mean + REACH * sd, -math.log(sd * math.sqrt(2 * math.pi))
    a, b = _beta_posterior(arm)
    low = mean - (REACH + SKEWED_REACH / math.sqrt(b)) * sd
    high = mean + (REACH + SKEWED_REACH / math.sqrt(a)) * sd
    return max(low, 0.0), min(high, 1.0), math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)


@kernel(inline=True)
def _set_masses(
    arms: Array, gaussian: bool, bottom: float, top: float, high: Floats, log_constant: Floats, mass: Floats
) -> None:
    """Each posterior's probability of lying in a cell, by the midpoint rule."""
    x = (bottom + top) / 2
    log_x, log_rest = (0.0, 0.0) if gaussian else (math.log(x), math.log(max(1 - x, 1e-300)))
    for i in range(len(arms)):
        mass[i] = 0.0
        if x < high[i]:
            a, b = _beta_posterior(arms[i])
            z = (x - arms[i]["posterior_mean"]) / arms[i]["posterior_sd"]
            exponent = -z * z / 2 if gaussian else (a - 1) * log_x + (b - 1) * log_rest
            mass[i] = (top - bottom) * math.exp(log_constant[i] + exponent)


def kl_ucb_index(mean: float, divergence: float) -> float:
    """The highest Bernoulli mean within a Kullback-Leibler `divergence` of this one."""
    if finite_number(divergence, "divergence") < 0:
        raise InputError(f"divergence must be at least 0, not {divergence}.")
    return kl_upper_bound(_bernoulli_mean(mean), float(divergence))


def lai_robbins(means: Iterable[float], noise: float | None = None) -> float:
    """In the limit, no good method's regret is below this × ln(pulls). With `noise`, arms are Gaussian.

    It is Σ (μ* − μ) / KL(μ, μ*) over the worse arms (Lai and Robbins, 1985).
    """
    values = [finite_number(mean, "a mean") if noise else _bernoulli_mean(mean) for mean in means]
    best = max(values, default=0.0)
    worse = [mean for mean in values if mean < best]
    if noise:
        return sum(2 * noise**2 / (best - mean) for mean in worse)
    # Pinsker's inequality gives a floor, where rounding would make a tiny divergence 0.
    return sum(
        (best - mean) / max(bernoulli_divergence(mean, best), 2 * (best - mean) ** 2) for mean in worse
    )


def _bernoulli_mean(mean: float) -> float:
    if not 0 <= finite_number(mean, "a mean") <= 1:
        raise InputError(
            f"A Bernoulli mean is from 0 to 1, not {mean:g}. For Gaussian rewards, give their noise."
        )
    return float(mean)
