"""A network's forward pass, written once: JAX trains with it, and a saved policy acts with NumPy."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array
from qrover.policies.images import Image, convolve

INPUT_LIMIT = 10.0  # standard deviations
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Network:
    """ReLU layers: convolutions if the input is an `image`, and then dense ones.

    A dueling head gives a state's value and each action's advantage. `side_outputs` serve training only.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool = False
    dueling: bool = False
    side_outputs: int = 0
    image: Image | None = None

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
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

    def flatten(self, weights: Mapping[str, Any], xp: Any = np) -> Any:
        return xp.concatenate([weights[name].ravel() for name in self.shapes])

    def unflatten(self, flat: Any) -> dict[str, Any]:
        weights, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            weights[name], start = flat[start:end].reshape(shape), end
        return weights

    def __call__(self, weights: Mapping[str, Any], x: Any, xp: Any = np) -> Any:
        """The outputs for rows of scaled features. `xp` is NumPy or `jax.numpy`."""
        return self.heads(weights, x, xp)[0]

    def heads(self, weights: Mapping[str, Any], x: Any, xp: Any = np) -> tuple[Any, Any]:
        """The outputs and the side outputs."""
        return self.from_hidden(weights, self.last_hidden(weights, x, xp))

    def last_hidden(self, weights: Mapping[str, Any], x: Any, xp: Any = np) -> Any:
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

    def from_hidden(self, weights: Mapping[str, Any], x: Any) -> tuple[Any, Any]:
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


def standardise(features: Any, scaling: Any, xp: Any = np) -> Any:
    """Features as the network takes them. `scaling` is None, or a row of means and a row of gains."""
    if scaling is None:
        return features.astype(np.float32, copy=False)
    scaled = xp.minimum(xp.maximum((features - scaling[0]) * scaling[1], -INPUT_LIMIT), INPUT_LIMIT)
    return scaled.astype(np.float32, copy=False)
