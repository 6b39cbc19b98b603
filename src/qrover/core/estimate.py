"""A measured figure with its confidence interval."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike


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
        """Student's interval on the mean of independent samples. One sample gives an endless interval."""
        values = np.asarray(samples, dtype=float)
        error = float(values.std(ddof=1)) / math.sqrt(values.size) if values.size > 1 else math.inf
        return cls.around(float(values.mean()), error, values.size, confidence)

    @classmethod
    def around(cls, mean: float, standard_error: float, count: int, confidence: float = 0.95) -> Self:
        from scipy.special import stdtrit

        margin = float(stdtrit(max(count - 1, 1), (1 + confidence) / 2)) * standard_error
        return cls(mean, mean - margin, mean + margin, count, confidence)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `as_dict`, after a trip through JSON, which keeps an endless bound as None."""
        missing = {"mean": math.nan, "low": -math.inf, "high": math.inf}
        fields: dict[str, Any] = {name: missing[name] if x is None else x for name, x in saved.items()}
        return cls(**fields)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __float__(self) -> float:
        return self.mean

    def __str__(self) -> str:
        width = self.high - self.low
        if self.low == -math.inf and self.high == math.inf:
            return f"{self.mean:,.4g} (the data gives no interval)"
        # Two digits of the interval's width are all that the data can tell apart.
        style = f",.{max(0, 1 - math.floor(math.log10(width / 2)))}f" if 1e-9 < width < math.inf else ".6g"
        interval = f"{100 * self.confidence:g}% interval {self.low:{style}} to {self.high:{style}}"
        return f"{self.mean:{style}} ({interval})"
