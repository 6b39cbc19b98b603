"""Where episodes begin."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.assemble import SUM_SLACK


def start_distribution(start: Any, states: Labels) -> Floats | None:
    """The chance of starting in each state, from a state, a mapping to chances, or a chance for each."""
    if start is None:
        return None
    chances: Floats = np.zeros(len(states))
    if isinstance(start, Mapping):
        np.add.at(chances, states.indices(list(start), "start state"), numbers(list(start.values()), "start"))
    elif isinstance(start, list) or (hasattr(start, "__array__") and np.ndim(start)):
        chances = numbers(start, "start")
        if chances.shape != (len(states),):
            raise InputError(
                f"start must be a state, a mapping from states to probabilities, or a probability for "
                f"each of the {len(states):,} states, not {short_repr(start)}."
            )
    else:
        chances[states.index(start, "start state")] = 1.0
    if not ((chances >= 0).all() and abs(chances.sum() - 1) <= SUM_SLACK):
        raise InputError(
            f"the start probabilities must be 0 or more and add up to 1, not {chances.sum():.10g}."
        )
    return chances / chances.sum()


def numbers(values: Any, name: str) -> Floats:
    """An array of real numbers."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biufO":
            return array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a rectangular array of real numbers, not {short_repr(values)}.")
