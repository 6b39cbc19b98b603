import math

import numpy as np
import polars as pl
import pytest

import qrover as qr

REPAIRS = {
    "state": ["ok", "ok", "worn", "worn"],
    "action": ["run", "run", "patch", "overhaul"],
    "next_state": ["ok", "worn", "ok", "ok"],
    "probability": [0.9, 0.1, 1, 1],
    "reward": [100, 100, -150, -100],
    "Duration": [1, 1, 1, 10],
}


def queue(room=30, arrivals=2.0, service=3.0, **keywords):
    def step(state, action, event):
        after = np.clip(state.length + np.where(event == "arrival", 1, -1), 0, room)
        turned_away = (event == "arrival") & (state.length == room)
        return after, 0, {"cost_per_time": state.length, "refused": turned_away}

    events = {"arrival": arrivals, "service": service}
    return qr.MDP.from_dynamics(
        step, {"length": range(room + 1)}, 1, events, rate=True, cost=True, **keywords
    )


def test_the_average_is_for_each_unit_of_time():
    mdp = qr.MDP.from_table(REPAIRS)
    solution = qr.solve(mdp, average=True)
    assert (solution.policy("worn"), solution.value("ok")) == ("patch", pytest.approx(850 / 11))
    assert solution.bias[0] - solution.bias[1] == pytest.approx(150 + 850 / 11)
    slow = {"ok": "run", "worn": "overhaul"}
    assert qr.evaluate(slow, mdp, average=True).value("ok") == pytest.approx(45)
    assert "for each unit of time" in str(solution)


def test_a_change_of_the_unit_of_time_changes_only_the_unit():
    in_hours = qr.MDP.from_table(REPAIRS | {"Duration": [24, 24, 24, 240]})
    in_days = qr.MDP.from_table(REPAIRS)
    assert qr.solve(in_hours, 0.9 ** (1 / 24)).values == pytest.approx(qr.solve(in_days, 0.9).values)
    hours, days = (qr.solve(mdp, average=True) for mdp in (in_hours, in_days))
    assert (24 * hours.values[0], hours.bias[1]) == pytest.approx((days.values[0], days.bias[1]))


@pytest.mark.parametrize("room", [5, 400])
def test_a_queue_meets_its_closed_form(room):
    shares = (2 / 3) ** np.arange(room + 1)
    shares /= shares.sum()
    solution = qr.solve(queue(room), average=True)
    assert solution.value(0) == pytest.approx(shares @ np.arange(room + 1), abs=1e-6)
    assert solution.time_shares == pytest.approx(shares, abs=1e-12)
    assert solution.measures["refused"] == pytest.approx(2 * shares[-1], abs=1e-9)


def test_discounted_rates_solve_the_generators_equation():
    generator = np.diag(np.full(5, 2.0), 1) + np.diag(np.full(5, 3.0), -1)
    generator -= np.diag(generator.sum(axis=1))
    expected = np.linalg.solve(-math.log(0.8) * np.eye(6) - generator, np.arange(6))
    assert qr.solve(queue(5), 0.8).values == pytest.approx(expected)
    score = qr.evaluate(lambda state: 0, queue(5, start=2), discount=0.8, episodes=4000)
    assert score.low < expected[2] < score.high


def random_length(maker):
    """Pay 5 after 1 day, or 1 after 4 days, and start again."""
    if maker == "table":
        rows = {"state": ["a"] * 2, "action": [0] * 2, "next_state": ["a"] * 2, "probability": [0.25, 0.75]}
        return qr.MDP.from_table(rows | {"reward": [5, 1], "days": [1, 4]}, duration="days")
    if maker == "function":
        outcomes = [(0.25, "a", 5), (0.75, "a", 1, False, {"duration": 4})]
        return qr.MDP.from_function([0], lambda state, action: outcomes, "a")
    return qr.MDP.from_dynamics(
        lambda s, a, days: (s, np.where(days == 1, 5, 1), {"duration": days}),
        {"s": ["a"]},
        1,
        {1: 0.25, 4: 0.75},
    )


