"""Blanks, vectors, actions in the row after, and several files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import qrover as qr
from made_logs import HISTORY, HISTORY_COLUMNS, log_of, table


def test_a_blank_label_is_a_state_of_its_own(tmp_path):
    rows = "ward bed action reward;" + ";".join(
        ["a _ go 1; a _ stay 0; a 1 go 0; a 1 stay 1; _ _ go 0; _ _ stay 1"] * 20
    )
    fitted = qr.load(qr.fit(log_of(rows, state=["ward", "bed"], one_step=True)).save(tmp_path / "run"))
    assert [fitted.policy(("a", blank)) for blank in (None, np.nan, "", pd.NA)] == ["go"] * 4
    assert fitted.policy.batch(pd.DataFrame({"bed": ["1", None], "ward": ["a", None]})) == ["stay"] * 2
    assert fitted.to_frame()["bed"].null_count() == 2


def test_an_empty_next_state_is_blank_only_if_the_next_row_is():
    log = log_of("episode state action reward next_state; 1 A go 1 _; 1 _ go 1 A; 1 A go 1 _")
    assert [log.states[x] if x >= 0 else "unknown" for x in log.next_state] == [None, "A", "unknown"]


@pytest.mark.parametrize("blank", ["", "NA", "n/a", "NaN", "NULL"])
def test_a_missing_measurement_may_be_spelled_out(blank, tmp_path):
    lines = [f"{blank if i % 3 == 0 else i / 7},go,1" for i in range(300)]
    (path := tmp_path / "log.csv").write_text("\n".join(["state,action,reward", *lines]))
    log = qr.Log.read(path, one_step=True)
    assert np.isnan(log.points[:, 0]).tolist() == [i % 3 == 0 for i in range(300)]
    assert None in log.binned(2).states


@pytest.mark.parametrize("form", ["array", "arrays", "json", "text"])
def test_a_state_held_as_one_vector_is_measurements(form, tmp_path):
    rng = np.random.default_rng(0)
    seen, action = rng.random((600, 3)), rng.integers(2, size=600)
    source = rest = {"action": action, "reward": (action == (seen[:, 0] > 0.5)) * 1.0}
    states = [[0.1, 0.9, 0.9], [0.9, 0.1, 0.1]]
    if form == "json":
        rows = zip(seen.tolist(), action.tolist(), rest["reward"].tolist(), strict=True)
        lines = [{"state": dict(zip("zyx", x, strict=True)), "action": a, "reward": r} for x, a, r in rows]
        (source := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
        states = [dict(zip("zyx", state, strict=True)) for state in states]
    elif form == "text":
        pd.DataFrame({"state": seen.tolist()} | rest).to_csv(source := tmp_path / "log.csv", index=False)
    else:
        source = {"state": seen} | rest if form == "array" else pd.DataFrame({"state": list(seen)} | rest)
    policy = qr.fit(qr.Log.read(source, one_step=True)).policy
    assert policy.batch(states).tolist() == policy.batch(pd.DataFrame({"state": states})).tolist() == [0, 1]


def test_pairs_that_recur_stay_labels():
    log = qr.Log.read(
        {"state": [(0, 1), (2, 3)] * 200, "action": [0] * 400, "reward": [1] * 400}, one_step=True
    )
    assert log.states == [(0, 1), (2, 3)]


def test_an_action_that_led_to_its_row_is_moved_up():
    rows = table(
        "episode state prior_action reward done; 1 A _ _ 0; 2 A x 9 0; 1 B go 1 0; 1 C on 2 1; 2 B up 3 0"
    )
    with pytest.raises(qr.InputError, match="prior_action=True"):
        qr.Log.read(rows, action="prior_action", terminated="done")
    frame = qr.Log.read(rows, action="prior_action", terminated="done", prior_action=True).to_frame()
    assert frame.select("state", "action", "reward", "next_state", "terminated").rows() == [
        ("A", "go", 1, "B", False),
        ("B", "on", 2, "C", True),
        ("A", "up", 3, "B", False),
    ]
    rows["reward"][2] = None
    with pytest.raises(qr.InputError, match="row 2: reward is empty"):
        qr.Log.read(rows, action="prior_action", terminated="done", prior_action=True)


def test_several_files_are_one_log(tmp_path):
    frame, paths = pl.read_csv(HISTORY), [tmp_path / "late.csv", tmp_path / "early.parquet"]
    late = pl.col("month").rank("dense") > 10
    frame.filter(late).write_csv(paths[0], separator=";")
    frame.filter(~late).select(frame.columns[::-1]).write_parquet(paths[1])
    joined, whole = (qr.Log.read(source, **HISTORY_COLUMNS) for source in (paths, HISTORY))
    assert joined.to_frame().equals(whole.to_frame())


@pytest.mark.parametrize(
    "policy",
    [
        np.tile([0.75, 0.25], (3, 1)),
        lambda state: {"wait": 0.75, "cut": 0.25},
        {s: {"wait": 0.75, "cut": 0.25} for s in range(3)},
    ],
)
def test_a_policy_of_chances_is_recorded_with_its_propensities(policy):
    frame = qr.Log.record(policy, qr.problems.forest(), 4, epsilon=0.2, max_episode_steps=250).to_frame()
    assert dict(frame.select("action", "propensity").unique().rows()) == pytest.approx(
        {"wait": 0.7, "cut": 0.3}
    )
    assert (frame["action"] == "cut").mean() == pytest.approx(0.3, abs=0.05)


def test_a_list_of_actions_and_a_solution_are_recorded_too():
    forest = qr.problems.forest()
    for policy in (["wait"] * 3, qr.solve(forest, discount=0.9)):
        log = qr.Log.record(policy, forest, 2, max_episode_steps=20)
        assert (log.actions, log.propensity) == (["wait"], None)
