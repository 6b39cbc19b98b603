"""The time column: numbers, or dates as people write them.

Dates become microseconds. Some leave out the century, the year or the day, or do not say which of their
numbers is the year. Those are settled by the order of the rows within each episode, or else refused.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Indices
from qrover.core.errors import InputError
from qrover.tables.codes import apply, as_array, distinct_text
from qrover.tables.table import Table

DAY = 86_400_000_000
LEAP_YEAR = 366 * DAY
FEWEST_FOR_A_PATTERN = 8  # different times; fewer may be in order, or evenly spaced, by chance
REGULAR_SHARE = 0.95  # of the steps between dates must be alike, for the dates to count as evenly spaced

# For text whose punctuation is now single spaces. %y comes first, or %Y would take 24 for the year 24.
_CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%.f%#z", " %H:%M%#z")
_PLAIN = ("%Y %m %d", "%d %B %y", "%d %B %Y", "%B %d %y", "%B %d %Y", "%Y %B %d", "%Y%m%d")
_DAY_FIRST, _MONTH_FIRST = ("%d %m %y", "%d %m %Y"), ("%m %d %y", "%m %d %Y")
_YEAR_FIRST = ("%y %m %d", "%y %B %d")
_MONTH_AND_NUMBER = r"^([a-z]{3,})[-/.,\s]+(\d\d)$"
# The days that Polars, spreadsheets and pandas give to a time that has none, counted from 1970.
_NO_DAYS = np.array(["0001-01-01", "1899-12-30", "1899-12-31", "1900-01-01"], "M8[D]").astype(np.int64)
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
    r"^(\d\d?:\d\d)": "1900 1 1 $1",  # times of day
}
_PERIODS = (r"^(?<year>\d{4})[-/\s]?[qwh](?<n>\d\d?)$", r"^[qwh](?<n>\d\d?)[-/\s]+(?<year>\d{4})$")
_NUMBERED = r"^\pL+[\s_]*(\d+)$"  # week 3
_EXPECTED = "a number or a date (date_format= takes any other spelling)"


class _Parses(NamedTuple):
    """Ways to read the different texts of a column. Each has a null where a text does not fit it."""

    usual: list[pl.Series]
    year_first: pl.Series | None = None  # 24-01-15
    yearless: pl.Series | None = None  # Jan 24


class _UnclearCentury(Exception):
    pass


def parse_times(table: Table, name: str, date_format: str | None, episode: Indices) -> list[Array]:
    """The times as numbers: once or, where 01/02/24 may be one of several days, in each way.

    `episode` numbers the episode of each row.
    """
    column = table.column(name)
    if column.dtype == pl.Time:
        return [
            _across_midnight(table, name, _without_nulls(table, name, column.to_physical()) // 1000, episode)
        ]
    if column.dtype == pl.Datetime:
        times = _without_nulls(table, name, column.to_physical())
        if _are_times_of_day(micro := column.dt.epoch("us").to_numpy()):
            return [_across_midnight(table, name, micro, episode)]
        return [times if getattr(column.dtype, "time_unit", "") == "ns" and (times % 1000).any() else micro]
    if column.dtype == pl.Date:
        return [_without_nulls(table, name, column.dt.epoch("us"))]
    if column.dtype.is_temporal():
        return [_without_nulls(table, name, column.to_physical())]
    if column.dtype.is_numeric() and not _is_compact_date(column):
        return [_without_nulls(table, name, column) if column.dtype.is_integer() else table.numbers(name)]
    if column.dtype == pl.Object:
        column = pl.Series([None if cell is None else str(cell) for cell in column], dtype=pl.String)
    column, cell = column.cast(pl.String), pl.col("cell")
    if date_format is None and _is_compact_date(column):
        column = column.str.zfill(8).str.replace(r"(..)(..)", "$1 $2 ")
    counts = date_format is None and not column.head(100).cast(pl.Int64, strict=False).has_nulls()
    if counts and not (whole := apply(column, cell.cast(pl.Int64, strict=False))).has_nulls():
        return [as_array(whole)]
    distinct, (places,) = distinct_text([column])
    text = distinct.str.normalize("NFKC").str.strip_chars()
    if date_format is None and _are_numbers(text):
        return [table.numbers(name)]
    return _dates(table, name, text, pl.Series(places).replace(-1, None), date_format, episode)


def _dates(
    table: Table, name: str, text: pl.Series, rows: pl.Series, date_format: str | None, episode: Indices
) -> list[Array]:
    """`text` has the different cells, and `rows` each row's place among them."""
    try:
        if date_format:
            parses = _Parses([_parsed(text, [_checked(date_format)])])
        else:
            parses = _parses(text.str.to_lowercase())
    except _UnclearCentury:
        raise InputError(
            f"{table.name}: the years of {name} have two digits, and are too far apart to tell their "
            "centuries. Write them with four."
        ) from None
    fewest = min(times.null_count() for times in parses.usual)
    usual = [_without_nulls(table, name, x.gather(rows)) for x in parses.usual if x.null_count() == fewest]
    if _are_times_of_day(usual[0]):
        return [_across_midnight(table, name, usual[0], episode)]
    if date_format and not re.search(r"%[-_0]?[YyGgCFDxcsv+]", date_format):
        return [_unwrap_or_refuse(table, name, usual[0], episode, LEAP_YEAR)]
    alternatives = []  # the less usual parses, each with its `span` for `_rules_out`
    if parses.year_first is not None and not parses.year_first.has_nulls():
        alternatives.append((parses.year_first.gather(rows).to_numpy(), 0.25))
    if parses.yearless is not None and not parses.yearless.has_nulls():
        counted = _unwrapped(days := parses.yearless.gather(rows).to_numpy(), episode, LEAP_YEAR)
        # Days without a year can span little more than one.
        alternatives.append((days if counted is None else counted, 2.0))
    return usual + [
        alternative
        for alternative, span in alternatives
        if not any(_rules_out(each, alternative, episode, span) for each in usual)
    ]


