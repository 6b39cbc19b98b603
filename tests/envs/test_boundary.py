"""One contract, held against every form in which a simulator can be given."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import qrover as qr
from probes import Probe, fork, one_choice, self_loop
from qrover.agents.deep.collector import Collector
from qrover.envs.simulator import Simulator

MASKS = [[1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 0]]


def corridor():
    """Each step pays the state that it leaves. Action 0 jumps to the end; time runs out in state 2."""

    def rule(state, action, rng):
        return (state + 1, float(state), False) if action else (3, float(state), True)

    return Probe(rule, states=4, actions=3, time_limit=2, mask=MASKS.__getitem__)


class ByMethod(gym.Wrapper):
    def reset(self, **keywords):
        return self.env.reset(**keywords)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return MASKS[self.unwrapped.state]


FORMS = {
    "function": lambda: corridor,
    "env": corridor,
    "the same env each time": lambda: lambda env=corridor(): env,  # noqa: B008
    "action_masks() under a wrapper": lambda: lambda: gym.Wrapper(ByMethod(corridor())),
    "vector with action_masks()": lambda: SyncVectorEnv([lambda: ByMethod(corridor())] * 3),
    "vector that reuses its buffer": lambda: SyncVectorEnv([corridor] * 3, copy=False),
} | {
    mode.value: lambda mode=mode: SyncVectorEnv([corridor] * 3, autoreset_mode=mode) for mode in AutoresetMode
}


@pytest.mark.parametrize("form", FORMS)
def test_every_transition_is_one_that_happened(form):
    rng = np.random.default_rng(0)

    def act(features, mask):
        return mask, (rng.random(mask.shape) * mask).argmax(-1).tolist()

    rollout = Collector(Simulator(FORMS[form]()), 4, seed=0).collect(act, 300, 0)
    live = rollout.valid
    state, reached = rollout.observation[live].argmax(-1), rollout.next_observation[live].argmax(-1)
    assert set(zip(state, reached, strict=True)) == {(0, 1), (0, 3), (1, 2), (1, 3)}
    assert np.array_equal(rollout.reward[live], state)
    assert np.array_equal(rollout.terminated[live], reached == 3)
    assert np.array_equal(rollout.done[live], reached >= 2)
    assert np.array_equal(rollout.action[live], np.take(MASKS, state, axis=0))
    going = reached < 3
    assert np.array_equal(rollout.next_mask[live][going], np.take(MASKS, reached[going], axis=0))


def lean(observation):
    return int(observation[2] > 0)


def test_a_seed_gives_the_same_episodes_in_every_form():
    forms = [
        "CartPole-v1",
        gym.make("CartPole-v1"),
        lambda: gym.make("CartPole-v1"),
        gym.make_vec("CartPole-v1", 3, vectorization_mode="sync"),
        AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, context="spawn"),
    ]
    scores = {qr.evaluate(lean, form, episodes=7, seed=np.int64(3)) for form in forms}
    forms[-1].close()
    assert len(scores) == 1
    assert qr.evaluate(lean, "CartPole-v1", episodes=7, seed=4) not in scores


def test_a_vector_gives_its_threshold_and_limit():
    for mode in ("sync", "vector_entry_point"):
        simulator = Simulator(gym.make_vec("CartPole-v1", 2, vectorization_mode=mode))
        assert (simulator.name, simulator.threshold, simulator.max_episode_steps) == ("CartPole-v1", 475, 500)


def test_a_vector_that_overruns_the_steps_asked_for_keeps_its_tally():
    collector = Collector(Simulator(SyncVectorEnv([lambda: self_loop(time_limit=4)] * 3)), 3, seed=0)
    for _ in range(20):
        rollout = collector.collect(lambda features, mask: (np.ones(3, int), [1] * 3), 4, 0)
        assert rollout.valid.sum() <= 4
    assert collector.rollout.metrics() == {"episodes": 24, "return": 4}


def test_a_threshold_does_not_hold_for_changed_rewards():
    def scaled():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 100 * reward)

    assert Simulator(scaled).threshold is Simulator(SyncVectorEnv([scaled])).threshold is None


def test_an_id_takes_a_longer_limit_than_its_own():
    assert (
        qr.evaluate(lambda observation: 1, "MountainCar-v0", max_episode_steps=300, episodes=2).mean == -300
    )


def test_values_are_estimated_on_an_endless_vector():
    vector = SyncVectorEnv([lambda: Probe(lambda *_: (0, 1.0, False), discrete=True)])
    values = qr.estimate_values(vector, {0: 0}, discount=0.5, episodes=2, max_episode_steps=5)
    assert (values.visits[0], values.value(0)) == (10, pytest.approx(2))


def test_a_table_takes_a_dict_with_numbers_for_keys(tmp_path):
    env = with_observation(spaces.Dict({7: spaces.Discrete(2)}), {7: 1})
    qr.train(env, steps=50, out=tmp_path)
    assert qr.load(tmp_path).policy((1,)) in (0, 1)


class OldStep(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)[:4]


class OldReset(gym.Wrapper):
    def reset(self):
        return self.env.reset()[0]


def test_an_endless_episode_is_capped_and_says_so():
    score = qr.evaluate(lambda observation: 0, self_loop(time_limit=None), episodes=2)
    assert (score.mean, score.capped) == (10_000, 2)
    assert qr.evaluate(lambda observation: 0, self_loop(time_limit=5), episodes=2).capped == 0


def test_a_mapping_and_a_discount():
    assert qr.evaluate({0: 1, 1: 1}, fork(discrete=True), discount=0.5).mean == 2
    with pytest.raises(qr.InputError, match="no action for the state 1"):
        qr.evaluate({0: 1}, fork(discrete=True))


def test_a_module_id_takes_keywords():
    score = qr.evaluate(lambda observation: 1, "probes:Noisy-v0", env_kwargs={"best": 50})
    assert score.low < 50 < score.high < score.low + 0.5


def test_the_users_env_is_not_drawn_or_closed():
    env, modes = gym.make("CartPole-v1", render_mode="rgb_array"), set()
    env.unwrapped.close = pytest.fail
    qr.evaluate(lambda observation: modes.add(env.render_mode) or 0, env, episodes=2)
    assert (modes, env.render_mode) == ({None}, "rgb_array")


def with_observation(space, value):
    return gym.wrappers.TransformObservation(self_loop(), lambda observation: value, space)


@pytest.mark.parametrize(
    ("problem", "keywords", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("LunarLander-v2", {}, "LunarLander-v3"),
        ("Zzz-v0", {}, "write module:Env-v0"),
        ("no_such_module:Env-v0", {}, "No module named 'no_such_module'"),
        ("CartPole-v1", {"env_kwargs": {"gravity": 3}}, "cannot be made with {'gravity': 3}"),
        ("machine.csv", {}, "no file machine.csv"),
        (gym.Env, {}, "Env has no observation_space"),
        (OldStep(fork()), {}, "does not follow Gymnasium's interface"),
        (OldReset(fork()), {}, "does not follow Gymnasium's interface"),
        (42, {}, "not a int"),
        (lambda: None, {}, "returned a NoneType"),
        (one_choice(np.nan, np.nan), {}, "gave the reward nan"),
        (with_observation(spaces.Box(0, 1, (2,)), [0, np.nan]), {}, "Entry 1 of the observation is nan"),
        (with_observation(spaces.Discrete(2, start=1), 0), {}, "from 1 to 2"),
        (
            with_observation(spaces.Sequence(spaces.Discrete(2)), (0,)),
            {},
            "Sequence observation space is not",
        ),
        (one_choice(0, 0, mask=lambda state: [0, 0]), {}, "allows nothing"),
        (one_choice(0, 0, mask=lambda state: [1, 1, 1]), {}, "3 flags, but there are 2 actions"),
        ("Pendulum-v1", {}, "dqn needs discrete actions"),
    ],
)
def test_a_bad_simulator_is_refused_with_the_cause(problem, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(problem, method="dqn", steps=200, **keywords)


def test_a_missing_extra_gives_the_install_command():
    def needs_box2d():
        raise gym.error.DependencyNotInstalled("Box2D is not installed")

    gym.register("NeedsBox2D-v0", needs_box2d)
    with pytest.raises(qr.InputError, match=r'pip install "\.\[box2d\]"'):
        qr.train("NeedsBox2D-v0")
