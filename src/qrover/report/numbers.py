"""Numbers as people read them, and the axes that they stand on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Floats, Indices
from qrover.core.estimate import Estimate

MOST_TICKS = 6
LABEL_DIGITS = 12


def number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:z,.{digits}g}".replace("e-0", "e-")


def as_typed(value: float) -> str:
    """A number that names a state or an action: a price of 199.99 is not 200, nor is a year 2,024."""
    return f"{value:z.{LABEL_DIGITS}g}"


def percent(share: float) -> str:
    return f"{number(100 * share, 3)}%"


def mean_and_interval(estimate: Estimate) -> tuple[str, str]:
    """With the digits that the interval warrants. An exact figure has no count, and no interval."""
    if not estimate.count:
        return number(estimate.mean, 6), ""
    mean, _, interval = str(estimate).partition(" (")
    return mean, interval.removesuffix(")")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def aligned(values: ArrayLike, digits: int = 5) -> list[str]:
    """A column with the same decimals throughout, but for what they would show as 0. NaN is left blank."""
    column = np.asarray(values, float)
    finite = column[np.isfinite(column)]
    decimals = decimals_for(finite, digits)
    while decimals and np.allclose(finite.round(decimals - 1), finite, rtol=1e-12, atol=0):
        decimals -= 1
    least, style = 10.0**-decimals, f"z,.{decimals}f"
    return [
        format(x, style) if x == 0 or least <= abs(x) < 1e15 else "" if x != x else number(x, 2)
        for x in column.tolist()
    ]


def decimals_for(values: Floats, digits: int) -> int:
    """Enough for the largest value to show so many digits."""
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    return min(8, max(0, digits - 1 - math.floor(math.log10(largest))))


def spread(count: int, most: int) -> Indices:
    """Up to `most` evenly spaced positions, the first and the last among them."""
    return np.arange(count) if count <= most else np.linspace(0, count - 1, most).round().astype(int)


@dataclass(frozen=True)
class Scale:
    """An axis. With `log`, the ends and the ticks are powers of ten."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    @classmethod
    def over(
        cls,
        values: Floats,
        log: bool = False,
        margin: float = 0.0,
        style: Callable[[float], str] | None = None,
    ) -> Self:
        values = values[np.isfinite(values) & ((values > 0) | (not log))]
        values = np.log10(values) if log else values
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if log:
            low, high = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
        elif high - low <= 1e-9 * max(abs(low), 1e-290):
            low, high = low - (abs(low) / 10 or 1), high + (abs(low) / 10 or 1)
        step = _round_step((high - low) / (MOST_TICKS - 0.5))
        step = max(step, 1) if log or (len(values) and (values == values.round()).all()) else step
        low, high = low - margin * (high - low), high + margin * (high - low)
        places = [step * k for k in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
        names = [10.0**place if log else place for place in places]
        largest = 0.0 if log else max(abs(low), abs(high))
        labels = [style(x) if style else _tick(x, largest or x) for x in names]
        return cls(low, high, list(zip(names, labels, strict=True)), log)

    def share(self, values: ArrayLike) -> Floats:
        """How far along the axis each value lies, from 0 to 1."""
        with np.errstate(all="ignore"):
            places = np.log10(values) if self.log else np.asarray(values, float)
            return (places - self.low) / (self.high - self.low)


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * times for times in (1, 2, 5, 10) if unit * times >= least)


def _tick(value: float, largest: float) -> str:
    for least, size, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if value and least <= largest < 1e12:
            return number(value / size, 9) + suffix
    return f"{value:.9g}" if abs(value) >= 1e12 else number(value, 9)
