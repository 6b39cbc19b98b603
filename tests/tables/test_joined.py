import datetime as dt

import pandas as pd
import polars as pl
import pytest

from qrover.core.errors import InputError
from qrover.tables.sources import read_table

NAMES = ["state", "reward"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*texts):
        names = [f"{letter}.csv" for letter, _ in zip("abcde", texts, strict=False)]
        for name, text in zip(names, texts, strict=True):
            (tmp_path / name).write_text(text)
        return read_table(names, NAMES)

    return read


def cells(table, name="state"):
    labels, (codes,) = table.labels([name])
    return labels.take(codes)


def test_each_file_keeps_its_own_spelling(read):
    table = read("state,reward\n0.5,1.250\n", "Title\nReward;State\n1.250;0,5\n0,5;1,5\n")
    assert table.numbers("reward").tolist() == [1.25, 1250, 0.5]
    assert cells(table) == [0.5, 0.5, 1.5]
    assert (table.paths, table.source) == (["a.csv", "b.csv"], "a.csv and b.csv")
    assert table.place([0, 1, 2]) == "a.csv, line 2 and b.csv, lines 3-4: "


@pytest.mark.parametrize("write", ["write_parquet", "write_excel", "write_ndjson"])
@pytest.mark.parametrize(
    "values",
    [[3, 1], [3.0, 1.0], [0.5, 2.0], ["007", "7"], [True, False], [dt.date(2025, 1, 2), dt.date(2025, 3, 4)]],
)
def test_a_value_is_one_label_in_any_format(tmp_path, write, values):
    pd.DataFrame({"state": values}).to_csv(tmp_path / "a.csv", index=False)
    getattr(pl.DataFrame({"state": values}), write)(tmp_path / "b.xlsx")
    first, second, *again = cells(read_table((tmp_path / "a.csv", tmp_path / "b.xlsx"), NAMES))
    assert first != second
    assert again == [first, second]


def test_names_that_look_like_numbers_stay_apart(read):
    assert cells(read("state\n1.1\n1.10\n", "state;x\n1.1;a\n")) == ["1.1", "1.10", "1.1"]
    assert cells(read_table([{"state": [2**60, 2**60 + 1]}, {"state": [1.0]}], NAMES)) == [
        2**60,
        2**60 + 1,
        1,
    ]


def test_errors_name_the_file_and_its_line(read):
    table = read("state,reward\na,1\nb,2\n", "state,reward\n\nc,x\n,1\n")
    with pytest.raises(InputError, match="^b.csv, line 3: reward is 'x'"):
        table.numbers("reward")
    with pytest.raises(InputError, match="^b.csv, line 4: state is empty"):
        table.labels(["state"])


def test_a_column_that_one_file_lacks_is_refused_when_asked_for(read):
    table = read("state,reward,done\na,1,1\n", "state,reward\nb,2\n")
    assert table.names == NAMES
    assert table.find("episode") is None
    assert [(name, marked.tolist()) for name, marked in table.ending_flags([])] == [("done", [True, False])]
    for ask in (table.find, table.column, table.flags):
        with pytest.raises(InputError, match="^b.csv has no column 'done'"):
            ask("done")


def test_a_file_counts_once(read, tmp_path):
    assert len(read("state\na\n", "state\n", "state\nb\n")) == 2
    with pytest.raises(InputError, match="given twice, once as a.csv"):
        read_table(["a.csv", tmp_path / "a.csv"], NAMES)


def test_frames_have_no_paths():
    table = read_table([{"state": [1]}, pl.DataFrame({"State": [None, 2.0], "x": [1, 1]})], NAMES)
    assert table.paths == []
    with pytest.raises(InputError, match="^table 2, row 0: state is empty"):
        table.labels(["state"])
    with pytest.raises(InputError, match="list of rows into a frame"):
        read_table([{"state": 1}, {"state": 2}], NAMES)
