"""Policies that score every action of a simulator and take the best allowed one."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.policies.base import Policy
from qrover.policies.spaces import Action, Box, Composite, Mask, Observation, Space, Values, hashable

MASK_KEYS = ("action_mask", "action_masks")
# These may also name other things, so they count only where they have a flag for each action.
POSSIBLE_KEYS = ("mask", "valid_avail_actions_mask", "avail_actions")


class ObservedMask(NamedTuple):
    """An action mask that is a part of the observation, as RLlib, Tianshou and PettingZoo have them.

    `keys` lead through the observation's dicts to the mask, whose own space is `part`.
    """

    keys: tuple[str, ...]
    part: Space
    actions: Space

    @classmethod
    def of(cls, observations: Space, actions: Space) -> Self | None:
        if not (actions.choices and isinstance(observations, Composite) and observations.keys):
            return None
        parts = dict(zip(observations.keys, observations.parts, strict=True))
        for key in (*MASK_KEYS, *POSSIBLE_KEYS):
            if key in parts and (key in MASK_KEYS or _fits(parts[key], actions)):
                return cls((key,), parts[key], actions)
        for key, part in parts.items():
            if inner := cls.of(part, actions):
                return inner._replace(keys=(key, *inner.keys))
        return None

    def flags(self, observation: Observation) -> Flags:
        """An observation that comes without its mask allows every action."""
        mask = observation
        for key in self.keys:
            if not (isinstance(mask, Mapping) and key in mask):
                return np.ones(self.actions.mask_width, bool)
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
    boxes = [leaf for leaf in part.leaves if isinstance(leaf, Box)]
    flags = (
        all(min(box.low) >= 0 and max(box.high) <= 1 for box in boxes) and max(part.choices, default=0) <= 2
    )
    size = sum(box.width for box in boxes) + len(part.choices)
    return flags and size in (actions.mask_width, sum(actions.choices))


class ScoringPolicy(Policy):
    observations: Space
    actions: Space

    @abstractmethod
    def scores(self, features: Array) -> Floats:
        """A row for each row of encoded observations, with a column for each action."""

    def _named(self, indices: Indices) -> Values:
        values = self.actions.values
        chosen = [values[index] for index in indices.tolist()]
        return chosen if isinstance(values[0], tuple | dict) else np.array(chosen)

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        best = hashable(self(state, mask))
        return {action: float(action == best) for action in map(hashable, self.actions.values)}

    @functools.cached_property
    def observed_mask(self) -> ObservedMask | None:
        return ObservedMask.of(self.observations.declared, self.actions)

    def _flags(self, mask: Mask, states: Values) -> Flags | None:
        """What both `mask` and the states' own masks allow."""
        flags = None if mask is None else self._given(mask, len(states))
        if self.observed_mask and len(states):
            own = np.array([self.observed_mask.flags(state) for state in states])
            flags = own if flags is None else flags & own
        if flags is not None and not self.actions.allows_any(flags):
            raise InputError("The mask allows no action.")
        return flags

    def _given(self, mask: Mask, rows: int) -> Flags:
        if not self.actions.choices:
            raise InputError("Continuous actions take no mask.")
        shape = rows, self.actions.mask_width
        plain = isinstance(mask, np.ndarray) and mask.shape == shape and mask.dtype == bool
        if plain and not self.actions.ambiguous_masks:
            return mask
        if len(mask) != rows or any(map(np.isscalar, mask)):
            raise InputError(f"Give a mask for each of the {rows} states, with {shape[1]} flags in it.")
        return np.array([self.actions.flags(row) for row in mask]).reshape(shape)
