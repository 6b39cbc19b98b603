import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

import qrover as qr
from qrover.tables.sources import read_table

HEADER = ["state", "action", "next_state", "probability", "reward"]
NOT_CALCULATED = "row 2: reward is '#UNCALCULATED': its formula was not calculated"
OPEN_DOCUMENT = """<office:document-content><office:body><office:spreadsheet><table:table table:name="a">
<table:table-row><table:table-cell office:value-type="string" office:string-value="state"/>\
<table:table-cell office:value-type="string" office:string-value="done"/></table:table-row>
<table:table-row><table:table-cell office:value-type="float" office:value="1"/>{}</table:table-row>
</table:table></office:spreadsheet></office:body></office:document-content>"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.xlsx"


def add_model(book, name, reward, *more):
    sheet = book.add_worksheet(name)
    sheet.write_row(0, 0, [*HEADER, *more])
    sheet.write_row(1, 0, ["s", "a", "s", 1, reward])
    sheet.write_row(2, 0, ["s", "b", "s", 1, reward])
    return sheet


def rewards(path, **options):
    return read_table(path, [*HEADER, "terminated"], **options).numbers("reward").tolist()


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w") as book:
        for name, part in parts.items():
            book.writestr(name, part.replace(old, new))


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_formulas_that_pandas_wrote_are_refused(path, engine):
    pd.DataFrame([["s", "a", "s", 1, "=2*3"]], columns=HEADER).to_excel(path, index=False, engine=engine)
    with pytest.raises(qr.InputError, match=NOT_CALCULATED):
        qr.MDP.from_table(path)


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_each_cell_of_an_array_formula_is_refused(path, mode):
    with xlsxwriter.Workbook(path) as book:
        book.set_calc_mode(mode)
        add_model(book, "model", 1).write_array_formula("D2:E3", "{=G2:H3}")
    with pytest.raises(qr.InputError, match=NOT_CALCULATED):
        rewards(path)


def test_a_calculated_zero_is_read(path):
    with xlsxwriter.Workbook(path) as book:
        add_model(book, "model", "=1-1")
    rewrite(path, b' fullCalcOnLoad="1"', b"")  # as Excel does when it saves
    assert rewards(path) == [0, 0]
    with xlsxwriter.Workbook(path) as book:
        sheet = add_model(book, "model", "=1-1")
        sheet.write_formula("E3", "=2+3", None, 5)
        sheet.write("F2", "=1+1")
    assert rewards(path) == [0, 5]


def test_an_uncalculated_column_of_endings_is_not_ignored(path):
    with xlsxwriter.Workbook(path) as book:
        add_model(book, "model", 1, "done").write("F2", "=1=1")
    with pytest.raises(qr.InputError, match="done is '#UNCALCULATED'"):
        qr.MDP.from_table(path)


def test_an_error_away_from_the_corner_is_found_in_its_own_cell(path):
    book = openpyxl.Workbook()
    for cell, value in {"C3": "state", "D3": "done", "C4": "a", "C5": "b", "D5": "#N/A"}.items():
        book.active[cell] = value
    book.save(path)
    assert read_table(path, HEADER).column("done").to_list() == [None, "#N/A"]


def test_an_error_in_an_old_workbook_is_no_empty_cell():
    with pytest.raises(qr.InputError, match="row 3: done is '#N/A'"):
        read_table(Path(__file__).with_name("error.xls"), HEADER).flags("done")


@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        ("/>", "#UNCALCULATED"),
        (
            ' office:value-type="string" office:string-value="" calcext:value-type="error">'
            "<text:p>#DIV/0!</text:p></table:table-cell>",
            "#DIV/0!",
        ),
    ],
)
def test_nor_is_one_in_an_open_document(path, rest, shown):
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", OPEN_DOCUMENT.format('<table:table-cell table:formula="of:=1/0"' + rest))
    with pytest.raises(qr.InputError, match=f"row 2: done is '{shown}'"):
        read_table(path, HEADER).flags("done")


@pytest.mark.parametrize("hide", ["hide", "very_hidden"])
def test_a_hidden_sheet_is_read_only_by_name(path, hide):
    with xlsxwriter.Workbook(path) as book:
        add_model(book, "model", 1)
        getattr(add_model(book, "old", 9, "terminated"), hide)()
    assert (rewards(path), rewards(path, sheet="old")) == ([1, 1], [9, 9])
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("notes").write_row(0, 0, ["state", "meaning"])
        getattr(add_model(book, "old", 9), hide)()
    with pytest.raises(qr.InputError, match="only on a hidden sheet. To read that, say sheet='old'"):
        rewards(path)


def test_an_optional_column_does_not_choose_between_sheets(path):
    with xlsxwriter.Workbook(path) as book:
        add_model(book, "model", 1)
        add_model(book, "old", 9, "terminated")
    with pytest.raises(qr.InputError, match="several sheets: model, old"):
        rewards(path)
