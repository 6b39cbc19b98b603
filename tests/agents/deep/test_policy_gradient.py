import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from probes import Probe, fork, seen, self_loop
from qrover.agents.deep.collector import Collector
from qrover.agents.deep.ppo import (
    PPO,
    PolicyGradientHyperparameters,
    PolicyGradientUpdate,
    PPOSettings,
    Samples,
)
from qrover.envs.simulator import Simulator
from qrover.policies.heads import ActionHeads
from qrover.policies.network import Network
from qrover.policies.spaces import Box, Discrete


def gradient(space, outputs, log_spread, action, mask):
    """Of the objective, for a policy that is only a bias, one sample and an advantage of 2."""
    update = PolicyGradientUpdate(
        Network(1, (), len(outputs)), Network(1, (), 1), ActionHeads(space), clipped=False
    )
    actor = {"weight0": np.zeros((1, len(outputs))), "bias0": np.array(outputs)}, np.array(log_spread)
    x, one = np.zeros((1, 1)), np.ones(1)
    logs, _ = update.log_probability_and_entropy(actor, x, action, mask)
    critic, batch = update.critic.unflatten(np.zeros(2)), Samples(x, action, mask, logs, 2 * one, one, one)
    (weights, spread), _ = jax.jit(jax.grad(update.loss, has_aux=True))(
        actor, critic, batch, None, PolicyGradientHyperparameters(0, np.inf, 0)
    )
    return -np.concatenate([weights["bias0"], spread])


def test_the_softmax_gradient_by_hand():
    found = gradient(
        Discrete((3,), (0,)), [0.0, np.log(3), 50.0], [], np.array([[0]]), np.array([[[True, True, False]]])
    )
    assert found == pytest.approx([2 * 0.75, 2 * -0.75, 0])


def test_the_gaussian_gradient_by_hand():
    found = gradient(Box((1,), (-1,), (1,)), [1.0], [np.log(2)], np.array([[5.0]]), None)
    assert found == pytest.approx([2 * 4 / 2**2, 2 * (4**2 / 2**2 - 1)])


@pytest.mark.parametrize("method", ["ppo", "reinforce"])
def test_a_delayed_reward_is_found_within_a_mask(method):
    def masked():
        return Probe(fork().rule, states=2, actions=3, mask=lambda state: [1, 1, 0])

    run = qr.train(masked, method=method, steps=8_000, episodes=4)
    assert run.score.mean == 4
    chances = run.policy.probabilities(seen(0, 2), mask=[1, 1, 0])
    assert (chances[2], sum(chances.values())) == (0, pytest.approx(1))
    assert chances[1] > 0.8


def test_the_critic_bootstraps_through_a_time_limit():
    run = qr.train(self_loop, method="ppo", steps=16_000, discount=0.5, episodes=2)
    assert run.history["predicted"][-1] == pytest.approx(2, abs=0.05)


class Aim(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.float32([100, -1]), np.float32([200, 1]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        return self.shown, action[1] - abs(action[0] - 150 - 30 * self.shown[0]) / 20, True, False, {}


def test_continuous_actions_stay_in_bounds(tmp_path):
    qr.train(Aim, method="ppo", steps=6_000, out=tmp_path)
    qr.train(Aim, steps=14_000, out=tmp_path, resume=True)
    run = qr.load(tmp_path)
    assert run.settings["method"] == "ppo"
    np.testing.assert_allclose(run.policy.batch([[-0.5], [0.5]]), [[135, 1], [165, 1]], rtol=0.05)


class Tightrope(Aim):
    """Any stray move costs where the observation is positive, and none does elsewhere."""

    def step(self, action):
        return self.shown, -float(self.shown[0] > 0) * abs(action[1]), True, False, {}


@pytest.mark.parametrize(("by_state", "least", "most"), [(True, 3, np.inf), (False, 0.8, 1.25)])
def test_exploring_is_careful_only_where_noise_costs(by_state, least, most):
    learner = PPO(Simulator(Tightrope), PPOSettings(noise_by_state=by_state), 0, None)
    while learner.steps < 8_000:
        learner.advance(8_000)
    free, careful = (
        learner._act(np.full((1_000, 1), x, np.float32), None)[0][:, 1].std() for x in (-0.5, 0.5)
    )
    assert least < free / careful < most


def test_a_stochastic_policy_draws_by_its_probabilities():
    policy = qr.train(fork, method="reinforce", steps=200, stochastic=True, episodes=2).policy
    drawn = policy.sample([seen(0, 2)] * 4_000, np.random.default_rng(0))
    assert 0.1 < drawn.mean() < 0.9
    assert drawn.mean() == pytest.approx(policy.probabilities(seen(0, 2))[1], abs=0.03)


def test_whole_episodes_are_one_from_each_env():
    collector = Collector(Simulator(fork), 4, seed=0, whole_episodes=True)
    rollout = collector.collect(lambda *_: (np.zeros(4), [0, 1, 0, 1]), 100, 0)
    assert rollout.valid.sum(0).tolist() == [1, 2, 1, 2]
    assert not collector.rollout.running


def test_an_unfit_method_names_those_that_would_work():
    with pytest.raises(qr.InputError, match="needs discrete actions.*These would work: sac, ppo, reinforce"):
        qr.train(Aim, method="dqn")
