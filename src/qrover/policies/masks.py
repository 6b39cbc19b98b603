"""Action masks that are a part of the observation, as RLlib, Tianshou and PettingZoo have them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Flags
from qrover.policies.spaces import Box, Composite, Space

MASK_KEYS = ("action_mask", "action_masks")
# These may also name other things, so they count only where they have a flag for each action.
POSSIBLE_KEYS = ("mask", "valid_avail_actions_mask", "avail_actions")


class ObservedMask(NamedTuple):
    """`keys` lead through the observation's dicts to the mask, whose own space is `part`."""

    keys: tuple[str, ...]
    part: Space
    actions: Space

    @classmethod
    def of(cls, observations: Space, actions: Space) -> Self | None:
        if not (actions.count and isinstance(observations, Composite) and observations.keys):
            return None
        parts = dict(zip(observations.keys, observations.parts, strict=True))
        for key in (*MASK_KEYS, *POSSIBLE_KEYS):
            if key in parts and (key in MASK_KEYS or _fits(parts[key], actions)):
                return cls((key,), parts[key], actions)
        for key, part in parts.items():
            if inner := cls.of(part, actions):
                return inner._replace(keys=(key, *inner.keys))
        return None

    def flags(self, observation: Any) -> Flags:
        """An observation that comes without its mask allows every action."""
        mask = observation
        for key in self.keys:
            if not (isinstance(mask, Mapping) and key in mask):
                return np.ones(self.actions.count, bool)
            mask = mask[key]
        return self.actions.flags(mask)

    def of_all(self, observations: Space) -> Flags:
        """A row of flags for each value of a finite space, in the order of its `indices`."""
        before = 0  # the choices that come before the mask's
        space: Any = observations
        for key in self.keys:
            place = space.keys.index(key)
            before, space = before + sum(len(x.sizes) for x in space.parts[:place]), space.parts[place]
        rows = np.array([self.actions.flags(mask) for mask in self.part.values])
        after = math.prod(observations.sizes[before + len(self.part.sizes) :])
        return rows[np.arange(observations.count) // after % len(rows)]


def _fits(part: Space, actions: Space) -> bool:
    flags = all(
        min(leaf.low) >= 0 and max(leaf.high) <= 1 if isinstance(leaf, Box) else max(leaf.options) <= 2
        for leaf in part.leaves
    )
    size = sum(math.prod(leaf.shape) for leaf in part.leaves)
    return flags and size in (actions.count, sum(actions.sizes))
