import numpy as np
import pytest

from qrover.rl.returns import discounted_sum, generalised_advantage, n_step_return, td_error


def test_a_discounted_sum_by_hand():
    assert discounted_sum(np.array([1.0, 2.0, 4.0]), 0.5) == 3


def test_n_step_returns_by_hand():
    """Three runs of steps: a whole one, one that terminates at its second, and one cut after its first."""
    rewards = np.array([[1.0, 1.0, 1.0], [2.0, 2.0, 99.0], [4.0, 99.0, 99.0]])
    discounts = np.array([[0.5, 0.5, 0.5], [0.5, 0.0, 0.5], [0.5, 0.5, 0.5]])
    continues = np.array([[True, True, False], [True, False, True]])
    found = n_step_return(rewards, discounts, continues)
    assert np.array(found).tolist() == [[3, 2, 1], [0.125, 0, 0.5], [3, 2, 1]]


@pytest.mark.parametrize(("gae_lambda", "first"), [(0, 1), (0.5, 1 - 18 / 4), (1, (1 + 0.5 * 2) - 10)])
def test_advantages_by_hand(gae_lambda, first):
    """Two steps that terminate, one that a time limit cuts, and one that the rollout cuts."""
    terminated, done = np.array([[False, True, False, False], [False, True, True, False]])
    value, next_value = np.array([[10.0, 20.0, 30.0, 40.0], [20.0, 999.0, 50.0, 60.0]])
    errors = td_error(value, np.array([1.0, 2.0, 3.0, 4.0]), next_value, 0.5, terminated)
    assert errors.tolist() == [1 + 10 - 10, 2 - 20, 3 + 25 - 30, 4 + 30 - 40]
    assert generalised_advantage(errors, done, 0.5, gae_lambda).tolist() == [first, *errors[1:]]
