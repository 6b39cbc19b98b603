"""Copies of a simulator stepped side by side, with one meaning for endings, resets and masks."""

import contextlib
import copy
import math
import re
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat, cast

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers import TransformObservation

from qrover.core.arrays import Flags
from qrover.core.errors import InputError, QroverError, SimulatorError
from qrover.envs.inspection import Env, GymVector, Info, wrappers_of
from qrover.envs.masks import MASK_METHOD, Masking, info_of, mask_reader, masks_in_batch, result_of
from qrover.envs.metrics import Metrics, metrics_in
from qrover.policies.heads import ActionHeads
from qrover.policies.spaces import Action, JointFlags, Mask, Observation

# How a caller fails on the wrong signature or result.
_WRONG_SIGNATURE = "unpack|keyword argument|positional argument|no attribute 'items'"
_INTERFACE = (
    "Write reset(self, *, seed=None, options=None) to return (observation, info), and step(self, action) to "
    "return (observation, reward, terminated, truncated, info)."
)


class Step(NamedTuple):
    """What one action led to in one env."""

    observation: Observation  # the one reached, never the first of the next episode
    reward: float
    terminated: bool
    done: bool  # terminated, or cut short by a time limit
    mask: Flags | None  # the actions allowed at `observation`
    metrics: Metrics | None = None  # of its `info`, where this may be the last step of an episode


def simulator_error(name: str, error: Exception) -> QroverError:
    if isinstance(error, QroverError):
        return type(error)(str(error) if str(error).startswith(name) else f"{name}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if {"qrover", "gymnasium"} & set(Path(frame.filename).parts[-3:-1]) and re.search(
        _WRONG_SIGNATURE, str(error)
    ):
        return InputError(f"{name} does not follow Gymnasium's interface ({error}). {_INTERFACE}")
    file = frame.name if frame.filename.startswith("<") else Path(frame.filename).name  # sent to a worker
    place = f"{file}, line {frame.lineno}"
    return SimulatorError(f"{name} raised {type(error).__name__} ({place}): {error}".removesuffix(": "))


class VectorEnv(ABC):
    """`observations` and `masks` hold what each env shows now; they are good until the next call."""

    can_idle = True  # or else an env that is given no action takes one all the same, unseen

    def __init__(self, name: str, masking: Masking, num_envs: int) -> None:
        self.name, self.masking, self.actions, self.num_envs = name, masking, masking.actions, num_envs
        self.observations: list[Observation] = [None] * num_envs
        self.masks: list[Flags | None] = [None] * num_envs
        self.resets = 0  # lets a rollout notice that another has borrowed its envs
        self.crashed: Sequence[int] = ()  # envs that lost their episode in the last step, and began another

    def reset(self, seed: int, count: int | None = None) -> None:
        """Start new episodes in the first `count` envs, or in all. Env i is seeded with `seed + i`."""
        self.resets += 1
        try:
            self._reset(int(seed), count or self.num_envs)
        except Exception as error:
            raise simulator_error(self.name, error) from error

    def step(self, actions: Sequence[Action], autoreset: bool = True) -> list[Step | None]:
        """Take an action in each env; None leaves an env idle. An ended episode restarts by itself.

        An env gives None where it has no transition to show: it was idle, or spent the step restarting.
        """
        try:
            return self._step(actions, autoreset)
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
    def _step(self, actions: Sequence[Action], autoreset: bool) -> list[Step | None]: ...

    def flags(self, index: int, given: Mask, observation: Observation, done: bool = False) -> Flags | None:
        flags = self.masking.flags(given, observation)
        if flags is None or self.actions.allows_any(flags):
            return flags
        if not done:
            raise InputError("the action mask allows nothing, but the episode has not ended. End it there.")
        # A time limit still bootstraps, and the last mask is the best guide left to what was allowed.
        return self.masks[index]


def checked_reward(reward: SupportsFloat) -> float:
    number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(number):
        raise InputError(f"step() gave the reward {number}. A reward must be a finite number.")
    return number


