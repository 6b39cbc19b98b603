import signal
import time

import numpy as np
import pytest

import qrover as qr
from probes import Probe, failing, fork, one_choice, seen
from qrover.storage.folder import read_checkpoint


def noisy():
    return one_choice(0.0, 1.0, noise=1.0)


def test_it_stops_once_the_threshold_is_shown_to_be_met():
    run = qr.train("Fork-v0")
    assert (run.stopped, run.score.mean, run.score.count) == ("target", 4, 3_000)
    assert run.steps < 10_000
    assert "the target of 3.5 was met" in str(run)


def test_a_target_just_out_of_reach_ends_at_the_budget():
    run = qr.train(noisy, target=1.02, max_steps=12_000)
    assert (run.stopped, run.steps) == ("budget", 12_000)
    assert "budget was spent before the target of 1.02" in str(run)


def test_steps_are_exact_whatever_the_target():
    assert qr.train("Fork-v0", steps=5_003).steps == 5_003


def test_a_time_limit_or_a_callback_ends_training():
    assert qr.train(noisy, time_limit=0.2).stopped == "time_limit"

    def enough(event):
        if event.done >= 1_500:
            raise qr.StopTraining

    run = qr.train(noisy, callback=enough)
    assert (run.stopped, run.steps, run.score.count) == ("callback", 1_536, 3_000)


def test_the_best_policy_is_kept_when_learning_falls_apart():
    def sabotage(event):
        if event.task == "training" and event.done > 5_000:
            columns = event.current.replay.columns
            columns["reward"][:] = columns["n_step_reward"][:] = -columns["action"]

    run = qr.train(lambda: one_choice(0.0, 1.0), steps=9_000, callback=sabotage)
    assert run.history["score"][-1] == 0
    assert run.score.mean == 1
    assert run.policy_steps < 7_000


def test_the_score_comes_from_episodes_that_nothing_else_used():
    seeds = []

    class Noting(Probe):
        def reset(self, *, seed=None, options=None):
            seeds.extend([seed] if seed else [])
            return super().reset(seed=seed)

    qr.train(lambda: Noting(noisy().rule), steps=5_000, episodes=40)
    before_scoring, scored = set(seeds[:-40]), set(seeds[-40:])
    assert len(scored) == 40
    assert len(before_scoring) > 40
    assert not scored & before_scoring


def test_resumed_equals_unbroken(tmp_path):
    """Episodes here last one step, so none is under way at the break."""
    settings = {"overlap": False, "episodes": 2}
    qr.train(lambda: one_choice(0.0, 1.0), steps=3_200, out=tmp_path / "whole", **settings)
    qr.train(lambda: one_choice(0.0, 1.0), steps=1_920, out=tmp_path / "parts", **settings)
    qr.train(lambda: one_choice(0.0, 1.0), steps=3_200, out=tmp_path / "parts", resume=True)
    whole, parts = read_checkpoint(tmp_path / "whole"), read_checkpoint(tmp_path / "parts")
    learned = [name for name in whole if name.startswith("learner/")]
    assert len(learned) > 10
    for name in learned:
        assert np.array_equal(whole[name], parts[name]), name


def test_ctrl_c_saves_and_the_run_resumes(tmp_path):
    def interrupt(event):
        if event.done > 2_500:
            raise KeyboardInterrupt

    with pytest.raises(qr.Interrupted) as caught:
        qr.train(fork, steps=4_000, out=tmp_path, callback=interrupt)
    saved = qr.load(tmp_path)
    assert (saved.steps, saved.score, saved.stopped) == (caught.value.partial.steps, None, "unfinished")
    run = qr.train(fork, out=tmp_path, resume=True)
    assert run.steps == 4_000
    assert run.history["steps"].is_sorted()
    assert run.history["epsilon"].is_sorted(descending=True)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, qr.SimulatorError, r"raised ZeroDivisionError \(test_trainer.py, line \d+\)"),
        (lambda: np.inf, qr.InputError, "gave the reward inf"),
    ],
)
def test_a_simulator_that_fails_loses_nothing(tmp_path, fault, error, message):
    with pytest.raises(error, match=message):
        qr.train(lambda: failing(200, fault), out=tmp_path)
    assert qr.load(tmp_path).steps == 1_536
    run = qr.train(lambda: failing(10**9, fault), out=tmp_path, resume=True, steps=3_000)
    assert run.policy(seen(0, 1)) == 1


