"""The state columns of a log, as labels or as measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.policies.features import Features
from qrover.tables.spelling import refuse_near_duplicates
from qrover.tables.table import Table, blank, not_available, number_readings, text_column

SAMPLE_ROWS = 20_000
MOST_FRACTIONS = 200  # different ones, in a column of labels such as prices or doses
FEWEST_MEASURED = 50  # a shorter list of values is one of labels, even if none repeats
VECTORS_SAMPLED = 1_000


class StateColumns(NamedTuple):
    """The state and the next state of each row, as positions in `labels` or as rows of `points`."""

    labels: Labels
    state: Indices
    next_state: Indices | None  # -1 where it is empty, or None if the table has no such column
    features: Features | None = None
    points: Floats = np.empty((0, 0))

    def same(self, one: Indices, other: Indices) -> Flags:
        if self.features is None:
            return one == other
        first, second = self.points[one], self.points[other]
        return (one >= 0) & ((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1)

    def blank(self) -> Flags:
        """For each row, whether every cell of its state is empty."""
        if self.features is None:
            nothing = (None,) * len(self.labels.columns) if self.labels.columns else None
            return self.state == self.labels.find(nothing)
        return _empty(self.features, self.points[self.state])


def read_states(
    table: Table, names: Sequence[str], next_names: Sequence[str], continuous: bool | None
) -> StateColumns:
    """An empty cell is a value of its own. A next state that is all empty is unknown."""
    if not names:
        return StateColumns(Labels(["all"]), np.zeros(len(table), np.int32), None)
    groups = [names, next_names] if next_names else [names]
    if continuous is not False:
        vectors = [_is_vector(table, name, bool(continuous)) for name in names]
        if len(groups[-1]) != len(names):
            raise InputError(f"{list(names)} and {list(next_names)} must have as many columns.")
        groups = [
            [leaf for name, split in zip(group, vectors, strict=True) for leaf in _leaves(table, name, split)]
            for group in groups
        ]
        samples = [_sample(table.column(name)) for name in groups[0]]
        if continuous or any(x is not None and (any(vectors) or _is_measured(x)) for x in samples):
            return _measurements(table, groups, [sample is not None for sample in samples])
    labels, codes = table.labels(*groups, optional=len(groups) > 1, blanks=True)
    refuse_near_duplicates(table, groups[0], labels, codes[0])
    return StateColumns(labels, codes[0], codes[1] if next_names else None)


def _leaves(table: Table, name: str, split: bool) -> list[str]:
    return table.split(name) if split else [name]


def _is_vector(table: Table, name: str, continuous: bool) -> bool:
    """Whether a column holds lists or objects of measurements. Those that recur are labels."""
    column = table.column(name)
    if not (column.dtype.is_nested() or column.dtype in (pl.Object, pl.String)):
        return False
    if column.dtype == pl.String and not column.head(100).str.contains(r"[\[{]").any():
        return False
    cells = text_column(column.gather_every(1 + len(column) // VECTORS_SAMPLED))
    fractions = cells.n_unique() > MOST_FRACTIONS and cells.str.contains(r"\d\.\d").any()
    rarely_repeats = cells.n_unique() > max(FEWEST_MEASURED, len(cells) / 2)
    return (continuous or fractions or rarely_repeats) and table.split(name) != [name]


def _sample(column: pl.Series) -> pl.Series | None:
    """Some of a column's numbers, or None if it holds names. A stray cell is refused later."""
    numbers = as_numbers(column.gather_every(1 + len(column) // SAMPLE_ROWS))
    return None if numbers is None else numbers.drop_nulls().drop_nans()


def as_numbers(cells: pl.Series) -> pl.Series | None:
    """Null where a cell is no number, or None if the cells are names."""
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    if cells.dtype != pl.String or cells.str.contains(r"^0\d").any():
        return None
    filled = int((~(blank(cells) | not_available(cells))).sum())
    numbers = cells.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.count() < filled and cells.str.contains(r"^[^\pL]*\d[^\pL]*$").sum() > 0.9 * filled:
        read = number_readings(cells)
        numbers = read["point"].fill_null(read["comma"])
    return numbers if numbers.count() > 0.9 * filled else None


def _is_measured(sample: pl.Series) -> bool:
    distinct = sample.n_unique()
    rarely_repeats = distinct > max(FEWEST_MEASURED, len(sample) / 2)
    if (sample != sample.floor()).any():
        return rarely_repeats or distinct > MOST_FRACTIONS
    # Whole numbers may number the states. In a long log, only a sample of them fails to repeat.
    span = float(np.ptp(sample.to_numpy())) if rarely_repeats else 0.0
    return rarely_repeats and len(sample) < SAMPLE_ROWS / 2 and 4 * distinct < span < 1e9


def _measurements(table: Table, groups: list[Sequence[str]], numeric: list[bool]) -> StateColumns:
    if len({len(group) for group in groups}) > 1:
        raise InputError(f"{list(groups[0])} and {list(groups[1])} must have as many columns.")
    if not any(numeric):
        raise InputError(f"{table.name}: continuous=True needs a state column of numbers.")
    rows, column_labels = len(table), list[Labels | None]()
    points = np.empty((len(groups) * rows, len(numeric)))
    for column, names in enumerate(zip(*groups, strict=True)):
        cells: Sequence[Array]
        if numeric[column]:
            labels, cells = None, [table.numbers(name, optional=True) for name in names]
        else:
            labels, cells = table.labels(*([name] for name in names), blanks=True)
            refuse_near_duplicates(table, names[:1], labels, cells[0])
        points[:, column] = np.concatenate(cells)
        column_labels.append(labels)
    features, state = Features(tuple(groups[0]), tuple(column_labels)), np.arange(rows, dtype=np.int32)
    next_state = np.where(_empty(features, points[rows:]), -1, state + rows) if len(groups) > 1 else None
    return StateColumns(Labels.of(len(points)), state, next_state, features, points)


def _empty(features: Features, points: Floats) -> Flags:
    columns = zip(features.labels, points.T, strict=True)
    return np.all([x == labels.find(None) if labels else np.isnan(x) for labels, x in columns], axis=0)
