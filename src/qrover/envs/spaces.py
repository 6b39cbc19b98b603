"""Gymnasium's spaces, translated."""

from typing import Any

import numpy as np
from gymnasium import spaces

from qrover.core.errors import InputError
from qrover.policies.spaces import Box, Composite, Discrete, Space

MOST_NESTING = 16


def translate(space: spaces.Space[Any], role: str, depth: int = 0) -> Space:
    """`role` is "observation" or "action". Whole-number actions are choices, even in a Box."""
    if depth > MOST_NESTING:
        raise InputError(f"The {role} space is nested more than {MOST_NESTING} deep. Flatten it.")
    match space:
        case spaces.Discrete():
            return Discrete((int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            return _choice(space, space.nvec, space.start)
        case spaces.MultiBinary():
            return _choice(space, np.full(space.shape, 2), np.zeros(space.shape, int))
        case spaces.Box() if role == "action" and space.dtype.kind in "iub" and space.is_bounded():
            return _choice(space, space.high.astype(int) - space.low + 1, space.low.astype(int))
        case spaces.Box():
            return Box(space.shape, _bound(space.low), _bound(space.high), str(space.dtype))
        case spaces.Tuple():
            return Composite(tuple(translate(part, role, depth + 1) for part in space.spaces))
        case spaces.Dict():
            keys = tuple(sorted(space.spaces))
            return Composite(tuple(translate(space[key], role, depth + 1) for key in keys), keys)
    if type(space).__module__.startswith("gym."):
        raise InputError(f"The {role} space is from the old gym package. Take it from gymnasium.spaces.")
    raise InputError(
        f"A {type(space).__name__} {role} space is not supported. Wrap the simulator so that it uses "
        "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )


def _choice(space: Any, options: Any, start: Any) -> Discrete:
    return Discrete(
        tuple(options.ravel().tolist()), tuple(start.ravel().tolist()), space.shape, str(space.dtype)
    )


def _bound(bound: Any) -> tuple[float, ...]:
    flat = bound.ravel().astype(float)
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())