def _are_times_of_day(times: Array) -> bool:
    day = times[0] // DAY
    return bool(day in _NO_DAYS and (times // DAY == day).all())


def _across_midnight(table: Table, name: str, times: Array, episode: Indices) -> Array:
    return _unwrap_or_refuse(table, name, times % DAY, episode, DAY)


def _unwrap_or_refuse(table: Table, name: str, times: Array, episode: Indices, cycle: int) -> Array:
    if (counted := _unwrapped(times, episode, cycle)) is None:
        missing, turn = ("date", "midnight") if cycle == DAY else ("year", "the new year")
        raise InputError(
            f"{table.name}: {name} has no {missing}, and an episode may run past {turn}, so the order of "
            f"its rows is unclear. Add the {missing}."
        )
    return counted


def _is_compact_date(column: pl.Series) -> bool:
    """31012024 is a date, and as a number would come after 01022024."""
    if not (column.dtype.is_integer() or column.dtype == pl.String):
        return False
    fits = (
        pl.col("cell")
        .cast(pl.String)
        .str.contains(r"^(?:[0-3]?\d(?:0[1-9]|1[012])|[01]?\d[1-3]\d)(?:19|20)\d\d$")
    )
    return all(apply(cells, fits).all() for cells in (column.head(100), column))


def _without_nulls(table: Table, name: str, times: pl.Series) -> Array:
    if times.has_nulls():
        raise table.refuse_cell(int(times.is_null().arg_true()[0]), name, _EXPECTED)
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


def _parses(text: pl.Series) -> _Parses:
    """Each way to parse the lower-case texts: as ISO 8601, as numbered periods, or by the known formats."""
    stamped = not _parsed(text.head(1).str.to_uppercase(), ["%+"]).has_nulls()
    if stamped and not (iso := _parsed(text.str.to_uppercase(), ["%+"])).has_nulls():
        return _Parses([iso])
    for pattern in _PERIODS:
        if text.head(1).str.contains(pattern).all():
            parts = text.str.extract_groups(pattern).struct.unnest().cast(pl.Int64)
            return _Parses([_counted_periods(parts["year"], parts["n"])])
    if text.str.contains(_NUMBERED).all() and text.str.extract(r"^(\pL+)").n_unique() == 1:
        return _Parses([text.str.extract(_NUMBERED).cast(pl.Int64, strict=False)])
    yearless = None
    if text.str.contains(_MONTH_AND_NUMBER).all():
        yearless = _parsed(text.str.replace(_MONTH_AND_NUMBER, "2000 $1 $2"), ["%Y %B %d"])
    for pattern, replacement in _REWRITES.items():
        text = text.str.replace(pattern, replacement)
    text = text.str.strip_chars()
    short = text.str.contains(r"^\d\d? \d\d? ")
    usual = [_parsed(text.set(short, None), _with_clocks(_PLAIN))]
    if short.any():
        usual = [_parsed(text, _with_clocks(days), usual[0]) for days in (_DAY_FIRST, _MONTH_FIRST)]
    either_end = text.str.contains(r"^\d\d \w+ \d\d\b")
    if yearless is not None or not either_end.any():
        return _Parses(usual, yearless=yearless)
    others = min(usual, key=pl.Series.null_count).set(either_end, None)
    return _Parses(usual, _parsed(text.set(~either_end, None), _with_clocks(_YEAR_FIRST), others))


def _counted_periods(year: pl.Series, number: pl.Series) -> pl.Series:
    """Quarters or weeks in a row, so that a new year is no gap. Only some years have a week 53."""
    numbers = number.drop_nulls().to_numpy()
    per_year = min(int(numbers.max()), 52) + int(0 in numbers)
    long_years = year.filter(number == 53).unique().sort().search_sorted(year)
    return (year - year.min()) * per_year + number + long_years


def _with_clocks(days: tuple[str, ...]) -> list[str]:
    return [day + clock for day, clock in itertools.product(days, _CLOCKS)]


def _parsed(text: pl.Series, formats: list[str], known: pl.Series | None = None) -> pl.Series:
    """Microseconds, by the first format that fits each text that is not yet `known`."""
    times = pl.Series(np.zeros(len(text), np.int64)).clear(len(text)) if known is None else known.clone()
    short = np.zeros(len(text), bool)
    for each in formats:
        if not len(left := (times.is_null() & text.is_not_null()).arg_true()):
            break
        attempt = text.gather(left).str.to_datetime(each, time_unit="us", strict=False, cache=False)
        times = times.scatter(left, attempt.to_physical())
        short[left.filter(attempt.is_not_null())] = "%y" in each or "%D" in each
    if not short.any() or times.has_nulls():
        return times
    if (placed := _within_a_century(times, pl.Series(short))) is None:
        raise _UnclearCentury
    return placed


def _within_a_century(times: pl.Series, short: pl.Series) -> pl.Series | None:
    """The times, with the years that were written in two digits (`short`) as near the others as may be.

    None if they are spread so widely that the century could begin at several places.
    """
    dates = times.cast(pl.Datetime("us"))
    years = dates.dt.year().cast(pl.Int64)
    seen = np.unique(years.drop_nulls().to_numpy() % 100)
    gaps = np.diff(seen, prepend=seen[-1] - 100)
    if len(gaps) > 1 and gaps.max() < 2 * np.sort(gaps)[-2]:
        return None
    first, known = int(seen[gaps.argmax()]), years.filter(~short).drop_nulls()
    latest = int((known if len(known) else years.filter(years % 100 == first)).to_numpy().min())
    start = latest - (latest - first) % 100
    moves = ((start + (years - start) % 100 - years) * short).fill_null(0)
    return times if (moves == 0).all() else dates.dt.offset_by(moves.cast(pl.String) + "y").to_physical()


def _unwrapped(times: Indices, episode: Indices, cycle: int) -> Indices | None:
    """Cyclic times, such as times of day, counted on past each wrap-around. None if their order is unclear.

    Rows that each move on by less than half a cycle are in order, as are those that each move back so.
    Other rows can be sorted only where no episode seems to span the wrap-around.
    """
    rows = np.argsort(episode, kind="stable")
    within = episode[rows][1:] == episode[rows][:-1]
    steps = np.diff(times[rows]) * within
    for sign in (1, -1):
        if ((onward := sign * steps % cycle) < cycle // 2).all():
            turns = np.empty_like(times)
            turns[rows] = np.append(0, np.cumsum(sign * onward - steps))
            return times + turns
    ordered = times[np.lexsort((times, episode))]
    starts = np.flatnonzero(np.append(True, ~within))
    widest = np.maximum.reduceat(np.append(np.diff(ordered) * within, 0), starts)
    across = cycle - (np.maximum.reduceat(ordered, starts) - ordered[starts])
    clear = widest < 2 * cycle // 3 if (steps >= 0).all() else widest <= across
    return times if clear.all() else None


def _rules_out(usual: Indices, alternative: Indices, episode: Indices, span: float) -> bool:
    """Whether a less usual way to read the dates can be dropped: it changes no order, or it fits worse.

    A few rows that are in order prove that only if they cover at most `span` times what the alternative's do.
    """
    rows = np.argsort(episode, kind="stable")
    within = episode[rows][1:] == episode[rows][:-1]

    def in_order(times: Indices) -> bool:
        steps = np.diff(times[rows])[within]
        return bool((steps >= 0).all() or (steps <= 0).all())

    if in_order(usual) and np.ptp(usual) <= span * np.ptp(alternative):
        return True
    if len(distinct := np.unique(usual)) >= FEWEST_FOR_A_PATTERN:
        if in_order(usual) and not in_order(alternative):
            return True
        if _evenness(distinct) >= REGULAR_SHARE > _evenness(np.unique(alternative)):
            return True
    return np.array_equal(np.lexsort((usual, episode)), np.lexsort((alternative, episode)))


def _evenness(distinct: Indices) -> float:
    """The share of steps from one day to the next that are of the usual length. Months differ a little."""
    steps = np.diff(np.unique(distinct // DAY))
    return float(np.mean(abs(steps - np.median(steps)) <= 0.15 * np.median(steps))) if len(steps) else 0.0
