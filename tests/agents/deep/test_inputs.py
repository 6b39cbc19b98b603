"""What a network is given: memory, labels, grids of codes and the user's features."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qrover as qr
from control_tasks import Aim, Errand, Recall
from qrover.agents.deep.collector import Collector
from qrover.envs.inspection import translate
from qrover.envs.probing import choose_encoding
from qrover.envs.simulator import Simulator
from qrover.policies.encodings import Codes
from qrover.policies.memory import Memory
from qrover.policies.network import Image


@pytest.mark.parametrize(
    ("method", "continuous", "steps"), [("dqn", False, 8_000), ("ppo", False, 30_000), ("sac", True, 8_000)]
)
def test_memory_recalls_a_cue_from_beyond_its_latest_steps(method, continuous, steps, tmp_path):
    keywords = {"env_kwargs": {"continuous": continuous}, "episodes": 50}
    run = qr.train(Recall, method=method, memory=True, steps=steps, out=tmp_path, **keywords)
    assert run.score.mean > 0.75
    assert qr.evaluate(qr.load(tmp_path), Recall, **keywords).mean > 0.75


def test_without_memory_the_cue_is_lost():
    assert qr.train(Recall, steps=8_000, episodes=200).score.mean < 0.3


def test_reset_starts_an_episode_and_asking_for_values_takes_no_step(tmp_path):
    qr.train(Recall, memory=True, steps=1_500, episodes=2, out=tmp_path)
    policy = qr.train(Recall, out=tmp_path, resume=True, steps=1_600).policy
    first = policy.q_values([1, 0])
    policy.probabilities([1, 0])
    assert (policy.q_values([1, 0]) == first).all()
    policy([-1, 0])
    assert (policy.q_values([1, 0]) != first).any()
    with pytest.raises(qr.InputError, match="remembers 1 episodes.*reset"):
        policy.batch([[1, 0]] * 2)
    policy.reset()
    assert (policy.q_values([1, 0]) == first).all()


def test_the_recurrence_equals_its_definition():
    observations, actions = (
        translate(spaces.Box(-9, 9, (1,)), "observation"),
        translate(spaces.Discrete(2), "action"),
    )
    memory, seen = Memory(observations, actions, 2, (4,)), np.random.default_rng(0).normal(size=6)
    carried, history = memory.initial(1), []
    for step, number in enumerate(seen):
        history.append(np.array([number, step > 0 and step % 2 == 0, step % 2 == 1], float))
        trace = history[0]
        for x in history[1:]:
            trace = 0.75 * trace + 0.25 * x
        now, before, earlier = (history[max(step - lag, 0)] for lag in range(3))
        measured = np.array([1, 0, 0])
        expected = [now, before - measured * now, earlier - measured * before, trace - measured * now]
        state = memory.observe(carried, observations.encode([[number]]))
        assert memory.read(state)[0] == pytest.approx(np.concatenate(expected), abs=1e-6)
        carried = memory.carry(state, actions.encode([(step + 1) % 2]))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_training_remembers_each_episode_apart_as_the_policy_will(mode):
    makers = [lambda wait=wait: Recall(wait) for wait in (2, 4)]
    simulator = Simulator(SyncVectorEnv(makers, autoreset_mode=mode) if mode else makers[0])
    memory = Memory.of(simulator.observations, simulator.actions)
    collector = Collector(simulator, 2, 0, memory=memory)
    seen = collector.collect(lambda features, mask: (np.ones(2, int), [1, 1]), 41, 0)
    for env in range(2):
        carried, valid = memory.initial(1), seen.valid[:, env]
        for before, after, done in zip(
            *(x[valid, env] for x in (seen.observation, seen.next_observation, seen.done)), strict=True
        ):
            state = memory.observe(carried, before[None, :2])
            assert memory.read(state)[0] == pytest.approx(before)
            carried = memory.carry(state, simulator.actions.encode([1]))
            assert memory.read(memory.observe(carried, after[None, :2]))[0] == pytest.approx(after)
            carried = carried * (not done)


def test_memory_says_where_it_cannot_help():
    with pytest.raises(qr.InputError, match="hides nothing"):
        qr.train("forest", discount=0.9, memory=True)
    picture = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    with pytest.raises(qr.InputError, match="FrameStackObservation"):
        qr.train(
            gym.wrappers.TransformObservation(Recall(), lambda _: picture.sample(), picture), memory=True
        )


def test_a_text_and_a_grid_of_codes_are_learned_saved_and_resumed(tmp_path):
    run = qr.train(Errand, steps=4_000, episodes=20, out=tmp_path)
    assert run.score.mean == 1
    assert qr.evaluate(qr.load(tmp_path), Errand, episodes=20).mean == 1
    assert qr.train(Errand, out=tmp_path, resume=True, steps=4_100).score.mean == 1
    assert qr.train(Errand, init=qr.Log.record(run, Errand, 20), steps=1, episodes=20).score.mean == 1


def encoding_of(space, draw):
    env = gym.wrappers.TransformObservation(Recall(), lambda _: draw(), space)
    return choose_encoding(Simulator(env), 0, None, None)


@pytest.mark.parametrize(
    ("shape", "top", "codes", "convolved"),
    [
        ((7, 7, 3), 11, True, False),
        ((3, 15, 15), 4, True, True),
        ((6, 7), 3, True, False),
        ((24, 24, 3), 256, False, True),
        ((24, 24, 3), 30, False, True),  # a dark picture has more shades than a grid has codes
    ],
)
def test_codes_are_told_from_pictures(shape, top, codes, convolved):
    rng = np.random.default_rng(0)
    encoding = encoding_of(
        spaces.Box(0, 255, shape, np.uint8), lambda: rng.integers(top, size=shape, dtype=np.uint8)
    )
    assert (isinstance(encoding, Codes), bool(Image.of(encoding))) == (codes, convolved)


def test_a_code_that_random_play_never_met_is_still_told_from_the_others():
    encoding = encoding_of(spaces.Box(0, 255, (2, 2), np.uint8), lambda: np.array([[1, 2], [2, 1]], np.uint8))
    rows = encoding.encode([np.array([[code, 2], [2, 1]]) for code in (0, 1, 2, 3, 9)])
    assert len(np.unique(rows, axis=0)) == 5


def test_too_many_texts_and_other_spaces_ask_for_features():
    with pytest.raises(qr.InputError, match="over 100 different texts.*features="):
        qr.train(lambda: Errand(texts=[f"errand {n}" for n in range(500)]))
    listed = gym.wrappers.TransformObservation(Aim(), lambda x: (x,), spaces.Sequence(Aim.observation_space))
    with pytest.raises(qr.InputError, match="A Sequence observation space.*features="):
        qr.train(listed)
    assert (
        qr.train(listed, features=lambda xs: xs[0], steps=3_000, warmup_steps=500, episodes=20).score.mean
        > -0.02
    )


def test_a_network_on_features_needs_them_again_once_saved(tmp_path):
    def features(seen):
        return [seen["image"][3, 0, 0] == 5, "key" in seen["mission"]]

    run = qr.train(Errand, method="dqn", features=features, steps=3_000, episodes=20, out=tmp_path / "run")
    assert run.score.mean == 1
    saved = qr.load(tmp_path / "run").policy
    with pytest.raises(qr.InputError, match=r"policy.with_features\(features\)"):
        qr.evaluate(saved, Errand)
    assert qr.evaluate(saved.with_features(features), Errand, episodes=20).mean == 1
    assert qr.train(Errand, features=features, out=tmp_path / "run", resume=True, steps=3_100).score.mean == 1
    with pytest.raises(qr.InputError, match="features of the state alone"):
        qr.train(Errand, method="dqn", features=lambda seen, action: [1.0])
    assert qr.train(Errand, features=features, steps=10, episodes=2).settings["method"] == "linear_q"
