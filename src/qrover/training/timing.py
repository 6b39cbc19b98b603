"""How a time limit is shared among training, choosing the policy and scoring it."""

import math
import time

SCORING_SHARE = 0.2  # of the limit, on top of it; a little more is left for saving
LEAST_SCORING_SECONDS = 0.5
LEAST_TRAINING_SHARE = 0.5
SCORED_EPISODES = 2.5  # the time of so many is kept free: it takes two to give an interval
CHOOSING_EPISODES = 12  # with time for fewer, all of it goes to the score


class Timing:
    """Moments are on the monotonic clock. Without a `limit`, all are infinitely far off."""

    def __init__(self, limit: float | None) -> None:
        self.limit = limit or math.inf
        self.called = self.training_began = time.monotonic()
        self.episode_seconds = 0.0  # what one episode of a trial is expected to take

    @property
    def hurried(self) -> bool:
        """Whether episodes are so long that they are best played one at a time."""
        return self.episode_seconds > self.limit / 100

    @property
    def end_of_training(self) -> float:
        """It comes early where a score would otherwise have no whole episodes, and can have one."""
        earliest = self.training_began + LEAST_TRAINING_SHARE * self.limit
        end = self.called + self.limit
        if self.limit < math.inf and earliest + self.episode_seconds < self._end:
            end = min(end, self._end - SCORED_EPISODES * self.episode_seconds)
        return max(earliest, end)

    def ends_of_choosing_and_scoring(self) -> tuple[float, float]:
        now = time.monotonic()
        left = max(self._end - now, LEAST_SCORING_SECONDS)
        return now + (left / 3 if left > CHOOSING_EPISODES * self.episode_seconds else 0), now + left

    @property
    def _end(self) -> float:
        return self.called + (1 + SCORING_SHARE) * self.limit
