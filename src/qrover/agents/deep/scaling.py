"""Running statistics that bring observations and rewards to the scale on which a network learns well."""

from types import ModuleType

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.policies.network import Image
from qrover.policies.spaces import NO_BOUND, Box, Space
from qrover.rl import Tensor

REWARDS_PER_OUTPUT = 4.0  # an output of 1 stands for so many typical rewards, which keeps outputs near 1
CORRECTION_ROWS = 2_048
CORRECTION_RIDGE = 1e-6


def merged_moments(moments: Tensor, rows: Tensor, xp: ModuleType = np) -> Tensor:
    """Each column's count, mean and sum of squared deviations, once `rows` are added (Chan et al., 1979)."""
    count, mean, squares = moments
    new_mean = rows.mean(0, dtype=moments.dtype)
    shift, total = new_mean - mean, count + len(rows)
    new_squares = xp.square(rows - new_mean).sum(0) + shift**2 * count * len(rows) / total
    return xp.stack([total, mean + shift * len(rows) / total, squares + new_squares])


def reward_scale(moments: Tensor, xp: ModuleType = np, offset: Tensor = 0.0) -> Tensor:
    """The return that a Q-network's output of 1 stands for, from the moments of the rewards."""
    count, mean, squares = moments[:, 0]
    size = xp.sqrt(squares / xp.maximum(count, 1) + (mean - offset) ** 2)
    return xp.where(size > 0, REWARDS_PER_OUTPUT * size, 1.0)


def moments_of_scale(scale: float, count: int) -> Floats:
    """Those of `count` rewards that have this `reward_scale`."""
    return np.array([[count], [0.0], [count * (scale / REWARDS_PER_OUTPUT) ** 2]])


def offset_correction(offset: float, hidden: Array, next_hidden: Array, discount: Floats) -> list[float]:
    """What `offset` in each reward adds to a value, as `correction_of` takes it.

    It is found by least-squares TD (Bradtke and Barto, 1996), from the last hidden layer before and
    after some transitions.
    """
    centre = hidden.mean(0, dtype=float)
    hidden, next_hidden = (np.column_stack([x - centre, np.ones(len(x))]) for x in (hidden, next_hidden))
    ridge = CORRECTION_RIDGE * np.diag([*np.ones(len(centre)), 0])
    system = hidden.T @ (hidden - discount[:, None] * next_hidden) / len(hidden) + ridge
    *slopes, constant = offset * np.linalg.lstsq(system, hidden.mean(0))[0]
    return [*map(float, slopes), float(constant - centre @ slopes)]


class Moments:
    """The running mean and variance of each column."""

    def __init__(self, width: int) -> None:
        self.state: Floats = np.zeros((3, width))

    def add(self, rows: Array) -> None:
        if len(rows):
            self.state = merged_moments(self.state, rows)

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

    One-hot features are left as they are: a rare one would become huge. The learners work in float32, so
    float64 measurements are first taken from an `origin`, the first that was seen.
    """

    def __init__(self, space: Space, enabled: bool = True) -> None:
        self.measured = space.measured
        self.fixed: Array | None = None
        if enabled and isinstance(space, Box) and Image.of(space):
            dark = float(np.clip(0, min(space.low), max(space.high)))
            brightest = max(abs(bound - dark) for bound in space.low + space.high) or 1.0
            if brightest < NO_BOUND:
                self.fixed = np.array([[dark], [1 / brightest]], np.float32).repeat(space.width, axis=1)
        self.running = enabled and self.fixed is None and bool(self.measured.any())
        self.origin: Floats | None = None
        self._wide = space.dtype is np.float64
        super().__init__(space.width * self.running)

    def centred(self, rows: Array) -> Array:
        """Encoded observations as the learner keeps them."""
        if rows.dtype != np.float64:
            return rows
        if self.origin is None:
            self.origin = rows[0] * (self.measured & self.running)
        return (rows - self.origin).astype(np.float32)

    def for_policy(self, scaling: Array | None) -> Array | None:
        """The same scaling for observations as they come."""
        if scaling is None or self.origin is None:
            return scaling
        return np.stack([scaling[0] + self.origin, scaling[1]])

    def adopt(self, scaling: Array | None, count: int) -> None:
        """Go on from a policy's scaling, as if it came from `count` observations."""
        if self.running and scaling is not None:
            mean, gain = scaling.astype(float)
            self.origin = mean if self._wide else None
            self.state = np.stack([np.full(len(mean), count), mean * (not self._wide), count / gain**2])

    def add(self, rows: Array) -> None:
        if self.running:
            super().add(rows)

    def scaling(self) -> Array | None:
        """What `standardise` takes."""
        return self.of(self.state)

    def of(self, moments: Tensor, xp: ModuleType = np) -> Tensor:
        if not self.running:
            return self.fixed
        count, mean, squares = moments
        spread = xp.sqrt(squares / xp.maximum(count, 1))
        varies = self.measured & (spread > 1e-7 * xp.abs(mean))
        return xp.stack([mean * self.measured, 1 / xp.where(varies, spread, 1)], dtype=np.float32)
