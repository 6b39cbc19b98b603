"""Times that leave something out: the century, the day, or which of their numbers is the year.

Times are microseconds, and `episode` numbers each row's episode. Rows are in the table's order.
"""

import numpy as np
import polars as pl

from qrover.core.arrays import Indices

DAY = 86_400_000_000
LEAP_YEAR = 366 * DAY
FEWEST_FOR_A_PATTERN = 8  # different times; fewer may be in order, or evenly spaced, by chance
REGULAR_SHARE = 0.95


def within_a_century(times: pl.Series, short: pl.Series) -> pl.Series | None:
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


def unwound(times: Indices, episode: Indices, cycle: int) -> Indices | None:
    """Times that come round, such as times of day, counted on past the turn. None if their order is unclear.

    Rows that each move on by less than half a cycle are in order, as are those that each move back so.
    Other rows can be sorted only where no episode seems to lie across the turn.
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


def rules_out(usual: Indices, rival: Indices, episode: Indices, span: float) -> bool:
    """Whether a less usual way to read the dates can be dropped: it changes no order, or it fits worse.

    A few rows that are in order prove that only if they cover at most `span` times what the rival's do.
    """
    rows = np.argsort(episode, kind="stable")
    within = episode[rows][1:] == episode[rows][:-1]

    def in_order(times: Indices) -> bool:
        steps = np.diff(times[rows])[within]
        return bool((steps >= 0).all() or (steps <= 0).all())

    if in_order(usual) and np.ptp(usual) <= span * np.ptp(rival):
        return True
    if len(distinct := np.unique(usual)) >= FEWEST_FOR_A_PATTERN:
        if in_order(usual) and not in_order(rival):
            return True
        if _evenness(distinct) >= REGULAR_SHARE > _evenness(np.unique(rival)):
            return True
    return np.array_equal(np.lexsort((usual, episode)), np.lexsort((rival, episode)))


def _evenness(distinct: Indices) -> float:
    """The share of steps from one day to the next that are of the usual length. Months differ a little."""
    steps = np.diff(np.unique(distinct // DAY))
    return float(np.mean(abs(steps - np.median(steps)) <= 0.15 * np.median(steps))) if len(steps) else 0.0
