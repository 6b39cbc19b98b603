import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from probes import Probe, fork, one_choice, seen, self_loop


def learn(problem, steps=4_000, **settings):
    return qr.train(problem, method="dqn", steps=steps, episodes=4, **settings)


@pytest.mark.parametrize("preset", ["tuned", "textbook"])
def test_a_time_limit_still_bootstraps(preset):
    run = learn(self_loop, steps=12_000 if preset == "textbook" else 4_000, discount=0.75, preset=preset)
    assert run.policy.q_values(seen(0, 1)).max() == pytest.approx(4.0, abs=0.05)  # 1.0 if it were an ending


def test_termination_wins_over_a_time_limit():
    run = learn(lambda: one_choice(1.0, 2.0, time_limit=1), discount=0.75)
    assert run.policy.q_values(seen(0, 1)) == pytest.approx([1, 2], abs=0.05)


def test_exploration_does_not_leak_into_multi_step_targets():
    run = learn(fork, steps=12_000, discount=0.5)
    assert run.policy.q_values(seen(0, 2)) == pytest.approx([1, 2], abs=0.1)
    assert run.policy.q_values(seen(1, 2)) == pytest.approx([-4, 4], abs=0.2)


@pytest.mark.parametrize("size", [1e-4, 1e5])
def test_rewards_of_any_size_are_learned(size):
    run = learn(lambda: one_choice(size, 3 * size))
    assert run.policy.q_values(seen(0, 1)) == pytest.approx([size, 3 * size], abs=0.1 * size)


def test_a_rare_large_loss_counts_in_full():
    def gamble(state, action, rng):
        return 0, (-29.0 if rng.random() < 0.1 else 1.0) if action else 0.0, True

    run = learn(lambda: Probe(gamble), steps=10_000)
    assert run.policy.q_values(seen(0, 1)) == pytest.approx([0, -2], abs=0.7)  # a Huber loss gives about +1


def test_a_mask_holds_in_exploration_choice_and_target():
    def rule(state, action, rng):
        return (1, 0.0, False) if state == 0 else (2, -5.0, True)

    masks = [[1, 1], [0, 1], [0, 0]]
    run = learn(lambda: Probe(rule, states=3, mask=masks.__getitem__), discount=0.8)
    assert run.policy.q_values(seen(0, 3)) == pytest.approx([-4, -4], abs=0.1)
    assert run.policy(seen(1, 3), mask=masks[1]) == 1


class Composite(gym.Env):
    """Pays 1 for each part of the action that repeats its part of the observation."""

    observation_space = spaces.Dict(
        side=spaces.Discrete(2, start=5), rest=spaces.Tuple([spaces.MultiBinary(1), spaces.Box(-1, 1, (2,))])
    )
    action_space = spaces.MultiDiscrete([2, 2], start=[5, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        side, bit = self.np_random.integers(2, size=2)
        self.shown = {"side": 5 + side, "rest": (np.array([bit], np.int8), np.zeros(2, np.float32))}
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        return self.shown, np.sum(action == [self.shown["side"], self.shown["rest"][0][0]]), True, False, {}


def test_composite_spaces_and_offsets_survive_saving(tmp_path):
    assert learn(Composite, out=tmp_path).score.mean == 2
    policy = qr.load(tmp_path).policy
    observation = {"side": 6, "rest": ([0], [0.0, 0.0])}
    assert policy(observation).tolist() == [6, 0]
    assert policy(observation, mask=([1, 0], [1, 1])).tolist() == [5, 0]
    assert policy.probabilities(observation) == {(5, 0): 0, (5, 1): 0, (6, 0): 1, (6, 1): 0}


def test_a_seed_repeats_and_another_differs():
    first, again, other = (learn("CartPole-v1", steps=2_500, seed=seed) for seed in (1, 1, 2))
    assert first.history.equals(again.history)
    assert np.array_equal(first.policy.q_values(np.ones(4)), again.policy.q_values(np.ones(4)))
    assert not first.history.equals(other.history)


def test_the_textbook_preset_is_the_textbooks():
    run = learn(self_loop, steps=600, preset="textbook")
    assert {name: weight.shape for name, weight in run.policy.weights.items() if "weight" in name} == {
        "weight0": (1, 64),
        "weight1": (64, 64),
        "weight2": (64, 2),
    }
    last = run.history.row(-1, named=True)
    assert last["episodes"] == 600
    assert last["epsilon"] == pytest.approx(0.01 + 0.99 * math.exp(-0.005 * 600))


def test_the_defaults_balance_the_pole():
    run = qr.train("CartPole-v1", episodes=30)
    assert (run.stopped, run.target) == ("target", 475)
    assert run.score.mean >= 475
