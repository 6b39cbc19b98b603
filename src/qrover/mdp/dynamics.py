"""The sparse layout of a model. It is checked when the MDP is built, and trusted by every kernel."""

from typing import NamedTuple, Protocol

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.labels import Labels

# The amounts that are no measures: a step's length, and the part of its reward that came as that time passed.
DURATION, ACCRUED = "duration", "(accrued)"
PER_TIME = "_per_time"  # ends the name of an amount that accrues as time passes


class Dynamics(NamedTuple):
    """What a planner needs: P(s' | s, a) in compressed sparse rows, and the expected reward r(s, a).

    A row is an allowed (state, action), and a state with no rows is terminal. A deterministic policy is one
    row for each state, with -1 in the terminal ones. Rewards are always to be maximised, so a model of costs
    holds them negated.
    """

    state_start: Indices  # int64, states + 1: the rows of a state, in rising order of action
    action: Indices  # int32, for each row
    reward: Floats  # float64, for each row: the expected reward
    ending: Floats  # float64, for each row: the chance that the transition itself ends the episode
    row_start: Indices  # int64, rows + 1: the outcomes of a row that go on
    next_state: Indices  # int32, for each outcome; it may repeat within a row, in any order
    probability: Floats  # float64, for each outcome: positive, and a row sums to 1 - ending
    terminal_value: Floats  # float64, for each state: what a terminal state is worth; 0 for the others

    @property
    def state_count(self) -> int:
        return len(self.terminal_value)

    @property
    def row_count(self) -> int:
        return len(self.reward)

    @property
    def size(self) -> int:
        """The steps in one pass over the model: its states, rows and outcomes."""
        return len(self.terminal_value) + len(self.reward) + len(self.next_state)

    def is_terminal(self) -> Flags:
        """For each state, whether it has no action."""
        return self.state_start[1:] == self.state_start[:-1]

    def can_terminate(self) -> bool:
        """Whether any state or transition ends an episode."""
        return bool(self.is_terminal().any() or self.ending.any())

    def action_counts(self) -> Indices:
        """The number of rows of each state."""
        return self.state_start[1:] - self.state_start[:-1]

    def for_rows(self, by_state: Array) -> Array:
        """Each state's entry, once for each of its rows."""
        return by_state.repeat(self.action_counts())

    def row_states(self) -> Indices:
        """The state that each row belongs to."""
        return self.for_rows(np.arange(self.state_count, dtype=np.int32))

    def first_rows(self) -> Indices:
        """The policy that takes the first action in each state."""
        return np.where(self.is_terminal(), -1, self.state_start[:-1])


class Outcomes(NamedTuple):
    """What a sampler needs: every outcome of each row of the `Dynamics`, the ending ones too."""

    row_start: Indices  # int64, rows + 1
    next_state: Indices  # int32
    probability: Floats  # float64: a row sums to 1
    reward: Floats  # float64: R(s, a, s'), or empty where the row's reward is paid whatever follows
    terminated: Flags  # the transition itself ends the episode, or empty where none does


class Amount(NamedTuple):
    """A number that comes with each transition, such as a measure or a duration."""

    by_row: Floats  # its mean
    by_outcome: Floats  # empty where only the mean is kept, or it is the same whatever follows

    def of_outcomes(self, outcomes: Outcomes) -> Floats:
        return self.by_outcome if len(self.by_outcome) else self.by_row.repeat(np.diff(outcomes.row_start))


class Transitions(NamedTuple):
    """One sampled step from each of several states."""

    next_state: Indices
    reward: Floats  # as the user gave it, so a cost is not negated
    terminated: Flags
    amounts: Arrays  # the measures, and any duration, which for rates is the mean


class LabelledModel(Protocol):
    """The part of an `MDP` that the modules below it read."""

    states: Labels
    actions: Labels
    dynamics: Dynamics
    outcomes: Outcomes
    measures: dict[str, Amount]
    duration: Amount | None
    accrued: Amount | None
    continuous_time: bool
    start: Floats | None
    cost: bool


def row_sums(row_start: Indices, values: Floats) -> Floats:
    """The sum over the outcomes of each row, which may have none."""
    sums, filled = np.zeros(len(row_start) - 1), row_start[1:] > row_start[:-1]
    if filled.any():
        sums[filled] = np.add.reduceat(values, row_start[:-1][filled])
    return sums


def start_or_uniform(mdp: LabelledModel) -> Floats:
    """A model without a start begins in any state that has an action."""
    terminal = mdp.dynamics.is_terminal()
    possible = terminal if terminal.all() else ~terminal
    return possible / possible.sum() if mdp.start is None else mdp.start
