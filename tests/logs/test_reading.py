import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from made_logs import FOUR_EPISODES, HISTORY, HISTORY_COLUMNS, doses, log_of, real, table


def steps(log):
    return log.to_frame().select("state", "next_state", "terminated").rows()


def test_interleaved_rows_are_paired_by_episode_and_time():
    log = log_of(
        "episode time state action reward; a 10 C go 0; b 1 X go 0; a 2 A go 0; b 2 Y go 0; a 9 B go 0"
    )
    assert [row[:2] for row in steps(log)] == [("A", "B"), ("B", "C"), ("C", None), ("X", "Y"), ("Y", None)]


@pytest.mark.parametrize(
    ("first", "second", "keywords"),
    [("1", "2", {}), ("cut", "weld", {}), ("13/01/24", "01/02/24", {}), ("2", "1", {"consecutive": True})],
)
def test_an_unnamed_time_leaves_the_order_alone(first, second, keywords):
    log = log_of(f"episode step state action reward; 1 {first} A go 1; 1 {second} B go 1", **keywords)
    assert steps(log)[0][:2] == ("A", "B")


def test_a_last_row_is_kept_and_is_a_cut_off_unless_marked():
    text = "episode state action reward; 1 A go 1; 1 B go 2"
    assert (len(log := log_of(text)), log.transitions, log.cut_off) == (2, 1, 1)
    assert log_of(text, complete=True).terminated.tolist() == [False, True]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("TRUE", "FALSE"), ("yes", "_")])
def test_an_end_flag_splits_a_unit_into_episodes(yes, no):
    log = log_of(f"episode state action reward terminated; 1 A go 1 {yes}; 1 B go 2 {no}; 1 C go 3 {yes}")
    assert log.returns().tolist() == [1, 5]
    assert log.unit.tolist() == [0, 0]


def test_terminated_wins_over_truncated():
    log = log_of("episode state action reward terminated truncated; 1 A go 1 1 1; 2 A go 1 0 1")
    assert log.terminated.tolist() == [True, False]


def test_a_last_row_without_an_action_only_gives_the_next_state():
    log = log_of("episode state action reward; 1 A go 1; 1 dead _ _; 2 A go 1; 2 B _ _", terminal=["dead"])
    assert steps(log) == [("A", "dead", True), ("A", "B", False)]
    assert "decides nothing" in log.notes[0]


def test_what_a_terminal_row_pays_is_not_lost():
    log = log_of("episode state action reward; 1 A go 1; 1 dead _ -100", terminal="dead-ends")
    assert (log.returns().tolist(), log.cut_off) == ([-99], 0)


def test_rows_are_not_paired_across_a_missing_time():
    times = [*range(15), *range(16, 30)]
    log = qr.Log.read(
        {"episode": [1] * 29, "time": times, "state": times, "action": [0] * 29, "reward": times}
    )
    assert [(a, b) for a, b, _ in steps(log) if b != a + 1] == [(14, None), (29, None)]
    assert "a time is skipped" in log.notes[0]


