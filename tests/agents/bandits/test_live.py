import math

import numpy as np
import pytest

import qrover as qr
from qrover.agents.bandits.settings import METHODS
from qrover.api.live_bandit import Bandit


def fed(rewards, method="thompson", **settings):
    bandit = Bandit(list(rewards), method, seed=0, **settings)
    for arm, each in rewards.items():
        for reward in each:
            bandit.update(arm, reward)
    return bandit


@pytest.mark.parametrize("method", METHODS)
def test_untried_arms_come_first(method):
    chances = fed({"a": [1, 1], "b": [], "c": []}, method, epsilon=0).probabilities()
    assert chances == {"a": 0, "b": 0.5, "c": 0.5}


@pytest.mark.parametrize(
    ("pulls", "wins"),
    [
        ([1, 1], [1, 0]),
        ([30, 8, 3], [12, 4, 1]),
        ([20_000, 20_000, 4], [10_000, 10_100, 1]),
        ([900, 5_000], [0, 2]),
    ],
)
def test_thompsons_chances_are_those_of_drawing_from_the_posteriors(pulls, wins):
    bandit = fed({i: [1] * w + [0] * (n - w) for i, (n, w) in enumerate(zip(pulls, wins, strict=True))})
    draws = np.random.default_rng(0).beta(
        np.add(wins, 1), np.subtract(pulls, wins) + 1, (200_000, len(pulls))
    )
    expected = np.bincount(draws.argmax(axis=1)) / len(draws)
    assert list(bandit.probabilities().values()) == pytest.approx(expected, abs=0.01)


def test_gaussian_chances_have_their_closed_form():
    chance = fed({"a": [3.0] * 4, "b": [2.0]}, noise=2).probabilities()["a"]
    assert chance == pytest.approx((1 + math.erf(1 / math.sqrt(2 * 5))) / 2, abs=0.005)


@pytest.mark.parametrize("method", ["thompson", "epsilon_greedy"])
def test_a_choice_is_made_with_the_probability_that_it_states(method):
    bandit = fed({"a": [1, 0, 1], "b": [0, 1], "c": [0]}, method, epsilon=0.3)
    choices = [bandit.choose() for _ in range(5_000)]
    assert len(set(choices)) == 3
    for choice in set(choices):
        assert choices.count(choice) / 5_000 == pytest.approx(choice.probability, abs=0.025)


def test_ucb1_and_kl_ucb_follow_their_indices():
    rewards = {"known": [1] * 90 + [0] * 10, "poor": [0] * 8}  # 1.21 against 1.08; 0.97 against 0.44
    assert fed(rewards, "ucb1").choose() == ("known", 1)
    rewards["poor"] = [0] * 6  # now 1.25, and 0.54
    assert (fed(rewards, "ucb1").choose().arm, fed(rewards, "kl_ucb").choose().arm) == ("poor", "known")


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_gaussian_rewards_of_any_size_need_no_tuning(unit):
    bandit, rng = Bandit(["steady", "rare"], rewards="gaussian", seed=0), np.random.default_rng(0)
    for _ in range(2_000):
        choice = bandit.choose()
        bandit.update(choice, unit * (1 if choice.arm == "steady" else 20 * (rng.random() < 0.2)))
    assert bandit.to_frame()["pulls"][1] > 1_700


def test_choices_are_independent_of_the_users_generator_of_the_same_seed():
    bandit = fed({"a": [], "b": []})
    agreed = [(bandit.choose().arm == "a") == (lot < 0.5) for lot in np.random.default_rng(0).random(400)]
    assert 150 < sum(agreed) < 250


def test_a_loaded_bandit_goes_on_as_the_saved_one(tmp_path):
    bandit = fed({("=1+1", 7): [1, 0], "007": [0.5]})
    loaded = qr.load(bandit.save(tmp_path))
    assert [loaded.choose() for _ in range(20)] == [bandit.choose() for _ in range(20)]


@pytest.mark.parametrize(
    ("arm", "reward", "message"),
    [("a", 5, "gaussian"), ("a", math.nan, "finite"), ("a", None, "finite"), ("z", 1, "no arm 'z'")],
)
def test_a_bad_update_changes_nothing(arm, reward, message):
    bandit = Bandit(["a", "b"])
    with pytest.raises(qr.InputError, match=message):
        bandit.update(arm, reward)
    assert bandit.pulls == 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rewards", ["bernoulli", "gaussian"])
def test_an_arm_that_waits_for_its_first_reward_gets_an_even_share(method, rewards):
    bandit = Bandit(["good", "poor", "new"], method, seed=0, rewards=rewards)
    for i in range(200):
        bandit.update("good", i % 2)
        bandit.update("poor", i % 20 == 0)
    assert bandit.choose().arm == "new"
    choices = [bandit.choose() for _ in range(900)]
    assert {x.probability for x in choices if x.arm == "new"} == {1 / 3}
    assert [x.arm for x in choices].count("new") == pytest.approx(300, abs=45)
    assert [x.arm for x in choices].count("good") > 500
    assert sum(bandit.probabilities().values()) == pytest.approx(1)


def test_every_arm_is_chosen_once_before_any_reward_comes():
    bandit = Bandit(20, seed=0)
    assert sorted(bandit.choose().arm for _ in range(20)) == list(range(20))


def test_an_assumed_value_decides_whether_a_waiting_arm_is_chosen_again():
    for assumed, chance in [(0.9, 0.5), (0.1, 0.0)]:
        bandit = Bandit(2, "greedy", initial_value=assumed, seed=0)
        first, second = bandit.choose(), bandit.choose()
        bandit.update(first, 0.5)
        assert bandit.probabilities()[second.arm] == chance


@pytest.mark.parametrize("method", ["ucb1", "kl_ucb"])
def test_pending_choices_narrow_an_upper_bound(method):
    bandit = fed({"known": [1] * 60 + [0] * 40, "doubtful": [0, 1]}, method)
    chosen = [bandit.choose().arm for _ in range(300)]
    assert chosen[0] == "doubtful"
    assert chosen.count("known") > 150


def test_pending_choices_are_saved(tmp_path):
    bandit = fed({"a": [1, 0], "b": []})
    bandit.choose()
    assert qr.load(bandit.save(tmp_path)).probabilities() == {"a": 0.5, "b": 0.5}


def test_without_a_seed_each_loaded_copy_makes_its_own_choices(tmp_path):
    Bandit(1_000).save(tmp_path)
    one, other = ([bandit.choose() for _ in range(9)] for bandit in (qr.load(tmp_path), qr.load(tmp_path)))
    assert one != other
