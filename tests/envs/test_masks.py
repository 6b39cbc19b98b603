"""Masks hold in each form in which the common libraries have them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qrover as qr
from qrover.policies.spaces import hashable

TWO_BY_TWO, PAIR = spaces.MultiDiscrete([2, 2]), [spaces.Discrete(2), spaces.Discrete(3)]


def flags(*values):
    return np.array(values, np.int8)


class OneAllowed(gym.Env):
    """Every action but the `allowed` one would pay 10. `place` says where the mask is given."""

    def __init__(self, place, actions=None, mask=(0, 1, 0), allowed=1, part=None):
        self.place, self.mask, self.allowed = place, mask, allowed
        self.action_space, self.observation_space = actions or spaces.Discrete(3), spaces.Discrete(1)
        if part:
            self.observation_space = spaces.Dict({"obs": spaces.Discrete(1), place: part})
        self.shown = {"obs": 0, place: np.array(mask, part.dtype)} if part else 0
        self.info = {place[5:]: mask} if place.startswith("info ") else {}
        if place in ("method", "attribute"):
            self.action_masks = (lambda: mask) if place == "method" else mask

    def reset(self, *, seed=None, options=None):
        return self.shown, self.info

    def step(self, action):
        assert hashable(action) == self.allowed, "a forbidden action was taken"
        return self.shown, 1.0, True, False, self.info


FORMS = {
    "info": ("info action_mask",),
    "info, in the plural": ("info action_masks",),
    "attribute": ("attribute",),
    "choices side by side, as many as the actions": (
        "method",
        TWO_BY_TWO,
        [True, False, False, True],
        (0, 1),
    ),
    "the same as an array": ("method", TWO_BY_TWO, np.array([True, False, False, True]), (0, 1)),
    "a mask for each choice": ("info action_mask", TWO_BY_TWO, (flags(0, 1), flags(1, 0)), (1, 0)),
    "a dict": (
        "info action_mask",
        spaces.Dict(a=PAIR[0], b=PAIR[1]),
        {"b": flags(0, 0, 1), "a": flags(1, 0)},
        (0, 2),
    ),
    "a tuple with a free part": (
        "info action_mask",
        spaces.Tuple([spaces.Discrete(1), PAIR[1]]),
        (None, flags(0, 1, 0)),
        (0, 1),
    ),
    "fixed bits": ("info action_mask", spaces.MultiBinary(3), flags(1, 0, 1), (1, 0, 1)),
    "two flags a bit": ("method", spaces.MultiBinary(2), np.array([False, True, True, False]), (1, 0)),
    "observed": ("action_mask", None, (0, 1, 0), 1, spaces.Box(0, 1, (3,))),
    "observed as mask": ("mask", None, (0, 1, 0), 1, spaces.MultiBinary(3)),
    "observed for two choices": ("action_mask", TWO_BY_TWO, (0, 1, 1, 0), (1, 0), spaces.MultiBinary(4)),
}
WAYS = {
    "one": lambda make: make(),
    "vector": lambda make: SyncVectorEnv([make] * 2),
    "list of infos": lambda make: gym.wrappers.vector.DictInfoToList(
        SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", FORMS)
def test_no_forbidden_action_is_played_or_advised(form, way):
    env = OneAllowed(*FORMS[form])
    observed = isinstance(env.shown, dict)
    for method in ["dqn"] + ["q_learning"] * (form != "observed"):
        run = qr.train(WAYS[way](lambda: OneAllowed(*FORMS[form])), method=method, steps=20, episodes=2)
        assert hashable(run.policy(env.shown, mask=None if observed else env.mask)) == env.allowed
        if isinstance(env.mask, np.ndarray):
            assert hashable(run.policy.batch([env.shown], env.mask[None])[0]) == env.allowed


def test_a_table_keeps_to_the_mask_of_a_state_that_it_never_met():
    policy = qr.train(OneAllowed(*FORMS["observed as mask"]), steps=20, episodes=2).policy
    assert policy({"obs": 0, "mask": flags(0, 0, 1)}) == 2


def test_sensor_noise_and_delay_leave_an_observed_mask_alone():
    env = OneAllowed(*FORMS["observed"])
    assert qr.train(env, steps=20, episodes=2, sensor_noise=0.5, action_delay=1).score.mean == 1


def test_a_part_named_mask_that_cannot_be_one_is_only_observed():
    env = OneAllowed("mask", spaces.Discrete(1), (0, 0, 0, 0, 0), 0, spaces.MultiBinary(5))
    assert qr.train(env, steps=20, episodes=2).score.mean == 1


@pytest.mark.parametrize("mask", [(0, -np.inf, 0), (0, 1, 2)])
def test_penalties_or_indices_are_not_taken_for_flags(mask):
    with pytest.raises(qr.InputError, match="1 for an allowed action and 0 for a forbidden one"):
        qr.train(OneAllowed("method", mask=mask), steps=20)
