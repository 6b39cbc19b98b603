"""A model as a Gymnasium environment."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from qrover.core.arrays import Array
from qrover.core.errors import InputError

if TYPE_CHECKING:
    from qrover.mdp.model import MDP


class ModelEnv(gym.Env[int, int]):
    """Observations and actions are positions in `mdp.states` and `mdp.actions`. A cost is a negative reward.

    `info["action_mask"]` flags the allowed actions. Any other is carried out as the state's first allowed
    one, so ignoring the mask gains nothing. A terminal state that is worth something takes one more step,
    with any action, to pay it: returns then equal the model's values at every discount. Without a start
    distribution, an episode starts in any state that is not terminal.
    """

    def __init__(self, mdp: "MDP", max_steps: int | None = None) -> None:
        if max_steps is not None and not (isinstance(max_steps, int | np.integer) and max_steps >= 1):
            raise InputError(f"max_steps must be a whole number of at least 1, not {max_steps!r}.")
        self.mdp, self.max_steps = mdp, max_steps
        self._dynamics, self._outcomes = mdp.dynamics, mdp.outcomes
        self.observation_space: Any = gym.spaces.Discrete(len(mdp.states))
        self.action_space: Any = gym.spaces.Discrete(max(len(mdp.actions), 1))
        live = np.diff(self._dynamics.state_start) > 0
        self._final = ~live & (self._dynamics.terminal_value == 0)
        self._start = np.cumsum((live if live.any() else ~live) if mdp.start is None else mdp.start)
        self._state: int | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """`options={"state": label}` starts there."""
        super().reset(seed=seed)
        if options and "state" in options:
            self._state = self.mdp.states.index(options["state"], "state")
        else:
            self._state = int(self._start.searchsorted(self.np_random.random() * self._start[-1], "right"))
        self._steps = 0
        return self._state, {"action_mask": self.action_masks()}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("call reset before step.")
        if not (hasattr(action, "__index__") and 0 <= action < self.action_space.n):
            raise InputError(f"an action is a position in {self.mdp.actions!r}, from 0, not {action!r}.")
        first, last = self._dynamics.state_start[self._state : self._state + 2].tolist()
        if first == last:
            reward, terminated = float(self._dynamics.terminal_value[self._state]), True
        else:
            row = first + int(self._dynamics.action[first:last].searchsorted(action))
            allowed = row < last and self._dynamics.action[row] == action
            self._state, reward, terminated = self._draw(row if allowed else first)
        self._steps += 1
        truncated = not terminated and self.max_steps is not None and bool(self._steps >= self.max_steps)
        return self._state, reward, terminated, truncated, {"action_mask": self.action_masks()}

    def action_masks(self) -> Array:
        first, last = self._dynamics.state_start[self._state or 0 :][:2].tolist()
        mask = np.full(self.action_space.n, first == last, np.int8)
        mask[self._dynamics.action[first:last]] = 1
        return mask

    def _draw(self, row: int) -> tuple[int, float, bool]:
        outcomes = self._outcomes
        k, end = outcomes.row_start[row : row + 2].tolist()
        if end - k > 1:
            k += int(
                outcomes.probability[k : end - 1].cumsum().searchsorted(self.np_random.random(), "right")
            )
        state = int(outcomes.next_state[k])
        reward = outcomes.reward[k] if len(outcomes.reward) else self._dynamics.reward[row]
        return (
            state,
            float(reward),
            bool(self._final[state] or (len(outcomes.terminated) and outcomes.terminated[k])),
        )
