"""Running statistics that bring observations and rewards to the scale on which a network learns well."""

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.policy.spaces import Box, Space


class Moments:
    """The running mean and variance of each column."""

    def __init__(self, width: int) -> None:
        self.state = np.zeros((3, width))  # count, mean, sum of squared deviations

    def add(self, rows: Array) -> None:
        if not len(rows):
            return
        count, mean, squares = self.state
        new_mean = rows.mean(0, dtype=float)
        shift, total = new_mean - mean, count + len(rows)
        new_squares = np.square(rows - new_mean).sum(0) + shift**2 * count * len(rows) / total
        self.state = np.array([total, mean + shift * len(rows) / total, squares + new_squares])

    @property
    def mean(self) -> Floats:
        return self.state[1]

    @property
    def variance(self) -> Floats:
        return self.state[2] / np.maximum(self.state[0], 1)


class ObservationScaler(Moments):
    """Standardises measurements. One-hot features are left as they are: a rare one would become huge."""

    def __init__(self, space: Space) -> None:
        super().__init__(space.width)
        self.measured = np.concatenate([np.full(leaf.width, isinstance(leaf, Box)) for leaf in space.leaves])

    def scaling(self) -> Array:
        """The rows that `standardise` takes."""
        spread = np.sqrt(self.variance)
        varies = self.measured & (spread > 1e-7 * np.abs(self.mean))
        return np.array([self.mean * self.measured, 1 / np.where(varies, spread, 1)], np.float32)
