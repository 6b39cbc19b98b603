"""The part that all rewards have in common, where it changes no decision.

A constant in each reward adds its share for every step that is left. That changes no choice if episodes never
end by themselves, or all end at the same step; but it buries the differences between actions in values far
larger than they are. So learners subtract it for as long as all episodes so far are of that kind, and add it
back to the values that they report.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays
from qrover.rl import Tensor

SAMPLE = 100  # rewards, after which the offset is fixed, if they have varied
# In standard deviations of the rewards:
LEAST_OFFSET = 2.0  # a smaller offset is left as it is
OPTIMISM = 10.0  # until an episode terminates, rewards stay this negative, so that new states attract


class OffsetStatistics(NamedTuple):
    """The sums are of the rewards less the `first`, which keeps them exact beside a large offset."""

    first: Tensor = 0.0
    rewards: Tensor = 0.0
    total: Tensor = 0.0
    squares: Tensor = 0.0
    ending: Tensor = math.inf  # the earliest step at which an episode has terminated
    survival: Tensor = 0.0  # the latest step at which one has not

    def moments(self, xp: ModuleType = np) -> tuple[Tensor, Tensor]:
        mean = self.total / xp.maximum(self.rewards, 1)
        variance = self.squares / xp.maximum(self.rewards, 1) - mean**2
        return self.first + mean, xp.sqrt(xp.maximum(variance, 0))

    def fixed(self, xp: ModuleType = np) -> Tensor:
        mean, spread = self.moments(xp)
        return (self.rewards >= SAMPLE) & (spread > 1e-12 * xp.abs(mean))

    def with_rewards(self, rewards: Tensor, xp: ModuleType = np) -> "OffsetStatistics":
        first, counted = xp.where(self.rewards > 0, self.first, rewards[0]), ~self.fixed(xp)
        return self._replace(
            first=first,
            rewards=self.rewards + counted * len(rewards),
            total=self.total + counted * (rewards - first).sum(),
            squares=self.squares + counted * xp.square(rewards - first).sum(),
        )

    def offset(self, discount: float, xp: ModuleType = np) -> Tensor:
        """Without discount, a constant has no finite sum over an episode that never ends."""
        mean, spread = self.moments(xp)
        kept = OPTIMISM * spread * ((mean < 0) & xp.isinf(self.ending))
        applies = (
            self.fixed(xp) & (self.survival < self.ending) & (xp.abs(mean) > kept + LEAST_OFFSET * spread)
        )
        return xp.where(applies & ((discount < 1) | xp.isfinite(self.ending)), mean + kept, 0.0)


class RewardOffset:
    """It is told of the rewards and of how long episodes last. `update` then brings `value` up to date."""

    def __init__(self, discount: float, enabled: bool = True) -> None:
        self.discount = discount
        self.value, self._statistics, self.sampling = 0.0, OffsetStatistics(), enabled
        self.ending, self.survival = math.inf, 0.0 if enabled else math.inf

    def disable(self) -> None:
        self.value, self.sampling, self.survival = 0.0, False, math.inf

    def reached(self, length: int, terminated: bool = False) -> None:
        self.survival = max(self.survival, length - terminated)
        self.ending = min(self.ending, length) if terminated else self.ending

    def update(self, rewards: Array) -> float:
        """Gives by how much `value` has changed. It needs `rewards` only while `sampling`."""
        before = self.value
        if self.survival >= self.ending:
            self.value, self.sampling = 0.0, False
        elif self.sampling or self.ending != self._statistics.ending:
            statistics = self._statistics._replace(ending=self.ending)
            self._statistics = statistics.with_rewards(rewards) if len(rewards) else statistics
            self.value, self.sampling = (
                float(self._statistics.offset(self.discount)),
                not self._statistics.fixed(),
            )
        return self.value - before

    @property
    def may_apply(self) -> bool:
        """Whether `value` is not 0, or can still come to be."""
        once_it_ends = self._statistics._replace(ending=1, survival=0)
        return self.survival < self.ending and bool(self.sampling or once_it_ends.offset(self.discount))

    def steps_left(self, taken: Tensor) -> Tensor:
        """The discounted number of steps that follow an episode's first `taken`."""
        left = np.maximum(self.ending - taken, 0)
        return (1 - self.discount**left) / (1 - self.discount) if self.discount < 1 else left

    def state(self) -> Arrays:
        return {
            "offset": np.array(self._statistics._replace(ending=self.ending, survival=self.survival), float)
        }

    def restore(self, state: Arrays) -> None:
        self._statistics = OffsetStatistics(*state["offset"])
        self.ending, self.survival = float(self._statistics.ending), float(self._statistics.survival)
        self.sampling = True
        self.update(np.empty(0))
