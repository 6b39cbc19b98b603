import json
import subprocess
import sys

import pytest

import qrover as qr
from qrover.cli.main import main

TABLE = "age,wear,do,next_age,next_wear,p,euros\n0,007,run,1,NA,1,2\n0,007,[red],0,007,1,9\n"


def run(capsys, *words):
    return main(["solve", *map(str, words)]), *capsys.readouterr()


def test_a_builtin_prints_its_policy_and_the_answer(capsys):
    status, out, _ = run(capsys, "mars-rover", "--discount", 0.5)
    assert status == 0
    assert ["4", "left", "12.5"] in [line.split() for line in out.splitlines()]
    assert "earns 12.5 from the start" in out


def test_a_grid_is_drawn_with_its_parameters(capsys):
    assert "S 0.7053" in run(capsys, "gridworld", "--discount", 1, "--set", "living_reward=-0.04")[1]


def test_a_table_with_the_users_columns(capsys, tmp_path):
    (tmp_path / "m.csv").write_text(TABLE)
    columns = "--state age --state wear --action do --probability p --cost euros --terminal dead-ends"
    status, out, _ = run(
        capsys, tmp_path / "m.csv", *columns.split(), "--discount", 0.9, "--json", "--out", tmp_path / "a"
    )
    result = json.loads(out)
    assert (status, result["cost"], result["out"]) == (0, True, str(tmp_path / "a"))
    assert result["policy"][0] == {"state": [0, "007"], "action": "run", "value": pytest.approx(2)}
    assert qr.load(tmp_path / "a").policy((0, "007")) == "run"
    assert (tmp_path / "a" / "policy.csv").read_text("utf-8-sig").startswith("age,wear,action,value")


def test_a_long_table_is_cut_short(capsys):
    assert "470 more states" in run(capsys, "Taxi-v4", "--discount", 1)[1]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("forest", 2, "Give a discount"),
        ("forrest --average", 2, "Did you mean 'forest'"),
        ("forest --discount 1", 1, "state 0 is unbounded"),
        ("forest --discount 0.9 --method value_iteration --max-sweeps 2", 1, "after 2 sweeps"),
    ],
)
def test_failures_are_one_line_and_save_nothing(words, status, message, capsys, tmp_path):
    code, out, error = run(capsys, *words.split(), "--quiet", "--out", tmp_path / "run")
    assert (code, out, error.count("\n")) == (status, "", 1)
    assert message in error
    assert not (tmp_path / "run").exists()


def test_an_earlier_run_is_kept(capsys, tmp_path):
    assert run(capsys, "forest", "--average", "--out", tmp_path)[0] == 0
    assert run(capsys, "forest", "--discount", 0.5, "--out", tmp_path)[0] == 2
    assert qr.load(tmp_path).settings.average


def test_a_tiny_model_needs_no_compiling_and_no_jax():
    code = (
        "import sys; from qrover.cli.main import main; main('solve mars-rover --discount 0.5'.split());"
        "from qrover.planning.sweeper import _sweep; print(_sweep.signatures, 'jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("[] False\n")


def test_a_grid_shows_small_values_and_a_trap(capsys, tmp_path):
    (tmp_path / "room.txt").write_text(". # 2e-9\n# # S")
    words = "--discount", 1, "--set", "living_reward=-1e-9", "--set", "noise=0"
    status, out, _ = run(capsys, tmp_path / "room.txt", *words)
    assert (status, out.split()[0]) == (0, "-inf")
    assert "S 1e-09" in out
    assert "earns 1e-09 from the start. State (0, 0) has no finite value." in " ".join(out.split())
