"""An earlier result stays until the one that replaces it is finished."""

import contextlib
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

import qrover as qr
from kills import copies_before
from qrover.cli.main import main

LAKE = "FrozenLake-v1"
QUICK = {"steps": 300, "episodes": 4, "film": False}
KINDS = pytest.mark.parametrize(
    ("call", "keywords"), [(qr.train, QUICK), (qr.sweep, QUICK | {"seeds": 2, "workers": 0})]
)


class Buggy(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make(LAKE))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            raise KeyError("a bug")
        return self.env.step(action)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and ".unfinished" not in file.parts)
    return {file.relative_to(folder): file.read_bytes() for file in files}


def interrupt(event):
    if event.done:
        raise KeyboardInterrupt


@contextlib.contextmanager
def held(name, after=0):
    """As Windows treats a file that another program has open, once `after` moves of it have passed."""
    replace, seen = Path.replace, []

    def refusing(source, target):
        if target.name == name and target.exists() and ".unfinished" not in target.parts:
            seen.append(target)
            if len(seen) > after:
                raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", refusing)
        yield


@KINDS
def test_a_crash_leaves_every_file_of_the_old_result(tmp_path, call, keywords):
    call(LAKE, out=tmp_path, **keywords)
    before = contents(tmp_path)
    with pytest.raises(qr.SimulatorError):
        call(Buggy, out=tmp_path, overwrite=True, **keywords)
    assert contents(tmp_path) == before
    call(LAKE, out=tmp_path, overwrite=True, **keywords | {"steps": 200})
    assert qr.load(tmp_path).settings["steps"] == 200
    assert not (tmp_path / ".unfinished").exists()


@KINDS
def test_an_interrupted_replacement_resumes(tmp_path, call, keywords):
    call("CliffWalking-v1", out=tmp_path, max_episode_steps=20, **keywords)
    before = contents(tmp_path)
    with pytest.raises(qr.Interrupted, match=r"saved in .*\.unfinished"):
        call(LAKE, out=tmp_path, overwrite=True, callback=interrupt, **keywords)
    assert contents(tmp_path) == before
    with pytest.raises(qr.InputError, match="To resume the one before it, delete that folder"):
        call("CliffWalking-v1", out=tmp_path, resume=True)
    assert main([call.__name__, "--out", str(tmp_path), "--resume", *["--workers", "0"]]) == 0
    assert qr.load(tmp_path).score == call(LAKE, **keywords).score
    assert {qr.load(file.parent).problem for file in tmp_path.rglob("run.json")} == {LAKE}
    assert not (tmp_path / ".unfinished").exists()


def test_a_finished_run_stays_while_it_is_trained_further(tmp_path):
    score = qr.train(LAKE, out=tmp_path, **QUICK).score
    with pytest.raises(qr.Interrupted):
        qr.train(LAKE, out=tmp_path, resume=True, steps=5_000, callback=interrupt)
    assert qr.load(tmp_path).score == score
    assert qr.train(LAKE, out=tmp_path, resume=True).steps == qr.load(tmp_path).steps == 5_000


def test_a_sweep_that_is_killed_as_it_takes_the_place_of_another_resumes(tmp_path):
    keywords, folder = QUICK | {"workers": 0}, tmp_path / "sweep"
    qr.sweep(LAKE, seeds=[0, 5], out=folder, **keywords)
    with copies_before([(Path, "rename")], folder) as moments:
        qr.sweep(LAKE, seeds=2, out=folder, overwrite=True, **keywords | {"steps": 200})
    for moment in moments[1:]:
        qr.sweep(LAKE, out=moment, resume=True, workers=0)
        assert contents(moment).keys() == contents(folder).keys()
        assert {qr.load(file.parent).settings["steps"] for file in moment.rglob("run.json")} == {200}
        shutil.rmtree(moment)


def test_a_saved_sweep_takes_the_place_of_all_the_earlier_runs(tmp_path):
    qr.sweep(LAKE, seeds=2, out=tmp_path, workers=0, **QUICK)
    qr.sweep(LAKE, seeds=[1], workers=0, **QUICK).save(tmp_path, overwrite=True)
    qr.load(tmp_path).save(tmp_path, overwrite=True)
    assert [path.name[-5:] for path in tmp_path.iterdir() if path.is_dir()] == ["seed1"]


@pytest.mark.parametrize("name", ["policy.csv", "report.html", "run.json"])
def test_a_file_that_is_open_elsewhere_leaves_the_old_run_whole(tmp_path, name):
    qr.solve(qr.problems.forest(), 0.5).save(tmp_path)
    before = contents(tmp_path)
    with held(name), pytest.raises(qr.QroverError, match=f"{name} cannot be replaced.*close it.*is intact"):
        qr.solve(qr.problems.forest(), 0.9).save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_file_that_is_opened_at_the_last_moment_is_named_and_put_right_later(tmp_path):
    new = qr.solve(qr.problems.forest(), 0.9)
    qr.solve(qr.problems.forest(), 0.5).save(tmp_path)
    with held("policy.csv", after=1):
        for message in ("policy.csv .* The new run is saved", "policy.csv .* out of date"):
            with pytest.raises(qr.QroverError, match=message):
                new.save(tmp_path, overwrite=True)
    assert qr.load(tmp_path).value(0) == new.value(0)
    assert main(["report", str(tmp_path)]) == 0
    assert str(new.value(0))[:6] in (tmp_path / "policy.csv").read_text()


def test_training_goes_on_and_is_kept_while_its_history_is_open(tmp_path):
    with held("history.csv"), pytest.raises(qr.QroverError, match="history.csv cannot be replaced"):
        qr.train(LAKE, out=tmp_path, checkpoint_seconds=1e-9, **QUICK | {"steps": 20_000})
    assert qr.load(tmp_path / ".unfinished").steps == 20_000
    assert qr.train(LAKE, out=tmp_path, resume=True).score == qr.load(tmp_path).score
