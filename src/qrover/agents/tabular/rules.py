"""The learning rules, each a function of one transition. Simulators, agents and logs all use these."""

import math
from typing import Any

import numpy as np

from qrover.agents.tabular.rates import DEFAULT_POWER, Rate
from qrover.core.arrays import Array, Floats
from qrover.core.jit import kernel

# What a table knows of one state, or one (state, action). Side by side, it costs one fetch from memory.
ENTRY = np.dtype(
    [
        ("q", "f8"),
        ("mean", "f8"),  # of q, with later values weighing more
        ("age", "f8"),  # the updates that its rate has counted; under optimism, the tries that it is due
        ("visits", "f8"),
        ("novelty", "f4"),  # how little tried it is, or what it leads to
        ("barred", "?"),  # by the mask that its state last came with
        ("offered", "?"),  # by any mask
        ("moves", "?"),  # it has been seen to pay something, or to lead elsewhere
    ],
    align=True,
)
RECENCY = 4.0  # the n-th value has a weight of n ** (RECENCY - 1) in `mean`


def new_entries(count: int, value: float = 0.0) -> Array:
    blank = np.zeros(1, ENTRY)
    blank["q"], blank["mean"], blank["novelty"] = value, value, 1
    return np.tile(blank.view(np.int64), count).view(ENTRY)  # far quicker than copying field by field


def estimates(entries: Array, rate: Rate) -> Floats:
    return entries["mean" if rate.averaged else "q"].copy()


@kernel(inline=True)
def td_target(reward: float, next_value: float, discount: float, terminated: bool) -> float:
    return reward if terminated else reward + discount * next_value


@kernel(inline=True)
def step_size(rate: Rate, age: float) -> float:
    if rate.power == 0:
        return rate.first
    left = rate.delay / (rate.delay + age)
    if rate.power == DEFAULT_POWER:  # a general power would take as long as the rest of the step
        return rate.first * math.sqrt(left * math.sqrt(left))
    return rate.first * left**rate.power


@kernel(inline=True)
def move_towards(entry: Any, target: float, rate: Rate) -> None:
    error, age = target - entry["q"], entry["age"]
    entry["q"] += step_size(rate, age) * error
    if rate.averaged:
        entry["mean"] += (entry["q"] - entry["mean"]) * (RECENCY / (RECENCY + age))
        if age == 0 and error == 0:  # a distant reward has yet to be heard of, so keep the rate for then
            return
    entry["age"] = age + 1


@kernel(inline=True)
def best_value(entries: Array, first: int, last: int) -> float:
    """The highest Q-value among the allowed entries from `first` up to `last`."""
    best = -math.inf
    for row in range(first, last):
        best = max(best, -math.inf if entries[row]["barred"] else entries[row]["q"])
    return best
