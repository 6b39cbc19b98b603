"""The replay buffer, and the multi-step transitions that fill it."""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.envs.rollout import Rollout

LOOKAHEAD_SHARE = 0.75


class Transitions(NamedTuple):
    """A target for each is `reward + discount * value(next_observation)`."""

    observation: Array
    action: Array
    reward: Floats
    discount: Floats  # 0 after a termination
    next_observation: Array
    next_mask: Flags | None


class Lookahead(NamedTuple):
    """Each transition joined with the ones that followed it."""

    reward: Floats
    discount: Floats
    last: Indices  # how many transitions later the final one comes


def transitions_of(rollout: Rollout, discount: float) -> Transitions:
    live = rollout.live
    return Transitions(
        rollout.observation[live],
        rollout.action[live],
        rollout.reward[live],
        discount * ~rollout.terminated[live],
        rollout.next_observation[live],
        None if rollout.next_mask is None else rollout.next_mask[live],
    )


def look_ahead(rollout: Rollout, discount: float, n: int, explored: Flags) -> Lookahead:
    """Join up to n steps.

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
        reward = reward + going * discount**ahead * rollout.reward[last, lane]
    place = rollout.live.cumsum().reshape(rollout.live.shape)
    carried = discount ** (last - start + 1) * ~rollout.terminated[last, lane]
    return Lookahead(reward, carried, place[last, lane] - place[start, lane])


class Replay:
    """The latest `capacity` transitions. Memory is used only as it fills.

    The oldest quarter of experience is replayed without its lookahead. What was greedy long ago may be a
    mistake today, and its rewards would bias the values for as long as they were kept.
    """

    def __init__(self, capacity: int, width: int, dtype: type, actions: int, lookahead: bool) -> None:
        self.capacity, self.added = capacity, 0
        self.columns: Arrays = {
            "observation": np.empty((capacity, width), dtype),
            "action": np.empty(capacity, np.int32),
            "reward": np.empty(capacity, np.float32),
            "discount": np.empty(capacity, np.float32),
            "next_observation": np.empty((capacity, width), dtype),
            "next_mask": np.empty((capacity, actions), bool),
        }
        if lookahead:
            kinds = {"total": np.float32, "carried": np.float32, "last": np.int32}
            self.columns |= {name: np.empty(capacity, kind) for name, kind in kinds.items()}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions, lookahead: Lookahead | None) -> None:
        count = len(transitions.action)
        rows = np.arange(self.added, self.added + count) % self.capacity
        for column, new in zip(self.columns.values(), (*transitions, *(lookahead or ())), strict=True):
            column[rows] = True if new is None else new
        self.added += count

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        columns, age = self.columns, rng.integers(len(self), size=shape)
        rows = last = (self.added - 1 - age) % self.capacity
        reward, discount = columns["reward"][rows], columns["discount"][rows]
        if "last" in columns:
            new = age < self.added * LOOKAHEAD_SHARE
            last = (rows + new * columns["last"][rows]) % self.capacity
            reward = np.where(new, columns["total"][rows], reward)
            discount = np.where(new, columns["carried"][rows], discount)
        here = (columns[name].take(rows, axis=0) for name in ("observation", "action"))
        there = (columns[name].take(last, axis=0) for name in ("next_observation", "next_mask"))
        return Transitions._make([*here, reward, discount, *there])

    def state(self) -> Arrays:
        filled = {name: column[: len(self)] for name, column in self.columns.items()}
        return filled | {"added": np.array(self.added)}

    def restore(self, state: Arrays) -> None:
        self.added = int(state["added"])
        for name, column in self.columns.items():
            column[: len(self)] = state[name]
