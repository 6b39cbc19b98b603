"""A second proof at discount 1, for models in which a near-optimal policy can take ages to end.

On a large frozen lake, one that only keeps clear of the holes loses next to nothing in 10^20 steps, so a
bound that grows with the steps says nothing. The optimum is held between two better-behaved models instead.
"""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import Loops, stays, take_rows
from qrover.planning.merging import Merged
from qrover.planning.steps import Plan
from qrover.planning.sweeps import EPSILON, is_terminal

# As shares of the tolerance: the cost of a step, and how near values must be for their states to be merged.
HASTE = 1e-5
WIDTHS = 1e-4, 1e-3, 1e-5, 1e-2, 1e-6


def bracket(model: Dynamics, tolerance: float, solve: Callable[[Dynamics], Plan]) -> Plan | None:
    """The values of a policy that is in a slight hurry, and a bound on how far the optimum is above them."""
    try:
        rows = solve(model._replace(reward=model.reward - HASTE * tolerance)).rows
        lower = solve(take_rows(model, rows[rows >= 0]))
    except NotConverged:
        return None
    bound = math.inf
    for width in WIDTHS if lower.error_bound <= tolerance else ():
        with contextlib.suppress(NotConverged):
            relaxed = _with_free_moves(model, np.round(lower.values / (width * tolerance)))
            upper = solve(relaxed.dynamics)
            above = float((upper.values[relaxed.state] - lower.values).max()) + upper.error_bound
            bound = min(bound, max(above * (1 + 2 * EPSILON), lower.error_bound))
        if bound <= tolerance / 2:
            break
    return lower._replace(rows=rows, error_bound=bound)


def _with_free_moves(model: Dynamics, level: Floats) -> Merged:
    """The model in which the states of a level are one, which can only raise their values."""
    group, live = np.arange(len(level)), np.flatnonzero(~is_terminal(model))
    _, first, inverse = np.unique(level[live], return_index=True, return_inverse=True)
    group[live] = live[first[inverse]]
    useless = np.flatnonzero((model.ending == 0) & (model.reward <= 0))
    return Merged(model, Loops(group, useless[stays(take_rows(model, useless), group)]), stop=None)
