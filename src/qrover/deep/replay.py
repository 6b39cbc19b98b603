"""The replay buffer, and the multi-step transitions that fill it."""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats
from qrover.envs.rollout import Rollout


class Transitions(NamedTuple):
    """A target for each is `reward + discount * value(next_observation)`."""

    observation: Array
    action: Array
    reward: Floats
    discount: Floats  # 0 after a termination
    next_observation: Array
    next_mask: Flags | None


def n_step_transitions(rollout: Rollout, discount: float, n: int, explored: Flags) -> Transitions:
    """Join up to n steps into one transition.

    A run of steps ends early with its episode, with the rollout, and before an `explored` action, whose
    reward says nothing of the greedy policy.
    """
    start, lane = np.nonzero(rollout.live)
    last, reward = start.copy(), rollout.reward[start, lane]
    goes_on = ~rollout.ended
    goes_on[:-1] &= rollout.live[1:] & ~explored[1:]
    goes_on[-1] = False
    for ahead in range(1, n):
        going = goes_on[last, lane]
        last += going
        reward = reward + going * np.float32(discount**ahead) * rollout.reward[last, lane]
    return Transitions(
        rollout.observation[start, lane],
        rollout.action[start, lane],
        reward,
        discount ** (last - start + 1) * ~rollout.terminated[last, lane],
        rollout.next_observation[last, lane],
        None if rollout.next_mask is None else rollout.next_mask[last, lane],
    )


class Replay:
    """The latest `capacity` transitions. Memory is used only as it fills."""

    def __init__(self, capacity: int, width: int, dtype: type, actions: int) -> None:
        self.capacity, self.added = capacity, 0
        self.columns = Transitions(
            observation=np.empty((capacity, width), dtype),
            action=np.empty(capacity, np.int32),
            reward=np.empty(capacity, np.float32),
            discount=np.empty(capacity, np.float32),
            next_observation=np.empty((capacity, width), dtype),
            next_mask=np.empty((capacity, actions), bool),
        )

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> None:
        count = len(transitions.action)
        rows = np.arange(self.added, self.added + count) % self.capacity
        for column, new in zip(self._arrays(), transitions, strict=True):
            column[rows] = True if new is None else new
        self.added += count

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        rows = rng.integers(len(self), size=shape)
        return Transitions(*(column.take(rows, axis=0) for column in self._arrays()))

    def state(self) -> Arrays:
        filled = {name: column[: len(self)] for name, column in self.columns._asdict().items()}
        return filled | {"added": np.array(self.added)}

    def restore(self, state: Arrays) -> None:
        self.added = int(state["added"])
        for name, column in self.columns._asdict().items():
            column[: len(self)] = state[name]

    def _arrays(self) -> list[Array]:
        return [column for column in self.columns if column is not None]
