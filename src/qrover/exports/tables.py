"""Tables as CSV, Excel and Parquet files, in which labels stay text."""

import datetime as dt
import io
import math
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from qrover.core.errors import InputError
from qrover.core.labels import Label
from qrover.core.objective import signed
from qrover.policies.table import TablePolicy
from qrover.storage.folder import spreadsheet_csv

if TYPE_CHECKING:
    from xlsxwriter.format import Format
    from xlsxwriter.worksheet import Worksheet

MOST_SHEET_ROWS, LONGEST_CELL, LARGEST_EXACT = 1_048_575, 32_767, 10**15  # Excel's own limits


def table_file(table: pl.DataFrame, suffix: str) -> bytes:
    if suffix == ".csv":
        return spreadsheet_csv(table)
    if suffix == ".xlsx":
        return _workbook(table)
    table.write_parquet(content := io.BytesIO())
    return content.getvalue()


def q_frame(policy: TablePolicy) -> pl.DataFrame:
    """A row for each allowed action: its Q-value (a cost, with costs), and whether it is the one chosen."""
    chosen = np.zeros(len(policy.q), bool)
    chosen[policy.chosen[policy.chosen >= 0]] = True
    columns = {"q": signed(policy.q, policy.cost), "chosen": chosen}
    columns |= {} if policy.probability is None else {"probability": policy.probability}
    state_of_row = np.repeat(np.arange(len(policy.states)), np.diff(policy.state_start))
    actions = policy.actions.to_columns("action", policy.action, taken=["state", *columns])
    states = policy.states.to_columns("state", state_of_row, taken=[*actions, *columns])
    return pl.DataFrame({**states, **actions, **columns})


def _workbook(table: pl.DataFrame) -> bytes:
    import xlsxwriter

    if len(table) > MOST_SHEET_ROWS:
        raise InputError(
            f"The table has {len(table):,} rows, and a sheet holds {MOST_SHEET_ROWS:,}. Use .parquet or .csv."
        )
    with xlsxwriter.Workbook(content := io.BytesIO(), {"constant_memory": True}) as book:
        sheet = book.add_worksheet("policy")
        sheet.set_row(0, None, book.add_format({"bold": True}))
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(table), table.width - 1)
        date_format = book.add_format({"num_format": "yyyy-mm-dd"})
        for column, name in enumerate(table.columns):
            widest = max(len(str(cell)) for cell in (name, *table[name].head(200)))
            sheet.set_column(column, column, min(widest + 4, 40))
            _write_cell(sheet, 0, column, name, date_format)
        for row, cells in enumerate(table.iter_rows(), 1):
            for column, cell in enumerate(cells):
                _write_cell(sheet, row, column, cell, date_format)
    return content.getvalue()


def _write_cell(sheet: "Worksheet", row: int, column: int, cell: Label, date_format: "Format") -> None:
    """Write one cell by its type. XlsxWriter's own `write` would turn some text into formulas and links."""
    kind = type(cell)
    if (kind is float and math.isfinite(cell)) or (kind is int and abs(cell) < LARGEST_EXACT):
        sheet.write_number(row, column, cell)
    elif kind is bool:
        sheet.write_boolean(row, column, cell)
    elif kind is dt.date and cell.year >= 1900:
        sheet.write_datetime(row, column, cell, date_format)
    elif cell is None or cell != cell:
        return
    elif len(text := str(cell)) > LONGEST_CELL:
        raise InputError(f"The label {text[:40]!r}... is too long for a sheet's cell. Use .parquet or .csv.")
    elif text.startswith("<r>"):  # `write_string` would take this for its own XML
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)
