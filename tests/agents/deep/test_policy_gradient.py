import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from qrover.agents.deep.policy_gradient import PolicyGradient, clipped_objective

import qrover as qr
from probes import Probe, fork, seen, self_loop
from qrover.agents.deep.collector import Collector, Trajectories
from qrover.agents.deep.ppo import PPO, PPOSettings, Samples
from qrover.agents.linear.search import advantages
from qrover.agents.tabular.settings import Rates
from qrover.envs.simulator import Simulator
from qrover.policies.network import Network


def column(*values):
    return np.array(values)[:, None]


def test_advantages_by_hand():
    """Two steps that terminate, one that a time limit cuts, and one that the rollout cuts."""
    terminated, ended = column(False, True, False, False), column(False, True, True, False)
    rollout = Trajectories(
        None, None, column(1.0, 2.0, 3.0, 4.0), None, terminated, ended, ended | True, None, None
    )
    value, next_value = column(10.0, 20.0, 30.0, 40.0), column(20.0, 999.0, 50.0, 60.0)
    errors = [1 + 10 - 10, 2 - 20, 3 + 25 - 30, 4 + 30 - 40]
    assert advantages(rollout, value, next_value, 0.5, 0.0)[:, 0].tolist() == errors
    assert advantages(rollout, value, next_value, 0.5, 0.5)[:, 0].tolist() == [1 - 18 / 4, *errors[1:]]
    assert advantages(rollout, value, next_value, 0.5, 1.0)[0, 0] == (1 + 0.5 * 2) - 10


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"), [(1.0, 2, 2), (1.5, 2, 0), (0.5, 2, 2), (0.5, -2, 0), (1.5, -2, -2)]
)
def test_clipping_stops_only_moves_that_have_gone_far_enough(ratio, advantage, slope):
    assert jax.grad(clipped_objective)(ratio, advantage, 0.2) == slope


def gradient(continuous, outputs, log_spread, action, mask):
    """Of the objective, for a policy that is only a bias, one sample and an advantage of 2."""
    rule = PolicyGradient(Network(1, (), len(outputs)), Network(1, (), 1), continuous)
    actor = {"weight0": np.zeros((1, len(outputs))), "bias0": np.array(outputs)}, np.array(log_spread)
    x, one = np.zeros((1, 1)), np.ones(1)
    logs, _ = rule.likelihood(actor, x, action, mask)
    both, batch = (
        (actor, rule.critic.unflatten(np.zeros(2))),
        Samples(x, action, mask, logs, 2 * one, one, one),
    )
    ((weights, spread), _), _ = jax.jit(jax.grad(rule.loss, has_aux=True))(
        both, batch, None, Rates(0, np.inf, 0)
    )
    return -np.concatenate([weights["bias0"], spread])


def test_the_softmax_gradient_by_hand():
    found = gradient(False, [0.0, np.log(3), 50.0], [], np.array([0]), np.array([[True, True, False]]))
    assert found == pytest.approx([2 * 0.75, 2 * -0.75, 0])


def test_the_gaussian_gradient_by_hand():
    found = gradient(True, [1.0], [np.log(2)], np.array([[5.0]]), None)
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


def test_continuous_actions_get_ppo_and_stay_in_bounds(tmp_path):
    qr.train(Aim, steps=6_000, out=tmp_path)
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


def test_whole_episodes_are_one_from_each_lane():
    collector = Collector(Simulator(fork), 4, seed=0)
    rollout = collector.collect(lambda *_: (np.zeros(4), [0, 1, 0, 1]), 100, 0, whole_episodes=True)
    assert rollout.live.sum(0).tolist() == [1, 2, 1, 2]
    assert collector.between_episodes


def test_an_unfit_method_names_those_that_would_work():
    with pytest.raises(qr.InputError, match="needs discrete actions.*These would work: ppo, reinforce"):
        qr.train(Aim, method="dqn")
