"""Each kind of run against kills, a full disk, a rival and damage."""

import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import qrover as qr
from kills import WRITES, copies_before
from qrover.cli.main import main
from qrover.storage.folder import RunFolder

HISTORY = shlex.quote(str(Path(__file__).parents[1] / "examples" / "history.csv"))
SAVED = Path(__file__).with_name("saved")
LAKE = "FrozenLake-v1 --method q_learning --steps 2000 --episodes 5"
COMMANDS = {
    "solve": "solve forest --discount 0.9",
    "fit": f"fit {HISTORY} --state wear --action decision --episode machine --discount 0.9",
    "bandit": "bandit 0.1 0.2 --pulls 50 --runs 5 --method thompson",
    "table": f"train {LAKE} --no-film",
    "network": "train CartPole-v1 --steps 1200 --episodes 2 --no-film",
    "sweep": f"sweep {LAKE} --seeds 2 --workers 0",
}
each_kind = pytest.mark.parametrize("kind", COMMANDS)

KILLED_WHILE_MOVING = """
import os, signal, sys
from qrover.cli.main import main

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("policy.safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
main(sys.argv[1:])
"""


def words(kind, out, *more):
    return [*shlex.split(COMMANDS[kind]), "--quiet", "--out", str(out), *more]


def outcome(folder):
    """The answer, without the seconds that it took."""
    return qr.load(folder).to_record().answer.partition("\n")[0]


def names(folder):
    return sorted(file.relative_to(folder) for file in folder.rglob("*") if file.name != ".lock")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names(folder) if (folder / name).is_file()}


@each_kind
def test_a_run_goes_on_from_wherever_a_kill_leaves_it(kind, tmp_path):
    whole = tmp_path / "whole"
    with copies_before(WRITES, whole) as moments:
        assert main(words(kind, whole)) == 0
    with pytest.raises(qr.InputError, match="not a run folder"):
        qr.load(moments[0])
    assert outcome(moments[-1]) == outcome(whole)
    for moment in moments[:: -(len(moments) // 3)]:
        again = "--resume" if kind in ("table", "network", "sweep") else "--overwrite"
        assert main(words(kind, moment, again)) == 0
        assert (outcome(moment), names(moment)) == (outcome(whole), names(whole))


def test_a_real_kill_leaves_a_run_that_opens_and_no_lock(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_MOVING, *words("solve", tmp_path)])
    assert killed.returncode == -signal.SIGKILL
    assert qr.load(tmp_path).value(0) == pytest.approx(26.244)
    with pytest.raises(qr.InputError, match="already holds a run"), RunFolder.claim(tmp_path):
        pass
    assert (tmp_path / "policy.safetensors").exists()


@pytest.mark.parametrize("kind", ["solve", "fit", "bandit", "table"])
def test_a_disk_with_no_room_costs_the_earlier_run_nothing(kind, tmp_path, capsys):
    assert main(words(kind, tmp_path)) == 0
    earlier, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoints = ["--checkpoint-seconds", "1e-6"] * (kind == "table")
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status = main(words(kind, tmp_path, "--overwrite", *checkpoints))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, contents(tmp_path)) == (1, earlier)
    assert "What was saved there before is intact" in capsys.readouterr().err


@each_kind
def test_a_folder_in_use_is_refused(kind, tmp_path, capsys):
    with RunFolder.claim(tmp_path):
        assert main(words(kind, tmp_path, "--overwrite")) == 2
    assert "in use by another run" in capsys.readouterr().err


def damaged(content):
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    return b"", content[:middle], flipped, content + b"x", bytes(len(content))


@pytest.mark.parametrize("name", sorted(file.parent.name for file in SAVED.glob("*/run.json")))
def test_each_damaged_file_is_refused_by_name(name, tmp_path):
    folder = shutil.copytree(SAVED / name, tmp_path / name)
    for file in [folder / "run.json", *folder.glob("[dp]*.safetensors")]:
        content = file.read_bytes()
        for damage in [*damaged(content), None]:
            file.unlink() if damage is None else file.write_bytes(damage)
            with pytest.raises(qr.InputError, match=file.name):
                qr.load(folder)
        file.write_bytes(content)


@pytest.mark.parametrize("lost", ["run.json", "policy.safetensors", "checkpoint.safetensors"])
def test_resuming_a_damaged_run_replaces_nothing(lost, tmp_path, capsys):
    assert main(words("table", tmp_path)) == 0
    (tmp_path / lost).unlink()
    left = contents(tmp_path)
    assert main(words("table", tmp_path, "--resume", "--steps", "3000")) == 2
    assert lost in capsys.readouterr().err
    assert contents(tmp_path) == left
