"""A table's rewards less their offset, and what that takes from each state's values."""

import numpy as np

from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Arrays, Floats


class Centring:
    def __init__(self, offset: RewardOffset, states: int) -> None:
        self.offset, self._states = offset, states
        self._rewards: list[float] = []
        self._lengths: dict[int, int] = {}  # of each lane's episode so far
        self._met: list[tuple[int, int]] = []  # states, each with the steps that came before it
        self._sums = np.zeros((2, 0))  # for each state: its visits, and the steps that were left at them

    def restart(self, lane: int | None = None) -> None:
        """One lane, or all, have begun new episodes."""
        self._lengths = {} if lane is None else self._lengths | {lane: 0}

    def centred(self, lane: int, state: int, reward: float, terminated: bool, ended: bool) -> float:
        offset, taken = self.offset, self._lengths.get(lane, 0)
        self._lengths[lane] = 0 if ended else taken + 1
        if ended:
            offset.reached(taken + 1, bool(terminated))
        if offset.sampling:
            self._rewards.append(reward)
        elif offset.value:
            self._met.append((state, taken))
        return reward - offset.value

    def update(self) -> bool:
        """Whether the offset has changed, and with it every value."""
        if not (self._lengths or self._rewards):  # nothing was centred
            return False
        self.offset.reached(max(self._lengths.values(), default=0))
        changed = bool(self.offset.update(np.array(self._rewards, float)))
        met, self._rewards, self._met = np.array(self._met), [], []
        if changed:
            self._sums = np.zeros((2, 0))
        elif len(met) and self.offset.ending < np.inf:
            self._sums = self._sums if self._sums.size else np.zeros((2, self._states))
            np.add.at(self._sums[0], met[:, 0], 1)
            np.add.at(self._sums[1], met[:, 0], self.offset.steps_left(met[:, 1]))
        return changed

    def baseline(self) -> Floats:
        """What the offset adds to the values of each state."""
        steps = np.full(self._states, self.offset.steps_left(0), float)
        if self._sums.size:
            np.divide(self._sums[1], self._sums[0], out=steps, where=self._sums[0] > 0)
        return self.offset.value * steps

    def state(self) -> Arrays:
        return self.offset.state() | {"sums": self._sums}

    def restore(self, state: Arrays) -> None:
        self.offset.restore(state)
        self._sums = state.get("sums", self._sums).copy()
