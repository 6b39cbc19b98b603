import shutil

import gymnasium as gym
import numpy as np
import pytest

import qrover as qr
from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.replay import NStep, ReplayBuffer, n_step_transitions, one_step_transitions
from qrover.feedback.bradley_terry import fit_ensemble
from qrover.feedback.comparisons import Answer, Segment
from qrover.feedback.inputs import SimulatorInputs
from qrover.policies.spaces import Box, Discrete


class Slider(gym.Env):
    """A point on a line, beside a number that means nothing. Far to the left, the episode ends."""

    observation_space = gym.spaces.Box(-2, 2, (2,))

    def __init__(self, continuous=False, pay=1.0):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(3, start=-1)
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-0.5, 0.5), 0
        return self.seen(), {}

    def seen(self):
        return np.float32([self.x, self.np_random.uniform(-1, 1)])

    def step(self, action):
        self.x, self.steps = min(self.x + 0.1 * float(np.sum(action)), 2), self.steps + 1
        return self.seen(), self.pay * self.x, self.x < -1, self.steps == 30, {"x": self.x}


def judge_by(worth):
    return lambda a, b: None if worth(a) == worth(b) else int(worth(b) > worth(a))


near_a_half = judge_by(lambda clip: sum(2 - abs(info["x"] - 0.5) for info in clip.infos))


def teach(problem=Slider, judge=near_a_half, **keywords):
    return qr.train(
        problem, preferences=judge, **{"comparisons": 80, "steps": 8_000, "episodes": 10} | keywords
    )


@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_what_the_judge_wants_and_says_what_that_is(continuous, tmp_path):
    asked = []
    run = teach(
        judge=lambda a, b: asked.append(a) or near_a_half(a, b), env_kwargs={"continuous": continuous}
    )
    assert run.metrics["x"].mean == pytest.approx(0.5, abs=0.25)
    assert len(asked) == run.preferences.comparisons == 80
    assert len(asked[0].observations) == len(asked[0].actions) == len(asked[0].infos)
    assert run.preferences.depends_on["observation[0]"] > 5 * run.preferences.depends_on["observation[1]"]
    loaded, still = qr.load(run.save(tmp_path / "run")), [0.0] if continuous else 0
    rewards = [loaded.reward_model([x, 0], still, [x, 0]) for x in (-0.5, 0.5, 1.5)]
    assert rewards[0] < rewards[1] > rewards[2]
    assert (loaded.preferences, str(loaded)) == (run.preferences, str(run))
    assert "which took no part" in str(run)
    assert "return" not in run.history.columns
    assert "What the reward depends on" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("init", [False, True])
def test_the_simulators_reward_changes_nothing(init):
    def weights(pay):
        shown = qr.Log.record(lambda state: int(state[0] < 0.5), Slider(pay=pay), 3) if init else None
        return teach(Slider(pay=pay), steps=2_000, comparisons=30, init=shown).policy.to_stored().arrays

    first, second = weights(1.0), weights(-100.0)
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(("sign", "ends"), [(1, False), (-1, True)])
def test_whether_to_end_is_the_judges_to_say(sign, ends):
    run = teach(judge=judge_by(lambda clip: sign * len(clip)))
    assert (run.metrics["x"].mean < -1) == ends


@pytest.mark.parametrize("method", [None, "q_learning"])
def test_a_table_goes_where_the_judge_wants_and_not_where_the_model_pays(method):
    run = teach(
        qr.problems.mars_rover(),
        judge_by(lambda clip: list(clip.observations).count(3) / len(clip)),
        method=method,
        discount=0.9,
        max_episode_steps=12,
    )
    assert [run.policy(state) for state in (2, 4, 5)] == ["right", "left", "left"]


def test_a_table_keeps_to_its_masks():
    run = teach("Taxi-v4", judge_by(lambda clip: clip.rewards.sum()), comparisons=20, steps=3_000)
    assert run.details == {"sampled": False}
    assert run.score.mean >= -200  # a forbidden action costs 10


@pytest.mark.parametrize("given", [33, 78])
def test_answers_outlive_a_crash_and_serve_another_run(given, tmp_path):
    asked, out = [], tmp_path / "run"

    def tires(a, b):
        if len(asked) == given:
            raise KeyboardInterrupt
        asked.append(a)
        return near_a_half(a, b)

    with pytest.raises(qr.Interrupted):
        teach(judge=tires, out=out)
    with pytest.raises(qr.InputError, match=r"Give it again.*preferences="):
        qr.train(Slider, out=out, resume=True)
    later = []
    run = qr.train(
        Slider, preferences=lambda a, b: later.append(a) or near_a_half(a, b), out=out, resume=True
    )
    assert (len(later), run.preferences.comparisons, run.steps) == (80 - given, 80, 8_000)
    for source in (out, run):
        reused = qr.train(Slider, answers=source, steps=8_000, seed=1, episodes=10)
        assert reused.metrics["x"].mean == pytest.approx(0.5, abs=0.25)
    with pytest.raises(qr.InputError, match="other observations or actions"):
        qr.train("CartPole-v1", answers=out)
    with pytest.raises(qr.InputError, match="need more steps too"):
        teach(out=out, resume=True, comparisons=100)
    with pytest.raises(qr.InputError, match="cannot be drawn"):
        teach(judge="browser", out=out, overwrite=True)
    assert len(list(out.glob("answers/*"))) == 80
    teach(steps=200, comparisons=10, out=out, overwrite=True)
    assert len(list(out.glob("earlier-1/answers/*"))) == 80


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"judge": lambda a, b: "a"}, "must give 0 for the first"),
        ({"judge": "me"}, "a function of two clips"),
        ({"judge": "browser"}, "cannot be drawn"),
        ({"judge": None}, "comparisons goes with preferences"),
        ({"method": "ppo"}, "ppo takes no preferences.*dqn"),
        ({"target": 3}, "would choose by the simulator"),
        ({"comparisons": 3}, "at least 10"),
    ],
)
def test_what_cannot_work_is_explained(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qr.InputError, match=message):
        teach(**keywords)


