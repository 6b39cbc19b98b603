"""Putting a log's rows in order: by episode, and then by time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Flags, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, shown
from qrover.core.tables import Table
from qrover.core.tables.codes import ranks
from qrover.logs.times import readings

REGULAR_SHARE = 0.9  # of the steps in time that must be alike before a longer one counts as a gap
STEPS_SAMPLED = 100_000


class Order(NamedTuple):
    rows: Indices | None  # the table's row for each place, or None if it is in order
    unit: Indices  # for each place: the rank of its episode's label
    time: Array | None

    def arranged(self, column: Array) -> Array:
        return column if self.rows is None else column[self.rows]

    def gaps(self) -> Flags:
        """For each place but the last, whether a regular series skips a time after it."""
        if self.time is None:
            return np.zeros(len(self.unit) - 1, bool)
        steps, within = np.diff(self.time), self.unit[1:] == self.unit[:-1]
        if len(sample := steps[:STEPS_SAMPLED][within[:STEPS_SAMPLED]]):
            usual = np.median(sample)
            if np.mean(abs(sample - usual) <= 0.15 * usual) >= REGULAR_SHARE:  # months differ in length
                return within & (steps > 1.75 * usual) & ~_calendar(self.time, steps, usual)
        return np.zeros(len(steps), bool)


def _calendar(time: Array, steps: Array, usual: float) -> Flags:
    """202412 is followed by 202501: a long step that always leads to the same last digits is no gap."""
    if usual != 1 or time[0] < 10_000:
        return np.zeros(len(steps), bool)
    return (steps > 1) & (time[1:] % 100 == 1)


def put_in_order(table: Table, episode: Sequence[str], time: str | None, date_format: str | None) -> Order:
    """Without times, the rows of an episode keep the order of the table."""
    labels, (code,) = table.labels(episode) if episode else (Labels([0]), [np.zeros(len(table), np.int32)])
    first, *others = [None] if time is None else readings(table, time, date_format)
    rows = _sorting(code, first)
    if time and any(not _same(rows, _sorting(code, other)) for other in others):
        row = int(np.argmax(first != others[0]))
        raise InputError(
            f"{table.place(row)}{time} is {shown(table.column(time)[row])}, which may have the day or the "
            "month first, and the order of the rows depends on it. Say which, as in date_format='%d/%m/%Y'."
        )
    order = Order(rows, code, None)
    times = None if first is None else order.arranged(first)
    code = order.arranged(code)
    twice = np.zeros(0, bool) if times is None else (times[1:] == times[:-1]) & (code[1:] == code[:-1])
    if time and episode and twice.any():
        at = int(twice.argmax())
        pair = order.arranged(np.arange(len(table)))[at : at + 2]
        raise InputError(
            f"{table.place(pair)}{' and '.join(episode)} {shown(labels[code[at]])} has two rows at "
            f"{time} {shown(table.column(time)[int(pair[0])])}. Remove one, or name finer times or "
            "episodes."
        )
    return Order(rows, _ranked(labels, code), None if others else times)


def _same(one: Indices | None, other: Indices | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other)


def _sorting(code: Indices, time: Array | None) -> Indices | None:
    rising = code[1:] > code[:-1]
    rising |= (code[1:] == code[:-1]) & (True if time is None else time[1:] >= time[:-1])
    if rising.all():
        return None
    key, bits = code.astype(np.int64), len(code).bit_length()
    if time is not None:
        place = (
            ranks([time.astype(np.int64)])[1][0] if time.dtype.kind in "iu" else pl.Series(time).rank("dense")
        )
        key *= int(np.asarray(place).max()) + 1
        key += np.asarray(place)
    if int(key.max()).bit_length() + bits > 62:
        return key.argsort(kind="stable")
    key <<= bits  # sorting values is several times quicker than argsort
    key |= np.arange(len(key))
    key.sort()
    return key & ((1 << bits) - 1)


def _ranked(labels: Labels, code: Indices) -> Indices:
    """Names are numbered as they appear, but an episode's fold must not depend on the rows' order."""
    if not isinstance(labels[0], str | tuple):
        return code
    columns = pl.DataFrame(labels.to_columns("episode"))
    return np.argsort(columns.select(pl.arg_sort_by(columns.columns)).to_series().to_numpy()).astype(
        np.int32
    )[code]
