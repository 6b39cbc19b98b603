import importlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

import probes
import qrover as qr
from mortals import alive, corridor, dying_once, wait_for
from qrover.agents.deep.collector import Collector
from qrover.envs.evaluation import play_episodes
from qrover.envs.settings import WorkerSettings
from qrover.envs.simulator import Simulator
from qrover.policies.adapter import as_policy


def with_workers(problem, workers, **options):
    simulator = Simulator(problem, **options)
    simulator.start_workers(WorkerSettings(workers=workers))
    return simulator


def first_allowed(features, masks):
    chosen = np.zeros(len(features), int) if masks is None else masks.argmax(axis=1)
    return chosen, chosen.tolist()


@pytest.mark.parametrize(
    ("problem", "vary"), [("Taxi-v4", None), ("CartPole-v1", {"sensor_noise": "0:0.1", "action_delay": 1})]
)
def test_workers_give_what_one_process_gives(problem, vary):
    def experience(workers):
        with with_workers(problem, workers, max_episode_steps=12, vary=vary) as simulator:
            collector = Collector(simulator, 5, seed=3)
            before = collector.collect(first_allowed, 73, 0)
            *_, episodes = play_episodes(simulator, as_policy(lambda state: 0), seed=9, count=3)
            return [*before, *episodes[:4], *collector.collect(first_allowed, 40, 73)]

    np.testing.assert_equal(experience(2), experience(0))


def test_idle_workers_play_ahead_without_changing_what_is_seen():
    def batches(workers):
        with with_workers("FrozenLake-v1", workers) as simulator:
            played = play_episodes(
                simulator, as_policy(dict.fromkeys(range(16), 1)), seed=0, count=7, first=1
            )
            return [each.lengths.tolist() for each in played]

    assert batches(3) == batches(0)


def test_training_is_the_same_with_workers():
    here, there = (qr.train("Noisy-v0", steps=1_500, hidden=8, seed=2, workers=count) for count in (0, 2))
    assert (there.score, there.settings) == (here.score, here.settings)
    np.testing.assert_equal(there.policy.q_values([1.0]), here.policy.q_values([1.0]))


def test_a_broken_episode_is_no_ending_and_no_return(tmp_path):
    with with_workers(dying_once(tmp_path / "died", at=7), 2) as simulator:
        collector = Collector(simulator, 4, seed=0)
        with pytest.warns(UserWarning, match="was replaced, as its worker process was killed by signal 9"):
            collected = collector.collect(first_allowed, 4 * 20, 0)
    position, reached = collected.observation.argmax(axis=2), collected.next_observation.argmax(axis=2)
    assert (~collected.valid).sum() == 2  # the dead worker's two envs, for one round
    assert (reached == position + 1)[collected.valid].all()
    assert (collected.terminated == (collected.valid & (reached == 10))).all()
    assert (position[1:][~collected.valid[:-1]] == 0).all()
    assert collector.rollout.metrics()["return"] == 10


def test_a_death_during_evaluation_leaves_the_score_whole_and_cuts_training_cleanly(tmp_path):
    with with_workers(dying_once(tmp_path / "died", at=7), 1) as simulator:
        collector = Collector(simulator, 1, seed=0)
        collector.collect(first_allowed, 3, 0)
        with pytest.warns(UserWarning, match="was replaced"):
            *_, episodes = play_episodes(
                simulator, as_policy(dict.fromkeys(range(11), 0)), seed=0, count=4, discount=0.5
            )
        collected = collector.collect(first_allowed, 3, 3)
    assert episodes.returns.tolist() == [10] * 4
    assert episodes.discounted == pytest.approx(2 - 0.5**9)
    assert collected.valid[:, 0].tolist() == [False, True, True]
    assert collected.observation[1:, 0].argmax(axis=1).tolist() == [0, 1]


def test_a_table_learns_true_values_through_a_death(tmp_path):
    with pytest.warns(UserWarning, match="was replaced"):
        run = qr.train(dying_once(tmp_path / "died", at=7), steps=600, discount=0.9, episodes=4, workers=2)
    assert run.policy.q_values(7).max() == pytest.approx(1 + 0.9 + 0.81, abs=1e-3)
    assert (run.score.mean, run.steps) == (10, 600)


def test_a_simulator_that_always_crashes_is_given_up(monkeypatch):
    monkeypatch.setattr("qrover.envs.workers.MOST_DEATHS_IN_A_ROW", 2)
    with pytest.warns(UserWarning, match="replaced"), pytest.raises(qr.SimulatorError, match="status 3"):
        qr.evaluate(lambda state: 0, lambda: probes.failing(0, lambda: os._exit(3)), workers=1)


def test_an_error_in_a_worker_names_its_place():
    def visit(state):
        return 1 / state

    with pytest.raises(
        qr.SimulatorError, match=r"^Probe raised ZeroDivisionError \(.+, line \d+\): division"
    ):
        qr.evaluate(lambda state: 0, corridor(visit), workers=1)


def locked():
    env = corridor()
    env.lock = threading.Lock()
    return env


@pytest.mark.parametrize(
    ("problem", "keywords", "message"),
    [
        (locked, {"workers": 1}, "cannot be sent to a worker"),
        (lambda: gym.make_vec("CartPole-v1", 2), {"workers": 1}, "one new environment"),
        (corridor, {"workers": -1}, "at least 0"),
        (corridor, {"ray": "auto"}, "how many copies"),
        (corridor, {"workers": 1, "ray": "local"}, "HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused(problem, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(problem(), **keywords)


SCRIPT = """
    import os, pathlib, sys, time
    import gymnasium as gym, qrover as qr

    class Mine(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)
        def reset(self, *, seed=None, options=None):
            return 0, {}
        def step(self, action):
            print("chatter")
            if os.environ.get("STUCK"):
                pathlib.Path(f"{os.getpid()}.pid").touch()
                time.sleep(60)
            return 0, float({"jax", "numba"}.isdisjoint(sys.modules)), True, False, {}

    gym.register("Mine-v0", "__main__:Mine")
    print("started")
    print(qr.evaluate({0: 0}, "Mine-v0", episodes=4, workers=2).mean)
"""


def script(folder, **environment):
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=os.environ | environment, **pipes)


def test_a_script_needs_no_guard_and_its_workers_are_light_and_quiet(tmp_path):
    assert script(tmp_path).communicate()[0] == "started\n1.0\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stuck_worker_does_not_outlive_its_parent(tmp_path, number):
    with script(tmp_path, STUCK="1") as parent:
        wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        parent.send_signal(number)
        started = time.monotonic()
        wait_for(lambda: not any(alive(file.stem) for file in tmp_path.glob("*.pid")))
    assert time.monotonic() - started < 30  # and not the minute that it would have slept


def test_a_module_that_workers_cannot_import_is_sent_to_them(tmp_path, monkeypatch):
    source = tmp_path / "only_here.py"
    source.write_text(
        "import gymnasium, probes\n"
        "PRIZE = 7.0\n"
        "def make(): return probes.one_choice(PRIZE)\n"
        "gymnasium.register('OnlyHere-v0', 'only_here:make')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("only_here")
    source.unlink()
    for problem in (module.make, "only_here:OnlyHere-v0"):
        assert qr.evaluate(lambda state: 0, problem, episodes=2, workers=1).mean == 7
    result = qr.sweep("only_here:OnlyHere-v0", seeds=2, steps=10, episodes=2, workers=1)
    assert result.score.mean == 7
    assert {run.problem for run in result.kept.values()} == {"only_here:OnlyHere-v0"}
