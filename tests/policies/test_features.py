import polars as pl
import pytest

import qrover as qr
from qrover.policies.features import Features

MEASURED = Features(("wear", "age"), (None, None))
LABELLED = Features(("wear", "age"), (qr.Labels(["low", "high"]), None))


@pytest.mark.parametrize(("features", "wear"), [(MEASURED, 1.0), (LABELLED, "high")])
def test_columns_are_read_by_name_in_any_order(features, wear):
    row = {"age": 7, "machine": "a", "wear": wear}
    assert features.points([row]).tolist() == features.points(pl.DataFrame([row])).tolist() == [[1, 7]]
    frame = pytest.importorskip("pandas").DataFrame([row], index=[5])
    assert features.points(frame).tolist() == features.points([frame.iloc[0]]).tolist() == [[1, 7]]


def test_a_misspelt_column_is_named_rather_than_matched_by_order():
    with pytest.raises(qr.InputError, match="has no 'wear'"):
        MEASURED.points([{"age": 7, "waer": 1}])


def test_a_simulators_own_keys_are_read_in_order():
    recorded = Features(("x0", "x1", "x2"), (None,) * 3)
    assert recorded.points([{"speed": 3, "place": [1, 2]}]).tolist() == [[1, 2, 3]]
