"""A network's forward pass, written once: JAX trains with it, and a saved policy acts with NumPy."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array

INPUT_LIMIT = 10.0  # standard deviations
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Network:
    """Dense ReLU layers. A dueling head gives a state's value and each action's advantage.

    `side_outputs` serve training only.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool = False
    dueling: bool = False
    side_outputs: int = 0

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in spec.items()}
        return cls(**fields)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        widths = (self.inputs, *self.hidden, self.outputs + self.dueling + self.side_outputs)
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
            shapes |= {f"weight{layer}": (fan_in, fan_out), f"bias{layer}": (fan_out,)}
        return shapes

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Array:
        """Random weights as one flat vector, which an optimiser can update in one pass."""
        parts = []
        for name, shape in self.shapes().items():
            if name.startswith("weight"):
                limit = 1 / math.sqrt(math.prod(shape[:-1]))
            gain = output_gain if name.endswith(str(len(self.hidden))) else 1.0
            parts.append(gain * rng.uniform(-limit, limit, math.prod(shape)))
        return np.concatenate(parts, dtype=np.float32)

    def flatten(self, weights: Mapping[str, Any], xp: Any = np) -> Any:
        return xp.concatenate([weights[name].ravel() for name in self.shapes()])

    def unflatten(self, flat: Any) -> dict[str, Any]:
        weights, start = {}, 0
        for name, shape in self.shapes().items():
            end = start + math.prod(shape)
            weights[name], start = flat[start:end].reshape(shape), end
        return weights

    def __call__(self, weights: Mapping[str, Any], x: Any, xp: Any = np) -> Any:
        """The outputs for rows of scaled features. `xp` is NumPy or `jax.numpy`."""
        return self.heads(weights, x, xp)[0]

    def heads(self, weights: Mapping[str, Any], x: Any, xp: Any = np) -> tuple[Any, Any]:
        """The outputs and the side outputs."""
        for layer in range(len(self.hidden)):
            x = x @ weights[f"weight{layer}"] + weights[f"bias{layer}"]
            if self.layer_norm:
                x = x * (NORM_EPSILON + (x * x).sum(-1, keepdims=True) / x.shape[-1]) ** -0.5
            x = xp.maximum(x, 0.0)
        x = x @ weights[f"weight{len(self.hidden)}"] + weights[f"bias{len(self.hidden)}"]
        outputs, side = x[..., : self.outputs], x[..., self.outputs + self.dueling :]
        if self.dueling:
            value = x[..., self.outputs : self.outputs + 1]
            outputs = outputs + (value - outputs.sum(-1, keepdims=True) / self.outputs)
        return outputs, side


def standardise(features: Any, scaling: Any, xp: Any = np) -> Any:
    """Features as the network takes them. `scaling` is None, or a row of means and a row of gains."""
    if scaling is None:
        return features
    return xp.minimum(xp.maximum((features - scaling[0]) * scaling[1], -INPUT_LIMIT), INPUT_LIMIT)
