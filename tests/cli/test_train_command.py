import json
import shlex
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import pytest

import probes
import qrover as qr
from qrover.cli.main import COMMANDS, main


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, line):
    assert main([*shlex.split(line), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_train_then_evaluate(capsys):
    trained = printed(capsys, "train Noisy-v0 --env-kwargs best=20 --steps 2e3 --no-double --hidden 16 8")
    assert (trained["out"], trained["steps"]) == ("runs/Noisy-v0", 2_000)
    assert qr.load(trained["out"]).settings.items() >= {"double": False, "hidden": [16, 8]}.items()
    assert printed(capsys, "evaluate runs/Noisy-v0")["mean"] == pytest.approx(20, abs=0.5)
    assert printed(capsys, "evaluate runs/Noisy-v0 Noisy-v0 --episodes 50")["mean"] == pytest.approx(
        1, abs=0.6
    )
    assert main(["evaluate", "runs/Noisy-v0", "CartPole-v1"]) == 2


def test_evaluate_opens_the_problem_as_the_run_had_it(capsys):
    solved = printed(capsys, "solve gridworld --set noise=0 --discount 0.9 --out grid")
    assert printed(capsys, "evaluate grid --discount 0.9")["mean"] == pytest.approx(solved["start_value"])
    qr.train(gym.make("FrozenLake-v1", is_slippery=False), steps=100, out="lake")
    for line in ("evaluate lake", "train --out lake --resume --steps 200"):
        assert main(line.split()) == 2
        assert "made in Python" in capsys.readouterr().err


@pytest.mark.parametrize("criterion", ["--discount 0.9", "--discount 0.9 --horizon 3", "--average"])
def test_a_solved_policy_is_evaluated_exactly(capsys, criterion):
    solved = printed(capsys, f"solve forest {criterion} --out forest")["policy"]
    found = printed(capsys, f"evaluate forest forest {criterion}")["values"]
    assert [row["value"] for row in found] == pytest.approx([row["value"] for row in solved], abs=1e-5)
    assert main(f"evaluate forest {criterion}".split()) == 0
    assert f"{solved[-1]['value']:.4g}"[:-1] in capsys.readouterr().out


def test_what_a_simulator_prints_stays_out_of_the_json(capsys):
    gym.register("Chatty-v0", lambda: print("hello") or probes.fork(discrete=True))
    assert printed(capsys, "train Chatty-v0 --steps 100 --out chatty")["steps"] == 100
    assert printed(capsys, "evaluate chatty")["count"] == 3_000


def test_evaluate_shows_the_agent_with_watch(capsys, monkeypatch):
    frames = []
    monkeypatch.setattr("gymnasium.envs.classic_control.CartPoleEnv.render", lambda env: frames.append(1))
    printed(capsys, "train CartPole-v1 --steps 20 --episodes 2 --no-film --out pole")
    score = printed(capsys, "evaluate pole --watch")
    assert (score["count"], len(frames)) == (5, round(5 * (score["mean"] + 1)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name the problem"),
        ("train Fork-v0 --stepz 3", "Did you mean '--steps'"),
        ("train Fork-v0 --steps many", "steps must be a whole number, not 'many'"),
        ("train Fork-v0 --resume", "--out"),
        ("train Fork-v0 --resume --out nowhere", "no folder nowhere"),
        ("evaluate nowhere", "no folder nowhere"),
    ],
)
def test_bad_input_is_one_line_and_status_2(capsys, line, message):
    assert main(line.split()) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_resumes(tmp_path, capsys, how):
    shutil.copy(probes.__file__, tmp_path)
    line = "-m qrover train probes:Noisy-v0 --out run --checkpoint-seconds 0.05 --steps 1e9 --quiet"
    with subprocess.Popen([sys.executable, *line.split()], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "run/run.json").exists():
            time.sleep(0.05)
        process.send_signal(how)
        error = process.communicate()[1]
    resume = "qrover train probes:Noisy-v0 --out run --resume"
    if how == signal.SIGINT:
        assert (process.returncode, error.splitlines()[-1].strip()) == (130, resume)
    steps = qr.load("run").steps + 1_000
    assert main(["evaluate", "run"]) == 2  # the folder alone cannot have a module imported
    assert printed(capsys, f"{resume.removeprefix('qrover')} --steps {steps}")["steps"] == steps


def test_ctrl_c_is_heeded_wherever_it_lands(capsys):
    class Finalised:
        def __del__(self):
            raise KeyboardInterrupt

    def rule(state, action, rng):
        if env.steps_taken == 100:
            Finalised()
        return 0, 0.0, True

    env = probes.Probe(rule, discrete=True)
    gym.register("Finalising-v0", lambda: env)
    assert main(["train", "Finalising-v0", "--out", "run", "--time-limit", "5", "--quiet"]) == 130
    assert qr.load("run").steps >= 100


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sorted({{'jax', 'numba', 'gymnasium'}} & sys.modules.keys()))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]


def test_help_loads_no_compiler_and_has_examples():
    def loaded_by_help(names):
        return loaded_after(f"""
import contextlib, io, qrover.cli.main
for name in {names}:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(text := io.StringIO()):
        qrover.cli.main.main([name, "--help"])
    assert f"examples:\\n  qrover {{name}}" in text.getvalue()""")

    training = ["train", "sweep"]  # their settings are declared beside the algorithms, which need Gymnasium
    assert loaded_by_help([name for name in COMMANDS if name not in training]) == ""
    assert loaded_by_help(training) == "gymnasium"


def test_a_saved_network_acts_with_numpy_alone():
    qr.train("Fork-v0", out="run")
    assert loaded_after("import qrover; assert qrover.load('run').policy([0, 1]) == 1") == ""
