"""A network's forward pass, written once: JAX trains with it, and a saved policy acts with NumPy."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import numpy as np

from qrover.core.arrays import Array, Arrays
from qrover.core.serialization import JsonObject
from qrover.policies.encodings import Codes
from qrover.policies.spaces import Box, Space
from qrover.rl import Tensor

INPUT_LIMIT = 10.0  # standard deviations
NORM_EPSILON = 1e-5
SMALLEST_SIDE, SMALLEST_GRID = 7, 12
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
        """A bounded Box shaped (H, W, C), (C, H, W) or (frames, H, W, C), or (H, W) of bytes.

        A large grid of codes also counts, once they are flags.
        """
        if isinstance(space, Codes) and len(space.shape) == 3 and min(space.shape[:2]) >= SMALLEST_GRID:
            return cls((1, *space.shape), LAYERS[SMALLEST_SIDE])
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
    def from_json(cls, spec: JsonObject) -> Self:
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

    def frames(self, rows: Tensor) -> Tensor:
        """Rows of features as (rows, height, width, channels)."""
        stacked = rows.reshape(len(rows), *self.shape).transpose(0, 2, 3, 1, 4)
        return stacked.reshape(len(rows), *self.shape[1:3], self.shape[0] * self.shape[3])


def convolve(frames: Tensor, kernel: Tensor, stride: int, xp: ModuleType) -> Tensor:
    """Without padding, as one product of patches. In a loop on a CPU, XLA's own takes twice as long."""
    size, filters = len(kernel), kernel.shape[-1]
    height, width = (side - size + 1 for side in frames.shape[1:3])
    rows = xp.concatenate([frames[:, :, x : x + width : stride] for x in range(size)], axis=-1)
    patches = xp.concatenate([rows[:, y : y + height : stride] for y in range(size)], axis=-1)
    products = patches.reshape(-1, patches.shape[-1]).dot(kernel.reshape(-1, filters))
    return products.reshape(*patches.shape[:3], filters)


@dataclass(frozen=True)
class Network:
    """ReLU layers: convolutions if the input is an `image`, and then dense ones.

    `layer_norm` divides each hidden layer by its root mean square (RMSNorm; Zhang and Sennrich, 2019). A
    dueling head gives a state's value and each action's advantage (Wang et al., 2016). `side_outputs` are an
    auxiliary head, which serves training only.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool = False
    dueling: bool = False
    side_outputs: int = 0
    image: Image | None = None

    @classmethod
    def from_json(cls, spec: JsonObject) -> Self:
        image = spec["image"] and Image.from_json(spec["image"])
        return cls(**{**spec, "hidden": tuple(spec["hidden"]), "image": image})

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, kernel in enumerate(self.image.kernels if self.image else ()):
            shapes |= {f"kernel{layer}": kernel, f"offset{layer}": kernel[-1:]}
        first = self.image.features if self.image else self.inputs
        widths = (first, *self.hidden, self.outputs + self.dueling + self.side_outputs)
        for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
            shapes |= {f"weight{layer}": (fan_in, fan_out), f"bias{layer}": (fan_out,)}
        return shapes

    @functools.cached_property
    def _dense(self) -> list[tuple[str, str]]:
        return [(f"weight{layer}", f"bias{layer}") for layer in range(len(self.hidden) + 1)]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Array:
        """Random weights as one flat vector, which an optimiser can update in one pass."""
        parts = []
        for name, shape in self.shapes.items():
            if len(shape) > 1:  # the bias that follows shares its limit
                limit = 1 / math.sqrt(math.prod(shape[:-1]))
                limit *= output_gain if name == f"weight{len(self.hidden)}" else 1.0
            parts.append(rng.uniform(-limit, limit, math.prod(shape)))
        return np.concatenate(parts, dtype=np.float32)

    def flatten(self, weights: Mapping[str, Tensor], xp: ModuleType = np) -> Tensor:
        return xp.concatenate([weights[name].ravel() for name in self.shapes])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        weights, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            weights[name], start = flat[start:end].reshape(shape), end
        return weights

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor, xp: ModuleType = np) -> Tensor:
        """The outputs for rows of scaled features. `xp` is NumPy or `jax.numpy`."""
        return self.heads(weights, x, xp)[0]

    def heads(self, weights: Mapping[str, Tensor], x: Tensor, xp: ModuleType = np) -> tuple[Tensor, Tensor]:
        """The outputs and those of the auxiliary head."""
        return self.from_hidden(weights, self.last_hidden(weights, x, xp))

    def last_hidden(self, weights: Mapping[str, Tensor], x: Tensor, xp: ModuleType = np) -> Tensor:
        if self.image:
            x = self.image.frames(x)
            for layer, (_, _, stride) in enumerate(self.image.layers):
                x = xp.maximum(
                    convolve(x, weights[f"kernel{layer}"], stride, xp) + weights[f"offset{layer}"], 0.0
                )
            x = x.reshape(len(x), self.image.features)
        for weight, bias in self._dense[:-1]:
            x = x.dot(weights[weight]) + weights[bias]
            if self.layer_norm:
                x = x * (NORM_EPSILON + (x * x).sum(-1, keepdims=True) / x.shape[-1]) ** -0.5
            x = xp.maximum(x, 0.0)
        return x

    def shifted(self, weights: Arrays, amount: float) -> Arrays:
        """The weights with which every output is greater by this amount."""
        bias = weights[name := self._dense[-1][1]].copy()
        bias[self.outputs * self.dueling : self.outputs + self.dueling] += amount
        return weights | {name: bias}

    def from_hidden(self, weights: Mapping[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self._dense[-1]
        x = x.dot(weights[weight]) + weights[bias]
        outputs, side = x[..., : self.outputs], x[..., self.outputs + self.dueling :]
        if self.dueling:
            value = x[..., self.outputs : self.outputs + 1]
            outputs = outputs + (value - outputs.sum(-1, keepdims=True) / self.outputs)
        return outputs, side

    def __str__(self) -> str:
        first = "×".join(map(str, self.image.shape)) if self.image else self.inputs
        return "-".join(map(str, (first, *self.hidden, self.outputs)))


def standardise(features: Tensor, scaling: Tensor, xp: ModuleType = np) -> Tensor:
    """Features as the network takes them. `scaling` is None, or a row of means and a row of gains."""
    if scaling is None:
        return features.astype(np.float32, copy=False)
    scaled = xp.minimum(xp.maximum((features - scaling[0]) * scaling[1], -INPUT_LIMIT), INPUT_LIMIT)
    return scaled.astype(np.float32, copy=False)
