"""Telling, from the learner's own estimates, when more steps would change nothing that matters."""

import numpy as np

from qrover.agents.tabular.student import Knowledge
from qrover.core.arrays import Arrays, Floats, Indices

GROWTH = 1.5  # of the steps, from one look to the next
MOST_LOSS = 0.004
MOST_NEW = 0.001
CALM_LOOKS = 2


class Settling:
    """A look is calm if, since the last one, hardly any new pair was tried, Q-values hardly moved, and the
    earlier policy now seems hardly worse. All three are shares, so the units of reward do not matter.
    """

    def __init__(self, state_start: Indices, fewest_steps: int, most_drift: float) -> None:
        self.most_drift = most_drift
        self.state_start, self.due, self.calm, self.tried = state_start, fewest_steps, 0, 0
        self.earlier: Knowledge | None = None

    @property
    def settled(self) -> bool:
        return self.calm >= CALM_LOOKS

    def look(self, now: Knowledge, visits: Floats, steps: int, horizon: float) -> None:
        """`horizon` is how many steps a mistake is repeated over."""
        tried = int(np.count_nonzero(visits))
        calm = self.earlier is not None and tried - self.tried <= MOST_NEW * tried
        if calm and self.earlier:
            drift, loss = self._changes(self.earlier, now, visits)
            calm = drift <= self.most_drift and horizon * loss <= MOST_LOSS
        self.calm = self.calm + 1 if calm else 0
        self.earlier, self.tried, self.due = now, tried, int(steps * GROWTH)

    def _changes(self, earlier: Knowledge, now: Knowledge, visits: Floats) -> tuple[float, float]:
        """NaN while no reward has been seen: that is never calm."""
        rows = np.flatnonzero((visits > 0) & np.isfinite(earlier.q))
        state, weight = self.state_start.searchsorted(rows, "right") - 1, visits[rows]
        value = now.q[now.chosen[state]]
        lost = (weight * (value - now.q[earlier.chosen[state]])).sum()
        moved = (weight * np.abs(now.q[rows] - earlier.q[rows])).sum()
        with np.errstate(all="ignore"):
            drift = moved / (weight * np.abs(now.q[rows])).sum()
            return float(drift), float(lost and lost / (weight * np.abs(value)).sum())  # the best may be 0

    def state(self) -> Arrays:
        return {"looks": np.array([self.due, self.calm, self.tried])} | (
            self.earlier._asdict() if self.earlier else {}
        )

    def restore(self, state: Arrays) -> None:
        self.due, self.calm, self.tried = state["looks"].tolist()
        self.earlier = Knowledge(state["q"], state["chosen"]) if "q" in state else None
