"""What the solvers of all criteria take and give."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import NotConverged
from qrover.planning.sweeps import Sweeper


class Unbounded(NotConverged):
    """At discount 1, the start has no finite value, or a state has none and the model has no start."""


class Job(NamedTuple):
    discount: float
    tolerance: float
    method: str = "auto"
    evaluation_sweeps: int = 0
    values: Floats | None = None  # to start from
    rows: Indices | None = None  # the policy that policy iteration starts from
    sweeper: type[Sweeper] = Sweeper
    name: Callable[[int], str] = str  # of a state, for errors
    direct: bool = False  # factorise each linear system, since a small residual may hide a large error
    start: Flags | None = None  # the states that an episode may begin in
    default: bool = False  # the tolerance is the default one, which gives way to rounding
    relative: bool = False  # go on past the tolerance where values are too small for it to tell actions apart

    def inner(self, tolerance: float) -> "Job":
        """The job of solving a derived model at discount 1."""
        return Job(1.0, tolerance, sweeper=self.sweeper, name=self.name)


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


class Step(NamedTuple):
    """One sweep. `plan` costs time, and holds only until the solver goes on."""

    error_bound: float
    change: float
    changed_actions: int
    plan: Callable[[], Plan]


def step_of(sweeper: Sweeper, error_bound: float, plan: Callable[[], Plan]) -> Step:
    return Step(error_bound, max(sweeper.high, -sweeper.low), sweeper.changed, plan)


def finish(steps: Iterator[Step]) -> Plan:
    for step in steps:  # noqa: B007
        pass
    return step.plan()
