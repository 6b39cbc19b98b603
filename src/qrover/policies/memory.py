"""The recurrent state of a policy, for simulators that hide a part of their own.

The state follows a linear recurrence, h ← A h + B x, where x is the observation with the action before it.
A and B are fixed: h holds the latest x's, and exponential moving averages of x over several time scales
(memory traces; Eberhard, Muehlebach and Vernade, 2025). The network learns what to read from h. No gradient
passes through time, so every method can use it, with replay too, at the speed of a feed-forward network.
"""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from qrover.core.arrays import Array
from qrover.policies.spaces import Box, Composite, Space

# The earlier steps that are kept whole, and the traces' time scales in steps. Wide observations get less.
SIZES = ((7, (8, 32, 128)), (3, (8, 64)), (1, (32,)))
MOST_FEATURES = 2_500


@dataclass(frozen=True)
class Memory:
    """Between steps, an episode carries one row: h, the last action, and a 1. A row of zeros starts one."""

    observations: Space
    actions: Space
    lags: int
    time_scales: tuple[int, ...]

    @classmethod
    def of(cls, observations: Space, actions: Space) -> Self:
        candidates = [cls(observations, actions, *size) for size in SIZES]
        return next((each for each in candidates if each.inputs.width <= MOST_FEATURES), candidates[-1])

    @functools.cached_property
    def inputs(self) -> Space:
        """The space of what the network is given."""
        trace = Box((self._step_width,), (-math.inf,), (math.inf,))
        steps = (self.observations, self.actions) * (1 + self.lags)
        return Composite((*steps, *[trace] * len(self.time_scales)))

    def initial(self, episodes: int) -> Array:
        return np.zeros((episodes, self.inputs.width + self.actions.width + 1), self.inputs.dtype)

    def observe(self, carried: Array, observed: Array) -> Array:
        """The new h. At the start of an episode, each part of it is the first x."""
        width, step = self.inputs.width, self._step_width
        x = np.concatenate([observed, carried[:, width:-1]], axis=1)
        repeated = np.concatenate([x] * len(self.time_scales), axis=1)
        traces = self._decay * carried[:, (1 + self.lags) * step : width] + (1 - self._decay) * repeated
        later = np.concatenate([x, carried[:, : self.lags * step], traces], axis=1)
        first = np.concatenate([*[x] * (1 + self.lags), repeated], axis=1)
        return np.where(carried[:, -1:] > 0, later, first)

    def carry(self, state: Array, action: Array) -> Array:
        """What an episode takes to its next step, from h and the encoded action."""
        return np.concatenate([state, action.astype(state.dtype), 0 * state[:, :1] + 1], axis=1)

    def read(self, state: Array) -> Array:
        """The network's input. Earlier measurements are given as changes, which show a speed at any scale."""
        x, steps = state[:, : self._step_width], state[:, : self.lags * self._step_width]
        return state - self._measured * np.concatenate([0 * x, steps, *[x] * len(self.time_scales)], axis=1)

    @functools.cached_property
    def _step_width(self) -> int:
        return self.observations.width + self.actions.width

    @functools.cached_property
    def _decay(self) -> Array:
        return np.repeat(1 - 1 / np.array(self.time_scales, np.float32), self._step_width)

    @functools.cached_property
    def _measured(self) -> Array:
        step = np.append(self.observations.measured, np.zeros(self.actions.width))
        return np.tile(step, 1 + self.lags + len(self.time_scales)).astype(np.float32)
