"""The state columns of a log, as labels or as measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.tables import Table
from qrover.core.tables.numbers import readings
from qrover.logs.twins import refuse_twins
from qrover.policy.features import Features

SAMPLE_ROWS = 20_000
MOST_FRACTIONS = 200  # different ones, in a column of labels such as prices or doses
FEWEST_MEASURED = 50  # a shorter list of values is one of labels, even if none repeats
MOST_LABELS_BESIDE_MEASUREMENTS = 1_000


class States(NamedTuple):
    labels: Labels
    state: Indices
    next_state: Indices | None  # -1 where it is empty
    features: Features | None = None
    points: Floats = np.empty((0, 0))

    def same(self, one: Indices, other: Indices) -> Flags:
        if self.features is None:
            return one == other
        return (one >= 0) & (self.points[one] == self.points[other]).all(axis=1)


def read_states(
    table: Table, names: Sequence[str], next_names: Sequence[str], continuous: bool | None
) -> States:
    if not names:
        return States(Labels(["all"]), np.zeros(len(table), np.int32), None)
    groups = [names, next_names] if next_names else [names]
    samples = [] if continuous is False else [_sample(table.column(name)) for name in names]
    if continuous or any(sample is not None and _is_measured(sample) for sample in samples):
        return _measurements(table, groups, [sample is not None for sample in samples])
    labels, codes = table.labels(*groups, optional=len(groups) > 1)
    refuse_twins(table, names, labels, codes[0])
    return States(labels, codes[0], codes[1] if next_names else None)


def _sample(column: pl.Series) -> pl.Series | None:
    """Some of a column's numbers, or None if it holds names. A stray cell is refused later."""
    cells = column.gather_every(1 + len(column) // SAMPLE_ROWS).drop_nulls()
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    if cells.dtype != pl.String or cells.str.contains(r"^0\d").any():
        return None
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.has_nulls() and cells.str.contains(r"^[^\pL]*\d[^\pL]*$").sum() > 0.9 * len(cells):
        read = readings(cells)
        numbers = read["point"].fill_null(read["comma"])
    return numbers.drop_nulls() if numbers.null_count() < 0.1 * len(cells) else None


def _is_measured(sample: pl.Series) -> bool:
    distinct = sample.n_unique()
    rarely_repeats = distinct > max(FEWEST_MEASURED, len(sample) / 2)
    if (sample != sample.floor()).any():
        return rarely_repeats or distinct > MOST_FRACTIONS
    # Whole numbers may number the states. In a long log, only a sample of them fails to repeat.
    span = float(np.ptp(sample.to_numpy())) if rarely_repeats else 0.0
    return rarely_repeats and len(sample) < SAMPLE_ROWS / 2 and 4 * distinct < span < 1e9


def _measurements(table: Table, groups: list[Sequence[str]], numeric: list[bool]) -> States:
    if len({len(group) for group in groups}) > 1:
        raise InputError(f"{list(groups[0])} and {list(groups[1])} must have as many columns.")
    if not any(numeric):
        raise InputError(f"{table.name}: continuous=True needs a state column of numbers.")
    rows, kinds = len(table), list[Labels | None]()
    points = np.empty((len(groups) * rows, len(numeric)))
    for column, names in enumerate(zip(*groups, strict=True)):
        if numeric[column]:
            labels, cells = None, [table.numbers(name, optional=g > 0) for g, name in enumerate(names)]
        else:
            labels, codes = table.labels(*([name] for name in names), optional=len(names) > 1)
            refuse_twins(table, names[:1], labels, codes[0])
            cells = [np.where(each < 0, np.nan, each) for each in codes]
        if labels and len(labels) > MOST_LABELS_BESIDE_MEASUREMENTS:
            raise InputError(
                f"{table.name}: {names[0]} has {len(labels):,} labels, and beside measurements a column may "
                f"have {MOST_LABELS_BESIDE_MEASUREMENTS:,}. Group them, or leave the column out of the state."
            )
        points[:, column] = np.concatenate(cells)
        kinds.append(labels)
    state, empty = np.arange(rows, dtype=np.int32), np.isnan(points[rows:])
    if (partly := empty & ~empty.all(axis=1, keepdims=True)).any():
        row, column = np.argwhere(partly)[0].tolist()
        raise table.refuse_cell(row, groups[1][column], "a number")
    next_state = np.where(empty[:, 0], -1, state + rows) if len(groups) > 1 else None
    features = Features(tuple(groups[0]), tuple(kinds))
    return States(Labels.of(len(points)), state, next_state, features, np.nan_to_num(points, copy=False))
