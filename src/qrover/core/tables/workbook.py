"""Excel and OpenDocument workbooks. Cells become text, as in a CSV file: a column has no one type."""

import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import polars as pl

from qrover.core.errors import InputError, did_you_mean
from qrover.core.files import check_unpacked
from qrover.core.tables.header import HEADER_WITHIN, header_score
from qrover.core.tables.table import Table

MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
ERROR_CELL = re.compile(rb"""(<(?:\w+:)?c\s[^<>]*?\bt=)["']e["']""")
UNCALCULATED_CELL = re.compile(rb'(<c r="\w+"(?: s="\d+")?)><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_workbook(data: bytes, name: str, expected: Sequence[str], sheet: str | None) -> Table:
    import fastexcel

    try:
        book = fastexcel.read_excel(data)
        sheet, text, above = _find_sheet(book, name, expected, sheet)
        if any(column.has_nulls() for column in text[above:]) and (shown := _with_errors_as_text(data, name)):
            text = _load(fastexcel.read_excel(shown), sheet, "string")
        body = text[above:]
        if any(column.str.contains(r"^-?0$|\.\d").any() for column in body):
            body = pl.DataFrame(list(map(_in_full, body, _load(book, sheet, "float")[above:])))
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} cannot be read as a workbook: {str(error).splitlines()[0]}") from error
    place = f"{name}, sheet {sheet!r}" if len(book.sheet_names) > 1 else name
    header = [cell or "" for cell in text.row(above - 1)]
    return Table(
        place, header, pl.DataFrame(list(map(_days, body))), "row", lambda row: above + 1 + row, text=True
    )


def _with_errors_as_text(data: bytes, name: str) -> bytes | None:
    """The workbook with its failed or uncalculated formulas as text, if it has any. They read as empty."""
    if not data.startswith(b"PK"):
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as book:
        sizes = book.infolist()
        check_unpacked(name, sum(x.compress_size for x in sizes), sum(x.file_size for x in sizes))
        parts = {part: book.read(part) for part in book.namelist()}
    changed = False
    for part in (part for part in parts if "worksheets/" in part):
        xml, errors = ERROR_CELL.subn(rb'\1"str"', parts[part]) if b">#" in parts[part] else (parts[part], 0)
        parts[part], formulas = UNCALCULATED_CELL.subn(rb'\1 t="str"><v>#UNCALCULATED</v></c>', xml)
        changed |= bool(errors or formulas)
    if not changed:
        return None
    with zipfile.ZipFile(retyped := io.BytesIO(), "w") as book:
        for part, xml in parts.items():
            book.writestr(part, xml)
    return retyped.getvalue()


def _load(book: Any, sheet: str, kind: str) -> pl.DataFrame:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()


def _in_full(text: pl.Series, exact: pl.Series) -> pl.Series:
    """As text, a number is cut to nine decimal places."""
    cut = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
    return exact.cast(pl.String).zip_with(cut, text).alias(text.name)


def _days(text: pl.Series) -> pl.Series:
    return text.str.replace(MIDNIGHT, "$1") if text.str.contains(MIDNIGHT).all() else text


def _find_sheet(
    book: Any, name: str, expected: Sequence[str], sheet: str | None
) -> tuple[str, pl.DataFrame, int]:
    """The sheet with the table, its cells, and the number of rows down to its header."""
    if sheet is not None and (sheet := str(sheet)) not in book.sheet_names:
        raise InputError(f"{name} has no sheet {sheet!r}. {did_you_mean(sheet, book.sheet_names)}")
    found = []
    for each in book.sheet_names if sheet is None else [sheet]:
        text = _load(book, each, "string")
        if scores := [header_score(row, expected) for row in text.head(HEADER_WITHIN).rows()]:
            found.append((max(scores), each, text, scores.index(max(scores)) + 1))
    if not found:
        raise InputError(f"{name} is empty.")
    best = max(found, key=lambda candidate: candidate[0])
    if best[0][0] and len(tied := [each for score, each, *_ in found if score == best[0]]) > 1:
        raise InputError(
            f"{name} has such a table on several sheets: {', '.join(tied)}. Name one with sheet=."
        )
    return best[1:]
