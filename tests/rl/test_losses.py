import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qrover.rl.losses import double_dqn_target, dqn_loss, dqn_target, ppo_loss, reinforce_loss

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
