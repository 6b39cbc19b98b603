"""A change of unit or of origin changes no policy, and values come back in the user's own."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from probes import Probe, seen
from qrover.agents.reward_offset import RewardOffset
from qrover.policies.heads import ActionScale
from qrover.policies.spaces import Box

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")


class Aim(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, low, high, best):
        self.action_space, self.best = spaces.Box(low, high, (1,), np.float64), best

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(action[0] - self.best), True, False, {}


@pytest.mark.parametrize(("low", "high", "best"), [(0, 2e9, 1.4e9), (1e9, np.inf, 1e9 + 5)])
def test_actions_are_found_in_a_wide_or_open_range(low, high, best, tmp_path):
    qr.train(lambda: Aim(low, high, best), steps=6_144, episodes=2, out=tmp_path)
    assert qr.load(tmp_path).policy([0])[0] - low == pytest.approx(best - low, rel=0.1)


def test_outputs_span_each_kind_of_range():
    scale = ActionScale.of(Box((4,), (0, 5, -np.inf, -3e38), (2e6, np.inf, 5, 3e38), "float64"))
    assert scale(np.zeros((1, 4)))[0].tolist() == [1e6, 6, 4, 0]
    assert scale(np.full((1, 4), 0.01))[0] == pytest.approx([1.01e6, 6.03, 4.03, 0.01], rel=1e-3)


class Clock(gym.Env):
    """Pays for telling whether a time lies in the later half of ten seconds."""

    action_space, observation_space = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 1.7e9 + self.np_random.uniform(0, 10, 1)
        return self.time, {}

    def step(self, action):
        return self.time, float(action == (self.time[0] > 1.7e9 + 5)), True, False, {}


@pytest.mark.parametrize("method", ["dqn", "ppo", "linear_q", "cross_entropy"])
def test_observations_far_from_zero_keep_their_digits_when_resumed_and_exported(method, tmp_path):
    qr.train(Clock, method=method, steps=2_048, episodes=2, out=tmp_path / "run")
    qr.train(Clock, steps=2_560, out=tmp_path / "run", resume=True)
    times = 1.7e9 + np.array([[1.0], [3], [7], [9]])
    assert qr.load(tmp_path / "run").policy.batch(times).tolist() == [0, 0, 1, 1]
    qr.export(tmp_path / "run", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], {"observation": times})[0].tolist() == [0, 0, 1, 1]


def cue(offset, length, ends, discrete):
    """Action 1 pays 1 more in state 1, and action 0 in state 0. The time is not observed."""

    def rule(state, action, rng):
        return rng.integers(2), offset + float(action == state), ends and env.time + 1 == length

    env = Probe(rule, states=2, time_limit=length, discrete=discrete)
    return env


@pytest.mark.parametrize(("offset", "ends"), [(100, True), (-1e8, False)])
@pytest.mark.parametrize("method", ["dqn", "ppo", "linear_q", "q_learning", "explore_and_plan"])
def test_a_constant_in_each_reward_changes_no_decision(method, offset, ends):
    table = method in ("q_learning", "explore_and_plan")
    run = qr.train(lambda: cue(offset, 20, ends, table), method=method, steps=3_000, episodes=2, discount=0.9)
    assert run.score.mean - 20 * offset == 20
    if not ends:
        assert run.history["predicted"][-1] == pytest.approx(10 * offset, rel=1e-6)


@pytest.mark.parametrize("method", ["dqn", "linear_q", "q_learning"])
def test_q_values_include_the_constant_for_each_step_that_is_left(method, tmp_path):
    def rule(state, action, rng):
        return min(state + 1, 2), 100.0 + action, state == 2

    table = method == "q_learning"
    keywords = {"method": method, "discount": 0.5, "episodes": 2, "out": tmp_path}
    qr.train(lambda: Probe(rule, states=3, discrete=table), steps=2_900, **keywords)
    qr.train(lambda: Probe(rule, states=3, discrete=table), steps=3_000, resume=True, **keywords)
    policy, states = qr.load(tmp_path).policy, range(3) if table else np.eye(3, dtype=np.float32)
    q = np.array([policy.q_values(state) for state in states])
    assert q == pytest.approx(np.array([[175.75, 176.75], [150.5, 151.5], [100, 101]]), abs=0.3)
    if not table:
        qr.export(policy, tmp_path / "policy.onnx", mask=False)
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        assert session.run(["q_values"], {"observation": states})[0] == pytest.approx(q)


@pytest.mark.parametrize("method", ["dqn", "ppo", "linear_q", "q_learning"])
def test_the_constant_counts_again_once_an_action_can_end_the_episode(method):
    """Action 1 pays more, but from some time on it forfeits the 100 of every later step."""
    table, taken = method == "q_learning", []

    def rule(state, action, rng):
        taken.append(action)
        return 0, 100.0 + action, len(taken) > 1_200 and action == 1

    run = qr.train(lambda: Probe(rule, time_limit=5, discrete=table), method=method, steps=6_000, episodes=2)
    assert run.policy(0 if table else seen(0, 1)) == 0


def test_only_a_clear_offset_is_taken_and_a_cost_keeps_some_optimism():
    def offset_of(mean, spread, *episodes):
        offset = RewardOffset(0.9)
        for episode in episodes:
            offset.reached(*episode)
        offset.update(mean + spread * np.tile([-1.0, 1.0], 50))
        return offset.value

    assert offset_of(100, 1) == offset_of(100, 1, (7, True), (7, True), (6, False)) == 100
    assert offset_of(1, 1) == offset_of(-1, 0) == offset_of(100, 1, (7, True), (7, False)) == 0
    assert (offset_of(-100, 1), offset_of(-100, 1, (7, True))) == (-90, -100)