@pytest.mark.parametrize("maker", ["table", "function", "dynamics"])
def test_each_outcome_is_discounted_by_its_own_duration(maker):
    for mdp in (random_length(maker), qr.MDP.from_table(random_length("table").to_frame())):
        expected = (0.25 * 0.9 * 5 + 0.75 * 0.9**4) / (1 - 0.25 * 0.9 - 0.75 * 0.9**4)
        assert qr.solve(mdp, 0.9).values[0] == pytest.approx(expected)
        assert qr.solve(mdp, average=True).values[0] == pytest.approx(2 / 3.25)


def test_rates_in_a_table_a_function_and_a_frame_agree():
    rows = [
        ("up", "wait", "down", 0.5, 7, 0),
        ("down", "fix", "up", 2, 0, 10),
        ("down", "rush", "up", 8, 6, 10),
    ]
    names = ["state", "action", "next_state", "rate", "cost", "cost_per_time"]
    table = qr.MDP.from_table(pl.DataFrame(rows, names, orient="row"))
    function = qr.MDP.from_function(
        lambda state: [row[1] for row in rows if row[0] == state],
        lambda state, action: [(r[3], r[2], r[4], {"cost_per_time": r[5]}) for r in rows if r[1] == action],
        "up",
        rate=True,
        cost=True,
    )
    for mdp in (table, function, qr.MDP.from_table(table.to_frame())):
        solution = qr.solve(mdp, average=True)
        assert (solution.value("up"), solution.time_share("down")) == pytest.approx((12 / 2.5, 0.2))
        assert qr.solve(mdp, 0.7).values == pytest.approx(qr.solve(table, 0.7).values)


def test_a_rate_beside_a_probability_is_only_a_column():
    plain = {name: x for name, x in REPAIRS.items() if name != "Duration"}
    assert qr.MDP.from_table(plain | {"rate": [3, 3, 3, 3]}).duration is None


def test_what_counts_steps_is_refused():
    mdp = qr.MDP.from_table(REPAIRS)
    with pytest.raises(qr.InputError, match="a horizon counts steps"):
        qr.solve(mdp, 0.9, horizon=3)
    with pytest.raises(qr.InputError, match="different times"):
        qr.train(mdp, steps=100)
    with pytest.raises(qr.InputError, match="row 3: .*'overhaul', duration is -1"):
        qr.MDP.from_table(REPAIRS | {"Duration": [1, 1, 1, -1]})
    with pytest.raises(qr.InputError, match="nothing would ever happen"):
        queue(arrivals=0, service=0)


def test_shares_of_time_follow_the_start_into_periodic_classes(tmp_path):
    moves = {"s": {"a": 0.2, "x": 0.3, "s": 0.4, "end": 0.1}, "a": {"b": 1}, "b": {"a": 1}, "x": {"x": 1}}
    mdp = qr.MDP.from_function(
        lambda state: [0] * (state in moves),
        lambda state, _: [(p, to, 1) for to, p in moves[state].items()],
        "s",
    )
    solution = qr.load(qr.solve(mdp, average=True).save(tmp_path / "run"))
    shares = dict(zip(mdp.states, solution.time_shares, strict=True))
    assert shares == pytest.approx({"s": 0, "a": 1 / 6, "b": 1 / 6, "x": 0.5, "end": 1 / 6})
    assert pl.read_csv(tmp_path / "run" / "time_shares.csv")["time_share"].sum() == pytest.approx(1)


def test_what_accrues_is_discounted_as_it_comes():
    rows = {"state": ["s"] * 2, "action": ["long", "short"], "next_state": ["s"] * 2, "probability": [1, 1]}
    mdp = qr.MDP.from_table(rows | {"duration": [10, 1], "cost_per_time": [1.2, 1]})
    for each in (mdp, qr.MDP.from_table(mdp.to_frame())):
        solution = qr.solve(each, 0.9)
        assert (solution.policy("s"), solution.value("s")) == ("short", pytest.approx(-1 / math.log(0.9)))
    assert qr.evaluate({"s": "long"}, mdp, horizon=19.5, episodes=2).mean == pytest.approx(1.2 * 19.5)


def test_with_rates_what_accrues_follows_the_time_that_was_drawn():
    mdp = qr.MDP.from_dynamics(
        lambda s, a, e: (s, 0, {"up_per_time": 1}), {"x": 1}, 1, {"tick": 0.2}, rate=True
    )
    assert qr.evaluate(lambda state: 0, mdp, horizon=10, episodes=50).measures[
        "up_per_time"
    ].returns == pytest.approx(10)
