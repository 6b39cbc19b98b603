import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrover.core.errors import InputError
from qrover.tables.sources import read_table

NAMES = ["state", "next_state"]
A, B = 2**60, 2**60 + 1


def steps(source):
    labels, codes = read_table(source, NAMES).labels(["state"], ["next_state"], optional=True)
    return [[labels[i] if i >= 0 else None for i in each] for each in codes]


@pytest.mark.parametrize(
    "following",
    [
        [B, None, A],
        [B, float("nan"), A],
        *(pd.Series([B, None, A], dtype=kind) for kind in ("Int64", "UInt64", "int64[pyarrow]", object)),
        pd.Series([B, None, A], dtype=object).astype("category"),
        pd.Series(pd.Categorical.from_codes([1, -1, 0], [A, B])),
        pl.Series([B, None, A]),
    ],
)
def test_long_ids_beside_a_blank_stay_apart(following):
    assert steps({"state": [A, B, B], "next_state": following}) == [[A, B, B], [B, None, A]]


def test_long_ids_beside_fractions_stay_apart():
    assert steps({"state": [A, B], "next_state": [0.5, 1.5]})[0] == [A, B]
    assert steps({"state": [A, B, 0.5], "next_state": [1, 1, 1]})[0] == [A, B, 0.5]


def test_ids_that_became_floats_are_restored_if_only_one_fits():
    frame = pd.DataFrame({"state": [B, 2 * B, 5], "next_state": [2 * B, None, 7]})
    assert steps(frame) == [[B, 2 * B, 5], [2 * B, None, 7]]


def test_and_otherwise_refused(tmp_path):
    frame = pd.DataFrame({"state": [A, B], "next_state": [B, None]})
    frame.to_csv(tmp_path / "pandas.csv")
    (frame // 120).to_csv(tmp_path / "shorter.csv")
    (tmp_path / "excel.csv").write_text("state,next_state\na,1.23457E+12\n")
    narrow = {"state": [1], "next_state": np.array([2**24 + 1], np.float32)}
    for source in (frame, narrow, *tmp_path.iterdir()):
        with pytest.raises(InputError, match="next_state is .* a long id that was rounded"):
            steps(source)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3), min_size=1, max_size=5), st.randoms())
def test_the_order_of_keys_changes_no_label(tmp_path_factory, states, random):
    def shuffled(**parts):
        return dict(random.sample(list(parts.items()), len(parts)))

    columns = {name: [shuffled(x=x, y=[shuffled(p=p, q=q)]) for x, p, q in states] for name in NAMES}
    path = tmp_path_factory.mktemp("table") / "t.jsonl"
    path.write_text(
        "\n".join(
            json.dumps(dict(zip(NAMES, row, strict=True))) for row in zip(*columns.values(), strict=True)
        )
    )
    for source in (columns, path):
        first, second = steps(source)
        assert first == second
        assert len(set(first)) == len(set(states))


def test_objects_with_other_keys_are_other_labels():
    assert steps({"state": [{"x": 1}], "next_state": [{"y": 1}]}) == [[(1, None)], [(None, 1)]]


def test_objects_beside_a_name_are_still_matched_by_key(tmp_path):
    first = '{"state": {"x": 0, "y": 1}, "next_state": "end"}'
    second = '{"state": "{start}", "next_state": {"y": 1, "x": 0}}'
    (tmp_path / "t.json").write_text(f"{first}\n{second}")
    assert steps(tmp_path / "t.json") == [[(0, 1), "{start}"], ["end", (0, 1)]]
