"""The time column: numbers, or dates as people write them."""

import itertools

import numpy as np
import polars as pl

from qrover.core.arrays import Array
from qrover.core.errors import InputError
from qrover.core.tables import Table
from qrover.core.tables.codes import apply, as_array, distinct_text

# For text whose punctuation is now single spaces. %y comes first, or %Y would take 24 for the year 24.
_CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%.f%#z", " %H:%M%#z")
_PLAIN = ("%Y %m %d", "%d %B %y", "%d %B %Y", "%B %d %y", "%B %d %Y", "%Y %B %d", "%Y%m%d")
_DAY_FIRST, _MONTH_FIRST = ("%d %m %y", "%d %m %Y"), ("%m %d %y", "%m %d %Y")
_REWRITES = {
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+": "",
    r"(\d)t(\d)": "$1 $2",
    r"(\d)(?:st|nd|rd|th)\b": "$1",
    r"\bsept\b": "sep",
    r"\s*(?:z|utc|gmt)$": "+00:00",
    r"(:\d\d)\s+([+-]\d)": "$1$2",
    r"(\d)([ap]m)$": "$1 $2",
    r"^(\w+)[-/.,\s]+(\w+)[-/.,\s]+(\d+)(?:[.,\s]+|$)": "$1 $2 $3 ",
    r"^(\d{4})[-/.m\s](\d\d?)$": "$1 $2 1",  # months
    r"^(\d\d?)[-/.\s](\d{4})$": "$2 $1 1",
    r"^([a-z]{3,})[-/.,\s']+(\d\d|\d{4})$": "1 $1 $2",
    r"^(\d{4})[-/\s]([a-z]{3,})$": "$1 $2 1",
    r"^(\d\d?:\d\d)": "2000 1 1 $1",  # times of day
}
_PERIODS = (r"^(?<year>\d{4})[-/\s]?[qwh](?<n>\d\d?)$", r"^[qwh](?<n>\d\d?)[-/\s]+(?<year>\d{4})$")
_NUMBERED = r"^\pL+[\s_]*(\d+)$"  # week 3
_WANTED = "a number or a date (date_format= takes any other spelling)"


def readings(table: Table, name: str, date_format: str | None) -> list[Array]:
    """The times as numbers: once or, where 01/02/2024 may be January or February, both ways."""
    column = table.column(name)
    if column.dtype.is_temporal() or column.dtype.is_integer():
        return [_complete(table, name, column.to_physical())]
    if column.dtype.is_numeric():
        return [table.numbers(name)]
    if column.dtype == pl.Object:
        column = pl.Series([None if cell is None else str(cell) for cell in column], dtype=pl.String)
    column, cell = column.cast(pl.String), pl.col("cell")
    counts = date_format is None and not column.head(100).cast(pl.Int64, strict=False).has_nulls()
    if counts and not (whole := apply(column, cell.cast(pl.Int64, strict=False))).has_nulls():
        return [as_array(whole)]
    distinct, (places,) = distinct_text([column])
    text = distinct.str.normalize("NFKC").str.strip_chars()
    if date_format is None and _are_numbers(text):
        return [table.numbers(name)]
    found = [_parsed(text, [_checked(date_format)])] if date_format else _spellings(text.str.to_lowercase())
    fewest = min(times.null_count() for times in found)
    rows = pl.Series(places).replace(-1, None)
    return [_complete(table, name, times.gather(rows)) for times in found if times.null_count() == fewest]


def _complete(table: Table, name: str, times: pl.Series) -> Array:
    if times.has_nulls():
        raise table.refuse_cell(int(times.is_null().arg_true()[0]), name, _WANTED)
    return times.to_numpy()


def _are_numbers(text: pl.Series) -> bool:
    """01.2024 and 2024.10 are months."""
    if text.str.contains(r"^(?:\d\d\.(?:19|20)\d\d|(?:19|20)\d\d\.(?:0\d|1[012]))$").all():
        return False
    numbers = text.str.contains(r"^[-+−]?(?:\d+|\d{1,3}(?:[ ,.']\d{3})+)(?:[.,]\d*)?(?:[eE][-+]?\d+)?$")
    return 2 * int(numbers.sum()) > len(text)


def _checked(date_format: str) -> str:
    try:
        pl.Series([""]).str.to_datetime(date_format, strict=False)
    except (pl.exceptions.PolarsError, ValueError) as error:
        raise InputError(f"date_format cannot be {date_format!r}. Write it like '%d/%m/%Y'.") from error
    return date_format


def _spellings(text: pl.Series) -> list[pl.Series]:
    stamped = not _parsed(text.head(1).str.to_uppercase(), ["%+"]).has_nulls()
    if stamped and not (iso := _parsed(text.str.to_uppercase(), ["%+"])).has_nulls():
        return [iso]
    for pattern in _PERIODS:
        if text.head(1).str.contains(pattern).all():
            parts = text.str.extract_groups(pattern).struct.unnest().cast(pl.Int64)
            return [_counted(parts["year"] * 100 + parts["n"])]
    if text.str.contains(_NUMBERED).all() and text.str.extract(r"^(\pL+)").n_unique() == 1:
        return [text.str.extract(_NUMBERED).cast(pl.Int64, strict=False)]
    for pattern, replacement in _REWRITES.items():
        text = text.str.replace(pattern, replacement)
    text = text.str.strip_chars()
    short = text.str.contains(r"^\d\d? \d\d? ")
    plain = _parsed(text.set(short, None), _with_clocks(_PLAIN))
    if not short.any():
        return [plain]
    return [plain.fill_null(_parsed(text, _with_clocks(days))) for days in (_DAY_FIRST, _MONTH_FIRST)]


def _counted(periods: pl.Series) -> pl.Series:
    """Quarters or weeks in a row, so that a new year is not taken for a gap."""
    return periods.rank("dense").cast(pl.Int64)


def _with_clocks(days: tuple[str, ...]) -> list[str]:
    return [day + clock for day, clock in itertools.product(days, _CLOCKS)]


def _parsed(text: pl.Series, formats: list[str]) -> pl.Series:
    """Microseconds, by the first format that fits each text."""
    times = pl.Series(np.zeros(len(text), np.int64)).clear(len(text))
    for each in formats:
        if not len(left := (times.is_null() & text.is_not_null()).arg_true()):
            break
        found = text.gather(left).str.to_datetime(each, time_unit="us", strict=False, cache=False)
        times = times.scatter(left, found.to_physical())
    return times
