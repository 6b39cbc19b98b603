"""What wrappers, keywords and vectors change about a simulator, and what is no simulator."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import qrover as qr
from probes import fork, self_loop
from qrover.envs.simulator import Simulator

gym.register("Prize-v0", lambda table, prize=1.0: self_loop(prize), 0.5, kwargs={"table": np.eye(2)})


def pole(**keywords):
    return gym.make("CartPole-v1", **keywords)


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


@pytest.mark.parametrize(
    ("problem", "keywords", "change"),
    [
        (lambda: Shaped(pole()), {}, "the wrapper Shaped"),
        (lambda: SyncVectorEnv([pole, lambda: Shaped(pole())]), {}, "the wrapper Shaped"),
        (
            lambda: wrappers.vector.ClipReward(gym.make_vec("CartPole-v1"), 0, 0.5),
            {},
            "the wrapper ClipReward",
        ),
        ("CartPole-v1", {"max_episode_steps": 100}, "the time limit of 100 steps"),
        ("CartPole-v1", {"max_episode_steps": 900}, "the time limit of 900 steps"),
        (lambda: wrappers.TimeLimit(pole(), 50), {}, "the time limit of 50 steps"),
        (lambda: pole(max_episode_steps=-1), {}, "the lack of a time limit"),
        (lambda: pole(sutton_barto_reward=True), {}, "the keyword sutton_barto_reward"),
        ("Prize-v0", {"env_kwargs": {"prize": 9}}, "the keyword prize"),
        ("Prize-v0", {"vary": {"prize": "1:9"}}, "the varied keyword prize"),
        ("Prize-v0", {"env_kwargs": {"prize": 1}}, None),
        (lambda: wrappers.TimeLimit(pole(render_mode="rgb_array"), 900), {}, None),
        (lambda: wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(pole())), {}, None),
        ("LunarLander-v3", {"env_kwargs": {"enable_wind": True}, "vary": {"gravity": "-11:-9"}}, None),
    ],
)
def test_a_threshold_holds_only_for_its_own_rewards_and_time_limit(problem, keywords, change):
    simulator = Simulator(problem, **keywords)
    assert (simulator.registered_threshold.change, simulator.threshold is None) == (change, bool(change))


def test_a_run_says_why_it_had_no_target():
    run = qr.train("Prize-v0", env_kwargs={"prize": 9}, max_steps=100, episodes=2)
    assert (run.target, run.stopped) == (None, "budget")
    assert "threshold of 0.5 was no target, as the keyword prize" in str(run)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_vector_has_the_limit_that_it_was_made_with(mode):
    simulator = Simulator(gym.make_vec("CartPole-v1", 2, vectorization_mode=mode, max_episode_steps=900))
    assert (simulator.max_episode_steps, simulator.threshold) == (900, None)


def test_an_async_vector_with_a_lambda_inside_survives():
    def make():
        return wrappers.TransformReward(gym.make("MountainCar-v0", max_episode_steps=300), lambda r: r / 10)

    vector = AsyncVectorEnv([make], context="spawn")
    assert Simulator(vector).threshold is None
    assert qr.evaluate(lambda observation: 1, vector, episodes=1).mean == pytest.approx(-30)
    vector.reset(seed=0)
    vector.close()


def test_an_async_vector_that_would_lose_last_observations_is_refused():
    def make():
        from probes import Probe

        return Probe(lambda *_: (1, 0.0, False), states=2, time_limit=2)

    vector = AsyncVectorEnv([make], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(qr.InputError, match="writes over its observation"):
        qr.train(vector)
    vector.close()


class Pool(VectorEnv, gym.Env):
    """As in EnvPool: its spaces are of one copy, its spec is no registration, and a config has its limit."""

    num_envs, spec, config = 2, object(), {"max_episode_steps": 20_000}
    observation_space = single_observation_space = gym.spaces.Box(0, 1, (3,))
    action_space = single_action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.restarting = False
        return np.zeros((2, 3), np.float32), {}

    def step(self, actions):
        self.restarting = not self.restarting
        return np.zeros((2, 3), np.float32), 1.0 * actions, np.full(2, self.restarting), np.zeros(2, bool), {}


def test_a_pool_trains():
    run = qr.train(Pool(), steps=1_500, episodes=2)
    assert (run.score.mean, run.info.max_episode_steps) == (1, 20_000)


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = 0.0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.std, self.rng = 0.1, np.random.default_rng(0)

    def observation(self, observation):
        return observation + self.rng.normal(0, self.std)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: wrappers.NormalizeObservation(pole()),
        lambda: wrappers.ClipReward(wrappers.NormalizeReward(pole()), -9, 9),
        lambda: SyncVectorEnv([lambda: wrappers.NormalizeReward(pole())]),
        lambda: wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1")),
        lambda: Centred(pole()),
    ],
)
def test_running_statistics_are_refused(problem):
    with pytest.raises(qr.InputError, match="running statistics.* Remove that wrapper"):
        qr.train(problem)


def test_frozen_statistics_and_noise_are_a_part_of_the_task():
    frozen = wrappers.NormalizeObservation(pole())
    frozen.update_running_mean = False
    assert Simulator(frozen).threshold == Simulator(Noisy(pole())).threshold == 475


def foreign(module):
    return type("Other", (), {"__module__": module, "reset": None, "step": None})()


class OnlyObservation(gym.Wrapper):
    def reset(self, **keywords):
        return self.env.reset(**keywords)[0]


@pytest.mark.parametrize(
    ("problem", "keywords", "message"),
    [
        (foreign("gym.core"), {}, "old gym package. Import gymnasium"),
        (lambda: foreign("gym.core"), {}, "old gym package. Import gymnasium"),
        (foreign("pettingzoo.utils"), {}, "several agents.* for one agent"),
        (foreign("stable_baselines3.common"), {}, "a function that makes one env"),
        (foreign("mine"), {}, "Make it a subclass"),
        (OnlyObservation(fork()), {}, r"reset returned array.* \(observation, info\)"),
        (SyncVectorEnv([lambda: OnlyObservation(fork())]), {}, r"to return \(observation, info\)"),
        (fork(), {"callback": [print]}, "one function, not a list"),
        (fork(), {"callback": lambda model, step: None}, "a function of one argument"),
    ],
)
def test_what_belongs_to_another_library_gets_its_cause_and_fix(problem, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(problem, steps=10, **keywords)


def test_evaluate_shows_one_window_when_asked_and_training_none(monkeypatch):
    drawn = []
    monkeypatch.setattr(type(pole().unwrapped), "render", lambda env: drawn.append(env))
    human = {"render_mode": "human"}
    policy = qr.train(pole(**human), steps=20, episodes=2).policy
    qr.evaluate(policy, pole(**human), episodes=2, watch=False)
    assert not drawn
    for problem, keywords in [
        (pole(**human), {}),
        (lambda: pole(**human), {}),
        ("CartPole-v1", {"env_kwargs": human}),
        ("CartPole-v1", {"watch": True}),
    ]:
        drawn.clear()
        score = qr.evaluate(policy, problem, **keywords)
        assert (len(drawn), len(set(drawn))) == (round(5 * (score.mean + 1)), 1)
        assert score == qr.evaluate(policy, "CartPole-v1", episodes=5)
    with pytest.raises(qr.InputError, match='Make it with render_mode="human"'):
        qr.evaluate(policy, pole(), watch=True)