def test_resuming_refuses_another_run_and_leaves_a_finished_one_alone(tmp_path):
    run = qr.train("Fork-v0", out=tmp_path, seed=3)
    with pytest.raises(qr.InputError, match="seed=3, so it cannot resume with 4"):
        qr.train("Fork-v0", out=tmp_path, resume=True, seed=4)
    with pytest.raises(qr.InputError, match="trained on Fork-v0, not Noisy-v0"):
        qr.train("Noisy-v0", out=tmp_path, resume=True)
    assert qr.train("Fork-v0", out=tmp_path, resume=True, seed=3).seconds == run.seconds


def test_scoring_a_slow_simulator_keeps_near_the_time_limit():
    run = qr.train(
        lambda: Probe(lambda *_: time.sleep(0.01) or (0, 1.0, True)), time_limit=0.1, episodes=10_000
    )
    assert run.score.count < 200


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"discount": 1.5}, "discount must be at least 0 and at most 1, not 1.5"),
        ({"learning_rate": float("nan")}, "finite number"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"hidden": [64, -1]}, "hidden must be at least 1"),
        ({"preset": "texbook"}, "Did you mean 'textbook'"),
        ({"learnig_rate": 0.1}, "Did you mean 'learning_rate'"),
        ({"method": "dqm"}, "There is no method 'dqm'"),
        ({"batch_size": 64, "buffer_size": 10}, "buffer_size"),
        ({"batch_size": 65_536, "updates": 10_000}, "Lower updates × batch_size"),
        ({"epochs": 1_000, "train_every": 10**6}, "epochs × train_every"),
        ({"env_kwargs": "gravity=3"}, "env_kwargs maps names to values"),
    ],
)
def test_an_impossible_setting_is_named_and_leaves_no_folder(tmp_path, settings, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(fork, out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_while_saving_keeps_the_scored_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "qrover.api.results.base.report_bytes", lambda record: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(qr.Interrupted) as caught:
        qr.train(fork(discrete=True), steps=500, out=tmp_path)
    assert qr.load(tmp_path).score == caught.value.partial.score
    assert caught.value.partial.score.mean == 4


@pytest.mark.parametrize("method", ["dqn", "q_learning"])
def test_resuming_on_other_spaces_says_so(tmp_path, method):
    qr.train(one_choice(0, 1, discrete=True), method=method, steps=10, out=tmp_path)
    with pytest.raises(qr.InputError, match="cannot resume: .* have changed"):
        qr.train(one_choice(0, 1, 2, discrete=True), steps=20, out=tmp_path, resume=True)


def test_a_slow_simulator_stops_near_the_time_limit_with_a_table():
    slow = Probe(lambda *_: time.sleep(0.005) or (0, 1.0, True), discrete=True)
    assert qr.train(slow, time_limit=0.1, steps=10**7, episodes=2).steps < 100


def test_a_table_settles_where_the_best_return_is_nothing():
    assert qr.train(one_choice(0, -1, discrete=True), max_steps=200_000).stopped == "settled"


@pytest.mark.parametrize("method", ["dqn", "q_learning"])
def test_resuming_in_a_changed_simulator_reports_what_the_policy_earns_there(tmp_path, method):
    def make(*rewards):
        return one_choice(*rewards, discrete=True)

    settings = {"method": method, "target": 0.5, "max_steps": 21_000 if method != "dqn" else 12_000}
    assert qr.train(make(0, 1), out=tmp_path, episodes=2, **settings).stopped == "target"
    run = qr.train(make(0.25, 0), out=tmp_path, resume=True)
    assert run.score.mean == qr.evaluate(run.policy, make(0.25, 0), episodes=2).mean
    assert (run.stopped, qr.load(tmp_path).score) == ("budget", run.score)
    assert "The saved score of 1 did not repeat" in str(run)


def test_a_finished_run_repeats_a_score_of_many_episodes(tmp_path):
    run = qr.train(one_choice(0, 1, noise=1.0, discrete=True), steps=100, out=tmp_path)
    again = qr.train(one_choice(0, 1, noise=1.0, discrete=True), out=tmp_path, resume=True)
    assert (again.score.count, str(again)) == (3_000, str(run))
