"""Models, logs and simulators take each other's policies."""

import numpy as np
import pytest

import qrover as qr
from probes import one_choice


def repairs():
    def outcomes(state, action):
        if action == "repair":
            yield 1.0, "good", 3.0
        else:
            yield 1.0, "worn", 0.0 if state == "good" else 5.0

    return qr.MDP.from_function(lambda state: ["run", "repair"], outcomes, start="good", cost=True)


def test_a_network_trained_on_a_model_speaks_its_labels_and_costs():
    run = qr.train(repairs(), method="dqn", discount=0.5, steps=5_000, max_episode_steps=20, episodes=2)
    best = qr.solve(repairs(), discount=0.5)
    assert [run.policy(state) for state in ("good", "worn")] == ["run", "repair"]
    assert run.policy.q_values("worn") == pytest.approx(best.policy.q_values("worn"), abs=0.1)
    assert run.score.mean == 30
    assert qr.evaluate(run.policy, repairs(), discount=0.5).mean == pytest.approx(best.mean)


@pytest.mark.parametrize("simulator", [lambda mdp: mdp, lambda mdp: mdp.to_env()])
def test_simulating_a_solved_policy_agrees_with_its_exact_value(simulator):
    rover = qr.problems.mars_rover(misstep=0.2)
    solution = qr.solve(rover, discount=0.8)
    score = qr.evaluate(solution.policy, simulator(rover), discount=0.8, episodes=2_000)
    assert score.low < solution.mean < score.high < score.low + 3


def test_a_finite_horizon_solution_is_followed_step_by_step():
    forest = qr.problems.forest()
    solution = qr.solve(forest, discount=0.9, horizon=3)
    assert qr.evaluate(solution, forest, discount=0.9, horizon=3).values == pytest.approx(solution.values)


@pytest.mark.parametrize("stochastic", [False, True])
def test_an_actor_trained_on_a_model_shows_costs_and_no_preferences(stochastic, tmp_path):
    settings = {"discount": 0.5, "steps": 8_000, "max_episode_steps": 20, "episodes": 2}
    run = qr.train(repairs(), method="ppo", stochastic=stochastic, out=tmp_path, **settings)
    policy, best = qr.load(tmp_path).policy, qr.solve(repairs(), discount=0.5)
    assert policy.state_values() == pytest.approx(best.values, abs=0.5)
    assert np.isnan(policy.q_values("worn")).all()
    assert (policy("worn"), policy.probabilities("worn")["repair"] < 1) == ("repair", stochastic)
    assert run.history["return"].min() >= 30
    assert (tmp_path / "report.html").exists()


def test_a_forbidden_action_is_refused_whether_the_model_is_solved_or_played():
    for how in ({"seed": 1}, {"episodes": 2}):
        with pytest.raises(qr.InputError, match="takes action 'exit' in state"):
            qr.evaluate(lambda state: "exit", qr.problems.gridworld(), discount=0.9, **how)


def test_a_table_with_its_own_order_of_actions_reads_the_simulators_mask():
    policy = qr.TablePolicy.from_dense([0], [2, 0], np.array([[1.0, 0.0]]))
    env = one_choice(5, 6, 7, discrete=True, mask=lambda state: [1, 1, 0])
    assert qr.evaluate(policy, env, episodes=2).mean == 5
