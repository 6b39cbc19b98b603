import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from qrover.core.errors import InputError
from qrover.tables.sources import read_table

NAMES = ["state", "reward"]
ROWS = [[0.5, 2.0], [-1.0, 1e-9]]


def split(source):
    table = read_table(source, NAMES)
    return {name: table.column(name).to_list() for name in table.split("state")}


def saved(folder, cells, separator=","):
    pl.DataFrame({"state": cells, "reward": 1}).write_csv(folder / "t.csv", separator=separator)
    return folder / "t.csv"


@pytest.mark.parametrize(
    "source",
    [
        {"state": np.array(ROWS)},
        {"state": np.array(ROWS, object)},
        {"state": np.asfortranarray(ROWS)},
        {"state": list(map(tuple, ROWS))},
        pd.DataFrame({"state": ROWS}),
        pd.DataFrame({"state": list(np.array(ROWS))}),
        pl.DataFrame({"state": ROWS}),
        pl.DataFrame({"state": np.array(ROWS)}),
        {"state": list(map(str, ROWS))},
        {"state": list(map(str, np.array(ROWS)))},
        {"state": list(map(repr, np.array(ROWS)))},
        {"state": [str(list(row)) for row in np.array(ROWS)]},
    ],
)
def test_every_form_of_a_vector_gives_the_same_columns(source):
    assert split(source) == {"state[0]": [0.5, -1.0], "state[1]": [2.0, 1e-9]}


def test_keys_are_matched_by_name_at_any_depth(tmp_path):
    cells = [{"y": [1, 2], "x": {"k": "a"}}, {"x": {"k": "b"}, "y": [3, 4]}, None, {"y": [5, 6]}]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"state": x, "reward": 1}) for x in cells))
    frame = {"state": cells, "reward": [1] * 4}
    for source in (tmp_path / "t.jsonl", frame, pd.DataFrame(frame), pl.DataFrame(frame)):
        assert list(split(source).items()) == [
            ("state.x.k", ["a", "b", None, None]),
            ("state.y[0]", [1, 3, None, 5]),
            ("state.y[1]", [2, 4, None, 6]),
        ]


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    arrays.arrays(
        float, arrays.array_shapes(min_dims=2, max_dims=4, max_side=3), elements=st.integers(-99, 99)
    ),
    st.sampled_from([str, repr, lambda x: json.dumps(x.tolist())]),
)
def test_arrays_survive_a_text_file(tmp_path_factory, values, write):
    path = saved(tmp_path_factory.mktemp("table"), [write(row / 8) for row in values], ";")
    assert split(path) == split({"state": values / 8})


def test_a_list_in_text_may_hold_names_flags_and_nothing(tmp_path):
    path = saved(tmp_path, ["['a, 1', True, None]", " ", '["b",false,3]'])
    assert list(split(path).values()) == [["a, 1", None, "b"], [True, None, False], [None, None, 3]]


@pytest.mark.parametrize("other", ["[low]", "[0, 5)", "[0-10]", "[1] [2]", "[0,1 0,2]", "a", "[1]]"])
def test_other_text_in_brackets_is_a_label(tmp_path, other):
    assert split(saved(tmp_path, ["[1, 2]", other])) == {"state": ["[1, 2]", other]}


@pytest.mark.parametrize("make", [dict, pl.DataFrame, lambda x: {"state": list(map(str, x["state"]))}])
def test_rows_of_different_lengths_are_refused(make):
    with pytest.raises(InputError, match="row 2: state has 3 parts, but 2"):
        split(make({"state": [[1, 2], [3, 4], [5, 6, 7]]}))


def test_what_cannot_be_split_is_refused(tmp_path):
    endless = []
    endless.append(endless)
    for source, message in [
        (saved(tmp_path, [str(np.arange(2000))]), "line 2: state was cut short"),
        ({"state": [[1], 2]}, "row 1: state is not a list"),
        ({"state": [endless]}, "nested over 64 deep"),
        ({"state": np.zeros((1, 20_000))}, "over 16,384 parts"),
        ({"state": [{"x": 1}], "state.x": [2]}, "both as a column and as a part"),
        ([{"state": [[1]]}, {"state": [[1, 2]]}], "table 2, row 0: state is not shaped as in table 1"),
    ]:
        with pytest.raises(InputError, match=message):
            split(source)


def test_several_tables_split_alike_and_only_once(tmp_path):
    table = read_table(
        [saved(tmp_path, ["[1 2]"]), {"State": np.array([[3.5, 4]])}, {"state": [None], "reward": [1]}], NAMES
    )
    assert table.split("state") == table.split("state") == table.names[1:] == ["state[0]", "state[1]"]
    assert np.array_equal(table.numbers("state[0]", optional=True), [1, 3.5, np.nan], equal_nan=True)
    assert table.column("state[1]").to_list() == [2, 4, None]


@pytest.mark.parametrize("write", [json.dumps, str])
def test_objects_in_text_cells_split_by_key(tmp_path, write):
    path = saved(tmp_path, [write({"x": 0, "y": True}), None, write({"y": False, "x": 1})])
    assert split(path) == {"state.x": [0, None, 1], "state.y": [True, None, False]}
    assert list(split(saved(tmp_path, ["{1, 2}", "{a}"]))) == ["state"]
