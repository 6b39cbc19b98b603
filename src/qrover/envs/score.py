"""A policy's score in a simulator, and how it changes across what is varied."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate
from qrover.core.seeds import stream

if TYPE_CHECKING:
    from qrover.envs.variation import Spread, Variation

BANDS = 5
FEWEST_TO_JUDGE = 5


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
    """The mean return of whole episodes. `capped` of them had not ended at `max_episode_steps`."""

    capped: int = 0
    across: tuple[Band, ...] = ()
    cost: bool = False

    def __str__(self) -> str:
        return super().__str__() + f", with {self.capped:,} unfinished episodes cut short" * bool(self.capped)


def bands(
    variation: "Variation", seed: int, returns: Floats, threshold: float | None, confidence: float
) -> tuple[Band, ...]:
    """`returns` are of the episodes seeded with `seed`, `seed + 1` and so on."""
    shares = [variation.shares(stream(seed + episode, "variation")) for episode in range(len(returns))]
    found = []
    for name, spread in variation.spreads.items():
        labels = np.array([_band(spread, each[name]) for each in shares])
        order = np.argsort([each[name] for each in shares])
        scores = {
            x: Estimate.of(returns[labels == x], confidence) for x in dict.fromkeys(labels[order].tolist())
        }
        best = max(score.low for score in scores.values())
        for values, score in scores.items() if len(scores) > 1 else ():
            low = score.high < best if threshold is None else score.mean < threshold
            found.append(Band(name, values, score, low and score.count >= FEWEST_TO_JUDGE))
    return tuple(found)


def _band(spread: "Spread", share: float) -> str:
    if isinstance(spread.choices, list) or 0 < len(spread.choices) <= 2 * BANDS:
        return str(spread.at(share))
    band = int(share * BANDS)
    ends: list[Any] = [spread.at(end / BANDS) for end in (band, band + 1)]
    return f"{ends[0]:.4g} to {ends[1]:.4g}"
