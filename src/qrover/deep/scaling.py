"""Running statistics that bring observations and rewards to the scale on which a network learns well."""

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.policy.images import Image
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
    def count(self) -> float:
        return float(self.state[0, 0])

    @property
    def mean(self) -> Floats:
        return self.state[1]

    @property
    def variance(self) -> Floats:
        return self.state[2] / np.maximum(self.state[0], 1)


class ObservationScaler(Moments):
    """Standardises measurements, and divides an image by its brightest value.

    One-hot features are left as they are: a rare one would become huge.
    """

    def __init__(self, space: Space, enabled: bool = True) -> None:
        self.measured = np.concatenate([np.full(leaf.width, isinstance(leaf, Box)) for leaf in space.leaves])
        self.fixed: Array | None = None
        if enabled and isinstance(space, Box) and Image.of(space):
            brightest = max(map(abs, space.low + space.high)) or 1.0
            self.fixed = np.array([[0.0], [1 / brightest]], np.float32).repeat(space.width, axis=1)
        self.running = enabled and self.fixed is None and bool(self.measured.any())
        super().__init__(space.width * self.running)

    def add(self, rows: Array) -> None:
        if self.running:
            super().add(rows)

    def scaling(self) -> Array | None:
        """What `standardise` takes."""
        if not self.running:
            return self.fixed
        spread = np.sqrt(self.variance)
        varies = self.measured & (spread > 1e-7 * np.abs(self.mean))
        return np.array([self.mean * self.measured, 1 / np.where(varies, spread, 1)], np.float32)