def test_relabelled_replay_is_as_if_it_had_been_filled_with_the_new_rewards():
    def filled(pay):
        rng, buffer = np.random.default_rng(0), ReplayBuffer(70, 1, "f4", 2, True, linked=True)
        for _ in range(4):
            seen, valid, done, explored = (
                rng.normal(size=(10, 3, 1)),
                *(rng.random((3, 10, 3)) < [[[0.9]], [[0.1]], [[0.1]]]),
            )
            steps = Trajectories(seen, 0 * valid, pay * seen[..., 0], seen, done, done | ~valid, valid, None)
            buffer.link(n_step_transitions(steps, 0.9, 2, explored).n_step_offset[valid])
            joined = NStep._make(x[valid] for x in n_step_transitions(steps, 0.9, 5, explored))
            buffer.add(one_step_transitions(steps, 0.9), joined)
        return buffer

    relabelled, expected = filled(0.0), filled(3.0)
    relabelled.relabel(lambda steps: 3 * steps.observation[:, 0], 0.9)
    assert relabelled.columns["n_step_reward"] == pytest.approx(expected.columns["n_step_reward"], abs=1e-5)


def test_the_fit_finds_the_judges_slips_and_a_return_is_the_sum_of_its_rewards():
    rng, inputs = np.random.default_rng(0), SimulatorInputs(Box((3,), (-9,), (9,)), Discrete((2,), (0,)))
    clips = [Segment(rng.normal(size=(6, 3)), rng.integers(2, size=(5, 1)), i % 3 == 0) for i in range(1_200)]
    worth = np.array([-abs(x.states[1:, 1]).sum() + x.actions.sum() - 2 * x.terminated for x in clips])
    choices = (worth[1::2] > worth[::2]) ^ (rng.random(600) < 0.2)
    ensemble = fit_ensemble(list(map(Answer, clips[::2], clips[1::2], choices)), inputs, rng)
    assert ensemble.error_rate == pytest.approx(0.2, abs=0.08)
    assert np.corrcoef(ensemble.model.returns(clips), worth)[0, 1] > 0.93
    states, actions, _ = clips[0]
    by_step = ensemble.model.of_rows(states[:-1], actions, states[1:], np.arange(5) == 4)
    assert by_step.sum() == pytest.approx(ensemble.model.returns(clips[:1])[0], abs=1e-3)


def test_an_ending_at_an_exact_value_is_told_from_those_near_it():
    rng, inputs = np.random.default_rng(0), SimulatorInputs(Box((2,), (-9,), (9,)), Discrete((2,), (0,)))
    clips = [Segment(rng.normal(size=(6, 2)), rng.integers(2, size=(5, 1)), True) for _ in range(400)]
    at_rest = rng.random(400) < 0.5
    for clip, rests in zip(clips, at_rest, strict=True):
        clip.states[-1, 1] = 0 if rests else rng.normal(scale=1e-3)
    pairs = [i for i in range(0, 400, 2) if at_rest[i] != at_rest[i + 1]]
    model = fit_ensemble([Answer(clips[i], clips[i + 1], at_rest[i + 1]) for i in pairs], inputs, rng).model
    resting, moving = (model([0.0, 0.0], 0, [0.0, speed], terminated=True) for speed in (0, 1e-3))
    assert resting > moving + 2
    states, actions, _ = clip = clips[at_rest.argmax()]
    by_step = model.of_rows(states[:-1], actions, states[1:], np.arange(5) == 4)
    assert by_step.sum() == pytest.approx(model.returns([clip])[0], abs=1e-3)


def test_the_last_answers_still_count_after_a_kill(tmp_path):
    asked = []

    def judge(a, b):
        if len(asked) == 78:  # the folder is now as a kill would leave it
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        asked.append(a)
        return near_a_half(a, b)

    whole = teach(judge=judge, out=tmp_path / "run").preferences
    resumed = qr.train(Slider, preferences=near_a_half, out=tmp_path / "killed", resume=True).preferences
    assert resumed.preferred.count + resumed.final_ties == whole.preferred.count + whole.final_ties == 6
