"""How each method chooses an arm. Live bandits and simulations share these kernels."""

import math
from typing import Any, NamedTuple

import numpy as np

from qrover.agents.bandits.settings import METHODS, Method, Pulling
from qrover.core.arrays import Array
from qrover.core.jit import kernel

THOMPSON, KL_UCB, UCB1, EPSILON_GREEDY, GREEDY = range(len(METHODS))
# `centre` and `spread` describe the belief in the arm's mean; `chance` is that of being chosen next.
# `pending` counts the choices whose rewards have not come yet.
ARM = np.dtype(
    [(name, "f8") for name in ("pulls", "mean", "squares", "pending", "centre", "spread", "chance")]
)


class Rule(NamedTuple):
    method: int
    gaussian: bool
    noise: float  # 0 where it is to be estimated
    epsilon: float
    untried: float  # the score of an arm that has not been pulled


def rule_of(method: Method, settings: Pulling) -> Rule:
    assumed = settings.initial_value if method.endswith("greedy") else None
    epsilon = settings.epsilon if method == "epsilon_greedy" else 0.0
    untried = math.inf if assumed is None else assumed
    return Rule(METHODS.index(method), settings.gaussian, settings.noise or 0.0, epsilon, untried)


@kernel(inline=True)
def record(arms: Array, index: int, reward: float) -> None:
    """Welford's update of the mean, and of the sum of squares about it."""
    arm = arms[index]
    error = reward - arm["mean"]
    arm["pulls"] += 1
    arm["pending"] = max(arm["pending"] - 1, 0.0)
    arm["mean"] += error / arm["pulls"]
    arm["squares"] += error * (reward - arm["mean"])


@kernel(inline=True)
def beta_of(arm: Any) -> tuple[float, float]:
    """The posterior of a Bernoulli arm, from a uniform prior."""
    return 1 + arm["pulls"] * arm["mean"], 1 + arm["pulls"] * (1 - arm["mean"])


@kernel(inline=True)
def believe(arms: Array, rule: Rule) -> None:
    """Set each arm's `centre` and `spread`. Every arm has been pulled."""
    prior = _prior_squares(arms) if rule.gaussian and not rule.noise else 0.0
    for arm in arms:
        if rule.gaussian:
            variance = rule.noise**2 if rule.noise else (arm["squares"] + prior) / (arm["pulls"] + 1)
            arm["centre"], arm["spread"] = arm["mean"], math.sqrt(variance / arm["pulls"])
        else:
            centre = arm["centre"] = beta_of(arm)[0] / (arm["pulls"] + 2)
            arm["spread"] = math.sqrt(centre * (1 - centre) / (arm["pulls"] + 3))


@kernel(inline=True)
def _prior_squares(arms: Array) -> float:
    """The variance within arms and among them, with a weight that keeps growing.

    So an arm that seldom pays, and whose first rewards all agree, is never written off.
    """
    pulls, squares, middle, among = 0.0, 0.0, 0.0, 0.0
    for arm in arms:
        pulls, squares, middle = (
            pulls + arm["pulls"],
            squares + arm["squares"],
            middle + arm["mean"] / len(arms),
        )
    for arm in arms:
        among += (arm["mean"] - middle) ** 2 / len(arms)
    return math.sqrt(pulls) * (max(squares / pulls + among, (1e-6 * middle) ** 2) or 1.0)


@kernel(inline=True)
def bernoulli_divergence(p: float, q: float) -> float:
    hit = p * math.log(p / q) if p > 0 else 0.0
    return hit + ((1 - p) * math.log((1 - p) / (1 - q)) if p < 1 else 0.0)


@kernel(inline=True)
def upper_mean(mean: float, divergence: float) -> float:
    """The highest q with KL(mean, q) ≤ divergence. Newton's method closes in from two bounds above it."""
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
def pulls_so_far(arms: Array) -> tuple[float, bool]:
    """Their number, and whether every arm has had one."""
    total, all_tried = 0.0, True
    for arm in arms:
        total, all_tried = total + arm["pulls"], all_tried and arm["pulls"] > 0
    return total, all_tried


@kernel(inline=True)
def rank(arms: Array, rule: Rule) -> None:
    """Set each arm's `chance` by its index: the best ones share what epsilon leaves.

    A pending choice narrows an upper bound as a pull does, or one arm would lead until its rewards came.
    """
    total, all_tried = pulls_so_far(arms)
    bounds = all_tried and rule.method in (UCB1, KL_UCB)
    if bounds and rule.gaussian:
        believe(arms, rule)
    for arm in arms:
        total += arm["pending"]
    log_total, highest, ties = math.log(total) if bounds else 0.0, -math.inf, 0
    for arm in arms:
        score = arm["mean"] if arm["pulls"] else rule.untried
        tries = arm["pulls"] + arm["pending"]
        if bounds and rule.gaussian:
            score += arm["spread"] * math.sqrt(2 * log_total * (arm["pulls"] / tries))
        elif bounds and rule.method == UCB1:
            score += math.sqrt(2 * log_total / tries)
        elif bounds:
            score = upper_mean(score, log_total / tries)
        arm["chance"], ties = score, 1 if score > highest else ties + (score == highest)
        highest = max(highest, score)
    for arm in arms:
        arm["chance"] = rule.epsilon / len(arms) + (1 - rule.epsilon) / ties * (arm["chance"] == highest)


@kernel(inline=True)
def pick(arms: Array, lot: float) -> int:
    """The arm that a uniform number falls on. It never has a chance of 0."""
    picked = 0
    for index in range(len(arms)):
        if arms[index]["chance"] > 0 and lot >= 0:
            picked, lot = index, lot - arms[index]["chance"]
    return picked
