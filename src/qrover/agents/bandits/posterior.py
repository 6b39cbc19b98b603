"""The chance that each arm is the best, which is the chance that Thompson sampling chooses it."""

import math

import numpy as np

from qrover.agents.bandits.rules import THOMPSON, Rule, believe, beta_of, pick, pulls_so_far, rank
from qrover.core.arrays import Array, Floats
from qrover.core.jit import kernel

CELL = 0.4  # in standard deviations of the narrowest belief that reaches the cell
REACH = 5.5  # likewise, to each side
SKEWED_REACH = 8.0  # what a Beta's long tail adds to that, at most


@kernel
def choose(arms: Array, rule: Rule, lot: float) -> tuple[int, float]:
    """Set every arm's `chance`, and draw by those very chances: the arm and its own."""
    if rule.method == THOMPSON and pulls_so_far(arms)[1]:
        believe(arms, rule)
        _chances_of_best(arms, rule.gaussian)
    else:
        rank(arms, rule)
    index = pick(arms, lot)
    return index, arms[index]["chance"]


@kernel
def _chances_of_best(arms: Array, gaussian: bool) -> None:
    """Integrate f(x) × Π F(x) of the others, downwards from the top, until some arm is surely above."""
    count = len(arms)
    work = np.empty((5, count))
    low, high, scale, mass, below = work[0], work[1], work[2], work[3], work[4]
    top, floor = -math.inf, -math.inf
    for i in range(count):
        low[i], high[i], scale[i] = _support(arms[i], gaussian)
        top, floor, below[i], arms[i]["chance"] = max(top, high[i]), max(floor, low[i]), 1.0, 0.0
    total, left = 0.0, 1.0  # `left` is the chance that every arm is below `top`
    while top > floor and left > 1e-9:
        bottom = floor
        for i in range(count):
            bottom = max(bottom, min(top - CELL * arms[i]["spread"], high[i]))
        bottom = min(bottom, np.nextafter(top, -math.inf))
        _masses(arms, gaussian, bottom, top, high, scale, mass)
        # The chance that the maximum is in this cell is shared by how likely each arm is to be in it.
        after, rates = 1.0, 0.0
        for i in range(count):
            taken = min(mass[i], below[i])
            mass[i], below[i] = taken / (below[i] - taken / 2), below[i] - taken
            after, rates = after * below[i], rates + mass[i]
        if rates > 0:
            for i in range(count):
                arms[i]["chance"] += (left - after) / rates * mass[i]
        total, left, top = total + left - after, after, bottom
    if total == 0:  # the beliefs are narrower than rounding
        arms[high.argmax()]["chance"] = total = 1.0
    for i in range(count):
        arms[i]["chance"] /= total


@kernel(inline=True)
def _support(arm: Array, gaussian: bool) -> tuple[float, float, float]:
    """Where a belief begins and ends, and the logarithm of the constant in its density."""
    centre, spread = arm["centre"], arm["spread"]
    if gaussian:
        return centre - REACH * spread, centre + REACH * spread, -math.log(spread * math.sqrt(2 * math.pi))
    a, b = beta_of(arm)
    low = centre - (REACH + SKEWED_REACH / math.sqrt(b)) * spread
    high = centre + (REACH + SKEWED_REACH / math.sqrt(a)) * spread
    return max(low, 0.0), min(high, 1.0), math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)


@kernel(inline=True)
def _masses(
    arms: Array, gaussian: bool, bottom: float, top: float, high: Floats, scale: Floats, mass: Floats
) -> None:
    """Each belief's chance of lying in a cell, by the midpoint rule."""
    x = (bottom + top) / 2
    log_x, log_rest = (0.0, 0.0) if gaussian else (math.log(x), math.log(max(1 - x, 1e-300)))
    for i in range(len(arms)):
        mass[i] = 0.0
        if x < high[i]:
            a, b = beta_of(arms[i])
            z = (x - arms[i]["centre"]) / arms[i]["spread"]
            shape = -z * z / 2 if gaussian else (a - 1) * log_x + (b - 1) * log_rest
            mass[i] = (top - bottom) * math.exp(scale[i] + shape)
