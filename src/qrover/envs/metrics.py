"""Metrics: the numbers and flags in the last `info` of an episode, such as `is_success`."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from qrover.core.arrays import Floats

MOST_METRICS = 32

Metrics = dict[str, float]


def metrics_in(info: object) -> Metrics:
    """The finite numbers and the flags, which count as 0 or 1. They travel to and from workers cheaply."""
    found = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        number = value.item() if isinstance(value, np.ndarray | np.generic) and not value.shape else value
        if isinstance(name, str) and isinstance(number, int | float) and math.isfinite(number):
            found[name] = float(number)
    return found


def by_metric(episodes: Sequence[Metrics]) -> dict[str, Floats]:
    """Each metric's values. An episode that lacks a number is left out, and one that lacks a flag has 0."""
    names = dict.fromkeys(itertools.chain.from_iterable(episodes))
    columns = {}
    for name in itertools.islice(names, MOST_METRICS):
        values = values_of(name, episodes)
        columns[name] = values[~np.isnan(values)]
    return columns


def values_of(name: str, episodes: Sequence[Metrics]) -> Floats:
    """One for each episode: NaN where it lacks a number."""
    values = np.array([each.get(name, math.nan) for each in episodes])
    return np.nan_to_num(values) if are_flags(values[~np.isnan(values)]) else values


def are_flags(values: Floats) -> bool:
    return bool(len(values) and np.isin(values, (0, 1)).all())
