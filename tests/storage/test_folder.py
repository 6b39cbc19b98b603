import errno
import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from kills import WRITES, copies_before
from qrover.storage.folder import (
    RunFolder,
    encode_folder,
    read_checkpoint,
    read_record,
    spreadsheet_csv,
    unused_folder,
)
from qrover.storage.format import FORMAT
from qrover.storage.record import Record


def record(version):
    policy = qr.TablePolicy.from_dense(["s"], ["a"], np.array([[float(version)]]))
    strided = np.arange(6.0).reshape(2, 3).T + version
    history = {"steps": np.array([version])}
    return Record(
        kind="train",
        problem="p",
        settings={},
        result={"version": version},
        answer="",
        policy=policy,
        history=history,
        arrays={"x": strided},
    )


def save(path, version, **keywords):
    with RunFolder.claim(path, **keywords) as folder:
        folder.put(encode_folder(record(version), {}, {"mark": np.array(version)}, b"<p>"))


def version_of(path):
    """Every file must agree."""
    found = read_record(path)
    version = found.result["version"]
    assert found.policy.q[0] == found.history["steps"][0] == read_checkpoint(path)["mark"] == version
    assert np.array_equal(found.arrays["x"], record(version).arrays["x"])
    return version


def test_a_kill_at_any_moment_leaves_the_old_run_or_the_new(tmp_path):
    run = tmp_path / "run"
    save(run, 1)
    with copies_before([*WRITES, (Path, "rmdir")], run) as moments:
        save(run, 2, overwrite=True)
    versions = [version_of(moment) for moment in moments]
    assert versions == sorted(versions)
    assert min(versions.count(1), versions.count(2)) >= 5
    for moment in moments:
        save(moment, 3, overwrite=True)
        assert version_of(moment) == 3


def test_a_full_disk_keeps_the_last_run(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(
        qr.QroverError, match="No space left on device. What was saved there before is intact"
    ):
        save(tmp_path, 2, overwrite=True)
    assert version_of(tmp_path) == 1
    assert not (tmp_path / ".staging").exists()


def test_nothing_is_replaced_unasked(tmp_path):
    save(tmp_path / "run", 1)
    with pytest.raises(qr.InputError, match="already holds a run"):
        save(tmp_path / "run", 2)
    (tmp_path / "history.csv").write_text("mine")
    for overwrite in (False, True):  # that replaces a run, and this is none
        with pytest.raises(qr.InputError, match="would replace .*history.csv"):
            save(tmp_path, 2, overwrite=overwrite)
    with pytest.raises(qr.InputError, match="it is a file"):
        save(tmp_path / "history.csv", 2)
    assert (version_of(tmp_path / "run"), (tmp_path / "history.csv").read_text()) == (1, "mine")


def test_overwriting_removes_the_old_runs_files_and_no_others(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "notes.csv").write_text("mine")
    with RunFolder.claim(tmp_path, overwrite=True) as folder:
        folder.put(encode_folder(record(2), {}))
    assert not (tmp_path / "checkpoint.safetensors").exists()
    assert (tmp_path / "notes.csv").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder.claim(tmp_path), pytest.raises(qr.InputError, match="in use by another run"):
        save(tmp_path, 1, overwrite=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    save(path := tmp_path_factory.mktemp("whole"), 7)
    return path


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    name=st.sampled_from(["run.json", "policy.safetensors", "data.safetensors", "checkpoint.safetensors"]),
    share=st.floats(0, 0.999),
    damage=st.just(None) | st.binary(min_size=1, max_size=3),
)
def test_damage_is_never_loaded_as_if_whole(whole, name, share, damage):
    content = (whole / name).read_bytes()
    place = int(share * len(content))
    (whole / name).write_bytes(content[:place] + (damage + content[place + 1 :] if damage else b""))
    try:
        assert version_of(whole) == 7
    except qr.InputError as error:
        assert name in str(error) or "newer" in str(error)  # noqa: PT017
    finally:
        (whole / name).write_bytes(content)


def test_a_missing_or_newer_folder_says_so(tmp_path):
    with pytest.raises(qr.InputError, match="not a run folder"):
        qr.load(tmp_path)
    save(tmp_path, 1)
    (tmp_path / "policy.safetensors").unlink()
    with pytest.raises(qr.InputError, match="policy.safetensors is missing"):
        qr.load(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(qr.InputError, match="newer qrover"):
        qr.load(tmp_path)


def test_formulas_stay_text_in_a_spreadsheet():
    table = pl.DataFrame({"=x": ["=1+1", "@a", "-3", "-3+4", "ok"], "value": [-1.0] * 5})
    firsts = [line.split(",")[0] for line in spreadsheet_csv(table).decode().splitlines()]
    assert firsts == ["'=x", "'=1+1", "'@a", "-3", "'-3+4", "ok"]


def test_a_default_folder_is_a_new_one(tmp_path):
    with unused_folder("module:space/Env-v0", tmp_path) as one, unused_folder("Env-v0", tmp_path) as other:
        assert (one.name, other.name) == ("Env-v0", "Env-v0-2")
        save(other, 1)
        with RunFolder.claim(one):
            pass
    assert list(tmp_path.iterdir()) == [other]
