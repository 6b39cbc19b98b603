import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import qrover as qr
from qrover.cli.main import main

SAVED = Path(__file__).parents[1] / "saved"
LABELS = [
    "=1+1",
    "{=1+1}",
    "@a",
    "<b>x</b>",
    "<r>x</r>",
    "[red]",
    "007",
    "NA",
    "https://example.com",
    'é,"\n',
]


@pytest.fixture(scope="module")
def solution():
    return qr.solve(
        qr.MDP.from_function(LABELS[:2], lambda s, a: [(1, s, len(a))], states=LABELS, cost=True), 0.5
    )


def test_a_workbook_holds_labels_as_text_and_values_as_numbers(solution, tmp_path):
    import openpyxl

    header, *rows = openpyxl.load_workbook(qr.export(solution, tmp_path / "p.xlsx")).active.rows
    assert [cell.value for cell in header] == ["state", "action", "value"]
    assert [(row[0].value, row[1].value) for row in rows] == [(label, "=1+1") for label in LABELS]
    assert {(*(cell.data_type for cell in row), row[0].hyperlink) for row in rows} == {("s", "s", "n", None)}
    assert rows[0][2].value == pytest.approx(8)


def test_parquet_is_exact_and_csv_is_inert(solution, tmp_path):
    assert pl.read_parquet(qr.export(solution.policy, tmp_path / "p.parquet")).equals(solution.to_frame())
    states = pl.read_csv(qr.export(solution, tmp_path / "p.CSV"))["state"].to_list()
    assert states == [f"'{label}" if label[0] in "=@" else label for label in LABELS]


def test_q_values_have_a_row_for_each_action(solution, tmp_path):
    table = pl.read_parquet(qr.export(solution, tmp_path / "q.parquet", q_values=True))
    assert table.head(2).rows() == [
        ("=1+1", "=1+1", pytest.approx(8), True),
        ("=1+1", "{=1+1}", pytest.approx(10), False),
    ]


def test_a_horizon_exports_every_step(tmp_path):
    solution = qr.solve(qr.problems.forest(), 1, horizon=4)
    assert pl.read_parquet(qr.export(solution, tmp_path / "p.parquet"))["step"].n_unique() == 4


def test_a_table_too_long_for_a_sheet_is_refused(tmp_path):
    with pytest.raises(qr.InputError, match="1,048,576 rows"):
        qr.export(qr.TablePolicy.from_dense(2**20, 1, np.zeros((2**20, 1))), tmp_path / "p.xlsx")
    assert not list(tmp_path.iterdir())


def test_the_command_names_the_fix_and_replaces_nothing_unasked(solution, tmp_path, capsys):
    folder, mine = str(solution.save(tmp_path / "run")), tmp_path / "mine.csv"
    mine.write_text("mine")
    for file, fix in (("p.txt", ".parquet"), ("p.onnx", "Export a table as"), ("mine.csv", "--overwrite")):
        assert main(["export", folder, str(tmp_path / file)]) == 2
        assert fix in capsys.readouterr().err
    assert mine.read_text() == "mine"
    assert main(["export", folder, str(mine), "--overwrite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"out": str(mine)}
    assert mine.read_text().startswith("state,action,value")


def test_a_horizon_too_long_for_a_run_folder_is_exported_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("qrover.api.results.solution.MOST_ROWS_BY_STEP", 5)
    path = qr.export(qr.solve(qr.problems.forest(), 0.9, horizon=3), tmp_path / "p.parquet")
    assert pl.read_parquet(path).filter(state=1)["action"].to_list() == ["wait", "wait", "cut"]


@pytest.mark.parametrize("name", ["sweep", "table", "agent", "solve_average"])
def test_a_folder_exports_its_policy_and_no_other_table(name, tmp_path):
    folder = SAVED / name
    table = pl.read_parquet(qr.export(folder, tmp_path / "p.parquet"))
    assert table.equals(qr.load(folder).to_record().policy.to_frame())


@pytest.mark.parametrize("name", ["fit_table", "fit_binned", "live_bandit"])
def test_a_fit_exports_its_advice_and_a_bandit_its_arms(name, tmp_path):
    table = pl.read_parquet(qr.export(SAVED / name, tmp_path / "p.parquet"))
    assert table.columns == qr.load(SAVED / name).to_frame().columns
