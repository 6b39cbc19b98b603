"""Q-values through learning, for the problems that a report can draw."""

import math

import numpy as np

from qrover.core.arrays import Arrays
from qrover.mdp.model import MDP
from qrover.policies.table import TablePolicy

FILMED_ROWS = 2_500
FIRST_FRAMES_APART, GROWTH = 10, 1.15  # steps


class Film:
    """The planner's arrays, to be maximised, with `steps` and `episodes` for each frame."""

    def __init__(self, mdp: MDP | None) -> None:
        drawn = mdp and mdp.drawing.animated and len(mdp.dynamics.action) <= FILMED_ROWS
        self.due: float = 0 if drawn else math.inf
        self._frames: list[Arrays] = []

    def shoot(self, policy: TablePolicy, steps: int, episodes: int) -> None:
        self._frames.append(_frame(policy, steps, episodes))
        self.due = _after(steps)

    def arrays(self, last: tuple[TablePolicy, int, int] | None = None) -> Arrays:
        frames = self._frames
        if frames and last and last[1] > frames[-1]["steps"]:
            frames = [*frames, _frame(*last)]
        return {name: np.stack([frame[name] for frame in frames]) for name in (frames[0] if frames else ())}

    def restore(self, arrays: Arrays) -> None:
        if arrays:
            self._frames = [
                dict(zip(arrays, frame, strict=True)) for frame in zip(*arrays.values(), strict=True)
            ]
            self.due = _after(int(arrays["steps"][-1]))


def _after(steps: int) -> int:
    return max(steps + FIRST_FRAMES_APART, int(steps * GROWTH))


def _frame(policy: TablePolicy, steps: int, episodes: int) -> Arrays:
    assert policy.value is not None
    counts = {"sweep": np.array(steps), "steps": np.array(steps), "episodes": np.array(episodes)}
    return counts | {"values": policy.value, "q": policy.q, "rows": policy.chosen}
