import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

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
