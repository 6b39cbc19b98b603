import gymnasium as gym
import numpy as np
import pytest

import qrover as qr
from probes import Probe, fork, one_choice, seen, self_loop
from qrover.agents.linear.q_learning import FeatureScales, FeatureTrajectories, q_lambda_update


def train(env, **settings):
    return qr.train(env, **{"method": "linear_q", "steps": 3_000, "episodes": 2} | settings)


def test_the_lambda_return_stops_at_an_exploratory_action():
    weights = np.zeros(3)

    def column(*values):
        return np.array(values)[:, None].copy()

    batch = FeatureTrajectories(
        indices=np.arange(3).reshape(3, 1, 1),
        value=np.ones((3, 1, 1)),
        reward=column(1.0, 2, 4),
        next_q=column(10.0, 20, 40),
        terminated=column(False, False, False),
        continues=column(True, False, False),
        valid=column(True, True, True),
    )
    q_lambda_update(weights, FeatureScales.zeros(3), batch, 0.5, 0.25, 1.0)
    assert weights.tolist() == [1 + 0.5 * (0.75 * 10 + 0.25 * 12), 2 + 0.5 * 20, 4 + 0.5 * 40]


def test_a_time_limit_still_bootstraps():
    run = train(self_loop(reward=1.0, time_limit=1), discount=0.75)
    assert run.policy.q_values([1.0]) == pytest.approx([4, 4], abs=0.05)


@pytest.mark.parametrize(
    "features",
    [
        None,
        lambda state: state,
        lambda state: state * [1e6, 1e-6],
        lambda state: np.kron(np.eye(2), state),
        lambda state, action: np.kron(np.eye(2)[action], state),
    ],
    ids=["tiles", "of the state", "in any units", "a row for each action", "of state and action"],
)
def test_it_learns_the_best_policys_values_while_exploring(features):
    policy = train(fork(), discount=0.5, features=features, epsilon_end=1).policy
    assert policy.q_values(seen(0, 2)) == pytest.approx([1, 2], abs=0.02)
    assert policy.q_values(seen(1, 2)) == pytest.approx([-4, 4], abs=0.02)


def test_a_forbidden_action_is_never_taken_valued_or_described():
    def features(state, action):
        assert not (state[1] and action)
        return np.kron(np.eye(2)[action], state)

    run = train(fork(mask=lambda state: [1, state == 0]), discount=0.5, features=features)
    assert run.policy.q_values(seen(0, 2)) == pytest.approx([1, -2], abs=0.02)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_gives_the_same_values(mode):
    vector = gym.vector.SyncVectorEnv([fork] * 3, autoreset_mode=mode)
    run = train(vector, discount=0.5, steps=3_001)
    assert run.steps == 3_001
    assert run.policy.q_values(seen(0, 2)) == pytest.approx([1, 2], abs=0.02)


def test_on_a_model_the_function_sees_labels_and_the_result_shows_costs():
    fees = {"bus": 2.0, "taxi": 9.0}
    mdp = qr.MDP.from_function(
        lambda stop: fees if stop != "home" else [],
        lambda stop, ride: [(1.0, "home", fees[ride])],
        start="work",
        cost=True,
    )
    run = train(mdp, discount=0.9, features=lambda stop, ride: [fees[ride] * (stop == "work")])
    assert run.policy("work") == "bus"
    assert run.policy.q_values("work") == pytest.approx([2, 9], abs=0.01)
    assert run.arrays["weights"] == pytest.approx([1], abs=0.01)


def test_it_meets_mountain_cars_threshold():
    run = qr.train("MountainCar-v0", method="linear_q")
    assert run.stopped == "target"
    assert run.score.mean > -110


def test_a_seed_repeats_and_unbounded_measurements_get_a_range():
    first, again = (train("CartPole-v1", steps=1_000).policy for _ in range(2))
    assert first.weights.tolist() == again.weights.tolist()
    assert first.basis.high[0] == pytest.approx(4.8)
    assert 0.5 < first.basis.high[1] < 5


def test_resuming_needs_the_function_again(tmp_path):
    def own(state):
        return state

    options = {"out": tmp_path / "run", "resume": True}
    before = qr.train(fork(), features=own, steps=2_500, out=tmp_path / "run")
    assert before.settings["method"] == "linear_q"
    with pytest.raises(qr.InputError, match="Give it again"):
        qr.train(fork(), steps=2_600, **options)
    assert qr.train(fork(), features=own, **options).policy(seen(0, 2)) == 1
    after = qr.train(fork(), features=own, steps=2_501, **options)
    assert after.policy.q_values(seen(0, 2)) == pytest.approx([1, 3.96], abs=0.05)


def test_divergence_is_named():
    """The second state's feature is twice the first's, and it is only ever seen at a time limit."""
    env = Probe(lambda state, action, rng: (1, 1.0, False), states=2, actions=1, time_limit=1)
    with pytest.raises(qr.QroverError, match="diverged"):
        train(env, features=lambda state: [state @ [1, 2]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": "tiles"}, "must be a function"),
        ({"features": lambda: [1]}, r"must take \(state\)"),
        ({"features": lambda state: None}, "must return a list or array of numbers"),
        ({"features": lambda state: {"a": 1}}, "must return a list or array of numbers"),
        ({"features": lambda state: []}, r"shape \(0,\)"),
        ({"features": lambda state: np.ones((3, 2))}, "each of the 2 actions"),
        ({"features": lambda state, action: [1] * (action + 1)}, "Always give the same features"),
        ({"features": lambda state: [1, np.nan]}, "nan as feature 1"),
        ({"features": lambda state: [1], "tiles": 4}, "set up tile coding"),
        (
            {"features": lambda state: [1], "method": "q_learning"},
            "no feature function.*linear_q, cross_entropy",
        ),
    ],
)
def test_bad_features_are_refused(settings, message):
    with pytest.raises(qr.InputError, match=message):
        train(one_choice(0.0, 1.0), **settings)


def test_an_unsupported_simulator_names_methods_that_work():
    with pytest.raises(qr.InputError, match="needs discrete actions.*ppo"):
        train("Pendulum-v1")
    with pytest.raises(qr.InputError, match="at most 32 measurements.*dqn"):
        train(Probe(None, states=33))


@pytest.mark.parametrize("own", [False, True])
def test_a_terminal_state_is_worth_its_own_reward_and_has_no_actions(own):
    rover = qr.problems.mars_rover()

    def features(square, move):
        assert square not in (1, 6)
        return np.eye(8)[2 * (square - 2) + (move == "left")]

    run = train(rover, discount=0.5, features=features if own else None)
    assert run.policy.state_values() == pytest.approx(qr.solve(rover, 0.5).values, abs=0.2)
