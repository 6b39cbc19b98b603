"""`run.metrics`, `select=` and `eval_env=`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qrover as qr
from control_tasks import Aim
from probes import fork, one_choice
from qrover.cli.main import main


class Reports(gym.Wrapper):
    """Says in its last `info` which action ended the episode, among things that are no metrics."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        own = {"first": action == 0, "loss": 2.5 + action, "name": "x", "path": np.zeros(3), "odd": np.nan}
        return *outcome, info | own | ({"second": True} if action == 1 else {})


def coin(state):
    return {0: 0.3, 1: 0.7}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_last_info_of_each_episode_is_averaged_in_any_vector(mode):
    def make():
        return Reports(one_choice(0.0, 1.0))

    score = qr.evaluate(coin, SyncVectorEnv([make] * 3, autoreset_mode=mode) if mode else make, episodes=200)
    assert list(score.metrics) == ["first", "loss", "second"]
    means = [metric.mean for metric in score.metrics.values()]
    assert means == pytest.approx([1 - score.mean, 2.5 + score.mean, score.mean])


def test_a_flag_that_was_always_set_still_has_an_interval():
    metric = qr.evaluate(lambda state: 0, Reports(one_choice(0.0, 1.0)), episodes=100).metrics["first"]
    assert (metric.mean, metric.low, metric.high) == (1, pytest.approx(0.025**0.01), 1)


@pytest.mark.parametrize(
    "keywords", [{"method": "dqn"}, {"method": "q_learning"}, {"method": "dqn", "workers": 1}]
)
def test_metrics_reach_the_run_its_history_its_folder_and_its_report(keywords, tmp_path):
    def make():
        return Reports(one_choice(0.0, 1.0, discrete=True))

    run = qr.train(make, steps=2_500, episodes=30, out=tmp_path, **keywords)
    assert (run.metrics["second"].mean, run.metrics["second"].count, run.metrics["loss"].mean) == (1, 30, 3.5)
    assert (run.history["second"][-1], run.history["info_loss"][-1]) == (1, 3.5)
    assert qr.load(tmp_path).metrics == run.metrics
    assert "Metrics" in (tmp_path / "report.html").read_text()


class Fickle:
    """Its policy takes action 0 until step 12,000, and then action 1, which pays more."""

    steps = 0

    def act(self, observation, mask):
        return 0

    def learn(self, transition):
        self.steps += 1

    def policy(self):
        action = int(self.steps > 12_000)
        return lambda observation: action


@pytest.mark.parametrize(("select", "score"), [(None, 1), ("first", 0), ("-loss", 0), ("loss", 1)])
def test_select_chooses_the_policy_by_a_metric(select, score):
    run = qr.train(Reports(one_choice(0.0, 1.0)), agent=Fickle(), steps=15_000, select=select, episodes=4)
    assert run.score.mean == score


def test_a_target_applies_to_the_selected_metric():
    run = qr.train(Aim, select="-miss", target=0.1, warmup_steps=500, max_steps=20_000)
    assert run.stopped == "target"
    assert run.metrics["miss"].mean < 0.1
    assert "The mean of miss is" in str(run)
    assert "target of 0.1 was met" in str(run)


def test_a_metric_that_is_missing_is_named_with_the_nearest():
    with pytest.raises(qr.InputError, match="select needs .*'is_sucess'.*is_success"):
        qr.train(Aim, select="is_sucess", steps=10)


def test_the_held_out_simulator_chooses_and_scores():
    run = qr.train(
        one_choice(0.0, 1.0), agent=Fickle(), eval_env=one_choice(5.0, 3.0), steps=15_000, episodes=4
    )
    assert run.score.mean == 5
    assert "held-out" in str(run)
    table = qr.train(
        one_choice(0.0, 1.0, discrete=True), eval_env=one_choice(5.0, 3.0, discrete=True), steps=500
    )
    assert table.score.mean == 3
    with pytest.raises(qr.InputError, match="eval_env must have the observations and actions"):
        qr.train(Aim, eval_env=fork)


def test_an_eval_env_that_was_made_in_python_is_asked_for_again(tmp_path):
    qr.train(Aim, eval_env=Aim(shift=0.1), steps=10, episodes=2, out=tmp_path)
    with pytest.raises(qr.InputError, match="eval_env.*Give it again"):
        qr.train(Aim, out=tmp_path, resume=True, steps=20)
    assert qr.train(Aim, eval_env=Aim(shift=0.1), out=tmp_path, resume=True, steps=20).steps == 20


def test_the_command_takes_them_all_and_resumes(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    main(f"train Aim-v0 --steps 1500 --warmup-steps 500 --episodes 20 --quiet --out {first}".split())
    flags = f"--init {first} --eval-env-kwargs shift=5 --select is_success --steps 10 --episodes 20"
    main(f"train Aim-v0 {flags} --quiet --out {second}".split())
    main(f"train --out {second} --resume --steps 20 --quiet".split())
    assert "The mean of is_success is 0" in capsys.readouterr().out
    assert qr.load(second).score.mean < -15
    main(f"evaluate {second} --episodes 20 --quiet".split())
    assert "is_success" in capsys.readouterr().out


def test_a_sweep_passes_them_to_its_workers(tmp_path):
    earlier = qr.train(Aim, steps=2_000, warmup_steps=500, episodes=2)
    keywords = {"init": earlier, "eval_env_kwargs": {"shift": 2}, "learning_rate": lambda steps: 1e-3}
    result = qr.sweep(
        Aim, seeds=2, steps=10, episodes=20, workers=1, select="-miss", out=tmp_path, **keywords
    )
    assert result.score.mean == pytest.approx(-4, abs=0.4)


def test_a_flag_that_appears_only_once_it_is_set_can_be_selected():
    run = qr.train(Reports(one_choice(1.0, 0.0)), agent=Fickle(), steps=15_000, select="second", episodes=4)
    assert run.score.mean == 0
    with pytest.raises(qr.InputError, match="no episode's last info had it. They had no metrics"):
        qr.train(fork, select="won", steps=10)


def test_the_training_env_as_eval_env_is_shared_in_turns():
    env = fork()
    assert qr.train(env, eval_env=env, steps=10, episodes=2).info.eval_problem is None
    with pytest.raises(qr.InputError, match="a copy of its own"):
        qr.train(env, eval_env=Reports(env))
