"""The places where a simulator may put its action mask."""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Flags
from qrover.envs.inspection import Env, Info, translate
from qrover.policies.scoring import MASK_KEYS, ObservedMask
from qrover.policies.spaces import Action, Mask, Observation, Space

MASK_METHOD = "action_masks"


class Masking:
    """Joins the mask that a simulator gives beside an observation with the one inside it."""

    def __init__(self, observations: Space, actions: Space) -> None:
        self.actions, self.observed = actions, ObservedMask.of(observations, actions)
        self.any_given = False

    def flags(self, given: Mask, observation: Observation) -> Flags | None:
        own = self.observed.flags(observation) if self.observed else None
        if given is None or not self.actions.choices:
            return own
        self.any_given = True
        return self.actions.flags(given) if own is None else self.actions.flags(given) & own

    def allows(self, flags: Flags, action: Action) -> bool:
        """The flags are for each action or, where those are not listed, for each option of each choice."""
        space = self.actions
        if space.listed:
            return bool(flags[space.indices([action])[0]])
        parts = zip(space.leaves, space.by_leaf([action]), strict=True)
        digits = np.hstack([leaf.digits(x)[0] for leaf, x in parts if leaf.choices])
        return bool(flags[np.cumsum((0, *space.choices[:-1])) + digits].all())

    def policy_needs_masks(self, first: Flags | None) -> bool:
        """Whether a policy has to be given masks, if this was the mask of a first observation."""
        return first is not None and (self.any_given or not self.observed)


def masking_of(env: Env) -> Masking:
    return Masking(translate(env.observation_space, "observation"), translate(env.action_space, "action"))


def mask_in(info: Info) -> Mask:
    return info.get(MASK_KEYS[0], info.get(MASK_KEYS[1]))


def result_of(method: object) -> Mask:
    """`action_masks` may also be a property."""
    return method() if callable(method) else method


def mask_reader(env: Env) -> Callable[[Info], Mask]:
    """A function from `info` to the mask that the simulator gives there or by its method, or to None."""
    if not env.has_wrapper_attr(MASK_METHOD):
        return mask_in
    return lambda info: result_of(env.get_wrapper_attr(MASK_METHOD)) if (x := mask_in(info)) is None else x


def masks_in_batch(info: Info | list[Info], count: int) -> list[Mask]:
    """Each copy's mask, or None, from the `info` of a vector: a dict of arrays, or a list of dicts."""
    if not isinstance(info, dict):
        return [mask_in(each or {}) for each in info]
    key = next((key for key in MASK_KEYS if key in info), None)
    return [key and _entry(info, key, place) for place in range(count)]


def info_of(info: Info | list[Info], place: int, count: int) -> Info:
    """One copy's part of the `info` of a vector of `count`, where that is a single value."""
    if not isinstance(info, dict):
        return info[place] or {}
    columns = (key for key, column in info.items() if getattr(column, "shape", None) == (count,))
    return {key: _entry(info, key, place) for key in columns if not _flags_another(key, info)}


def _entry(batch: Info, key: str, place: int) -> Mask:
    if f"_{key}" in batch and not batch[f"_{key}"][place]:
        return None
    if isinstance(column := batch[key], dict):
        return {part: _entry(column, part, place) for part in column if not _flags_another(part, column)}
    return column[place]


def _flags_another(key: str, batch: Info) -> bool:
    return any(key == f"_{other}" for other in batch)
