"""Policies that score every action of a simulator and take the best allowed one."""

import functools
from abc import abstractmethod
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.policies.base import Policy
from qrover.policies.masks import ObservedMask
from qrover.policies.spaces import Space, Values, hashable


def greedy(scores: Floats, mask: Flags | None) -> Indices:
    return (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(-1)


class ScoringPolicy(Policy):
    observations: Space
    actions: Space

    @abstractmethod
    def scores(self, features: Array) -> Floats:
        """A row for each row of encoded observations, with a column for each action."""

    def q_values(self, state: Any) -> Array:
        return self.scores(self.observations.encode([state]))[0]

    def batch(self, states: Values, mask: Any = None) -> Values:
        return self._named(greedy(self.scores(self.observations.encode(states)), self._flags(mask, states)))

    def _named(self, indices: Indices) -> Values:
        values = self.actions.values
        chosen = [values[index] for index in indices.tolist()]
        return chosen if isinstance(values[0], tuple | dict) else np.array(chosen)

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        best = hashable(self(state, mask))
        return {action: float(action == best) for action in map(hashable, self.actions.values)}

    @functools.cached_property
    def observed_mask(self) -> ObservedMask | None:
        return ObservedMask.of(self.observations, self.actions)

    def _flags(self, mask: Any, states: Values) -> Flags | None:
        """What both `mask` and the states' own masks allow."""
        flags = None if mask is None else self._given(mask, len(states))
        if self.observed_mask and len(states):
            own = np.array([self.observed_mask.flags(state) for state in states])
            flags = own if flags is None else flags & own
        if flags is not None and not flags.any(-1).all():
            raise InputError("The mask allows no action.")
        return flags

    def _given(self, mask: Any, rows: int) -> Flags:
        shape = rows, self.actions.count
        plain = isinstance(mask, np.ndarray) and mask.shape == shape and mask.dtype == bool
        if plain and not self.actions.ambiguous_masks:
            return mask
        if len(mask) != rows or any(map(np.isscalar, mask)):
            raise InputError(f"Give a mask for each of the {rows} states, with {shape[1]} flags in it.")
        return np.array([self.actions.flags(row) for row in mask]).reshape(shape)
