import json
import runpy

import numpy as np
import polars as pl
import pytest

import qrover as qr
from made_logs import HISTORY, HISTORY_COLUMNS, doses, real
from qrover.cli.main import main

FLAGS = [
    "--state",
    "age",
    "--state",
    "wear",
    "--action",
    "decision",
    "--episode",
    "machine",
    "--time",
    "month",
]


def printed(capsys, *arguments):
    assert main([*map(str, arguments), "--quiet"]) == 0
    return capsys.readouterr().out


def test_the_command_matches_the_library_and_its_run_can_be_evaluated(capsys, tmp_path):
    result = json.loads(
        printed(capsys, "fit", HISTORY, *FLAGS, "--discount", 0.95, "--out", tmp_path / "a", "--json")
    )
    fitted = qr.fit(qr.Log.read(HISTORY, **HISTORY_COLUMNS), 0.95)
    assert (result["gain"], len(result["advice"])) == (fitted.gain.as_dict(), 6)
    assert pl.read_csv(tmp_path / "a" / "policy.csv").columns == ["age", "wear", "action", "value"]
    assert not (tmp_path / "a" / "history.csv").exists()  # a fit has none
    pl.read_csv(HISTORY).tail(960).write_csv(later := tmp_path / "later.csv")
    score = qr.evaluate(fitted, qr.Log.read(later, **HISTORY_COLUMNS), discount=0.95)
    assert json.loads(printed(capsys, "evaluate", tmp_path / "a", later, "--json"))["low"] == score.low
    assert "fitted to this log" in printed(capsys, "evaluate", tmp_path / "a")


def test_bins_and_the_text_for_people(capsys, tmp_path):
    pl.DataFrame(doses(1000)).write_csv(path := tmp_path / "doses.csv")
    text = printed(capsys, "fit", path, "--one-step", "--state", "level", "--bins", "level=-0.5,0,0.5")
    assert "0.5 and over" in text
    assert "departs from it in 4 of 4 states" in text


def test_a_missing_column_lists_the_ones_there_are(capsys):
    assert main(["fit", str(HISTORY), "--discount", "0.9"]) == 2
    assert "'machine', 'month', 'age'" in capsys.readouterr().err


def test_the_bus_example(capsys):
    example = runpy.run_path(str(HISTORY.with_name("buses.py")))
    fitted = example["main"](real("bus_zurcher_group4.csv"))
    assert "4,292 transitions" in capsys.readouterr().out
    assert (fitted.policy(0), fitted.policy(60), fitted.gain_shown) == ("keep", "replace", True)
    assert fitted.value.mean == pytest.approx(fitted.baseline.mean - fitted.gain.mean)


def test_several_files_and_advice_that_is_too_wide_for_the_terminal(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names, rng = [f"customer_trait_{j}" for j in range(4)], np.random.default_rng(0)
    frame = pl.DataFrame({name: rng.integers(2, size=4000) for name in names})
    frame = frame.with_columns(action=rng.choice(["Autumn catalogue", "Nothing"], 4000))
    frame = frame.with_columns(reward=(pl.col("action") != "Nothing") + pl.Series(rng.random(4000)))
    paths = [tmp_path / f"{half}.csv" for half in range(2)]
    for path, half in zip(paths, frame.iter_slices(2000), strict=True):
        half.write_csv(path)
    text = printed(capsys, "fit", *paths, "--one-step", "--state", *names, "--out", tmp_path / "run")
    advice = text[: text.index("... and")]
    assert max(map(len, advice.splitlines())) <= 80
    assert advice.count("advised: Autumn catalogue") == advice.count("customer_trait_3: ") == 15
    assert "fitted to this log" in printed(capsys, "evaluate", tmp_path / "run")
