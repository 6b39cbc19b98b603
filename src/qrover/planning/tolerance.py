"""The default tolerance, which follows the unit of the rewards so that a change of unit changes no policy."""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.steps import Job, Plan
from qrover.planning.sweeps import EPSILON, best_of, first_within, for_rows

TOLERANCE = 1e-6  # of 1 or of a typical amount, whichever is less
# Rounding can put that out of reach for values in the millions. By default nine digits are then enough.
RELATIVE_TOLERANCE = 1e-9
COARSE = 1e-4  # an error above this share of a state's value may hide its best action
FINEST = 1e-26  # of the largest value: the most that two 64-bit numbers together can tell
SAMPLE = 1_000


def default_tolerance(dynamics: Dynamics) -> float:
    """Differences between rewards count too, since a constant added to all of them must change nothing."""
    amounts = np.concatenate([_sample(dynamics.reward), _sample(dynamics.terminal_value)])
    levels = np.unique(amounts)
    if not len(levels):
        return TOLERANCE
    typical, distances = float(np.median(np.abs(amounts))), np.abs(levels - levels[len(levels) // 2])
    distances = distances[distances > 64 * EPSILON * np.abs(levels)]
    spread = float(np.median(distances)) if len(distances) else 1.0
    return max(TOLERANCE * min(1.0, typical, spread), np.finfo(float).tiny)


def accepted(job: Job, largest: float) -> float:
    """The bound that will do where rounding is in the way. Only the default tolerance is ever relaxed."""
    relaxed = max(TOLERANCE * min(1.0, largest), RELATIVE_TOLERANCE * largest)
    return max(job.tolerance, relaxed) if job.default else job.tolerance


def largest_value(values: Floats) -> float:
    """Of the finite ones."""
    return float(np.abs(values).max(initial=0.0, where=np.isfinite(values)))


def too_coarse(dynamics: Dynamics, job: Job, plan: Plan, error: float) -> bool:
    """Whether an error of this size could swamp all values, the start's value, or some state's choice."""
    sizes, reach = np.abs(plan.values), error / COARSE
    if not FINEST * sizes.max() < error < np.inf or not sizes.any():
        return False
    if error > TOLERANCE * sizes.max() or (job.start is not None and 0 < sizes[job.start].max() < reach):
        return True
    if not (small := sizes < reach).any():
        return False
    loss = for_rows(dynamics, best_of(dynamics, plan.q)) - plan.q
    return bool(((loss > 0) & (loss < reach) & for_rows(dynamics, small)).any())


def keep_small_apart(dynamics: Dynamics, q: Floats, best: Floats, rows: Indices, margin: float) -> Indices:
    """Choose again where `rows` tied within a margin that is too wide for the state's own value."""
    states = np.flatnonzero(np.abs(best) < margin / RELATIVE_TOLERANCE)
    states = states[rows[states] >= 0]
    own = RELATIVE_TOLERANCE * (np.abs(best[states]) + np.abs(dynamics.reward[rows[states]]))
    if not (wrong := q[rows[states]] < best[states] - own).any():
        return rows
    margins, rows = np.zeros(len(rows)), rows.copy()
    margins[states] = own
    rows[states[wrong]] = first_within(dynamics, q, best - margins)[states[wrong]]
    return rows


def _sample(amounts: Floats) -> Floats:
    """Some of those that are not 0, evenly spaced. An odd stride keeps clear of most periods."""
    some = amounts[:: len(amounts) // SAMPLE | 1]
    if 10 * np.count_nonzero(some) >= len(some):
        return some[some != 0]
    some = amounts[amounts != 0]
    return some[:: len(some) // SAMPLE | 1]
