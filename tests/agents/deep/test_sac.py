import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from control_tasks import Aim, FarGoal, Reach
from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.hindsight import Hindsight
from qrover.agents.deep.sparse_rewards import SparseRewardTest
from qrover.envs.simulator import Simulator

QUICK = {"episodes": 20, "warmup_steps": 500}


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (1e6, 3e6)])
def test_it_is_the_default_and_finds_the_best_action_of_each_state_in_any_unit(low, high):
    run = qr.train(lambda: Aim(low, high), steps=3_000, **QUICK)
    assert run.settings["method"] == "sac"
    for target in (-0.6, 0.0, 0.6):
        share = (run.policy([target])[0] - low) / (high - low)
        assert 2 * share - 1 == pytest.approx(target, abs=0.1)


def test_actions_without_bounds_and_images_go_to_ppo():
    assert qr.train(lambda: Aim(-np.inf, np.inf), steps=10, episodes=2).settings["method"] == "ppo"
    with pytest.raises(qr.InputError, match="sac needs continuous actions with bounds.*would work: ppo"):
        qr.train(lambda: Aim(-np.inf, np.inf), method="sac")
    picture = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    with pytest.raises(qr.InputError, match="sac takes no images"):
        qr.train(gym.wrappers.TransformObservation(Aim(), lambda _: picture.sample(), picture), method="sac")


def test_a_reward_that_needs_a_long_costly_push_is_found():
    assert qr.train(FarGoal, steps=6_000, **QUICK).score.mean > 5


def test_a_seed_fixes_the_result_and_a_run_resumes(tmp_path):
    first, second = (qr.train(Aim, steps=1_000, out=tmp_path / name, **QUICK) for name in "ab")
    assert first.score == second.score
    longer = qr.train(Aim, out=tmp_path / "a", resume=True, steps=2_000)
    assert longer.steps == 2_000
    assert longer.score.mean > -0.02
    assert qr.load(tmp_path / "a").policy([0.3]) == longer.policy([0.3])


@pytest.mark.parametrize(
    ("reward", "sparse"),
    [
        (lambda action, rng: np.full(len(action), -1.0), True),
        (lambda action, rng: 3 - 0.1 * (action**2).sum(1), True),
        (lambda action, rng: 1e3 + rng.normal(size=len(action)), False),
        (lambda action, rng: 1e-6 * (rng.random(len(action)) < 0.1), False),
    ],
)
def test_rewards_are_sparse_while_the_action_alone_explains_them(reward, sparse):
    test, rng = SparseRewardTest(), np.random.default_rng(0)
    for _ in range(10):
        action = rng.uniform(-1, 1, (20, 2))
        test.add(action, reward(action, rng).astype(np.float32), np.zeros(20, bool))
    assert test.sparse == sparse


def test_a_sparse_goal_is_learned_with_hindsight_and_not_without():
    with_it, without = (qr.train(Reach, steps=4_000, hindsight=n, **QUICK) for n in (4, 0))
    assert with_it.metrics["is_success"].mean >= 0.9
    assert without.metrics["is_success"].mean <= 0.5


def one_episode(env, steps):
    simulator, seen, rewards = Simulator(env), [env.reset(seed=0)[0]], []
    for _ in range(steps):
        observation, reward, *_ = env.step(np.full(3, 0.5))
        seen, rewards = [*seen, observation], [*rewards, reward]
    features, last = simulator.observations.encode(seen)[:, None], np.arange(steps)[:, None] == steps - 1
    columns = features[:-1], np.zeros((steps, 1, 3)), np.c_[rewards], features[1:], last & False, last
    return Hindsight.of(simulator, 3, 0.9), Trajectories(*columns, np.ones((steps, 1), bool), None)


@pytest.mark.parametrize("batched", [True, False])
def test_each_copy_has_a_goal_from_later_in_its_episode_and_that_goals_reward(batched):
    env = Reach(batched)
    hindsight, episode = one_episode(env, 10)
    (copies,) = hindsight.relabelled(episode, None, np.random.default_rng(0))
    reached = episode.next_observation[:, 0, :3].tolist()
    assert len(copies.reward) == 30
    for before, after, reward in zip(copies.observation, copies.next_observation, copies.reward, strict=True):
        assert before[3:6].tolist() == after[3:6].tolist()
        assert reached.index(after[3:6].tolist()) >= reached.index(after[:3].tolist())
        assert reward == env.compute_reward(after[:3], after[3:6], {})
    assert set(copies.reward) == {0, -1}


def test_rewards_that_a_wrapper_changed_are_not_mixed_with_those_of_compute_reward():
    hindsight, episode = one_episode(gym.wrappers.TransformReward(Reach(), lambda x: x + 5), 10)
    with pytest.warns(UserWarning, match="without hindsight goals"):
        assert not list(hindsight.relabelled(episode, None, np.random.default_rng(0)))
