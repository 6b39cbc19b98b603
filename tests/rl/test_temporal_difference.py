"""The TD rules, worked by hand. The highest Q-value is a decoy, whose action is not allowed."""

import numpy as np
import pytest

from qrover.rl.temporal_difference import (
    double_q_target,
    epsilon_greedy,
    expected_sarsa_target,
    q_learning_target,
    sarsa_target,
    td_target,
    td_update,
)

NEXT_Q, ALLOWED = np.array([2.0, 100, 8, -4]), np.array([True, False, True, True])
OTHER_Q = np.array([50.0, 60, 6, 70])
TARGETS = {
    "td": (lambda terminated: td_target(1.0, 8.0, 0.5, terminated), 5),
    "q_learning": (lambda terminated: q_learning_target(1.0, NEXT_Q, ALLOWED, 0.5, terminated), 5),
    "sarsa": (lambda terminated: sarsa_target(1.0, NEXT_Q, 3, 0.5, terminated), -1),
    "expected_sarsa": (
        lambda terminated: expected_sarsa_target(1.0, NEXT_Q, ALLOWED, 0.75, 0.5, terminated),
        1 + 0.5 * (0.25 * 2 + 0.5 * 8 + 0.25 * -4),
    ),
    "double_q": (lambda terminated: double_q_target(1.0, NEXT_Q, OTHER_Q, ALLOWED, 0.5, terminated), 4),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_bootstraps_unless_the_episode_terminated(name):
    target, expected = TARGETS[name]
    assert (target(False), target(True)) == (expected, 1)


def test_an_update_moves_part_of_the_way():
    assert td_update(2.0, 10.0, 0.25) == 4


@pytest.mark.parametrize(
    ("q", "epsilon", "expected"),
    [(NEXT_Q, 0.3, [0.1, 0, 0.8, 0.1]), (np.array([8.0, 8, 2, 8]), 0.0, [0.5, 0, 0, 0.5])],
)
def test_epsilon_greedy_explores_among_allowed_actions_and_breaks_ties_evenly(q, epsilon, expected):
    rng = np.zeros(1, [("random", "u8")])[0]
    shares = (
        np.bincount([epsilon_greedy(q, ALLOWED, epsilon, rng) for _ in range(6_000)], minlength=4) / 6_000
    )
    assert shares == pytest.approx(expected, abs=0.02)
    assert not shares[1]
