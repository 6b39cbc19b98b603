"""Copies of a simulator stepped side by side, with one meaning for endings, resets and masks."""

import copy
import math
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np

from qrover.core.arrays import Flags
from qrover.core.errors import InputError, QroverError, SimulatorError
from qrover.envs.masks import Masking, mask_reader
from qrover.policies.spaces import JointFlags

# How a caller fails on the wrong signature or result.
_MISFIT = "unpack|keyword argument|positional argument|no attribute 'items'"
_INTERFACE = (
    "Write reset(self, *, seed=None, options=None) to return (observation, info), and step(self, action) to "
    "return (observation, reward, terminated, truncated, info)."
)


class Step(NamedTuple):
    """What one action led to in one lane."""

    observation: Any  # the one reached, never the first of the next episode
    reward: float
    terminated: bool
    ended: bool  # terminated, or cut short by a time limit
    mask: Flags | None  # the actions allowed at `observation`


def simulator_error(name: str, error: Exception) -> QroverError:
    if isinstance(error, QroverError):
        return type(error)(str(error) if str(error).startswith(name) else f"{name}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if {"qrover", "gymnasium"} & set(Path(frame.filename).parts[-3:-1]) and re.search(_MISFIT, str(error)):
        return InputError(f"{name} does not follow Gymnasium's interface ({error}). {_INTERFACE}")
    file = frame.name if frame.filename.startswith("<") else Path(frame.filename).name  # sent to a worker
    place = f"{file}, line {frame.lineno}"
    return SimulatorError(f"{name} raised {type(error).__name__} ({place}): {error}")


class BatchedEnv(ABC):
    """`observations` and `masks` hold what each lane shows now; they are good until the next call."""

    can_idle = True  # or else a lane that is given no action takes one all the same, unseen

    def __init__(self, name: str, masking: Masking, count: int) -> None:
        self.name, self.masking, self.actions, self.count = name, masking, masking.actions, count
        self.observations: list[Any] = [None] * count
        self.masks: list[Flags | None] = [None] * count
        self.resets = 0  # lets a learner notice that an evaluation has borrowed its lanes
        self.broken: Sequence[int] = ()  # lanes that lost their episode in the last step, and began another

    def reset(self, seed: int, count: int | None = None) -> None:
        """Start new episodes in the first `count` lanes, or in all. Lane i is seeded with `seed + i`."""
        self.resets += 1
        try:
            self._reset(int(seed), count or self.count)
        except Exception as error:
            raise simulator_error(self.name, error) from error

    def step(self, actions: Sequence[Any], restart: bool = True) -> list[Step | None]:
        """Take an action in each lane; None leaves a lane idle. An ended episode restarts by itself.

        A lane gives None where it has no transition to show: it was idle, or spent the step restarting.
        """
        try:
            return self._step(actions, restart)
        except Exception as error:
            raise simulator_error(self.name, error) from error

    def stack(self, masks: Sequence[Flags | None]) -> Flags | None:
        """Masks as one array, or None if there are none."""
        for mask in masks:
            if mask is not None:
                flags = np.array([np.ones_like(mask) if each is None else each for each in masks])
                return flags.view(JointFlags) if self.actions.ambiguous_masks else flags
        return None

    @abstractmethod
    def _reset(self, seed: int, count: int) -> None: ...

    @abstractmethod
    def _step(self, actions: Sequence[Any], restart: bool) -> list[Step | None]: ...

    def flags(self, lane: int, given: Any, observation: Any, ended: bool = False) -> Flags | None:
        flags = self.masking.flags(given, observation)
        if flags is None or flags.any():
            return flags
        if not ended:
            raise InputError("the action mask allows nothing, but the episode has not ended. End it there.")
        # A time limit still bootstraps, and the last mask is the best guide left to what was allowed.
        return self.masks[lane]


def checked_reward(reward: Any) -> float:
    number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(number):
        raise InputError(f"step() gave the reward {number}. A reward must be a finite number.")
    return number


def checked_start(start: Any) -> tuple[Any, dict[str, Any]]:
    """An observation of two numbers would unpack as if it came with its `info`."""
    if not (isinstance(start, tuple | list) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise InputError(
            f"it does not follow Gymnasium's interface (reset returned {start!r:.60}). {_INTERFACE}"
        )
    return start[0], cast(dict[str, Any], start[1])


class SerialEnvs(BatchedEnv):
    """Ordinary environments, stepped in turn."""

    def __init__(self, name: str, masking: Masking, envs: Sequence[gym.Env[Any, Any]]) -> None:
        super().__init__(name, masking, len(envs))
        self.envs = envs
        self._mask_readers = [mask_reader(env) for env in envs]

    def _reset(self, seed: int, count: int) -> None:
        for lane in range(count):
            self._restart(lane, seed + lane)

    def _restart(self, lane: int, seed: int | None = None) -> None:
        self.observations[lane], info = checked_start(self.envs[lane].reset(seed=seed))
        self.masks[lane] = self.flags(lane, self._mask_readers[lane](info), self.observations[lane])

    def _step(self, actions: Sequence[Any], restart: bool) -> list[Step | None]:
        return [None if action is None else self._one(i, action, restart) for i, action in enumerate(actions)]

    def _one(self, lane: int, action: Any, restart: bool) -> Step:
        observation, reward, terminated, truncated, info = self.envs[lane].step(action)
        ended = bool(terminated or truncated)
        mask = self._mask_readers[lane](info)
        if mask is not None or self.masking.observed:
            mask = self.flags(lane, mask, observation, ended)
        if ended and restart:
            observation = copy.deepcopy(observation)  # the reset may write over it
            self._restart(lane)
        else:
            self.observations[lane], self.masks[lane] = observation, mask
        return Step(observation, checked_reward(reward), bool(terminated), ended, mask)
