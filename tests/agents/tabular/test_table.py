"""The kernels, on transitions that can be worked by hand."""

import numpy as np
import pytest

from qrover.agents.tabular.agent import make_agent, step_function
from qrover.agents.tabular.exploration import epsilon_at
from qrover.agents.tabular.settings import TABLE_METHODS
from qrover.agents.tabular.table import NO_ROW, TERMINATED


def agent_with(method="q_learning", q=(0, 0, 0, 1, 5, 3), **settings):
    """Two states with three actions each, at discount 0.5."""
    agent = make_agent(np.array([0, 3, 6]), TABLE_METHODS[method](**settings), 0.5, 0)
    agent.table.entries["q"] = q
    return agent


def learned(agent, reward=2.0, next_state=1):
    step_function(agent)(0, reward, next_state, TERMINATED)
    return agent.table.entries["q"][0]


def shares(agent, draws=6000):
    step = step_function(agent)
    return np.bincount([step(NO_ROW, 0.0, TERMINATED, 1) - 3 for _ in range(draws)], minlength=3) / draws


def test_q_learning_moves_towards_the_best_next_value():
    assert learned(agent_with(learning_rate=0.5)) == 0.5 * (2 + 0.5 * 5)


def test_termination_does_not_bootstrap():
    assert learned(agent_with(learning_rate=1), next_state=TERMINATED) == 2


@pytest.mark.parametrize("method", ["q_learning", "sarsa", "expected_sarsa"])
def test_a_masked_action_is_in_no_target_and_is_never_chosen(method):
    agent = agent_with(method, learning_rate=1, epsilon=0)
    agent.set_mask(3, np.array([True, False, True]))
    assert learned(agent) == 2 + 0.5 * 3
    parameters = agent.table.parameters._replace(epsilon_start=1.0, epsilon_end=1.0)
    agent.table = agent.table._replace(parameters=parameters)
    assert shares(agent) == pytest.approx([0.5, 0, 0.5], abs=0.03)


def test_expected_sarsa_weighs_by_its_own_exploration():
    assert learned(agent_with("expected_sarsa", learning_rate=1, epsilon=0.3)) == pytest.approx(2 + 0.5 * 4.4)
    weights = np.exp(np.array([1, 5, 3]) / 2)
    soft = learned(agent_with("expected_sarsa", learning_rate=1, temperature=2))
    assert soft == pytest.approx(2 + 0.5 * weights @ [1, 5, 3] / weights.sum())


def test_sarsa_takes_the_action_that_it_learned_from():
    agent, taken = agent_with("sarsa", learning_rate=1, epsilon=1), set()
    for _ in range(30):
        row = step_function(agent)(0, 2.0, 1, 1)
        assert agent.table.entries["q"][0] == 2 + 0.5 * agent.table.entries["q"][row]
        taken.add(row)
    assert taken == {3, 4, 5}


def test_double_q_chooses_with_one_table_and_values_with_the_other():
    agent = agent_with("double_q", learning_rate=1)
    agent.table.second["q"][3:] = [8, 2, 4]
    for _ in range(30):
        learned(agent)
    assert (agent.table.entries["q"][0], agent.table.second["q"][0]) == (2 + 0.5 * 2, 2 + 0.5 * 1)


def test_dyna_replays_without_counting_visits():
    agent = agent_with("dyna", learning_rate=0.5, planning_steps=2)
    assert learned(agent, 8.0, TERMINATED) == 7
    assert agent.visits[0] == 1


def test_a_rate_of_one_over_n_is_the_running_mean():
    agent = agent_with(learning_rate_power=1)
    assert [learned(agent, reward, TERMINATED) for reward in (1.0, 4.0, 7.0)] == [1, 2.5, 4]


def test_exploration_has_the_stated_chances():
    assert shares(agent_with(epsilon=0.3)) == pytest.approx([0.1, 0.8, 0.1], abs=0.02)
    assert shares(agent_with(epsilon=0, q=(0, 0, 0, 5, 1, 5))) == pytest.approx([0.5, 0, 0.5], abs=0.03)
    weights = np.exp(np.array([1, 5, 3]) / 2)
    assert shares(agent_with(temperature=2)) == pytest.approx(weights / weights.sum(), abs=0.02)


def test_a_count_bonus_tries_the_untried_and_then_the_little_tried():
    agent = agent_with(bonus=4)
    agent.table.entries["visits"][3:] = [0, 100, 1]
    assert shares(agent, 10).tolist() == [1, 0, 0]
    agent.table.entries["visits"][3] = 1
    assert shares(agent, 10).tolist() == [0, 0, 1]


@pytest.mark.parametrize(("decay", "halfway"), [("linear", 0.6), ("exponential", 0.2 + 0.8 * 0.1)])
def test_epsilon_falls_as_asked(decay, halfway):
    agent, seen = agent_with(epsilon_end=0.2, epsilon_steps=100, epsilon_decay=decay), []
    for _ in range(1000):
        learned(agent)
        seen.append(epsilon_at(agent.table.parameters, agent.steps))
    assert (seen[49], seen[-1]) == pytest.approx((halfway, 0.2))


def test_the_default_rate_bootstraps_from_the_action_with_the_best_average():
    agent = agent_with()
    agent.table.entries["average"][3:] = [0, 1, 2]
    assert learned(agent) == 2 + 0.5 * 3


@pytest.mark.parametrize("method", TABLE_METHODS)
def test_a_checkpoint_holds_named_arrays_of_plain_numbers(method):
    agent = agent_with(method)
    learned(agent)
    agent.replan()
    state = agent.state()
    assert state["entries/visits"].tolist() == [1, 0, 0, 0, 0, 0]
    assert all(array.dtype.names is None and array.dtype != np.uint8 for array in state.values())
