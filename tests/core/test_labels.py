import dataclasses
import datetime as dt
import enum
import json
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.serialization import MAX_NESTING, check_size


class Colour(enum.Enum):
    RED = 1


class Spot(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Shelf:
    stock: int
    tags: frozenset = frozenset("ab")


class Faceless:
    def __repr__(self):
        return "someone"


def saved(labels):
    spec, arrays = labels.to_stored()
    assert all(array.dtype != object for array in arrays.values())
    return Labels.from_stored(json.loads(json.dumps(spec)), arrays)


ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.dates(), st.datetimes(), st.times(), st.timedeltas(), st.fractions(), st.uuids()),
)
LABELS = st.recursive(ATOMS, lambda x: st.tuples(x, x) | st.tuples(x) | st.frozensets(x), max_leaves=5)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(LABELS, unique=True, max_size=6))
def test_plain_labels_come_back_unchanged(items):
    back = saved(Labels(items))
    assert back == items
    assert [type(x) for x in back] == [type(x) for x in items]
    assert back.indices(items).tolist() == list(range(len(items)))
    assert back.to_columns("state")["state"].n_unique() == len(items)


def test_objects_are_saved_as_text_and_still_found():
    items = [Colour.RED, Shelf(3), (Shelf(4), 1), Spot(1, 2), np.int64(7)]
    back = saved(Labels(items))
    assert back[:2] == ["Colour.RED", "Shelf(stock=3, tags={'a', 'b'})"]
    assert back.indices(items).tolist() == [0, 1, 2, 3, 4]


def test_objects_that_look_alike_stay_apart_and_neither_is_mistaken_for_the_other():
    first, second = Faceless(), Faceless()
    back = saved(Labels([first, second]))
    assert len(set(back)) == 2
    assert second not in back


def test_nesting_is_limited():
    label = 0
    for _ in range(MAX_NESTING):
        label = (label,)
    check_size(label)
    assert saved(Labels([label])) == [label]
    with pytest.raises(InputError, match="nested over 64"):
        check_size((label,))


def test_a_huge_range_is_never_spelled_out():
    labels = saved(Labels(range(10**12)))
    assert labels.index(np.int64(10**11)) == labels.index(str(10**11)) == 10**11
    assert [labels.find(x) for x in ("x", 0.5, -1, (1, 2), [1, 2], "007")] == [-1] * 6
    assert labels.find_all(np.array([5, -1, 10**12])).tolist() == [5, -1, -1]


def test_another_spelling_is_only_a_fallback():
    assert Labels(["3", 3]).indices([3, "3"]).tolist() == [1, 0]
    assert Labels(["end", "3", "007"]).find_all([3, 7]).tolist() == [1, -1]
    assert Labels([(1, 2), (0, 1)]).index(np.array([0, 1])) == 1
    assert saved(Labels(np.array([9, 4]))) == [9, 4]
    assert Labels([dt.date(2020, 1, 2)]).to_columns("day")["day"].to_list() == [dt.date(2020, 1, 2)]


def test_an_unknown_label_gets_a_suggestion():
    with pytest.raises(InputError, match="no state 'wron'. Did you mean 'worn'"):
        Labels(["good", "worn"]).index("wron", "state")


@pytest.mark.parametrize("size", [3, 2_000_000])
def test_tuples_from_columns(size):
    columns = {
        "age": Labels.of(size),
        "wear": Labels(["low", "high"]),
        "a": Labels.of(size),
        "b": Labels.of(size),
    }
    labels = saved(Labels.of_columns(columns, np.array([[2, 1, 0, 0], [0, 0, 1, 1]])))
    assert labels == [(2, "high", 0, 0), (0, "low", 1, 1)]
    assert labels.columns == ("age", "wear", "a", "b")
    assert labels.index(["0", "low", 1, 1]) == labels.index({"wear": "low", "age": 0, "a": 1, "b": 1}) == 1
    assert labels.find_all([(2, "high", 0, 0), (2, "low", 0, 0), (0, "?", 1, 1)]).tolist() == [0, -1, -1]
    assert labels.find_all(labels).tolist() == [0, 1]


def test_a_mapping_finds_its_tuple_by_keys_that_are_not_text():
    labels = Labels.of_columns({"1": Labels.of(2), "2": Labels.of(2)}, np.array([[1, 0], [0, 1]]))
    assert labels.find({2: 1, 1: 0}) == 1


def test_a_whole_number_finds_its_text_with_or_without_a_point():
    assert Labels(["0.5", "1.0", "2", "3", "3.0"]).find_all([1, 2.0, 3, 3.0, 2.5]).tolist() == [
        1,
        2,
        3,
        4,
        -1,
    ]
