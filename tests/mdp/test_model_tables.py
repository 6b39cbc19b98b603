from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from model_twin import dense, optimal_values
from qrover import problems
from qrover.core.errors import InputError
from qrover.mdp import table as model_table
from qrover.mdp.model import MDP

MACHINE = Path(__file__).parents[2] / "examples" / "machine.csv"
HEADER = "state,action,next_state,probability,reward"


@pytest.fixture
def model(tmp_path):
    def model(*rows, header=HEADER, **options):
        (tmp_path / "m.csv").write_text("\n".join([header, *rows]))
        return MDP.from_table(tmp_path / "m.csv", **options)

    return model


def test_costs_are_minimised_whatever_the_order_of_rows():
    mdp = MDP.from_table(MACHINE)
    assert (mdp.states, mdp.actions, mdp.cost) == (
        ["good", "worn", "broken"],
        ["run", "repair", "replace"],
        True,
    )
    assert optimal_values(mdp, 0) == {"good": 0, "worn": 10, "broken": 45}
    shuffled = MDP.from_table(pl.read_csv(MACHINE).sample(fraction=1, shuffle=True, seed=1))
    assert optimal_values(shuffled, 0.9) == pytest.approx(optimal_values(mdp, 0.9))


@pytest.mark.parametrize(
    "typed",
    [
        "0.333 0.333 0.333",
        "1/3 1/3 1/3",
        "33% 33% 33%",
        "25% 75%",
        "0.5 0.167 0.167 0.167",
        "0.13 0.88",
        "0.17 " * 6,
    ],
)
def test_probabilities_that_sum_to_one_to_the_digits_typed(model, typed):
    mdp = model("b,go,a,1,0", *(f"a,go,a,{p},1" for p in typed.split()), "b,stay,a,1,0")
    assert dense(mdp).sum(axis=1) == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize(
    "typed",
    ["0.5 0.4", "0.3 0.3 0.3", "0.50 0.49", "0.5 0.51", "0.3300 0.3300 0.3300", "1 1", "0 0", "0.05 " * 19],
)
def test_other_sums_are_refused_with_their_lines(model, typed):
    rows = [f"a,go,a,{p},1" for p in typed.split()]
    with pytest.raises(
        InputError, match=f"lines 3-{len(rows) + 2}: the probabilities for state 'a', action 'go' add up"
    ):
        model("b,go,a,1,0", *rows, "b,stay,a,1,0")


def test_rounded_probabilities_in_a_frame():
    frame = pd.DataFrame(
        {"state": 0, "action": 0, "next_state": 0.0, "probability": [0.333] * 3, "reward": [1, 2, 6]}
    )
    assert optimal_values(MDP.from_table(frame), 0) == pytest.approx({0: 3})


def test_a_next_state_without_rows_must_be_declared(model):
    rows = ["worn,run,worn,0.5,1", "worn,run,wron,0.5,1"]
    for terminal in (None, "none", []):
        with pytest.raises(
            InputError, match="line 3: the next state 'wron' has no rows.*Did you mean 'worn'"
        ):
            model(*rows, terminal=terminal)
    for terminal in ("dead-ends", ["dead-ends"], ["wron"], "wron"):
        assert optimal_values(model(*rows, terminal=terminal), 1) == pytest.approx({"worn": 2, "wron": 0})


def test_termination_belongs_to_the_transition(model):
    rows = ["1,go,2,0.5,4,yes", "1,go,2,0.5,0,no", "2,go,,1,10,TRUE"]
    mdp = model(*rows, header=HEADER + ",Terminated", start="1")
    assert optimal_values(mdp, 1) == {1: 7, 2: 10}
    assert mdp.dynamics.ending.tolist() == [0.5, 1]
    assert mdp.outcomes.reward.tolist() == [4, 0, 10]
    assert optimal_values(model(*rows, header=HEADER + ",end", terminated="end", terminal=["2"]), 1) == {
        1: 2,
        2: 0,
    }


def test_own_names_and_several_state_columns(model):
    options = {
        "state": ["age", "wear"],
        "action": "do",
        "probability": "p",
        "cost": "euros",
        "terminal": [(1, "high")],
    }
    mdp = model("0,low,run,1,high,1,5", header="age,wear,do,next age,next wear,p,euros", **options)
    assert optimal_values(mdp, 1) == {(0, "low"): 5, (1, "high"): 0}
    assert MDP.from_table(mdp.to_frame(), state=["age", "wear"]).states == mdp.states


