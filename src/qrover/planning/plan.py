"""What the solvers of all criteria take and give, and the tolerance that they work to."""

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import MACHINE_EPSILON, greedy_rows, greedy_values
from qrover.planning.settings import Method
from qrover.planning.sweeper import Sweeper

TOLERANCE = 1e-6  # of 1 or of a typical reward, whichever is less
# Rounding can put that out of reach for values in the millions. By default nine digits are then enough.
RELATIVE_TOLERANCE = 1e-9
COARSE_ERROR = 1e-4  # an error above this share of a state's value may hide its best action
FINEST_ERROR = 1e-26  # of the largest value: the most that two 64-bit numbers together can tell
SAMPLE_SIZE = 1_000  # rewards, from which the default tolerance is found


class Unbounded(NotConverged):
    """At discount 1, the start has no finite value, or a state has none and the model has no start."""


class SolverOptions(NamedTuple):
    discount: float
    tolerance: float
    method: Method = "auto"
    evaluation_sweeps: int = 0
    initial_values: Floats | None = None
    initial_rows: Indices | None = None  # the policy that policy iteration starts from
    sweeper: type[Sweeper] = Sweeper
    state_name: Callable[[int], str] = str  # for errors
    direct: bool = False  # factorise each linear system, since a small residual may hide a large error
    start: Flags | None = None  # the states that an episode may begin in
    relaxable: bool = False  # the tolerance is the default one, which gives way to rounding
    refine_small_values: bool = False  # go past the tolerance where it is too wide to tell actions apart

    def for_subproblem(self, tolerance: float) -> "SolverOptions":
        """The options for solving a derived model at discount 1."""
        return SolverOptions(1.0, tolerance, sweeper=self.sweeper, state_name=self.state_name)

    def accepted_error(self, largest_value: float) -> float:
        """The error bound that will do where rounding is in the way."""
        relaxed = max(TOLERANCE * min(1.0, largest_value), RELATIVE_TOLERANCE * largest_value)
        return max(self.tolerance, relaxed) if self.relaxable else self.tolerance


class Plan(NamedTuple):
    """Values and a policy, with rewards to be maximised.

    The optimal values, and the values that `rows` earn, are both within `error_bound` of `values`.
    """

    values: Floats
    rows: Indices  # the chosen row of each state, or -1 in a terminal one
    q: Floats  # for each row
    error_bound: float
    bias: Floats | None = None  # for the average: each state's lasting advantage over the others
    stage_values: Floats | None = None  # for a horizon: the values at each step, from the first
    stage_choices: Indices | None = None  # likewise, which of its own rows each state takes
    greedy: Indices | None = None  # the rows that a textbook sweep chose, if the bound does not cover them

    def rows_by_step(self, dynamics: Dynamics) -> Indices:
        """The chosen rows at each step of a horizon, and otherwise those of the one policy."""
        if self.stage_choices is None:
            return self.rows[None]
        return np.where(self.rows >= 0, dynamics.state_start[:-1] + self.stage_choices, -1)


class Iterate(NamedTuple):
    """What a solver yields after each sweep. `plan` costs time, and holds only until the solver goes on."""

    error_bound: float
    change: float
    changed_actions: int
    plan: Callable[[], Plan]

    @classmethod
    def of_sweep(cls, sweeper: Sweeper, error_bound: float, plan: Callable[[], Plan]) -> "Iterate":
        return cls(error_bound, sweeper.largest_change, sweeper.changed_actions, plan)


def final_plan(solver: Iterator[Iterate]) -> Plan:
    return collections.deque(solver, maxlen=1)[0].plan()


def default_tolerance(dynamics: Dynamics) -> float:
    """A tolerance that follows the unit of the rewards, so that a change of unit changes no policy.

    Differences between rewards count too, since a constant added to all of them must change nothing.
    """
    rewards = np.concatenate([_nonzero_sample(dynamics.reward), _nonzero_sample(dynamics.terminal_value)])
    levels = np.unique(rewards)
    if not len(levels):
        return TOLERANCE
    typical, distances = float(np.median(np.abs(rewards))), np.abs(levels - levels[len(levels) // 2])
    distances = distances[distances > 64 * MACHINE_EPSILON * np.abs(levels)]
    spread = float(np.median(distances)) if len(distances) else 1.0
    return max(TOLERANCE * min(1.0, typical, spread), np.finfo(float).tiny)


def _nonzero_sample(rewards: Floats) -> Floats:
    """Some of those that are not 0, evenly spaced. An odd stride keeps clear of most periods."""
    some = rewards[:: len(rewards) // SAMPLE_SIZE | 1]
    if 10 * np.count_nonzero(some) >= len(some):
        return some[some != 0]
    some = rewards[rewards != 0]
    return some[:: len(some) // SAMPLE_SIZE | 1]


def largest_finite(values: Floats) -> float:
    """The largest absolute value, infinities aside."""
    return float(np.abs(values).max(initial=0.0, where=np.isfinite(values)))


def needs_more_digits(dynamics: Dynamics, options: SolverOptions, plan: Plan, error: float) -> bool:
    """Whether an error of this size could swamp all values, the start's value, or some state's choice."""
    sizes, doubtful_below = np.abs(plan.values), error / COARSE_ERROR
    if not FINEST_ERROR * sizes.max() < error < np.inf or not sizes.any():
        return False
    if error > TOLERANCE * sizes.max():
        return True
    if options.start is not None and 0 < sizes[options.start].max() < doubtful_below:
        return True
    if not (small := sizes < doubtful_below).any():
        return False
    action_gap = dynamics.for_rows(greedy_values(dynamics, plan.q)) - plan.q
    return bool(((action_gap > 0) & (action_gap < doubtful_below) & dynamics.for_rows(small)).any())


def undo_false_ties(dynamics: Dynamics, q: Floats, best: Floats, rows: Indices, margin: float) -> Indices:
    """Choose again where `rows` tied within a margin that is too wide for the state's own `best` value."""
    states = np.flatnonzero(np.abs(best) < margin / RELATIVE_TOLERANCE)
    states = states[rows[states] >= 0]
    own_margin = RELATIVE_TOLERANCE * (np.abs(best[states]) + np.abs(dynamics.reward[rows[states]]))
    if not (wrong := q[rows[states]] < best[states] - own_margin).any():
        return rows
    margins, rows = np.zeros(len(rows)), rows.copy()
    margins[states] = own_margin
    rows[states[wrong]] = greedy_rows(dynamics, q, margins)[states[wrong]]
    return rows
