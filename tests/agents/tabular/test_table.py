"""The kernels, on transitions that can be worked by hand."""

import numpy as np
import pytest

from qrover.agents.tabular.settings import TABLE_METHODS
from qrover.agents.tabular.student import student_for
from qrover.agents.tabular.table import ENDED


def student(method="q_learning", q=(0, 0, 0, 1, 5, 3), **settings):
    """Two states with three actions each, at discount 0.5."""
    made = student_for(np.array([0, 3, 6]), TABLE_METHODS[method](**settings), 0.5, 0, None)
    made.table.entries["q"] = q
    return made


def learned(made, reward=2.0, next_state=1):
    made.react(0, reward, next_state, ENDED)
    return made.table.entries["q"][0]


def shares(made, draws=6000):
    return np.bincount([made.react(-1, 0.0, ENDED, 1) - 3 for _ in range(draws)], minlength=3) / draws


def test_q_learning_moves_towards_the_best_next_value():
    assert learned(student(learning_rate=0.5)) == 0.5 * (2 + 0.5 * 5)


def test_termination_does_not_bootstrap():
    assert learned(student(learning_rate=1), next_state=ENDED) == 2


@pytest.mark.parametrize("method", ["q_learning", "sarsa", "expected_sarsa"])
def test_a_barred_action_is_in_no_target_and_is_never_chosen(method):
    made = student(method, learning_rate=1, epsilon=0)
    made.allow(3, np.array([True, False, True]))
    assert learned(made) == 2 + 0.5 * 3
    made.set(epsilon=1, epsilon_end=1)
    assert shares(made) == pytest.approx([0.5, 0, 0.5], abs=0.03)


def test_expected_sarsa_weighs_by_its_own_exploration():
    assert learned(student("expected_sarsa", learning_rate=1, epsilon=0.3)) == pytest.approx(2 + 0.5 * 4.4)
    weights = np.exp(np.array([1, 5, 3]) / 2)
    soft = learned(student("expected_sarsa", learning_rate=1, temperature=2))
    assert soft == pytest.approx(2 + 0.5 * weights @ [1, 5, 3] / weights.sum())


def test_sarsa_takes_the_action_that_it_learned_from():
    made, taken = student("sarsa", learning_rate=1, epsilon=1), set()
    for _ in range(30):
        row = made.react(0, 2.0, 1, 1)
        assert made.table.entries["q"][0] == 2 + 0.5 * made.table.entries["q"][row]
        taken.add(row)
    assert taken == {3, 4, 5}


def test_double_q_chooses_with_one_table_and_values_with_the_other():
    made = student("double_q", learning_rate=1)
    made.table.twins["q"][3:] = [8, 2, 4]
    for _ in range(30):
        learned(made)
    assert (made.table.entries["q"][0], made.table.twins["q"][0]) == (2 + 0.5 * 2, 2 + 0.5 * 1)


def test_dyna_replays_without_counting_visits():
    made = student("dyna", learning_rate=0.5, planning_steps=2)
    assert learned(made, 8.0, ENDED) == 7
    assert made.visits[0] == 1


def test_a_rate_of_one_over_n_is_the_running_mean():
    made = student(learning_rate_power=1)
    assert [learned(made, reward, ENDED) for reward in (1.0, 4.0, 7.0)] == [1, 2.5, 4]


def test_exploration_has_the_stated_chances():
    assert shares(student(epsilon=0.3)) == pytest.approx([0.1, 0.8, 0.1], abs=0.02)
    assert shares(student(epsilon=0, q=(0, 0, 0, 5, 1, 5))) == pytest.approx([0.5, 0, 0.5], abs=0.03)
    weights = np.exp(np.array([1, 5, 3]) / 2)
    assert shares(student(temperature=2)) == pytest.approx(weights / weights.sum(), abs=0.02)


def test_a_count_bonus_tries_the_untried_and_then_the_little_tried():
    made = student(bonus=4)
    made.table.entries["visits"][3:] = [0, 100, 1]
    assert shares(made, 10).tolist() == [1, 0, 0]
    made.table.entries["visits"][3] = 1
    assert shares(made, 10).tolist() == [0, 0, 1]


@pytest.mark.parametrize(("decay", "halfway"), [("linear", 0.6), ("exponential", 0.2 + 0.8 * 0.1)])
def test_epsilon_falls_as_asked(decay, halfway):
    made, seen = student(epsilon_end=0.2, epsilon_steps=100, epsilon_decay=decay), []
    for _ in range(1000):
        learned(made)
        seen.append(made.table.control["epsilon"][0])
    assert (seen[49], seen[-1]) == pytest.approx((halfway, 0.2))
