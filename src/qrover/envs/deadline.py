"""A time limit that also holds in the middle of an episode."""

import math
import time
from typing import Any


class OutOfTime(Exception):
    """The deadline has passed. `partial` holds the episodes that it cut short, if any were being scored."""

    def __init__(self, partial: Any = None) -> None:
        super().__init__()
        self.partial = partial


class Deadline:
    """A moment on the monotonic clock. Whatever steps a simulator many times looks at it in between."""

    at = math.inf

    @property
    def passed(self) -> bool:
        return time.monotonic() > self.at

    def room_for(self, done: int, began: float) -> float:
        """How many more episodes would end in time, if `done` of them have been played since `began`."""
        now = time.monotonic()
        return (self.at - now) * done / (now - began) if done and now > began else math.inf

    def check(self) -> None:
        if self.passed:
            raise OutOfTime
