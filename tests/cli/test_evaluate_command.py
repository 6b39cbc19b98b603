import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

import qrover as qr
from qrover.cli.main import main

MACHINE = Path(__file__).parents[2] / "examples" / "machine.csv"


def result(capsys, *words):
    assert main([*map(str, words), "--json", "--quiet"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("criterion", ["--discount 0.9", "--average", "--discount 1 --horizon 3"])
def test_a_model_is_read_and_valued_as_its_run_did(criterion, capsys, tmp_path):
    table = pl.read_csv(MACHINE).rename({"probability": "chance", "cost": "euros"})
    table.write_csv(now := tmp_path / "now.csv")
    table.with_columns(pl.col("euros") * 2).write_csv(dearer := tmp_path / "dearer.csv")
    flags = f"--probability chance --cost euros --start worn {criterion}".split()
    best = result(capsys, "solve", now, *flags, "--out", tmp_path / "run")["start_value"]
    assert result(capsys, "evaluate", tmp_path / "run")["mean"] == pytest.approx(best)
    assert result(capsys, "evaluate", tmp_path / "run", dearer)["mean"] == pytest.approx(2 * best)


def test_flags_outrank_the_run(capsys, tmp_path):
    qr.solve(qr.MDP.from_table(MACHINE, start="good"), 0.9).save(tmp_path)
    assert result(capsys, "evaluate", tmp_path, "--start", "broken", "--discount", 0)["mean"] == 80


def test_a_warning_is_one_plain_note(tmp_path):
    qr.solve(qr.MDP.from_env("FrozenLake-v1"), 0.9).save(tmp_path)
    command = [sys.executable, "-m", "qrover", "evaluate", tmp_path, "FrozenLake", "--quiet"]
    (note,) = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert note.startswith("note: Using the latest versioned environment")


@pytest.mark.parametrize(
    ("verb", "table", "flags"),
    [
        ("solve", MACHINE, ""),
        ("fit", MACHINE.with_name("history.csv"), "--state wear --action decision --episode machine"),
    ],
)
def test_a_run_finds_its_workbook_of_several_sheets_again(verb, table, flags, capsys, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "See the next sheet")
        pl.read_csv(table).write_excel(book, "Data")
    result(capsys, verb, path, *flags.split(), "--discount", 0.9, "--out", tmp_path / "run")
    assert result(capsys, "evaluate", tmp_path / "run")["problem"] == str(path)
    assert f"qrover {verb} {path} " in (tmp_path / "run" / "report.html").read_text()


def test_a_plan_that_changes_with_the_step_is_played_over_its_horizon(capsys, tmp_path):
    result(capsys, "solve", "forest", "--discount", 1, "--horizon", 3, "--out", tmp_path)
    exact, played = (result(capsys, "evaluate", tmp_path, *more) for more in ([], ["--episodes", 5000]))
    assert played["low"] < exact["mean"] < played["high"]
    assert main(["evaluate", str(tmp_path), "--episodes", "2", "--discount", "1"]) == 2
    assert "--horizon 3" in capsys.readouterr().err


PLANT = """
import gymnasium as gym

class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.pay * action, True, False, {}
"""


def test_a_class_in_a_file_is_trained_and_keeps_its_keywords_when_it_is_named_again(capsys, tmp_path):
    (tmp_path / "plant.py").write_text(PLANT)
    name, run = f"{tmp_path / 'plant.py'}:Plant", tmp_path / "run"
    result(capsys, "train", name, "--env-kwargs", "pay=7", "--steps", 200, "--episodes", 2, "--out", run)
    assert result(capsys, "train", name, "--resume", "--steps", 300, "--out", run)["steps"] == 300
    assert result(capsys, "evaluate", run, name, "--episodes", 2)["mean"] == 7
    assert result(capsys, "evaluate", run, name, "--episodes", 2, "--env-kwargs", "pay=2")["mean"] == 2
    assert main(["train", name + "-v0"]) == 2
    assert "write plant:Plant-v0" in capsys.readouterr().err
