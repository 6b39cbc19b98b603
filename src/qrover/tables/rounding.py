"""Long ids that were held as floats on their way here. Their last digits are gone, so two may look alike."""

from collections.abc import Sequence

import polars as pl

SAMPLE_ROWS = 10_000
EXACT_BELOW = 2**53  # the integers that a float holds
# As pandas and Excel write them.
_ROUNDED = r"^-?(?:(?:\d{17,}|9\d{15})\.0|\d[.,]\d{4,}(?:E\+1[1-9]|[eE]\+(?:1[6-9]|2\d)))$"


def has_long_integers(column: pl.Series) -> bool:
    return column.dtype.is_integer() and bool((column.cast(pl.Float64).abs() >= EXACT_BELOW).any())


def first_rounded(column: pl.Series) -> int | None:
    """The first cell that may have lost digits: in text, or in a column of floats that are all whole."""
    if column.dtype == pl.String:
        # An id is as long in one row as in another, and to search every row would slow all tables.
        if not column.gather_every(1 + len(column) // SAMPLE_ROWS).str.contains(_ROUNDED).any():
            return None
        rounded = column.str.contains(_ROUNDED)
    elif column.dtype.is_float():
        rounded = column.is_finite() & (
            column.abs() >= (2**24 if column.dtype == pl.Float32 else EXACT_BELOW)
        )
        if not (rounded.any() and (column == column.floor()).all()):
            return None
    else:
        return None
    return next(iter(rounded.arg_true()), None)


def restored(columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Rounded ids as integers again, where each is the float of just one id of the other columns."""
    exact = [column.cast(pl.Int128) for column in columns if column.dtype.is_integer()]
    rounded = [column.dtype.is_float() and first_rounded(column) is not None for column in columns]
    if not (exact and any(rounded)):
        return list(columns)
    ids = pl.concat(exact).unique().drop_nulls()
    return [_restored(x, ids) if wanted else x for x, wanted in zip(columns, rounded, strict=True)]


def _restored(column: pl.Series, ids: pl.Series) -> pl.Series:
    floats, column = ids.cast(column.dtype), column.fill_nan(None)
    alone = floats.is_unique()
    found = column.replace_strict(
        floats.filter(alone), ids.filter(alone), default=None, return_dtype=pl.Int128
    )
    return (
        column
        if first_rounded(column.filter(found.is_null())) is not None
        else found.fill_null(column.cast(pl.Int128, strict=False))
    )
