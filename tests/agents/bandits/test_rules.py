import math

import pytest

from qrover.agents.bandits.rules import epsilon_greedy_probability, gaussian_ucb_index, ucb1_index


def test_upper_confidence_bounds():
    assert ucb1_index(0.25, 8.0, math.log(math.e**4)) == pytest.approx(1.25)
    assert gaussian_ucb_index(1.0, 0.5, 8.0) == 3


def test_the_best_arms_share_what_epsilon_leaves():
    assert epsilon_greedy_probability(True, 2, 4, 0.2) == pytest.approx(0.45)
    assert epsilon_greedy_probability(False, 2, 4, 0.2) == pytest.approx(0.05)