def checked_start(start: object) -> tuple[Observation, Info]:
    """An observation of two numbers would unpack as if it came with its `info`."""
    if not (isinstance(start, tuple | list) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise InputError(
            f"it does not follow Gymnasium's interface (reset returned {start!r:.60}). {_INTERFACE}"
        )
    return start[0], cast(Info, start[1])


class SerialVectorEnv(VectorEnv):
    """Ordinary environments, stepped in turn."""

    def __init__(self, name: str, masking: Masking, envs: Sequence[Env]) -> None:
        super().__init__(name, masking, len(envs))
        self.envs = envs
        self._mask_readers = [mask_reader(env) for env in envs]

    def _reset(self, seed: int, count: int) -> None:
        for index in range(count):
            self._restart(index, seed + index)

    def _restart(self, index: int, seed: int | None = None) -> None:
        self.observations[index], info = checked_start(self.envs[index].reset(seed=seed))
        self.masks[index] = self.flags(index, self._mask_readers[index](info), self.observations[index])

    def _step(self, actions: Sequence[Action], autoreset: bool) -> list[Step | None]:
        return [
            None if action is None else self._step_one(i, action, autoreset)
            for i, action in enumerate(actions)
        ]

    def _step_one(self, index: int, action: Action, autoreset: bool) -> Step:
        observation, reward, terminated, truncated, info = self.envs[index].step(action)
        done = bool(terminated or truncated)
        mask = self._mask_readers[index](info)
        if mask is not None or self.masking.observed:
            mask = self.flags(index, mask, observation, done)
        metrics = metrics_in(info) if done else None
        if done and autoreset:
            observation = copy.deepcopy(observation)  # the reset may write over it
            self._restart(index)
        else:
            self.observations[index], self.masks[index] = observation, mask
        return Step(observation, checked_reward(reward), bool(terminated), done, mask, metrics)


@contextlib.contextmanager
def wrapped_inside(vector: SyncVectorEnv, wrap: Callable[[Env], Env]) -> Iterator[None]:
    envs, vector.envs = vector.envs, list(map(wrap, vector.envs))
    try:
        yield
    finally:
        vector.envs = envs


def final_observations_kept(vector: GymVector) -> contextlib.AbstractContextManager[None]:
    """Gymnasium does not copy `final_obs`, so a simulator that reuses its buffer would write over it."""
    inner = vector.unwrapped
    if isinstance(inner, SyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        return wrapped_inside(inner, lambda env: TransformObservation(env, copy.deepcopy, None))
    return contextlib.nullcontext()


def _mask_method(vector: GymVector) -> Callable[[], Sequence[Mask]] | None:
    """What gives the masks of all copies: a method of the vector or a wrapper, or else one of each copy."""
    for layer in (*wrappers_of(vector), vector.unwrapped):
        if hasattr(layer, MASK_METHOD):
            return lambda: result_of(getattr(layer, MASK_METHOD))
    call = getattr(vector.unwrapped, "call", None)
    return (lambda: call(MASK_METHOD)) if call and all(call("has_wrapper_attr", MASK_METHOD)) else None


def _column(info: Info | list[Info], key: str) -> Any:
    return info.get(key, {}) if isinstance(info, dict) else [each.get(key) for each in info]


class GymnasiumVectorEnv(VectorEnv):
    """One of Gymnasium's vectors, in any of its three autoreset modes."""

    can_idle = False

    def __init__(self, name: str, masking: Masking, vector: GymVector) -> None:
        super().__init__(name, masking, vector.num_envs)
        self.vector = vector
        # Sync and Async write their mode into metadata that all copies of a class share, so ask them first.
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", declared))
        self._restarting = np.zeros(self.num_envs, bool)
        self._asked_masks, self._heads = _mask_method(vector), ActionHeads(self.actions)
        self._space = batch_space(vector.single_observation_space, self.num_envs)  # EnvPool's is of one copy

    def _reset(self, seed: int, count: int) -> None:
        self._restarting[:] = False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")  # it keeps the seed that it was made with
            self._take_observations(*self.vector.reset(seed=seed), range(self.num_envs))

    def _take_observations(
        self, observations: Observation, info: Info | list[Info], indices: Iterable[int]
    ) -> None:
        """Take these envs' observations and masks from a batch."""
        shown = list(iterate(self._space, copy.deepcopy(observations)))
        masks = masks_in_batch(info, self.num_envs)
        if self._asked_masks and any(mask is None for mask in masks):
            masks = [asked if x is None else x for x, asked in zip(masks, self._asked_masks(), strict=True)]
        for index in indices:
            self.observations[index] = shown[index]
            self.masks[index] = self.flags(index, masks[index], shown[index], self._restarting[index])

    def _step(self, actions: Sequence[Action], autoreset: bool) -> list[Step | None]:
        actions = [*actions, *[None] * (self.num_envs - len(actions))]
        live = [action is not None and not self._restarting[index] for index, action in enumerate(actions)]
        observations, rewards, terminated, truncated, info = self.vector.step(self._batch(actions))
        done = np.logical_or(terminated, truncated)
        masks_before = list(self.masks)
        self._restarting = done & (self.mode is not AutoresetMode.SAME_STEP)
        self._take_observations(observations, info, range(self.num_envs))
        reached, masks = list(self.observations), list(self.masks)
        if self.mode is AutoresetMode.SAME_STEP and done.any():
            final_masks = masks_in_batch(_column(info, "final_info"), self.num_envs)
            for index in np.flatnonzero(done).tolist():
                reached[index] = _column(info, "final_obs")[index]
                final = None if terminated[index] else self.masking.flags(final_masks[index], reached[index])
                masks[index] = (
                    final if final is not None and self.actions.allows_any(final) else masks_before[index]
                )
        elif self.mode is AutoresetMode.DISABLED and done.any():
            self._restarting = np.zeros(self.num_envs, bool)
            self._take_observations(
                *self.vector.reset(options={"reset_mask": done.copy()}), np.flatnonzero(done)
            )

        def metrics(index: int) -> Metrics | None:
            """Only an evaluation reads them, and it may cut an episode at any step."""
            final = self.mode is AutoresetMode.SAME_STEP and done[index]
            return (
                None
                if autoreset
                else metrics_in(info_of(_column(info, "final_info") if final else info, index, self.num_envs))
            )

        return [
            Step(
                reached[i],
                checked_reward(rewards[i]),
                bool(terminated[i]),
                bool(done[i]),
                masks[i],
                metrics(i),
            )
            if live[i]
            else None
            for i in range(self.num_envs)
        ]

    def _batch(self, actions: Sequence[Action]) -> Any:
        space = self.vector.single_action_space
        batch: Any = create_empty_array(space, self.num_envs)
        filled = [
            self._idle_action(index) if action is None else action for index, action in enumerate(actions)
        ]
        return concatenate(space, filled, batch)

    def _idle_action(self, index: int) -> Action:
        """A vector steps all of its envs, so an idle one still needs an allowed action."""
        heads, mask = self._heads, self.masks[index]
        digits, _ = heads.choose(np.zeros((1, sum(heads.choices))), None if mask is None else mask[None])
        return heads.actions(np.zeros((1, heads.continuous)), digits)[0]
