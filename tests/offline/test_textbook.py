import numpy as np
import polars as pl
import pytest

import qrover as qr
from made_logs import FOUR_EPISODES, HISTORY, HISTORY_COLUMNS, log_of, real


@pytest.fixture
def four():
    return log_of(FOUR_EPISODES, terminal=["x"])


def test_the_counted_model(four):
    model = qr.estimate_model(four)
    rows = {row[:3]: row[3:5] for row in model.to_frame().rows()}
    assert rows["B", "east", "C"] == (1, -1)
    assert (rows["C", "east", "D"][0], rows["C", "east", "A"][0], rows["D", "exit", "x"][1]) == (
        0.75,
        0.25,
        10,
    )
    assert model.counts.filter(state="C", next_state="D")["count"].item() == 3
    assert qr.solve(model, discount=1).mean == pytest.approx(3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "model"}, [-10, 3, 4, 10, 3]),
        ({"method": "direct"}, [-10, 8, 4, 10, -2]),
        ({"method": "td", "learning_rate": 1}, [-10, -2, -1, 10, 8]),
    ],
)
def test_the_values_of_four_episodes(four, settings, expected):
    values = qr.estimate_values(four, discount=1, **settings)
    assert [values.value(state) for state in "ABCDEx"] == pytest.approx([*expected, 0])


def test_the_trace_of_td(four):
    trace = qr.estimate_values(four, discount=1, method="td", learning_rate=1, trace=True).trace.head(7)
    assert trace["error"].to_list() == [-1, -1, 10, -1, 10, 0, 8]
    assert dict(trace.select("state", "value").rows()) == {"B": -2, "C": 9, "D": 10, "E": 8}


def test_a_rate_of_one_over_n_is_the_running_mean():
    log = log_of("state action cost; A go 1; A go 4; A go 7", one_step=True)
    values = qr.estimate_values(log, method="td", learning_rate_power=1, trace=True)
    assert values.trace["value"].to_list() == [1, 2.5, 4]


def test_the_end_of_a_log_is_no_ending():
    log = log_of("episode state action reward; 1 A go 1; 1 A go 1; 2 A go 1; 2 A go 1")
    assert qr.estimate_values(log, discount=0.75).value("A") == pytest.approx(4)  # 1.6 if it were
    assert qr.solve(qr.estimate_model(log), discount=0.75).value("A") == pytest.approx(4)
    with pytest.raises(qr.InputError, match="no episode of the table ends"):
        qr.fit(log, 1)


def test_rows_that_were_cut_off_still_count_as_not_having_ended():
    log = log_of("episode state action reward terminated; 1 A go 1 1; 2 A go 1 0; 2 A go 1 0; 3 A go 1 0")
    assert qr.estimate_values(log, discount=1).value("A") == pytest.approx(4)  # 2 without the last two rows
    assert qr.solve(qr.estimate_model(log), discount=1).value("A") == pytest.approx(4)


@pytest.mark.parametrize("method", ["cautious", "model", "q_learning"])
def test_an_action_that_was_never_seen_does_not_win(method):
    log = log_of(
        "episode state action reward; 1 A left -5; 1 B right -5; 2 A left -5; 2 B right -5", complete=True
    )
    policy = qr.fit(log, 1, method=method).policy
    assert (policy("A"), policy("B")) == ("left", "right")
    assert policy.q_values("A") == pytest.approx([-10, -np.inf], abs=1e-3)


def test_a_state_where_the_record_stops_is_no_free_ride():
    text = "episode state action cost; " + "1 A stay 1; " * 9 + "1 A leave 5; 1 B _ _"
    assert qr.fit(log_of(text), 0.9, method="model").policy("A") == "stay"
    assert qr.solve(qr.estimate_model(log_of(text)), discount=0.9).policy("A") == "stay"


def test_replayed_q_learning_finds_the_optimum_of_the_counted_model():
    log = qr.Log.read(HISTORY, **HISTORY_COLUMNS)
    learned, solved = (
        qr.fit(log, 0.8, method="q_learning", passes=100),
        qr.solve(qr.estimate_model(log), discount=0.8),
    )
    assert learned.policy.batch(log.states) == solved.policy.batch(log.states)
    assert learned.claimed == pytest.approx(solved.mean, rel=0.02)


def test_tic_tac_toe():
    log = qr.Log.read(real("tictactoe.csv.gz"), terminal="dead-ends")
    assert (log.episodes, log.returns().mean()) == (100_000, pytest.approx(0.05449, abs=1e-9))
    assert qr.solve(qr.estimate_model(log), discount=1).value("." * 9) == pytest.approx(0.973392, abs=1e-6)
    fitted = qr.fit(log, 1)
    assert (fitted.policy("XBXBB..X."), fitted.baseline.mean) == ("c6", pytest.approx(0.05449))
    square = pl.col("state").str.slice(pl.col("advised_action").str.tail(1).cast(int) - 1, 1)
    assert fitted.to_frame().select((square == ".").all()).item()
    assert fitted.gain.low > 0.7


def test_an_unbounded_counted_model_is_named_in_the_labels_of_the_log():
    log = log_of("episode state action next_state reward; 1 A spin A 1; 1 A quit x 0", terminal=["x"])
    with pytest.raises(qr.Unbounded, match="state 'A'"):
        qr.fit(log, 1, method="model")
