import bz2
import gzip
import lzma
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io

import qrover as qr

MODEL = pd.DataFrame(
    {"state": ["a b", "c"], "action": "go", "next_state": "c", "probability": 1, "reward": [1.5, 0]}
)


def first_value(path):
    return qr.solve(qr.MDP.from_table(path), 0.5).value("a b")


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_early(tmp_path, library):
    (path := tmp_path / "model.csv.gz").write_bytes(library.compress(bytes(2**22)) * 160)
    with pytest.raises(qr.InputError, match="unpacks to over 128 MB"):
        qr.MDP.from_table(path)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_table_is_read_and_a_cut_one_refused(tmp_path, suffix):
    MODEL.to_csv(path := tmp_path / f"model.csv.{suffix}")
    assert first_value(path) == pytest.approx(1.5)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(qr.InputError, match="cannot be read"):
        first_value(path)


def test_arrow_files_are_read(tmp_path):
    MODEL.to_feather(tmp_path / "model.feather")
    assert first_value(tmp_path / "model.feather") == pytest.approx(1.5)


@pytest.mark.parametrize(
    "text",
    [
        MODEL.to_csv(sep=" ", index=False),
        '# state action next_state probability reward\n"a b" go c 1 1.5\nc go c 1 0\n',
        "Plan, of May\r\n  state  action next_state\tprobability reward \r\n"
        '\r\n  "a b" go  c 1 1,5 \r\nc go c 1 0',
        "The state and action of each\n" + MODEL.to_csv(),
    ],
)
def test_spaces_separate_where_nothing_else_does(tmp_path, text):
    (tmp_path / "model.txt").write_bytes(text.encode())
    assert first_value(tmp_path / "model.txt") == pytest.approx(1.5)


def archive(path):
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("a.csv", "")
        packed.writestr("b.csv", "")


def tar(path):
    (path.parent / "a.csv").touch()
    shutil.move(shutil.make_archive(path, "gztar", path.parent, "a.csv"), path)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npz", lambda path: np.savez_compressed(path, P=np.eye(2), R=np.ones(2)), "NumPy.*from_arrays"),
        ("a.npy", lambda path: np.save(path, np.eye(2)), "NumPy.*from_arrays"),
        ("a.mat", lambda path: scipy.io.savemat(path, {"P": np.eye(2)}), "MATLAB.*from_arrays"),
        ("a.pkl", MODEL.to_pickle, "a pickle"),
        ("a.xls", MODEL.to_html, "a web page"),
        ("a.zip", archive, "zip archive of 2 files"),
        ("a.tgz", tar, "Unpack it"),
        (
            "a.tra",
            lambda path: path.write_text("mdp\n0 0 1 0.5\n0 0 0 0.5\n"),
            "If the file has no header, add",
        ),
        ("a.txt", lambda path: path.write_text("state:action\na:b\n"), "must be separated by"),
        ("a.txt", lambda path: path.write_text("state action reward\na 1\n"), "line 2.*which is empty"),
    ],
)
def test_what_is_no_table_is_refused_with_the_real_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(qr.InputError, match=message):
        qr.MDP.from_table(tmp_path / name)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", "новый изношен сломан"),
        ("cp1250", "Łódź Kraków Gdańsk"),
        ("cp1250", "nový opotřebený rozbitý"),
        ("cp1252", "pequeño dañado averiado"),
        ("cp1252", "dégradé arrêt neuf"),
        ("cp1253", "νέο φθαρμένο χαλασμένο"),
        ("cp1254", "yeni yıpranmış çalışıyor"),
        ("shift_jis", "正常 劣化 故障 メンテナンス"),
        ("gbk", "全新 磨损 故障 维修"),
        ("cp949", "신품 마모 고장 수리"),
    ],
)
def test_the_code_pages_of_windows_are_read(tmp_path, encoding, labels):
    if encoding in ("cp1250", "cp1254", "gbk"):  # earlier versions cannot tell these from so few words
        pytest.importorskip("chardet", minversion="7")
    rows = "".join(f"{x},go,{x},1,0\r\n" for x in labels.split())
    (tmp_path / "t.csv").write_bytes(f"state,action,next_state,probability,reward\r\n{rows}".encode(encoding))
    assert qr.MDP.from_table(tmp_path / "t.csv").states == labels.split()
