"""The columns of a table that have no role in its log, kept coarsely so that `fit` can test them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Indices
from qrover.logs.log import Covariates
from qrover.logs.states import as_numbers
from qrover.tables.codes import factorize
from qrover.tables.table import Table, text_column

MOST_COVARIATES = 1_000
MOST_ROWS, MOST_CELLS = 50_000, 10_000_000  # that are kept
NUMBER_LEVELS, LABEL_LEVELS = 6, 60
ROWS_A_LABEL = 5  # a column with fewer is one of ids, dates or free text


def read_covariates(table: Table, names: Sequence[str], source: Indices) -> Covariates:
    """`source` is the table's row for each row of the log."""
    count = min(len(source), MOST_ROWS, MOST_CELLS // len(names))
    rows = np.linspace(0, len(source) - 1, count).round().astype(np.int64)
    levels = {name: _levels(table.column(name), source[rows]) for name in names}
    return Covariates(rows, {name: own for name, own in levels.items() if own is not None and own.any()})


def _levels(column: pl.Series, rows: Indices) -> Array | None:
    """A small whole number for each cell: the bin of a number, or the rank of a label. Ids have none."""
    cells = column.gather(rows)
    if (numbers := as_numbers(cells)) is None:
        distinct, code = factorize(text_column(cells))
        if len(distinct) * ROWS_A_LABEL > len(cells):
            return None
        rank = np.argsort(-np.bincount(code + 1), kind="stable").argsort()
        return np.minimum(rank, LABEL_LEVELS)[code + 1].astype(np.uint8)
    values = numbers.to_numpy()
    filled = values[np.isfinite(values)]
    distinct_values = np.unique(filled)
    if len(distinct_values) > LABEL_LEVELS and _counts_rows(filled, distinct_values, len(column)):
        return None
    few = len(distinct_values) <= min(LABEL_LEVELS, len(cells) // 200)
    shares = np.arange(1, NUMBER_LEVELS) / NUMBER_LEVELS
    edges = distinct_values if few or not len(filled) else np.quantile(filled, shares)
    level = np.where(
        np.isfinite(values), edges.searchsorted(values) + edges.searchsorted(values, "right"), -1
    )
    return np.unique(level, return_inverse=True)[1].astype(np.uint8)


def _counts_rows(values: Array, distinct: Array, rows: int) -> bool:
    """Whether whole numbers only rise, or are all different and nearly fill their range, as ids do."""
    if (values != np.floor(values)).any():
        return False
    return bool((np.diff(values) >= 0).all()) or (len(distinct) == len(values) and np.ptp(values) < 3 * rows)
