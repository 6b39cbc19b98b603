"""Putting a log's rows in order: by episode, and then by time."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Flags, Indices, sort_in_place
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.logs.times import DAY, parse_times
from qrover.tables.codes import ranks
from qrover.tables.spelling import refuse_near_duplicates
from qrover.tables.table import Table, name_key

REGULAR_SHARE = 0.9  # of the steps in time that must be alike before a longer one counts as a gap
STEPS_SAMPLED = 100_000
PERIOD_DAYS = {"day": 1, "week": 7, "month": 30.4, "quarter": 91.3, "year": 365.25}
# The names of columns that never wrap around, unlike a day or a month.
TIME_NAMES = ("date", "datetime", "timestamp", "step", "timestep")


class RowOrder(NamedTuple):
    """A place is a position in the sorted log, and a row one in the table."""

    rows: Indices | None  # the table's row for each place, or None if it is in order
    unit: Indices  # for each place: the rank of its episode's label
    time: Array | None  # for each place, unless there are no times or they can be read in several ways
    labels: Labels | None = None  # of the episodes
    label: Indices | None = None  # for each place: the position of its episode's

    def arranged(self, column: Array) -> Array:
        return column if self.rows is None else column[self.rows]

    def period(self, name: str) -> str:
        """The time between two rows, where dates show it, or times that count in the unit that names them."""
        if self.time is None:
            return "step"
        steps = np.diff(self.time[:STEPS_SAMPLED].astype(float))[np.diff(self.unit[:STEPS_SAMPLED]) == 0]
        lengths = {period: 1.0 for period in PERIOD_DAYS if period == name_key(name)}
        if 3 * 365 * DAY < float(self.time[0]) < 300 * 365 * DAY:  # a date, in microseconds since 1970
            lengths = {period: DAY * days for period, days in PERIOD_DAYS.items()}
        for period, length in lengths.items():
            if len(steps) and np.mean(abs(steps - length) <= 0.1 * length) >= REGULAR_SHARE:
                return period
        return "step"

    def gaps(self) -> Flags:
        """For each place but the last, whether a regular series skips a time after it."""
        if self.time is None:
            return np.zeros(len(self.unit) - 1, bool)
        steps, within = np.diff(self.time), self.unit[1:] == self.unit[:-1]
        if len(sample := np.flatnonzero(within[:STEPS_SAMPLED])):
            usual = np.median(steps[sample])
            rollover = _calendar_rollovers(self.time, usual)
            alike = abs(steps[sample] - usual) <= 0.15 * usual  # months differ in length
            if np.mean(alike | rollover[sample]) >= REGULAR_SHARE:
                return within & (steps > 1.75 * usual) & ~rollover
        return np.zeros(len(steps), bool)


def _calendar_rollovers(time: Array, usual: float) -> Flags:
    """202412 is followed by 202501, and 20241215 by 20250115: the turn of a year or month is no gap."""
    if usual not in (1, 100) or not 10_000 * usual <= time[0] < 10**8:
        return np.zeros(len(time) - 1, bool)
    part = time // int(usual) % 100
    if (last := part.max()) > 53:  # it is no month, week or day
        return np.zeros(len(time) - 1, bool)
    may_end_at = 52 if last > 31 else min(last, 28)  # a year of weeks, a month of days, or a shorter cycle
    return (part[1:] == 1) & (part[:-1] >= may_end_at)


def put_in_order(
    table: Table, episode: Sequence[str], time: str | None, date_format: str | None, consecutive: bool
) -> RowOrder:
    """Without times, the rows of an episode keep the order of the table."""
    labels, (code,) = table.labels(episode) if episode else (Labels([0]), [np.zeros(len(table), np.int32)])
    refuse_near_duplicates(table, episode, labels, code)
    first, *others = [None] if time is None else parse_times(table, time, date_format, code)
    rows = _sort_order(code, first)
    if time and (differing := [other for other in others if not _same(rows, _sort_order(code, other))]):
        row = int(np.argmax(first != differing[0]))
        raise InputError(
            f"{table.place(row)}{time} is {short_repr(table.column(time)[row])}, which may have the day or "
            "the month first, or the year, and the order of the rows depends on it. Say which, as in "
            "date_format='%d/%m/%Y' or '%y-%m-%d'."
        )
    order = RowOrder(rows, code, None)
    times = None if first is None else order.arranged(first)
    code = order.arranged(code)
    repeated = np.zeros(0, bool) if times is None else (times[1:] == times[:-1]) & (code[1:] == code[:-1])
    if time and (episode or (consecutive and rows is not None)) and repeated.any():
        at = int(repeated.argmax())
        pair = order.arranged(np.arange(len(table)))[at : at + 2]
        whose = f"{' and '.join(episode)} {short_repr(labels[code[at]])}" if episode else "the log"
        when = short_repr(table.column(time)[int(pair[0])])
        raise InputError(
            f"{table.place(pair)}{whose} has two rows at {time} {when}. Remove one, or name finer times or "
            "episodes."
        )
    return RowOrder(rows, _ranked(labels, code), None if others else times, labels, code)


def refuse_unnamed_time(
    table: Table, order: RowOrder, taken: Container[str], date_format: str | None
) -> None:
    """Many exports put the newest row first. To keep that order would run each episode backwards."""
    within, episode = order.unit[1:] == order.unit[:-1], np.empty_like(order.unit)
    episode[order.arranged(np.arange(len(table)))] = order.unit
    for name in table.names:
        if name_key(name) not in TIME_NAMES or name in taken:
            continue
        try:
            times = [order.arranged(each) for each in parse_times(table, name, date_format, episode)]
        except InputError:  # it holds something else
            continue
        falls = [within & (each[1:] < each[:-1]) for each in times]
        if not all(each.any() for each in falls):
            continue
        row = int(order.arranged(np.arange(len(table)))[falls[0].argmax() + 1])
        raise InputError(
            f"{table.place(row)}{name} is earlier than in the episode's row before. To sort by it, say "
            f"time={name!r}; to keep the table's order, consecutive=True."
        )


def _same(one: Indices | None, other: Indices | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other)


def _sort_order(code: Indices, time: Array | None) -> Indices | None:
    """The stable order by episode and then by time, or None if the rows are in that order."""
    rising = code[1:] > code[:-1]
    rising |= (code[1:] == code[:-1]) & (True if time is None else time[1:] >= time[:-1])
    if rising.all():
        return None
    key = code.astype(np.int64)
    if time is not None:
        place = (
            ranks([time.astype(np.int64)])[1][0] if time.dtype.kind in "iu" else pl.Series(time).rank("dense")
        )
        key *= int(np.asarray(place).max()) + 1
        key += np.asarray(place)
    return sort_in_place(key)


def _ranked(labels: Labels, code: Indices) -> Indices:
    """Names are numbered as they appear, but an episode's fold must not depend on the rows' order."""
    if not isinstance(labels[0], str | tuple):
        return code
    columns = pl.DataFrame(labels.to_columns("episode"))
    order = columns.select(pl.arg_sort_by(columns.columns)).to_series().to_numpy()
    return np.argsort(order).astype(np.int32)[code]
