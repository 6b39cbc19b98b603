import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env

from model_twin import optimal_values
from qrover import problems
from qrover.core.errors import InputError
from qrover.mdp.env import table_equals_step
from qrover.mdp.model import MDP


@pytest.mark.parametrize(
    ("name", "discount", "value"),
    [
        ("Taxi-v4", 1, 7.93),
        ("CliffWalking-v1", 1, -13),
        ("FrozenLake-v1", 0.99, 0.542026),
        ("FrozenLake8x8-v1", 0.99, 0.414640),
    ],
)
def test_toy_text_values(name, discount, value):
    mdp = MDP.from_env(name)
    assert table_equals_step(gym.make(name))
    assert mdp.states == range(len(mdp.states))
    assert mdp.start @ list(optimal_values(mdp, discount).values()) == pytest.approx(value, abs=1e-6)


def test_a_repeated_next_state_keeps_each_reward():
    frame = MDP.from_env("CliffWalking-v1", is_slippery=True).to_frame()
    assert sorted(frame.filter(state=36, action=0, next_state=36)["reward"]) == [-100, -1]


class Windy(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "TransformReward"),
        (Windy, "the step of Windy"),
    ],
)
def test_a_table_that_may_not_be_the_truth_is_refused(make, cause):
    assert not table_equals_step(make())
    with pytest.raises(InputError, match=cause):
        MDP.from_env(make())
    assert len(MDP.from_env(make(), trust_table=True).states) == make().observation_space.n


def test_an_own_table_is_read_but_not_vouched_for():
    env = gym.Env()
    env.P = {
        2: {1: [(1.0, 2, 0, True)]},
        1: {1: [(1.0, 2, 3, False)], 0: [(1.0, 1, 0, False), (0.0, 9, 0, False)]},
    }
    mdp = MDP.from_env(env)
    assert (mdp.states, mdp.actions, mdp.start) == ([1, 2], [0, 1], None)
    assert not table_equals_step(env)
    env.P[2][1] = [(1.0, 7, 0, False)]
    with pytest.raises(InputError, match="state 2, action 1 leads to 7"):
        MDP.from_env(env)


@pytest.mark.parametrize(
    ("name", "message"), [("Blackjack-v1", "no table P"), ("Taksi-v4", "cannot be made")]
)
def test_no_table(name, message):
    with pytest.raises(InputError, match=message):
        MDP.from_env(name)


@pytest.mark.parametrize("name", ["mars-rover", "gridworld", "gambler", "inventory", "crawler"])
def test_an_env_passes_gymnasiums_checks(name):
    mdp = problems.open_model(name)
    check_env(mdp.to_env(), skip_render_check=True)
    assert MDP.from_env(mdp.to_env()) is mdp


def test_returns_equal_values_with_state_rewards():
    env, returns = problems.mars_rover(misstep=0.1).to_env(), []
    env.reset(seed=0)
    for _ in range(3_000):
        env.reset(options={"state": 2})
        total, weight, terminated = 0, 1, False
        while not terminated:
            _, reward, terminated, _, _ = env.step(0)
            total, weight = total + weight * reward, weight / 2
        returns.append(total)
    assert np.median(returns) == 50
    assert np.mean(returns) == pytest.approx(optimal_values(env.mdp, 0.5)[2], abs=0.8)


def test_masks_costs_and_time_limits():
    env = problems.inventory(3, demand=0).to_env(max_steps=2)
    assert env.reset(options={"state": 2})[1]["action_mask"].tolist() == [1, 1, 0, 0]
    assert env.step(3)[:4] == (2, -1, False, False)
    assert env.step(1)[:4] == (3, -13.5, False, True)
    with pytest.raises(InputError, match="position"):
        env.step(4)
