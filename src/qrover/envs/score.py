"""A policy's score, a Monte Carlo estimate of its mean return, and how it changes with what is varied."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.seeds import random_stream
from qrover.core.serialization import JsonObject
from qrover.core.settings import finite_number
from qrover.envs.metrics import are_flags, by_metric

if TYPE_CHECKING:
    from qrover.envs.evaluation import Episodes
    from qrover.envs.randomisation import Randomisation, ValueRange

EPISODES, MOST_EPISODES = 100, 3_000  # in a score, unless the user says how many
# More are played within these steps, to meet rare outcomes. Equal returns may hide one, so they get more.
SCORE_STEPS, UNVARIED_STEPS = 30_000, 50_000
RESET_STEPS = 3  # what starting an episode is taken to cost
BANDS = 5
FEWEST_TO_JUDGE = 5
QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95


@dataclass(frozen=True)
class Band:
    """The episodes whose `name` fell within `values`. The policy `breaks` where they miss the simulator's
    threshold or, if there is none, score clearly below the best band."""

    name: str
    values: str
    score: Estimate
    breaks: bool


@dataclass(frozen=True)
class Score(Estimate):
    """The mean return of whole episodes. `capped` of them had not ended at `max_episode_steps`.

    Where all returns were equal there is no interval, and `low` and `high` are that return. `repeated` then
    tells if the episodes were all the same one.
    """

    capped: int = 0
    across: tuple[Band, ...] = ()
    cost: bool = False
    repeated: bool = False
    metrics: dict[str, Estimate] = field(default_factory=dict, hash=False)  # of the episodes' last `info`
    measures: "dict[str, Score]" = field(default_factory=dict, hash=False)  # each one's totals, on a model
    returns: Floats = field(default_factory=lambda: np.empty(0), compare=False, repr=False)  # not saved

    @classmethod
    def of_episodes(cls, returns: Floats, repeated: bool, confidence: float = 0.95) -> Self:
        mean = Estimate.of(returns, confidence).as_dict()
        return cls(**mean, repeated=repeated and len(returns) > 1, returns=returns)

    def quantile(self, level: float) -> float:
        """The least return that this share of the episodes did not exceed."""
        if not len(self.returns):
            raise InputError("a saved score has no returns. Evaluate the policy again.")
        if not 0 <= finite_number(level, "a quantile's level") <= 1:
            raise InputError(f"a quantile's level is from 0 to 1, as in 0.95, not {level!r}.")
        return float(np.quantile(self.returns, level, method="inverted_cdf"))

    @property
    def quantiles(self) -> dict[float, float]:
        return {level: self.quantile(level) for level in QUANTILES} if len(self.returns) else {}

    def as_dict(self) -> JsonObject:
        fields = {name: x for name, x in super().as_dict().items() if name not in ("measures", "returns")}
        measures = {name: each.as_dict() for name, each in self.measures.items()}
        spread = {"quantiles": self.quantiles, "measures": measures}
        return fields | {name: x for name, x in spread.items() if x}

    @property
    def unvaried(self) -> bool:
        return self.count > 1 and self.low == self.high

    @property
    def exact_text(self) -> str:
        return format(self.mean, ",.0f" if 1e5 <= abs(self.mean) < 1e15 else "z,.6g")

    def in_all(self, episodes: str) -> str:
        """What stands in for the interval of an `unvaried` score."""
        return f"in all {self.count:,} {episodes}" + ", which were one episode repeated" * self.repeated

    def text_parts(self) -> tuple[str, str]:
        return (f"{self.exact_text}", self.in_all("episodes")) if self.unvaried else super().text_parts()

    def __str__(self) -> str:
        return super().__str__() + f", with {self.capped:,} unfinished episodes cut short" * bool(self.capped)


def estimate_metrics(episodes: "Episodes", confidence: float = 0.95) -> dict[str, Estimate]:
    """The mean of each number in the episodes' last `info`, and the share of each flag."""
    return {
        name: Estimate.of_flags(values, confidence) if are_flags(values) else Estimate.of(values, confidence)
        for name, values in by_metric(episodes.metrics).items()
    }


def metric_text(metric: Estimate) -> str:
    """Equal values give no interval."""
    return str(Score(**metric.as_dict()))


def episodes_within(steps: float, lengths: Indices) -> int:
    return min(int(steps / (np.mean(lengths) + RESET_STEPS)), MOST_EPISODES)


def affordable_episodes(first: "Episodes") -> int:
    """How many episodes a score gets that began with these. It follows from steps, so a seed fixes it."""
    steps = SCORE_STEPS if np.ptp(first.returns) else UNVARIED_STEPS
    return max(EPISODES, episodes_within(steps, first.lengths))


def score_episodes(
    play: Callable[[int, int], Iterator["Episodes"]], asked: int | None
) -> Iterator[tuple["Episodes", int]]:
    """The episodes of a score so far, and how many are planned.

    `play` takes the number of the first episode, and a count.
    """
    count, first = asked or EPISODES, None
    for first in play(0, count):
        yield first, count
    if first and not asked and len(first.returns) == count and (more := affordable_episodes(first) - count):
        for later in play(count, more):
            yield first.joined(later), count + more


def bands(
    randomisation: "Randomisation", seed: int, returns: Floats, threshold: float | None, confidence: float
) -> tuple[Band, ...]:
    """`returns` are of the episodes seeded with `seed`, `seed + 1` and so on."""
    quantiles = [
        randomisation.quantiles(random_stream(seed + episode, "variation")) for episode in range(len(returns))
    ]
    found = []
    for name, value_range in randomisation.ranges.items():
        labels = np.array([_band(value_range, each[name]) for each in quantiles])
        order = np.argsort([each[name] for each in quantiles])
        scores = {
            x: Score.of_episodes(returns[labels == x], False, confidence)
            for x in dict.fromkeys(labels[order].tolist())
        }
        best = max(score.low for score in scores.values())
        for values, score in scores.items() if len(scores) > 1 else ():
            low = score.high < best if threshold is None else score.mean < threshold
            found.append(Band(name, values, score, low and score.count >= FEWEST_TO_JUDGE))
    return tuple(found)


def _band(value_range: "ValueRange", quantile: float) -> str:
    if isinstance(value_range.choices, list) or 0 < len(value_range.choices) <= 2 * BANDS:
        return str(value_range.at(quantile))
    band = int(quantile * BANDS)
    ends: list[Any] = [value_range.at(end / BANDS) for end in (band, band + 1)]
    return f"{ends[0]:.4g} to {ends[1]:.4g}"
