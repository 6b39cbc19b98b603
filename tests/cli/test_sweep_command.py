import html
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import qrover as qr
from mortals import alive, wait_for
from qrover.cli.main import main, parse

SIMULATOR = """
import os, pathlib, time
import gymnasium as gym

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if len(list(pathlib.Path("many").glob("*/run.json"))) >= 2 and pathlib.Path("stuck").exists():
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(600)
        return 0, {}
    def step(self, action):
        return 0, action + self.np_random.normal(), True, False, {}

gym.register("Mine-v0", Mine)
"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, line):
    assert main([*shlex.split(line), "--json", "--workers", "0"]) == 0
    return json.loads(capsys.readouterr().out)


def scores(result):
    return [(run["folder"], run["score"]) for run in result["runs"]]


def test_the_reports_command_repeats_the_sweep(capsys):
    grid = "--method sarsa,dyna --grid learning-rate=0.1,0.5 --seeds 4,7"
    first = printed(capsys, f"sweep FrozenLake-v1 {grid} --steps 3e3 --env-kwargs map_name=8x8")
    assert (first["out"], len(first["runs"])) == ("runs/FrozenLake-v1-sweep", 10)
    page = Path(first["out"], "report.html").read_text()
    again = printed(capsys, html.unescape(re.search(r"<code>qrover (.*?)</code>", page)[1]))
    assert (again["out"], scores(again)) == ("runs/FrozenLake-v1-sweep-2", scores(first))
    assert main(["evaluate", first["out"], "--quiet"]) == 0


def test_commas_in_brackets_belong_to_one_value():
    arguments = parse(shlex.split("sweep X --search hidden=[64,64],128 double=true,false tau=1e-3:0.1"))
    assert dict(arguments.search) == {"hidden": [[64, 64], 128], "double": [True, False], "tau": "1e-3:0.1"}


def test_ctrl_c_stops_every_worker_and_says_how_to_go_on():
    Path("mine.py").write_text(SIMULATOR)
    Path("stuck").touch()
    line = "sweep mine:Mine-v0 --method sarsa --steps 500 --seeds 8 --workers 2 --out many --quiet"
    command = [sys.executable, "-m", "qrover", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_for(lambda: len(list(Path().glob("*.pid"))) == 2)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        said, advice = process.communicate(timeout=30)[1].splitlines()
    assert (process.returncode, said[:12]) == (130, "Stopped with")
    assert not any(alive(file.stem) for file in Path().glob("*.pid"))
    before = {file: file.stat().st_mtime_ns for file in Path("many").glob("*/run.json")}
    assert len(qr.load("many").runs) == len(before) < 8

    Path("stuck").unlink()
    subprocess.run([sys.executable, "-m", *shlex.split(advice)], check=True, capture_output=True)
    assert qr.load("many").score.count == 8
    assert before == {file: file.stat().st_mtime_ns for file in before}
