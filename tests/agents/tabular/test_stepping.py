"""`train` on simulators that have to be stepped."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qrover as qr
from qrover.agents.methods import choose_method
from qrover.envs.simulator import Simulator
from small_worlds import SelfLoop, opaque


class Match(gym.Env):
    """One step, which pays 1 for the action that goes with the observation."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, self.pay(self.shown, action), True, False, {}

    def pay(self, observation, action):
        wanted = spaces.flatten(self.observation_space, observation)[0]
        return float(spaces.flatten(self.action_space, action)[0] == wanted)


class Forbidden(gym.Env):
    """Two steps. The action that pays most is never allowed."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {"action_mask": np.array([0, 1, 1], np.int8)}

    def step(self, action):
        assert action != 0
        ended, self.state = self.state == 1, 1
        return 1, -float(action), ended, False, {"action_mask": np.array([0, 1, 1], np.int8) * (not ended)}


SPACES = [
    spaces.Discrete(3, start=-5),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.MultiBinary([2, 2]),
    spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 2])]),
    spaces.Dict(b=spaces.Discrete(2, start=4), a=spaces.MultiBinary(2)),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_the_policy_speaks_the_simulators_own_spaces(space, tmp_path):
    env = Match(space, space)
    run = qr.train(env, method="q_learning", steps=2_500, episodes=20, out=tmp_path)
    assert run.score.mean == 1
    for policy in (run.policy, qr.load(tmp_path).policy):
        for seed in range(10):
            assert env.step(policy(env.reset(seed=seed)[0]))[1] == 1
    assert qr.evaluate(run.policy, env, episodes=5).mean == 1


def vector(make, mode):
    return SyncVectorEnv([make] * 3, autoreset_mode=mode)


@pytest.mark.parametrize("method", ["q_learning", "sarsa", "model_based"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masks_and_time_limits_hold_in_every_kind_of_batch(mode, method):
    def train(make, **settings):
        return qr.train(vector(make, mode) if mode else make, method=method, episodes=4, **settings)

    masked = train(Forbidden, discount=1, steps=400)
    assert masked.score.mean == -2
    assert masked.policy.q_values(0) == pytest.approx([-np.inf, -2, -3], abs=0.4)
    looped = train(SelfLoop, discount=0.75, steps=601)
    assert looped.steps == 601
    assert looped.policy.q_values(0)[0] == pytest.approx(4, abs=0.05)


def test_the_table_is_sampled_only_where_it_is_the_truth():
    def sampled(problem, **options):
        return qr.train(problem, steps=10, episodes=2, env_kwargs=options).details["sampled"]

    assert sampled("Taxi-v4")
    assert not sampled("Taxi-v4", fickle_passenger=True)
    assert not sampled("Blackjack-v1")
    doubled = gym.wrappers.TransformReward(gym.make("FrozenLake-v1", is_slippery=False), lambda r: 2 * r)
    assert qr.train(doubled, steps=5_000, episodes=2).score.mean == 2


def test_stepping_and_sampling_teach_the_same_table():
    settings = {"method": "q_learning", "steps": 5_000, "episodes": 2, "max_episode_steps": 50}
    stepped, sampled = (
        qr.train(opaque("CliffWalking-v1"), **settings),
        qr.train("CliffWalking-v1", **settings),
    )
    assert not stepped.details["sampled"]
    assert np.array_equal(stepped.policy.q, sampled.policy.q)


def test_an_opaque_lake_settles_near_the_optimum():
    run = qr.train(opaque("FrozenLake-v1"))
    assert run.stopped == "settled"
    value = qr.evaluate(run.policy, qr.MDP.from_env("FrozenLake-v1"), discount=0.99).mean
    assert value == pytest.approx(0.542026, rel=0.01)


def test_a_table_is_chosen_only_for_few_discrete_observations():
    def chosen(space, *keywords):
        return choose_method(None, Simulator(Match(space, spaces.Discrete(2))), set(keywords))

    assert chosen(spaces.Discrete(100)) == "explore_and_plan"
    assert chosen(spaces.Discrete(100), "learning_rate") == "q_learning"
    assert chosen(spaces.Discrete(10**6)) == "q_learning"
    assert chosen(spaces.MultiBinary(20)) == chosen(spaces.Box(0, 1, (2,))) == "dqn"


@pytest.mark.parametrize(
    ("outcome", "error", "message"),
    [
        (lambda: (0, float("nan"), False, False, {}), qr.InputError, "reward nan"),
        (lambda: (7, 0.0, False, False, {}), qr.InputError, "no observation 7"),
        (lambda: (0, 0.0, False, False, {"action_mask": [0]}), qr.InputError, "allows nothing"),
        (lambda: 1 / 0, qr.SimulatorError, "ZeroDivisionError"),
    ],
)
def test_a_faulty_simulator_is_named(outcome, error, message):
    env = SelfLoop()
    env.step = lambda action: outcome()
    with pytest.raises(error, match=f"SelfLoop.*{message}"):
        qr.train(env, steps=10)
