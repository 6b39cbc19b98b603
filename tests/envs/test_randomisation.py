import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from probes import Probe, fork
from qrover.cli.main import main
from qrover.envs.randomisation import ValueRange
from qrover.envs.simulator import Simulator


class Breeze(gym.Env):
    """One step that pays 10 less the wind."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(2)

    def __init__(self, wind=0.0, blades=3, windy=True, loud=False):
        self.shown = np.float32([wind * windy, blades])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown, {}

    def step(self, action):
        return self.shown, 10 - self.shown[0], True, False, {}


gym.register("Breeze-v0", Breeze, reward_threshold=4)


def starts(problem, **keywords):
    shown = []
    qr.evaluate(lambda observation: shown.append(observation.copy()) or 0, problem, episodes=300, **keywords)
    return np.array(shown)


def test_each_episode_draws_afresh_and_whole_numbers_stay_whole():
    wind, blades = starts("Breeze-v0", vary={"wind": (0, 20), "blades": "2:4"}).T
    assert (len(set(wind)), set(blades)) == (300, {2, 3, 4})
    assert 0 <= wind.min() < 1
    assert 19 < wind.max() <= 20
    assert set(starts(Breeze, vary={"wind": [1, 7]})[:, 0]) == {1, 7}


def test_training_episodes_differ_too_and_the_ranges_survive_a_resume(tmp_path):
    qr.train("Breeze-v0", vary={"wind": (2, 6)}, steps=500, episodes=100, out=tmp_path)
    score = qr.train("Breeze-v0", steps=600, out=tmp_path, resume=True).score
    assert score.high - score.low == pytest.approx(2 * 1.98 * (4 / 12**0.5) / 10, rel=0.2)
    envs = Simulator("Breeze-v0", vary={"wind": "0:20"}).vector_env("training", 1)
    envs.reset(0)
    assert len({envs.step([0])[0].reward for _ in range(10)}) == 10


def test_the_score_across_a_range_shows_where_it_breaks():
    score = qr.evaluate(lambda observation: 0, "Breeze-v0", vary={"wind": (0, 10)})
    assert [band.values for band in score.across] == ["0 to 2", "2 to 4", "4 to 6", "6 to 8", "8 to 10"]
    assert [band.score.mean for band in score.across] == pytest.approx([9, 7, 5, 3, 1], abs=0.3)
    assert [band.breaks for band in score.across] == [False, False, False, True, True]


def test_the_command_prints_the_bands(tmp_path, capsys):
    assert main(f"train Breeze-v0 --vary wind=0:1 --steps 100 --out {tmp_path}".split()) == 0
    assert main(f"evaluate {tmp_path} --vary wind=1,9 --episodes 30".split()) == 0
    assert capsys.readouterr().out.count("breaks") == 1


def test_a_keyword_that_needs_a_switch_gets_it():
    def calm(wind=0.0, loud=False, windy=False):
        return Breeze(wind, windy=windy, loud=loud)

    with pytest.warns(UserWarning, match="wind does nothing without windy=True"):
        assert starts(calm, vary={"wind": (1, 2)})[:, 0].min() >= 1
    assert not starts(calm, vary={"wind": (1, 2)}, env_kwargs={"windy": False})[:, 0].any()


@pytest.mark.parametrize("form", ["Breeze-v0", Breeze(), SyncVectorEnv([Breeze] * 2)])
def test_sensor_noise_has_the_spread_asked_for(form):
    assert starts(form, sensor_noise=0.5).std(0) == pytest.approx([0.5, 0.5], rel=0.15)


def test_a_delayed_action_takes_effect_later():
    echo = Probe(lambda state, action, rng: (0, float(action), False), actions=9)
    envs = Simulator(echo, vary={"action_delay": 2}).vector_env("training", 1)
    envs.reset(0)
    assert [envs.step([action])[0].reward for action in (5, 6, 7, 8, 1)] == [5, 5, 5, 6, 7]


@pytest.mark.parametrize(
    ("problem", "vary", "message"),
    [
        ("Breeze-v0", {"wind": "5:1"}, "low then high"),
        ("Breeze-v0", {"wind": (0, 1, 2)}, "two numbers"),
        ("Breeze-v0", {"gale": (0, 1)}, "cannot be made with"),
        ("Breeze-v0", {"action_delay": (0, 1.5)}, "action_delay takes int values"),
        (Breeze(), {"wind": (0, 1)}, "give an id or a function"),
        (fork(discrete=True), {"sensor_noise": 0.1}, "decimal numbers"),
        (lambda states=1: Probe(fork().rule, states + 1), {"states": (1, 3)}, "changes the observations"),
    ],
)
def test_what_cannot_be_varied_is_refused(problem, vary, message):
    with pytest.raises(qr.InputError, match=message):
        qr.evaluate(lambda observation: 0, problem, vary=vary)


@settings(derandomize=True, deadline=None)
@given(st.from_regex(r"[-+\d.einfa ]{0,6}:[-+\d.einfa :]{0,6}", fullmatch=True), st.sampled_from([1, 1.0]))
def test_a_range_is_refused_or_lies_between_its_ends(text, usual):
    with contextlib.suppress(qr.InputError):
        spread = ValueRange.of("x", text, usual)
        assert [spread.at(0), spread.at(1)] == [float(end) for end in text.split(":")]


def test_a_mask_for_each_option_holds_under_a_delay_and_a_varied_keyword():
    class Dials(Breeze):
        action_space, turn = spaces.MultiDiscrete([10] * 9), 0

        def action_masks(self):
            return np.tile(np.arange(10) == self.turn % 10, 9)

        def step(self, action):
            assert (action == self.turn % 10).all()
            self.turn += 1
            return self.shown, 1.0, self.turn % 3 == 0, False, {}

    simulator = Simulator(Dials, vary={"action_delay": 1, "wind": "0:1"})
    envs = simulator.vector_env("training", 1)
    envs.reset(0)
    assert [envs.step([np.full(9, turn)])[0].reward for turn in range(3)] == [1, 1, 1]