def test_a_frame_may_hold_tuples():
    frame = pd.DataFrame([[(0, "a"), 1, (0, "a"), 1.0, 2]], columns=HEADER.split(","))
    assert optimal_values(MDP.from_table(frame), 0) == {(0, "a"): 2}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            ["a,go,a,1.5,0", "a,go,a,-0.5,0"],
            {},
            "line 3: a probability for state 'a', action 'go' is negative",
        ),
        (["a,go,a,1,0", "a,stay,,1,0"], {}, "line 3: next_state is empty"),
        (["a,go,a,1,"], {}, "line 2: reward is empty"),
        (["a,go,a,1,0,0"], {"header": HEADER + ",cost"}, "both a reward and a cost"),
        (
            ["a,go,a,1,0"],
            {"header": HEADER.replace("reward", "profit")},
            "no column 'reward' or 'cost'.*'profit'",
        ),
        (
            ["very old,run,very old,1,0", "very  old,fix,very old,1,5"],
            {},
            "nothing leads to the state 'very  old'",
        ),
        (["a,go,a,60,0", "a,go,a,40,0"], {}, "add up to 100, not 1. Do percentages lack"),
        (["b,go,a,1,1,0", "a,go,b,1,1,1"], {"header": HEADER + ",Done"}, "say terminated='Done'"),
        (["worn,run,worn,1,0", "Worn,fix,worn,1,5"], {}, "line 3: nothing leads to the state 'Worn'"),
        (
            ["a,run,a,0.3,0", "a,RUN,b,0.7,0", "b,run,a,1,0"],
            {},
            "line 3: action is 'RUN', but elsewhere 'run'",
        ),
        (
            ["a,run,a,3,0", "a,RUN,b,7,0", "b,run,a,1,0"],
            {"header": HEADER.replace("probability", "rate")},
            "line 3: action is 'RUN', but elsewhere 'run'",
        ),
    ],
)
def test_a_broken_table_is_refused(model, rows, options, message):
    with pytest.raises(InputError, match=message):
        model(*rows, **options)


def test_actions_may_differ_only_in_letter_case_where_each_is_complete(model):
    assert set(model("a,run,a,1,0", "a,RUN,a,1,1").actions) == {"run", "RUN"}


def test_a_column_of_endings_is_ignored_where_that_is_harmless_or_asked_for(model):
    resting = model("b,go,b,1,0,1", "a,go,b,1,3,1", header=HEADER + ",done")
    assert optimal_values(resting, 0.5) == {"a": 3, "b": 0}
    assert len(model("a,go,a,1,1,1", header=HEADER + ",done", terminal="none").states) == 1
    assert len(model("a,go,a,1,1,north", header=HEADER + ",terminal").states) == 1


@pytest.mark.parametrize("span", [30, 10**12])
@pytest.mark.parametrize("compiled_from", [0, 10**6])
def test_lines_are_grouped_as_a_stable_sort_would(monkeypatch, span, compiled_from):
    monkeypatch.setattr(model_table, "COMPILED_FROM", compiled_from)
    key = np.random.default_rng(0).integers(1, span, 100).repeat(2)
    grouped = model_table.group_lines(key)
    assert grouped.lines(np.arange(200)).tolist() == key.argsort(kind="stable").tolist()
    assert grouped.keys.repeat(np.diff(grouped.row_start)).tolist() == sorted(key)


def test_states_may_differ_only_in_case(model):
    assert len(model("worn,run,worn,1,0", "Worn,fix,worn,1,5", start="Worn").states) == 2


@pytest.mark.parametrize("name", ["mars-rover", "gambler", "gridworld", "inventory", "river-swim"])
def test_a_model_keeps_its_values_through_a_file(tmp_path, name):
    mdp = problems.open_model(name)
    mdp.to_frame().write_csv(tmp_path / "m.csv")
    back = MDP.from_table(tmp_path / "m.csv")
    values = list(optimal_values(back, 0.5).values())
    assert {x: values[back.states.index(x)] for x in mdp.states} == pytest.approx(optimal_values(mdp, 0.5))
