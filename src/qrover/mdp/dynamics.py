"""The sparse layout of a model. Checked when the MDP is built, and trusted by every kernel."""

from typing import NamedTuple

from qrover.core.arrays import Flags, Floats, Indices


class Dynamics(NamedTuple):
    """What a planner needs. A row is an allowed (state, action); a state with no rows is terminal.

    Rewards are always to be maximised: a model of costs holds them negated.
    """

    state_start: Indices  # int64, states + 1: the rows of a state, in rising order of action
    action: Indices  # int32, for each row
    reward: Floats  # float64, for each row: the expected reward
    ending: Floats  # float64, for each row: the chance that the transition itself ends the episode
    row_start: Indices  # int64, rows + 1: the outcomes of a row that go on
    next_state: Indices  # int32, for each outcome; it may repeat within a row, in any order
    probability: Floats  # float64, for each outcome: positive, and a row sums to 1 - ending
    terminal_value: Floats  # float64, for each state: what a terminal state is worth; 0 for the others


class Outcomes(NamedTuple):
    """What a sampler needs: every outcome of each row of the `Dynamics`, the ending ones too."""

    row_start: Indices  # int64, rows + 1
    next_state: Indices  # int32
    probability: Floats  # float64: a row sums to 1
    reward: Floats  # float64: R(s, a, s'), or empty where the row's reward is paid whatever follows
    terminated: Flags  # the transition itself ends the episode, or empty where none does
