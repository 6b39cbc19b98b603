"""Learning rates."""

from typing import NamedTuple

DEFAULT_POWER = 0.75
LONGEST_HORIZON = 100.0  # taken at discount 1


class Rate(NamedTuple):
    """The n-th update of an entry moves it by `first × (delay / (delay + n - 1)) ** power` of its error."""

    first: float
    power: float
    delay: float = 1.0
    averaged: bool = False  # the estimate is a mean of the entry's later values, which has far less noise


def rate_of(learning_rate: float | None, power: float | None, discount: float) -> Rate:
    """`learning_rate / n ** power`: alone, a rate is fixed, and a power of 1 gives the running mean.

    With neither, the rate stays high for as many updates as values need to travel, and is averaged.
    """
    if learning_rate is None and power is None:
        return Rate(1.0, DEFAULT_POWER, LONGEST_HORIZON if discount == 1 else 1 / (1 - discount), True)
    return Rate(float(learning_rate or 1), float(power or 0))
