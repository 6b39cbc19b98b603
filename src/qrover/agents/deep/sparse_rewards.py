"""Telling when a simulator's rewards are so sparse that there is nothing yet to learn from them."""

import numpy as np

from qrover.core.arrays import Arrays, Flags, Floats

INFORMATIVE_STEPS = 5
STEPS_PER_COEFFICIENT = 4


class SparseRewardTest:
    """Rewards are `sparse` while they are a constant, less a cost of the action, and no episode terminates.

    Such rewards teach an agent only to do nothing. The cost is fitted to the first steps, and a few steps
    that it does not explain end the test for good.
    """

    def __init__(self) -> None:
        self._informative_steps, self.ever_sparse = 0, False
        self._first: list[Floats] = []  # steps, until there are enough for the fit
        self._cost: Floats = np.empty(0)

    @property
    def sparse(self) -> bool:
        return bool(len(self._cost)) and self._informative_steps < INFORMATIVE_STEPS

    def add(self, action: Floats, reward: Floats, terminated: Flags) -> None:
        if self._informative_steps >= INFORMATIVE_STEPS:
            return
        self._informative_steps += int(np.count_nonzero(terminated))
        rows = np.column_stack([np.ones(len(action)), action, np.abs(action), action**2, reward])[~terminated]
        if not len(self._cost):
            self._first.append(rows)
            if len(rows := np.concatenate(self._first)) < STEPS_PER_COEFFICIENT * rows.shape[1]:
                return
            self._cost = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
        rounding = 1e-4 * np.abs(self._cost[1:]).max() + 1e-6 * abs(self._cost[0])
        self._informative_steps += int(
            np.count_nonzero(np.abs(rows[:, -1] - rows[:, :-1] @ self._cost) > rounding)
        )
        self.ever_sparse |= self.sparse

    def state(self) -> Arrays:
        return {
            "informative_steps": np.array(self._informative_steps),
            "ever_sparse": np.array(self.ever_sparse),
            "cost": self._cost,
        }

    def restore(self, state: Arrays) -> None:
        self._informative_steps, self._cost = int(state["informative_steps"]), state["cost"]
        self.ever_sparse = bool(state["ever_sparse"])