@pytest.mark.parametrize("spelling", ["%Y%m", "%Y%m%d"])
def test_a_new_year_is_no_missing_time(spelling):
    months = [datetime.date(2020 + i // 12, 1 + i % 12, 15) for i in range(40) if i != 30]
    times = [int(month.strftime(spelling)) for month in months]
    log = qr.Log.read(
        {"episode": [1] * 39, "time": times} | dict.fromkeys(["state", "action", "reward"], [0] * 39)
    )
    assert np.flatnonzero(log.next_state < 0).tolist() == [29, 38]


def test_a_log_need_not_reach_every_terminal_state():
    log = log_of(FOUR_EPISODES, terminal=["x", "y"])
    assert (log.cut_off, log.notes) == (0, ("The log never reaches the terminal states ['y'].",))


def test_without_an_episode_column_rows_link_up_by_their_states():
    columns = table(FOUR_EPISODES)
    del columns["episode"]
    assert qr.Log.read(columns, terminal=["x"]).returns().tolist() == [8, 8, 8, -12]
    scattered = qr.Log.read(pl.DataFrame(columns).sort("state"), terminal=["x"])
    assert sorted(scattered.states.take(scattered.starts)) == ["B", "B", "E", "E"]
    assert qr.fit(scattered, 1).baseline.mean == pytest.approx(3)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("state action reward; A go 1; B go 1", {}, "Name the next_state, or the episode"),
        ("stat action reward; A go 1", {}, "no column 'state'.*Its columns are 'stat', 'action', 'reward'"),
        ("episode state action; 1 A go", {}, "no column 'reward' or 'cost'"),
        ("episode state action reward cost; 1 A go 1 1", {}, "both a reward and a cost"),
        (
            "episode time state action reward; 1 5 A go 1; 1 5 B go 1",
            {},
            "rows 0-1: episode '1' has two rows",
        ),
        ("episode state action reward; 1 A _ 1; 1 B go 1", {}, "row 0: action is empty"),
        ("episode time state action reward; 1 2 A go _; 1 1 B go 1", {}, "row 0: reward is empty"),
        ("episode state action reward; 1 A go 1; 1 B go lots", {}, "row 1: reward is 'lots'"),
        ("episode state action reward; 1 A run 1; 1 A Run 1; 1 A run 1", {}, "row 1: action is 'Run', but"),
        ("episode state action reward done; 1 A go 1 1", {}, "terminated='done'"),
        ("episode state action reward dones truncated; 1 A go 1 1 0", {}, "terminated='dones'"),
        (
            "episode state action reward; pump1 A go 1; Pump1 A go 1; pump1 B go 1",
            {},
            "row 1: episode is 'Pump1'",
        ),
        (
            "episode Date state action reward; 1 2024-02-01 B go 1; 1 2024-01-01 A go 1",
            {},
            "row 1: .*time='Date'",
        ),
        ("episode time state action reward; 1 soon A go 1", {}, "row 0: time is 'soon'"),
        ("action reward propensity; go 1 0", {"one_step": True}, "a chance above 0"),
        (FOUR_EPISODES, {}, "row 2: the next state 'x' has no rows.*terminal=\\['x'\\]"),
        (FOUR_EPISODES, {"terminal": ["y"]}, "no terminal state 'y'"),
        (
            "episode state action reward; 1 A go 1; 1 won _ _; 2 A go 1; 2 lost _ _",
            {"terminal": ["won", "los"]},
            "no terminal state 'los'. Did you mean 'lost'",
        ),
        (
            "time state action reward; 0 A go 1; 1 B go 1; 0 C go 1; 1 D go 1",
            {"consecutive": True},
            "rows 0, 2: the log has two rows at time '0'",
        ),
        (FOUR_EPISODES, {"terminl": ["x"]}, "no setting 'terminl'"),
        ("episode state action next_state reward; 1 C a A 0; 1 B a C 0; 1 A a B 0", {}, "Name the time"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(text, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        log_of(text, **keywords)


def test_a_bad_cell_names_its_line_in_a_shuffled_file(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "episode,time,state,action,cost\n1,3,C,go,1\n\n1,1,A,,1\n1,2,B,go,1\n"
    )
    with pytest.raises(qr.InputError, match="log.csv, line 4: action is empty"):
        qr.Log.read(path)


DAYS = [
    datetime.datetime(2023, 12, 25, 9),
    datetime.datetime(2024, 2, 1, 15),
    datetime.datetime(2024, 10, 13, 8),
]
SPELLINGS = [
    *(
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%m/%d/%y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d-%b-%y",
        "%d %B %Y",
    ),
    *("%B %d, %Y", "%a, %d %b %Y", "%b %Y", "%b-%y", "%Y-%m", "%m/%Y", "%m.%Y", "%YM%m", "%G-W%V"),
    *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+02:00", "%m/%d/%Y %I:%M %p"),
]


def in_order(times, **keywords):
    columns = {
        "episode": [1] * 3,
        "time": times[::-1],
        "state": [2, 1, 0],
        "action": [0] * 3,
        "reward": [0] * 3,
    }
    return qr.Log.read(columns, **keywords).to_frame()["state"].to_list() == [0, 1, 2]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_as_people_write_them(spelling):
    assert in_order([day.strftime(spelling) for day in DAYS])


@pytest.mark.parametrize(
    "times",
    [DAYS, ["Q4 2023", "Q1 2024", "Q2 2024"], ["week 2", "week 9", "week 10"], ["2,5", "9", "10,25"],
     ["9:30", "10:00", "1:15 PM"], ["1st May 2024", "2024-05-02", "5/13/2024"]],
)  # fmt: skip
def test_other_times(times):
    assert in_order(times)


def test_a_date_is_refused_only_if_its_reading_changes_the_order():
    assert in_order(["01/01/2024", "01/02/2024", "01/03/2024"])
    with pytest.raises(qr.InputError, match="day or the month first"):
        in_order(["02/01/2024", "01/02/2024", "01/03/2024"])
    assert in_order(["02/01/2024", "01/02/2024", "01/03/2024"], date_format="%d/%m/%Y")


def test_every_way_to_save_a_log_gives_the_same_fit(tmp_path):
    frame = pl.read_csv(HISTORY)
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_excel(tmp_path / "a.xlsx")
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.sample(fraction=1.0, shuffle=True, seed=0).write_csv(tmp_path / "shuffled.csv")
    dated = frame.with_columns(
        pl.col("month").str.to_date("%Y-%m").dt.to_string("%d.%m.%Y"), pl.col("cost") * 1.0
    )
    text = dated.sort("month").with_columns(pl.col("month").str.replace("01", "15"))
    (tmp_path / "german.csv").write_text(text.write_csv(separator=";", decimal_comma=True), encoding="utf-16")
    expected = qr.fit(qr.Log.read(HISTORY, **HISTORY_COLUMNS), 0.95)
    for source in [*tmp_path.iterdir(), frame, frame.to_pandas()]:
        fitted = qr.fit(qr.Log.read(source, **HISTORY_COLUMNS), 0.95)
        assert fitted.gain.as_dict() == pytest.approx(expected.gain.as_dict(), rel=1e-6), source


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from("ABC"), min_size=1, max_size=5), min_size=1, max_size=5), st.randoms()
)
def test_shuffled_rows_give_the_episodes_back(episodes, random):
    rows = [(e, t, state, "go", t) for e, states in enumerate(episodes) for t, state in enumerate(states)]
    random.shuffle(rows)
    log = qr.Log.read(pl.DataFrame(rows, ["episode", "time", "state", "action", "reward"], orient="row"))
    assert steps(log) == [
        (a, b, False) for states in episodes for a, b in zip(states, [*states[1:], None], strict=True)
    ]
    assert qr.Log.read(log.to_frame()).to_frame().equals(log.to_frame())


def test_numbers_that_seldom_repeat_are_measurements():
    columns = doses(300)
    assert qr.Log.read(columns, state=["level", "ward"], one_step=True).features.names == ("level", "ward")
    assert qr.Log.read(columns, state="level", one_step=True, continuous=False).features is None
    columns["level"] = np.round(columns["level"], 1)
    assert qr.Log.read(columns, state="level", one_step=True).features is None


def test_the_buses_pair_up():
    buses = pl.read_csv(real("bus_zurcher_group4.csv")).with_columns(cost=pl.col("decision"))
    log = qr.Log.read(buses, action="decision", episode="bus_id", time="period")
    counts = qr.estimate_model(log).counts
    assert (log.transitions, counts["count"].sum(), counts.filter(action=1)["count"].sum()) == (
        4292,
        4292,
        33,
    )
    assert (log.episodes, log.cut_off, len(log)) == (37, 37, len(buses))


def test_a_likely_typo_is_named_in_a_column_with_blanks():
    segment = ["Retail", "Retail", None, "retail", *["Retail"] * 36]
    table = {
        "segment": segment,
        "spend": [i / 7 for i in range(40)],
        "action": [0, 1] * 20,
        "reward": [1] * 40,
    }
    with pytest.raises(qr.InputError, match="row 3: segment is 'retail', but elsewhere 'Retail'"):
        qr.Log.read(table, state=["segment", "spend"], one_step=True)
