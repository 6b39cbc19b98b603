"""The scripts in examples/ run from any folder, and their answers are right."""

import json
import runpy
from pathlib import Path

import openpyxl
import pytest

import qrover as qr
from qrover.cli.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_shop_refills_to_one_level_once_stock_is_low(example):
    names = example("stock")
    _, *rows = openpyxl.load_workbook("orders.xlsx").active.values
    assert [row[:2] for row in rows] == [(stock, 8 - stock if stock <= 2 else 0) for stock in range(13)]
    # A full shop meets all demand, which averages 2.25, and needs a delivery unless nothing was sold.
    assert names["habit"].mean == pytest.approx(150 * 2.25 - 90 * 0.9 - 10 * (12 - 2.25))


def test_the_fitted_maintenance_beats_practice_and_the_handbook(example):
    names = example("maintenance")
    fitted = qr.load("runs/maintenance")
    assert fitted.policy(("old", "high")) == "replace"
    assert fitted.value.high < min(fitted.baseline.low, names["handbook"].low)
    assert openpyxl.load_workbook("advice.xlsx").active.max_row == 1 + 6


def test_the_exported_pump_acts_as_the_trained_one(example):
    names = example("tank")
    assert names["run"].score.low > names["float_switch"].high
    assert list(names["pumps"]) == list(names["run"].policy.batch(names["moments"]))


def test_the_log_the_simulator_and_the_model_agree(example):
    names = example("chain")
    exact, on_log, simulated = names["exact"].mean, names["on_log"], names["simulated"]
    assert exact == pytest.approx(names["optimal"].mean)
    assert on_log.low < exact < on_log.high
    assert simulated.low < exact < simulated.high


def test_an_agent_of_ones_own_plays_blackjack_nearly_as_well_as_it_can_be_played(example):
    run = example("own_agent")["run"]
    assert run.score.low > -0.15  # the optimum is about -0.04, and random play earns -0.39
    assert (run.policy((20, 10, 0)), run.policy((11, 10, 0))) == (0, 1)
    assert "loss" in run.history.columns
    assert Path("runs/blackjack/report.html").exists()


def test_the_reservoir_keeps_its_promise_at_a_price(example, capsys):
    names = example("reservoir")
    solution = names["solution"]
    assert solution.measures["short"] == pytest.approx(0.02)
    assert solution.mean < qr.solve(names["model"], average=True).mean
    assert qr.evaluate(solution, names["reservoir"](401), average=True).measures["short"] < 0.021
    model = f"{EXAMPLES / 'reservoir.py'}:reservoir"
    main(["solve", model, "--set", "points=51", "--average", "--constraints", "short=:0.02", "--out", "run"])
    assert "Its short is 0.02, the most allowed." in capsys.readouterr().out
    main(["evaluate", "run", model, "--episodes", "500", "--horizon", "52", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["quantiles"]["0.05"] < printed["mean"] < printed["quantiles"]["0.95"]
    exact = qr.evaluate(qr.load("run"), names["reservoir"](51), discount=1, horizon=52).measures["short"]
    assert printed["measures"]["short"]["low"] < exact < printed["measures"]["short"]["high"]
