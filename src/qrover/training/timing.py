"""How a time limit is shared among training, choosing the policy and scoring it."""

import math
import time

SCORING_SHARE = 0.15  # of the limit, on top of it; the rest of a quarter is for the film and for saving
LEAST_SCORING_SECONDS = 0.5
LEAST_TRAINING_SHARE = 0.5
SCORED_EPISODES = 3  # the time of so many is kept free: it takes two to give an interval
DOUBTFUL_SHARE = 0.5  # of the limit, kept free where it seems that no episode can fit: it may end early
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
        """It comes early where the score would otherwise lack whole episodes."""
        if self.limit == math.inf:
            return math.inf
        earliest = self.training_began + LEAST_TRAINING_SHARE * self.limit
        fits = earliest + self.episode_seconds < self._end
        kept_free = SCORED_EPISODES * self.episode_seconds if fits else DOUBTFUL_SHARE * self.limit
        return max(earliest, min(self.called + self.limit, self._end - kept_free))

    def ends_of_choosing_and_scoring(self) -> tuple[float, float]:
        now = time.monotonic()
        left = max(self._end - now, LEAST_SCORING_SECONDS)
        return now + (left / 3 if left > CHOOSING_EPISODES * self.episode_seconds else 0), now + left

    @property
    def _end(self) -> float:
        return self.called + (1 + SCORING_SHARE) * self.limit
