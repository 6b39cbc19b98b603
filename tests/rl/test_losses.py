import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qrover.rl.losses import (
    double_dqn_target,
    dqn_loss,
    dqn_target,
    large_margin_loss,
    ppo_loss,
    reinforce_loss,
    sac_actor_loss,
    soft_q_target,
    squashed_gaussian,
)

TARGET_Q, ALLOWED = np.array([[90.0, 10.0, 70.0]]), np.array([[False, True, True]])


def test_the_dqn_target_takes_the_best_allowed_value():
    assert dqn_target(1.0, 0.5, TARGET_Q, ALLOWED) == pytest.approx([36.0])
    assert dqn_target(1.0, 0.0, TARGET_Q, ALLOWED) == pytest.approx([1.0])


def test_the_double_target_values_the_allowed_choice_of_the_online_network():
    assert double_dqn_target(1.0, 0.5, TARGET_Q, np.array([[9.0, 2.0, 1.0]]), ALLOWED) == pytest.approx([6.0])


def test_the_dqn_loss_counts_only_the_actions_taken():
    q = np.array([[1.0, 99.0], [99.0, 5.0]])
    assert dqn_loss(q, np.array([0, 1]), np.array([4.0, 4.0])) == (9 + 1) / 2


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"), [(1.0, 2, 2), (1.5, 2, 0), (0.5, 2, 1), (0.5, -2, 0), (1.5, -2, -3)]
)
def test_clipping_stops_only_moves_that_have_gone_far_enough(ratio, advantage, slope):
    gradient = jax.grad(lambda log_probability: ppo_loss(log_probability, 0.0, advantage, 0.2, jnp))
    assert -gradient(np.log(ratio)) == pytest.approx(slope)


def test_before_the_policy_has_moved_ppo_has_the_gradient_of_reinforce():
    ppo = jax.grad(lambda log_probability: ppo_loss(log_probability, -0.7, 3.0, 0.2, jnp))(-0.7)
    assert ppo == jax.grad(reinforce_loss)(-0.7, 3.0) == -3


@pytest.mark.parametrize(("mean", "log_std"), [(0.0, 0.0), (1.5, -1.0), (-0.7, 0.3)])
def test_the_squashed_gaussian_has_the_density_of_its_draws(mean, log_std):
    noise = np.linspace(-4, 4, 4_001)[:, None]
    action, log_probability = squashed_gaussian(np.array([mean]), np.array([log_std]), noise)
    normal = np.exp(-(noise[:, 0] ** 2) / 2) / np.sqrt(2 * np.pi)
    slope = np.gradient(action[:, 0], noise[:, 0])
    assert np.exp(log_probability[1:-1]) == pytest.approx((normal / slope)[1:-1], rel=1e-3)
    assert np.isfinite(squashed_gaussian(np.array([50.0]), np.zeros(1), np.zeros(1))[1])


def test_the_soft_target_and_the_actors_loss_by_hand():
    assert soft_q_target(1.0, 0.5, 10.0, -2.0, 0.25) == 1 + 0.5 * 10.5
    assert soft_q_target(1.0, 0.0, 10.0, -2.0, 0.25) == 1
    assert sac_actor_loss(10.0, -2.0, 0.25) == -10.5


def test_the_margin_loss_is_0_once_the_demonstrated_action_leads_by_the_margin():
    q = np.array([[3.0, 1.0, 2.0], [3.0, 2.75, 0.0], [1.0, 2.0, 0.0]])
    assert large_margin_loss(q, np.zeros(3, int), 0.5).tolist() == [0, 0.25, 1.5]
