import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from control_tasks import Dials
from qrover.envs.inspection import translate
from qrover.policies.heads import ActionHeads


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"forbid": "options"},
        {"forbid": "parts", "mixed": True, "sizes": (3, 5, 4)},
        {"forbid": "joint", "sizes": (3, 5, 4, 4)},
    ],
    ids=["16 million actions", "masks of options", "mixed", "a mask of joint actions"],
)
def test_each_part_is_learned_and_no_forbidden_action_is_taken(keywords, tmp_path):
    run = qr.train(lambda: Dials(**keywords), steps=12_000, episodes=20, out=tmp_path)
    assert run.settings["method"] == "ppo"
    assert run.score.mean > 0.9
    assert qr.evaluate(qr.load(tmp_path), Dials(**keywords), episodes=20).mean > 0.9


def test_a_vector_keeps_its_idle_copies_to_their_masks():
    vector = gym.vector.SyncVectorEnv([lambda: Dials(forbid="options")] * 3)
    assert qr.train(vector, steps=700, episodes=4).score.count == 4


def test_methods_that_list_the_actions_say_which_would_work():
    with pytest.raises(qr.InputError, match="dqn takes at most 100,000 actions.*would work: ppo, reinforce"):
        qr.train(Dials, method="dqn")
    assert qr.train(lambda: Dials((3, 3)), steps=10, episodes=2).settings["method"] == "dqn"


def test_a_mask_must_leave_each_choice_an_option():
    policy = qr.train(Dials, steps=10, episodes=2).policy
    with pytest.raises(qr.InputError, match="allows no action"):
        policy([0.0], mask=np.arange(48) > 3)
    with pytest.raises(qr.InputError, match="7 flags, but there are choices with 48 options"):
        policy([0.0], mask=np.ones(7, bool))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(0, 999))
def test_draws_under_a_joint_mask_are_allowed_and_follow_the_stated_chances(sizes, seed):
    space, rng = translate(spaces.MultiDiscrete(sizes), "action"), np.random.default_rng(seed)
    heads, logits, mask = ActionHeads(space), rng.normal(size=sum(sizes)), rng.random(space.count) < 0.5
    mask[rng.integers(space.count)] = True
    digits, _ = heads.choose(logits + rng.gumbel(size=(4_000, len(logits))), np.tile(mask, (4_000, 1)))
    shares = np.bincount(np.ravel_multi_index(digits.T, sizes), minlength=space.count) / 4_000
    assert not shares[~mask].any()
    assert shares == pytest.approx(heads.joint_probabilities(logits, mask), abs=0.035)


@pytest.mark.parametrize(("low", "high"), [(-2, 5), (-2, np.inf), (-np.inf, 5), (-np.inf, np.inf)])
def test_an_action_gives_back_the_outputs_that_made_it(low, high):
    parts = spaces.Dict(
        a=spaces.Box(low, high, (2,)), b=spaces.MultiBinary(3), c=spaces.Discrete(4, start=-1)
    )
    heads = ActionHeads(translate(parts, "action"))
    outputs, digits = np.array([[-0.7, 0.4]]), np.array([[1, 0, 1, 3]])
    (action,) = heads.actions(outputs, digits)
    assert parts.contains(action)
    assert heads.of_actions([action]) == pytest.approx(np.c_[outputs, digits], abs=1e-4)
