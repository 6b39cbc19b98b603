"""Colours that readers with any common colour blindness can tell apart."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qrover.core.arrays import Array, Floats

# Okabe and Ito's palette.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#f0e442",
    "#8a929b",
)
INK, PAPER, BLANK, WALL = "#1b2430", "#ffffff", "#dfe3e8", "#4a525c"

# Lightness alone gives the order, or the distance from zero.
RISING = ("#f7fbd9", "#b9e3c0", "#5fbcc6", "#2a7db8", "#1b3380")
TWO_SIDED = ("#b3530a", "#f2b366", "#f7f7f5", "#86bde0", "#0b5ea0")


def rgb(colours: tuple[str, ...]) -> Array:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)


def named(pixel: Array) -> str:
    return "#" + pixel.tobytes().hex()


def ink_on(pixel: Array) -> str:
    return INK if pixel @ (0.299, 0.587, 0.114) > 135 else PAPER


@dataclass(frozen=True)
class Ramp:
    """Colours for numbers, at evenly spaced stops from `low` to `high`."""

    low: float
    high: float
    stops: tuple[str, ...] = RISING

    @classmethod
    def over(cls, values: Floats) -> Self:
        """Two-sided where both signs matter."""
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        reach = max(-low, high)
        return cls(-reach, reach, TWO_SIDED) if min(-low, high) > reach / 10 else cls(low, high)

    def __call__(self, values: Floats) -> Array:
        """A pixel for each value."""
        shares = (np.nan_to_num(values) - self.low) / (self.high - self.low or 1)
        stops = np.linspace(0, 1, len(self.stops))
        return np.stack([np.interp(shares, stops, c) for c in rgb(self.stops).T], -1).round().astype(np.uint8)
