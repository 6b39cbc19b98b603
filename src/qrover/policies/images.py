"""Image observations, and the convolutions that suit them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.policies.spaces import Box, Space

SMALLEST_SIDE = 7
# Filters, kernel size and stride, by the shortest side that they need. The first are those of DQN on Atari.
LAYERS = {
    64: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    20: ((16, 4, 2), (32, 4, 2)),
    SMALLEST_SIDE: ((16, 3, 1),),
}


@dataclass(frozen=True)
class Image:
    shape: tuple[int, ...]  # frames or leading channels, height, width, trailing channels
    layers: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, space: Space) -> Self | None:
        """A bounded Box shaped (H, W, C), (C, H, W) or (frames, H, W, C), or (H, W) of bytes."""
        if not isinstance(space, Box) or not all(map(math.isfinite, space.low + space.high)):
            return None
        shape = space.shape
        if len(shape) == 2 and space.dtype is np.uint8:
            shape = (*shape, 1)
        if len(shape) == 3:
            shape = (
                (*shape, 1)
                if shape[1] == shape[2] != shape[0] or shape[0] < min(shape[1:]) // 2
                else (1, *shape)
            )
        if len(shape) != 4 or (side := min(shape[1:3])) < SMALLEST_SIDE:
            return None
        return cls(shape, next(layers for least, layers in LAYERS.items() if side >= least))

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
        return cls(tuple(spec["shape"]), tuple(map(tuple, spec["layers"])))

    @property
    def kernels(self) -> list[tuple[int, ...]]:
        channels = [self.shape[0] * self.shape[3], *(filters for filters, _, _ in self.layers)]
        return [(size, size, channels[i], filters) for i, (filters, size, _) in enumerate(self.layers)]

    @property
    def features(self) -> int:
        """How many numbers the last convolution gives."""
        sides = self.shape[1:3]
        for _, size, stride in self.layers:
            sides = tuple((side - size) // stride + 1 for side in sides)
        return math.prod(sides) * self.layers[-1][0]

    def frames(self, rows: Any) -> Any:
        """Rows of features as (rows, height, width, channels)."""
        stacked = rows.reshape(len(rows), *self.shape).transpose(0, 2, 3, 1, 4)
        return stacked.reshape(len(rows), *self.shape[1:3], self.shape[0] * self.shape[3])


def convolve(frames: Any, kernel: Any, stride: int, xp: Any) -> Any:
    """Without padding, as one product of patches. In a loop on a CPU, XLA's own takes twice as long."""
    size, filters = len(kernel), kernel.shape[-1]
    height, width = (side - size + 1 for side in frames.shape[1:3])
    rows = xp.concatenate([frames[:, :, x : x + width : stride] for x in range(size)], axis=-1)
    patches = xp.concatenate([rows[:, y : y + height : stride] for y in range(size)], axis=-1)
    products = patches.reshape(-1, patches.shape[-1]).dot(kernel.reshape(-1, filters))
    return products.reshape(*patches.shape[:3], filters)
