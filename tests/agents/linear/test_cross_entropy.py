import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from probes import Probe, fork, seen
from qrover.agents.linear.cross_entropy import Gaussian, elite_shares, relative_returns

WORTH = np.array([1.0, -2.0, 0.5])


class Offers(gym.Env):
    """Five rounds of picking one of four offers. The mask bars one, and a shared bonus hides their worth."""

    observation_space = spaces.Dict(action_features=spaces.Box(-np.inf, np.inf, (4, 3)))
    action_space = spaces.Discrete(4)

    def __init__(self, units=(1, 1, 1)):
        self.units, self.steps_taken = np.array(units), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self._deal()

    def step(self, action):
        assert self.mask[action]
        reward = self.offers[action] @ WORTH + 100 * self.np_random.normal()
        self.round, self.steps_taken = self.round + 1, self.steps_taken + 1
        observation, info = self._deal()
        return observation, reward, self.round == 5, False, info

    def _deal(self):
        self.offers, self.mask = self.np_random.normal(size=(4, 3)), np.arange(4) != self.round % 4
        return {"action_features": (self.offers * self.units).astype(np.float32)}, {"action_mask": self.mask}


class WholeOffers(Offers):
    def play_linear(self, weights, seed, max_steps):
        env, rewards, ended = Offers(), [], False
        observation, info = env.reset(seed=seed)
        while not ended and len(rewards) < max_steps:
            scores = np.where(info["action_mask"], observation["action_features"] @ weights, -np.inf)
            observation, reward, ended, _, info = env.step(scores.argmax())
            rewards.append(reward)
        return rewards, ended


def searched(env, **settings):
    """The learner's own latest weights: the run's policy is picked by noisy trials."""
    latest = []
    qr.train(env, episodes=2, callback=lambda progress: latest.append(progress.current), **settings)
    return latest[0].weights


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_ties_divide_the_last_places_of_the_elite():
    assert elite_shares(np.array([5, 1, 1, 0, 1, 1]), 0.5) == pytest.approx(
        [1 / 3, 1 / 6, 1 / 6, 0, 1 / 6, 1 / 6]
    )


def test_a_return_is_judged_against_those_with_the_same_luck():
    group = np.array([0, 1, 0, 1, 0])
    assert relative_returns(np.array([1.0, 100, 2, 104, 6]), group).tolist() == [-2, -2, -1, 2, 3]
    assert not relative_returns(np.full(5, 0.1), group).any()


def test_the_gaussian_moves_to_the_elite_and_stays_wide_along_the_way():
    moved = Gaussian(np.ones(2), np.diag([1.0, 3.0])).refitted(
        np.array([[2.0, 0], [9, 9]]), np.array([1.0, 0])
    )
    rate = 0.3 / 3.5
    assert moved.mean.tolist() == [3, 1]
    assert moved.root @ moved.root.T == pytest.approx(np.diag([1 + 3 * rate, 9 * (1 - rate)]))


def test_weights_start_at_zero():
    assert not qr.train(Offers, steps=10, episodes=2).policy.weights.any()


@pytest.mark.parametrize("units", [(1, 1, 1), (1e4, 1, 1e-4)])
def test_it_finds_what_features_are_worth_through_noise_in_any_units(units):
    assert cosine(searched(lambda: Offers(units), steps=4_000) * units, WORTH) > 0.99


def test_many_envs_one_env_and_whole_episodes_give_one_result():
    env = WholeOffers()
    weights = [searched(each, steps=1_003) for each in (Offers, Offers(), env)]
    assert weights[0].any()
    assert weights[0] == pytest.approx(weights[1])
    assert weights[0] == pytest.approx(weights[2])
    assert env.steps_taken < 500  # only the random play


def test_whole_episodes_are_not_used_where_the_game_may_have_been_changed():
    class Doubled(WholeOffers):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 2 * reward, *rest

    policy = qr.train(Offers, steps=400, episodes=2).policy
    plain = qr.evaluate(policy, Offers, episodes=40).mean
    assert qr.evaluate(policy, WholeOffers, episodes=40).mean == pytest.approx(plain)
    for env in (Doubled(), gym.wrappers.TransformReward(WholeOffers(), lambda reward: 2 * reward)):
        assert qr.evaluate(policy, env, episodes=40).mean == pytest.approx(2 * plain)


def test_the_number_of_cores_changes_nothing(monkeypatch):
    results = []
    for cores in (1, 3):
        monkeypatch.setattr("qrover.envs.evaluation.core_count", lambda cores=cores: cores)
        results.append(searched(qr.problems.tetris(5), steps=10_000).tolist())
    assert results[0] == results[1]


def test_resumed_equals_unbroken(tmp_path):
    qr.train(Offers, steps=400, episodes=2, out=tmp_path / "run")
    resumed = searched(Offers, steps=1_200, out=tmp_path / "run", resume=True)
    assert resumed == pytest.approx(searched(Offers, steps=1_200))


@pytest.mark.parametrize(("discount", "action"), [(1.0, 1), (0.1, 0)])
def test_the_discount_decides_whether_to_wait(discount, action):
    run = qr.train(fork(), method="cross_entropy", discount=discount, max_steps=20_000)
    assert (run.policy(seen(0, 2)), run.stopped) == (action, "settled")


def test_a_generation_that_misses_a_rare_reward_has_not_settled():
    env = Probe(lambda state, action, rng: (0, float(env.steps_taken == 510), True))
    run = qr.train(env, method="cross_entropy", max_steps=400, episodes=2)
    assert run.policy.weights.any()
    assert run.stopped == "budget"


def test_on_a_model_its_scores_are_not_shown_as_values(tmp_path):
    options = {"discount": 0.5, "steps": 4_000, "episodes": 2, "max_episode_steps": 20}
    mdp = qr.problems.forest()
    run = qr.train(mdp, method="cross_entropy", out=tmp_path / "run", **options)
    assert np.isnan(run.policy.q).all()
    assert qr.evaluate(qr.load(tmp_path / "run").policy, mdp, discount=0.5).values[0] == pytest.approx(
        qr.solve(mdp, discount=0.5).values[0], rel=0.01
    )


def test_it_balances_the_pole():
    run = qr.train("CartPole-v1", method="cross_entropy", episodes=20)
    assert run.stopped == "target"
    assert run.score.mean > 475


def test_a_bad_matrix_of_features_is_refused():
    env = Offers()
    env.observation_space = spaces.Dict(action_features=spaces.Box(-1, 1, (3, 4)))
    with pytest.raises(qr.InputError, match="a row for each of the 4 actions"):
        qr.train(env)
