"""A measured figure with its confidence interval."""

import math
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Floats
from qrover.core.serialization import JsonObject

TAIL_SAMPLES = 5  # the largest ones, whose spread stands for the length of the tail


@dataclass(frozen=True)
class Estimate:
    """A `mean` that lies between `low` and `high` with some `confidence`, from `count` episodes or runs."""

    mean: float
    low: float
    high: float
    count: int
    confidence: float = 0.95

    @classmethod
    def of(cls, samples: ArrayLike, confidence: float = 0.95) -> Self:
        """The mean of independent samples. Each end is the further of Student's and one allowing for skew.

        One sample gives an infinite interval. Equal samples give none: both ends are then their value.
        """
        values = np.sort(np.asarray(samples, dtype=float), axis=None)
        mean, count = float(values.mean()), values.size
        if count == 1:
            return cls(mean, -math.inf, math.inf, count, confidence)
        if values[-1] - values[0] <= 1e-13 * abs(mean):  # sums in another order differ by rounding
            return cls(float(values[0]), float(values[0]), float(values[0]), count, confidence)
        deviations, level = values - mean, (1 + confidence) / 2
        student = cls.around(mean, float(deviations.std(ddof=1)) / math.sqrt(count), count, confidence)
        low, high = mean - _upper_limit(-deviations[::-1], level), mean + _upper_limit(deviations, level)
        return cls(mean, min(low, student.low), max(high, student.high), count, confidence)

    @classmethod
    def of_flags(cls, flags: ArrayLike, confidence: float = 0.95) -> Self:
        """The share that is set, with the exact interval of Clopper and Pearson (1934)."""
        from scipy.special import betaincinv

        hits, count, tail = int(np.count_nonzero(flags)), int(np.size(flags)), (1 - confidence) / 2
        low = float(betaincinv(hits, count - hits + 1, tail)) if hits else 0.0
        high = float(betaincinv(hits + 1, count - hits, 1 - tail)) if hits < count else 1.0
        return cls(hits / count, low, high, count, confidence)

    @classmethod
    def around(cls, mean: float, standard_error: float, count: int, confidence: float = 0.95) -> Self:
        """Student's interval, with `count` - 1 degrees of freedom."""
        from scipy.special import stdtrit

        margin = float(stdtrit(max(count - 1, 1), (1 + confidence) / 2)) * standard_error
        return cls(mean, mean - margin, mean + margin, count, confidence)

    @classmethod
    def from_dict(cls, saved: JsonObject) -> Self:
        """The inverse of `as_dict`, after a trip through JSON, which keeps an infinite bound as None."""
        missing = {"mean": math.nan, "low": -math.inf, "high": math.inf}
        fields: JsonObject = {name: missing[name] if x is None else x for name, x in saved.items()}
        return cls(**fields)

    def as_dict(self) -> JsonObject:
        return asdict(self)

    def __float__(self) -> float:
        return self.mean

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate. Each margin is the root sum of squares of two."""
        mean = self.mean - other.mean
        down = math.hypot(self.mean - self.low, other.high - other.mean)
        up = math.hypot(self.high - self.mean, other.mean - other.low)
        return Estimate(mean, mean - down, mean + up, min(self.count, other.count), self.confidence)

    def differs_from(self, other: "Estimate") -> bool:
        """Whether the interval on the difference leaves out 0, by more than rounding."""
        difference, rounding = self.minus(other), 1e-9 * abs(self.mean)
        return difference.low > rounding or difference.high < -rounding

    def lead_over(self, other: "Estimate") -> str:
        """How far apart the two are, with an interval unless both are exact or without spread."""
        lead = self.minus(other) if self.mean >= other.mean else other.minus(self)
        return str(lead) if (self.count or other.count) and not lead.is_a_point else f"{lead.mean:,.4g}"

    @property
    def is_a_point(self) -> bool:
        """Whether the ends agree to six digits."""
        return math.isfinite(self.mean) and self.high - self.low <= 1e-6 * abs(self.mean)

    def text_parts(self) -> tuple[str, str]:
        """The mean and its interval, as text."""
        width = self.high - self.low
        if self.low == -math.inf and self.high == math.inf:
            return f"{self.mean:,.4g}", "the data gives no interval"
        if self.is_a_point:
            return f"{self.mean:z,.6g}", "the data shows no spread"
        # Two digits of the interval's width are all that the data can tell apart.
        style = f",.{max(0, 1 - math.floor(math.log10(width / 2)))}f" if 1e-9 < width < math.inf else ".6g"
        interval = f"{100 * self.confidence:g}% interval {self.low:{style}} to {self.high:{style}}"
        return f"{self.mean:{style}}", interval

    def __str__(self) -> str:
        return "{} ({})".format(*self.text_parts())


def gamma_quantile(skew: float, level: float, *, approximate: bool = False) -> float:
    """The quantile of a gamma distribution that is shifted and scaled to mean 0 and variance 1.

    A `skew` of 0 or less gives the normal quantile, so skew never shortens an interval. The `approximate`
    quantile is that of Wilson and Hilferty (1931), with which the intervals on logs were calibrated.
    """
    from scipy.special import gammaincinv, ndtri

    z = float(ndtri(level))
    if approximate:
        skew = max(skew, 1e-6)
        return 2 / skew * ((1 + skew * z / 6 - skew**2 / 36) ** 3 - 1)
    if skew <= 1e-3:
        return z
    shape = 4 / skew**2
    return float(gammaincinv(shape, level) - shape) / math.sqrt(shape)


def _upper_limit(ordered: Floats, level: float) -> float:
    """A quantile of the mean under the Bayesian bootstrap, with one more sample beyond the largest.

    With that sample at the end of the true range, this is Gaffke's bound. The range is not known, so the
    sample lies as far past the largest as the few largest are spread, which is far where the tail is heavy.
    The quantile is that of a gamma distribution with the same three moments.
    """
    tail = min(TAIL_SAMPLES, max(1, len(ordered) // TAIL_SAMPLES))
    values = np.append(ordered, 2 * ordered[-1] - ordered[-1 - tail])
    count, spread = len(values), float(values.std())
    skew = 2 * math.sqrt(count + 1) / (count + 2) * float((((values - values.mean()) / spread) ** 3).mean())
    return float(values.mean() + gamma_quantile(skew, level) * spread / math.sqrt(count + 1))
