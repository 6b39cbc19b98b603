import datetime as dt

import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr

NIGHT = ["22:00", "23:00", "00:00", "01:00"]


def order(times, episode=None, **keywords):
    """The table's rows in the order that the log gives them."""
    rows = len(times)
    columns = {"episode": episode or [1] * rows, "time": times, "state": range(rows), "action": [0] * rows}
    return qr.Log.read(columns | {"reward": [0] * rows}, **keywords).to_frame()["state"].to_list()


@pytest.mark.parametrize(
    ("times", "date_format"),
    [
        (["15/06/68", "15/06/69", "15/06/70", "15/06/71"], None),
        (["15/06/68", "15/06/69", "15/06/70", "15/06/71"], "%d/%m/%y"),
        (["Dec-68", "Dec-69", "Jan-70", "Jan-01"], None),
        (["1955-01-02", "13/01/56", "1957-01-02", "13/01/58"], None),
        (["30/12/99", "31/12/99", "01/01/00", "02/01/00"], None),
        (["30/01/24", "31/01/24", "01/02/24", "02/02/24"], None),
        (["24-01-15", "24-02-03", "24-03-22", "24-04-09"], "%y-%m-%d"),
        (["Dec 30", "Dec 31", "Jan 01", "Jan 02"], "%b %d"),
        (["30012024", "31012024", "01022024", "02022024"], None),
        ([12302023, 12312023, 1012024, 1022024], None),
        (NIGHT, None),
        (NIGHT, "%H:%M"),
        (["10:00 PM", "11:00 PM", "12:00 AM", "1:00 AM"], None),
        ([f"1899-12-31 {x}:00" for x in NIGHT], None),
        (list(map(dt.time.fromisoformat, NIGHT)), None),
        (pl.Series(list(map(dt.time.fromisoformat, NIGHT))), None),
        (pd.to_datetime(pd.Series(NIGHT), format="%H:%M"), None),
        (["06:00", "14:00", "22:00", "06:00"], None),
    ],
)
def test_times_that_leave_something_out_keep_their_order(times, date_format):
    assert order(times, date_format=date_format) == [0, 1, 2, 3]
    assert order(times[::-1], date_format=date_format) == [3, 2, 1, 0]


def test_each_episode_passes_its_own_midnight():
    assert order(["23:00", "22:00", "00:00", "23:00", "01:00", "00:00"], [1, 2] * 3) == [0, 2, 4, 1, 3, 5]


def test_times_within_a_day_may_be_shuffled_or_far_apart():
    assert order(["11:00", "09:00", "12:00", "10:00"]) == [1, 3, 0, 2]
    assert order(["06:00", "07:00", "21:00"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["24-01-15", "24-02-03", "24-03-22", "24-04-09"], "or the year.*'%y-%m-%d'"),
        (["24-Jan-15", "24-Feb-03", "24-Mar-22"], "or the year"),
        (["Jan 30", "Jan 31", "Feb 01"], "or the year"),
        (["Dec 30", "Dec 31", "Jan 01"], "or the year"),
        (["23:00", "01:00", "22:00", "00:00"], "may run past midnight"),
        (["00:00", "01:00", "22:00", "23:00"], "may run past midnight"),
        (["13/01/10", "13/01/60"], "Write them with four"),
    ],
)
def test_an_order_that_cannot_be_told_is_refused(times, message):
    with pytest.raises(qr.InputError, match=message):
        order(times)


@pytest.mark.parametrize(("spelling", "step"), [("%d/%m/%y", "1d"), ("%d.%m.%y", "1mo"), ("%b-%y", "1mo")])
def test_a_regular_series_may_be_shuffled(spelling, step):
    end = dt.date(2021, 3, 9) if step == "1d" else dt.date(2024, 6, 13)
    days = pl.date_range(dt.date(2021, 1, 13), end, step, eager=True).shuffle(0)
    assert order(days.dt.to_string(spelling)) == days.arg_sort().to_list()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.dates(dt.date(1940, 1, 1), dt.date(2030, 1, 1)),
    st.lists(st.sampled_from([1, 2, 7, 28, 30, 91, 365]), min_size=3, max_size=10),
    st.sampled_from(["%y-%m-%d", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%y/%m/%d %H:%M"]),
    st.booleans(),
)
def test_short_years_give_the_right_order_or_a_refusal(start, steps, spelling, newest_first):
    days = sorted((start + dt.timedelta(sum(steps[:i])) for i in range(len(steps) + 1)), reverse=newest_first)
    try:
        found = order([day.strftime(spelling) for day in days])
    except qr.InputError as error:
        assert "date_format" in str(error)  # noqa: PT017
    else:
        assert [days[row] for row in found] == sorted(days)


def log_of(times):
    rows = len(times)
    return qr.Log.read(
        {
            "episode": [1] * rows,
            "time": times,
            "state": range(rows),
            "action": [0] * rows,
            "reward": [0] * rows,
        }
    )


@pytest.mark.parametrize(
    ("times", "skipped"),
    [
        ([100 * year + month for year in (2024, 2025) for month in range(1, 13)], slice(9, 12)),
        ([20240000 + 100 * month + day for month in (7, 8) for day in range(1, 32)], slice(10, 31)),
        (list(range(10_100, 10_230)), slice(50, 101)),
        ([f"{year}Q{quarter}" for year in range(2020, 2025) for quarter in range(1, 5)], slice(5, 7)),
        (
            [f"{year}-W{week:02}" for year in (2020, 2021, 2022) for week in range(1, 53 + (year == 2020))],
            slice(5, 7),
        ),
        (pl.date_range(dt.date(2024, 2, 1), dt.date(2024, 4, 1), eager=True).to_list(), slice(40, 47)),
    ],
)
def test_a_new_year_is_no_gap_but_a_skipped_period_is(times, skipped):
    assert f" {len(times) - 1} transitions" in repr(log_of(times))
    left = times[: skipped.start] + times[skipped.stop :]
    assert f" {len(left) - 2} transitions" in repr(log_of(left))


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ms"), pl.Datetime("ns"), pl.String])
def test_the_period_does_not_depend_on_the_type_of_the_dates(dtype):
    months = pl.date_range(dt.date(2023, 1, 1), dt.date(2024, 12, 1), "1mo", eager=True)
    assert log_of(months.cast(dtype)).period == "month"
