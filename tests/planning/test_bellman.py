"""The Bellman operators and the textbook algorithms, worked by hand."""

import numpy as np
import pytest

from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import (
    bellman_backup,
    chosen_values,
    greedy_rows,
    greedy_values,
    q_values,
    residual_mdp,
)
from qrover.planning.iteration import modified_policy_iteration, policy_iteration, value_iteration
from qrover.planning.sweeper import Sweeper

# State 0 can take 3 and stay, or take 1 and move to state 1 or 2. State 1 earns 8, and half of the time that
# ends the episode. State 2 is terminal, and worth 20.
MODEL = Dynamics(
    state_start=np.array([0, 2, 3, 3]),
    action=np.array([0, 1, 0], np.int32),
    reward=np.array([3.0, 1.0, 8.0]),
    ending=np.array([0.0, 0.0, 0.5]),
    row_start=np.array([0, 1, 3, 4]),
    next_state=np.array([0, 1, 2, 0], np.int32),
    probability=np.array([1.0, 0.25, 0.75, 0.5]),
    terminal_value=np.array([0.0, 0.0, 20.0]),
)
VALUES = np.array([4.0, 8.0, 20.0])
Q = [3 + 0.5 * 4, 1 + 0.5 * (0.25 * 8 + 0.75 * 20), 8 + 0.5 * 0.5 * 4]  # 5, 9.5 and 9, at discount 0.5


def test_the_layout():
    assert MODEL.is_terminal().tolist() == [False, False, True]
    assert MODEL.row_states().tolist() == [0, 0, 1]
    assert MODEL.first_rows().tolist() == [0, 2, -1]
    assert (MODEL.state_count, MODEL.row_count, MODEL.size) == (3, 3, 10)


def test_a_backup_takes_the_best_q_value_and_not_the_best_reward():
    q = np.zeros(3)
    assert [bellman_backup(MODEL, state, 0.5, VALUES, q) for state in range(3)] == [9.5, 9, 20]
    assert q.tolist() == q_values(MODEL, 0.5, VALUES).tolist() == Q


def test_the_greedy_policy_takes_the_first_row_within_the_margin():
    q = np.array(Q)
    assert greedy_values(MODEL, q).tolist() == [9.5, 9, 20]
    assert greedy_rows(MODEL, q).tolist() == greedy_rows(MODEL, q, margin=4.4).tolist() == [1, 2, -1]
    assert greedy_rows(MODEL, q, margin=4.5).tolist() == [0, 2, -1]
    assert chosen_values(MODEL, q, np.array([0, 2, -1])).tolist() == [5, 9, 20]


def test_the_residual_mdp_pays_the_advantages():
    assert residual_mdp(MODEL, 0.5, VALUES)[0].reward.tolist() == [5 - 4, 9.5 - 4, 9 - 8]


def test_value_iteration_backs_up_all_states_from_the_old_values():
    sweeper = Sweeper(MODEL, 0.5)
    sweeps = [sweeper.arrays().new_values.tolist() for _ in value_iteration(sweeper, target=1e-9)]
    assert sweeps[:2] == [[3, 8, 20], [9.5, 8.75, 20]]


def test_modified_policy_iteration_follows_the_greedy_policy_between_backups():
    sweeper = Sweeper(MODEL, 0.5)
    starts = [sweeper.arrays().values.tolist() for _ in modified_policy_iteration(sweeper, 1e-9, 1)]
    assert starts[1] == [3 + 0.5 * 3, 8.75, 20]  # a second full backup would give state 0 the value 9.5


def test_policy_iteration_evaluates_each_policy_exactly():
    sweeper = Sweeper(MODEL, 0.5)
    values = [sweeper.arrays().values[0] for _ in policy_iteration(sweeper, MODEL.first_rows())]
    assert values == pytest.approx([3 / (1 - 0.5), 9.5 / (1 - 1 / 32)])
