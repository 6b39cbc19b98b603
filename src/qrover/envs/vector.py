"""A Gymnasium VectorEnv as lanes, in each of its three autoreset modes."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers import TransformObservation

from qrover.envs.declared import wrappers
from qrover.envs.lanes import BatchedEnv, Step, checked_reward
from qrover.envs.masks import METHOD, Masking, masks_in_batch, result_of


@contextlib.contextmanager
def wrapped_inside(vector: SyncVectorEnv, wrap: Callable[[Any], Any]) -> Iterator[None]:
    envs, vector.envs = vector.envs, list(map(wrap, vector.envs))
    try:
        yield
    finally:
        vector.envs = envs


def final_observations_kept(vector: VectorEnv[Any, Any, Any]) -> contextlib.AbstractContextManager[None]:
    """Gymnasium does not copy `final_obs`, so a simulator that reuses its buffer would write over it."""
    inner = vector.unwrapped
    if isinstance(inner, SyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        return wrapped_inside(inner, lambda env: TransformObservation(env, copy.deepcopy, None))
    return contextlib.nullcontext()


def _mask_method(vector: VectorEnv[Any, Any, Any]) -> Callable[[], Any] | None:
    """What gives the masks of all copies: a method of the vector or a wrapper, or else one of each copy."""
    for layer in (*wrappers(vector), vector.unwrapped):
        if hasattr(layer, METHOD):
            return lambda: result_of(getattr(layer, METHOD))
    call = getattr(vector.unwrapped, "call", None)
    return (lambda: call(METHOD)) if call and all(call("has_wrapper_attr", METHOD)) else None


def _column(info: Any, key: str) -> Any:
    return info.get(key, {}) if isinstance(info, dict) else [each.get(key) for each in info]


class VectorLanes(BatchedEnv):
    can_idle = False

    def __init__(self, name: str, masking: Masking, vector: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(name, masking, vector.num_envs)
        self.vector = vector
        # Sync and Async write their mode into metadata that all copies of a class share, so ask them first.
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", declared))
        self._restarting = np.zeros(self.count, bool)
        self._asked_masks = _mask_method(vector)
        self._space = batch_space(vector.single_observation_space, self.count)  # EnvPool's is of one copy

    def _reset(self, seed: int, count: int) -> None:
        self._restarting[:] = False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")  # it keeps the seed that it was made with
            self._show(*self.vector.reset(seed=seed), range(self.count))

    def _show(self, observations: Any, info: Any, lanes: Any) -> None:
        """Take these lanes' observations and masks from a batch."""
        shown = list(iterate(self._space, copy.deepcopy(observations)))
        masks = masks_in_batch(info, self.count)
        if self._asked_masks and any(mask is None for mask in masks):
            masks = [asked if x is None else x for x, asked in zip(masks, self._asked_masks(), strict=True)]
        for lane in lanes:
            self.observations[lane] = shown[lane]
            self.masks[lane] = self.flags(lane, masks[lane], shown[lane], self._restarting[lane])

    def _step(self, actions: Sequence[Any], restart: bool) -> list[Step | None]:
        actions = [*actions, *[None] * (self.count - len(actions))]
        live = [action is not None and not self._restarting[lane] for lane, action in enumerate(actions)]
        observations, rewards, terminated, truncated, info = self.vector.step(self._batch(actions))
        ended = np.logical_or(terminated, truncated)
        masks_before = list(self.masks)
        self._restarting = ended & (self.mode is not AutoresetMode.SAME_STEP)
        self._show(observations, info, range(self.count))
        reached, masks = list(self.observations), list(self.masks)
        if self.mode is AutoresetMode.SAME_STEP and ended.any():
            final_masks = masks_in_batch(_column(info, "final_info"), self.count)
            for lane in np.flatnonzero(ended).tolist():
                reached[lane] = _column(info, "final_obs")[lane]
                final = None if terminated[lane] else self.masking.flags(final_masks[lane], reached[lane])
                masks[lane] = final if final is not None and final.any() else masks_before[lane]
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            self._restarting = np.zeros(self.count, bool)
            self._show(*self.vector.reset(options={"reset_mask": ended.copy()}), np.flatnonzero(ended))
        return [
            Step(reached[i], checked_reward(rewards[i]), bool(terminated[i]), bool(ended[i]), masks[i])
            if live[i]
            else None
            for i in range(self.count)
        ]

    def _batch(self, actions: Sequence[Any]) -> Any:
        space = self.vector.single_action_space
        batch: Any = create_empty_array(space, self.count)
        filled = [self._filler(lane) if action is None else action for lane, action in enumerate(actions)]
        return concatenate(space, filled, batch)

    def _filler(self, lane: int) -> Any:
        """A vector steps all of its lanes, so an idle one still needs an allowed action."""
        if not self.actions.count:
            return self.vector.single_action_space.sample()
        mask = self.masks[lane]
        return self.actions.values[0 if mask is None else int(mask.argmax())]
