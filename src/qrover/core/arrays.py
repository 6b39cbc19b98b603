"""Names for the array types, and the few array operations that several layers need."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Arrays = dict[str, Array]


def nest(prefix: str, arrays: Arrays) -> Arrays:
    """Put arrays under a prefix, so that several sets can share one file."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays that `nest` put under a prefix."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def sort_in_place(key: Indices) -> Indices:
    """Sort int64 keys of 0 or more, and return the stable permutation that sorts them."""
    bits = len(key).bit_length()
    if int(key.max()).bit_length() + bits > 62:
        order = key.argsort(kind="stable")
        key[:] = key[order]
        return order
    # Sorting keys that carry their index in their low bits is several times quicker than argsort.
    key <<= bits
    key |= np.arange(len(key), dtype=np.min_scalar_type(len(key)))
    key.sort()
    order = key & ((1 << bits) - 1)
    key >>= bits
    return order


def concatenated_ranges(begin: Indices, sizes: Indices) -> Indices:
    """The ranges of these sizes from each `begin`, end to end."""
    return np.arange(sizes.sum()) + (begin - sizes.cumsum() + sizes).repeat(sizes)


def rows_of_states(state_start: Indices, states: Indices) -> tuple[Indices, Indices, Indices]:
    """The rows of some states, end to end; where each state's begin; and each row's state among them."""
    sizes = state_start[states + 1] - state_start[states]
    rows = concatenated_ranges(state_start[states], sizes)
    return rows, np.append(0, sizes.cumsum()), np.arange(len(states)).repeat(sizes)
