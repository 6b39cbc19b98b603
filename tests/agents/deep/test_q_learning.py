import jax
import numpy as np
import pytest

from qrover.agents.deep.dqn import DQNHyperparameters, DQNParameters, DQNUpdate, noise_weighted_loss
from qrover.agents.deep.replay import ReplayBatch
from qrover.policies.network import Network


def test_one_update_by_hand():
    update = DQNUpdate(Network(1, (), 2), double=False, noise_weighting=False)
    weights = DQNParameters.initial(np.array([1, 3, 0, 0], np.float32))  # Q = (x, 3x)
    one = np.ones((1, 1), np.float32)
    batch = ReplayBatch(one, np.array([0]), np.array([2.0]), np.array([0.5]), 2 * one, np.ones((1, 2), bool))
    new, error = jax.jit(update.step)(weights, batch, None, DQNHyperparameters(1.0, 0.1, 0.0, 0.25))
    assert error == pytest.approx((2 + 0.5 * 6 - 1) ** 2)
    assert new.online == pytest.approx([1.1, 3, 0.1, 0], abs=1e-5)  # Adam's first step is the rate itself
    assert new.target == pytest.approx([1.025, 3, 0.025, 0], abs=1e-5)


def test_noise_weighting_is_least_at_the_mean_of_skewed_targets():
    targets = np.array([1.0] * 9 + [-19.0])
    slope = jax.jit(jax.grad(lambda q: noise_weighted_loss(q - targets, np.zeros(10))))
    assert slope(-1.1) < 0 < slope(-0.9)
