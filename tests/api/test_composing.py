"""Models, logs and simulators take each other's policies."""

import pytest

import qrover as qr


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
