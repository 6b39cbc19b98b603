"""Excel and OpenDocument workbooks. Cells become text, as in a CSV file: a column has no one type."""

import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from qrover.core.errors import InputError, did_you_mean
from qrover.tables import formulas
from qrover.tables.files import check_unpacked
from qrover.tables.header import HEADER_WITHIN, folded, header_score
from qrover.tables.table import Table

MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
OPTIONAL = ("terminated", "truncated", "propensity", "time")  # a sheet is no less the table for lacking these
FEWEST_COLUMNS = 2  # of those expected, for a sheet to be a table and not a note


class _Sheet(NamedTuple):
    name: str
    text: pl.DataFrame
    above: int  # the number of rows down to its header
    score: tuple[int, int]
    needed: int  # how many of the expected columns it has, the optional ones aside
    hidden: bool


def read_workbook(data: bytes, name: str, expected: Sequence[str], sheet: str | None) -> Table:
    import fastexcel

    try:
        book = fastexcel.read_excel(_marked(data, name) if data.startswith(b"PK") else data)
        sheet, text, above, *_ = _find_sheet(book, name, expected, sheet)
        if any(column.has_nulls() for column in text[above:]):
            text = _with_errors(book, sheet, text)
        body = text[above:]
        if any(column.str.contains(r"^-?0$|\.\d").any() for column in body):
            body = pl.DataFrame(list(map(_in_full, body, _load(book, sheet, "float").to_polars()[above:])))
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} cannot be read as a workbook: {str(error).splitlines()[0]}") from error
    place = f"{name}, sheet {sheet!r}" if len(book.sheet_names) > 1 else name
    header = [cell or "" for cell in text.row(above - 1)]
    return Table(
        place, header, pl.DataFrame(list(map(_days, body))), "row", lambda row: above + 1 + row, text=True
    )


def _marked(data: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as book:
        check_unpacked(name, len(data), sum(part.file_size for part in book.infolist()))
        return formulas.with_missing_values_marked(book) or data


def _with_errors(book: Any, sheet: str, text: pl.DataFrame) -> pl.DataFrame:
    """A formula's error reads as empty, so it is put back as a spreadsheet shows it."""
    _, failed = _load(book, sheet, "string").to_arrow_with_errors()
    found: dict[int, dict[int, str]] = {}
    for cell in failed.errors if failed else ():
        if kind := re.search(r"Error\((\w+)\)", cell.detail):
            row, column = cell.offset_position
            found.setdefault(column, {})[row] = formulas.SPELLINGS.get(kind[1], "#VALUE!")
    return text.with_columns(text.to_series(i).scatter(list(x), list(x.values())) for i, x in found.items())


def _load(book: Any, sheet: str, kind: str) -> Any:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind)


def _in_full(text: pl.Series, exact: pl.Series) -> pl.Series:
    """As text, a number is cut to nine decimal places."""
    cut = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
    return exact.cast(pl.String).zip_with(cut, text).alias(text.name)


def _days(text: pl.Series) -> pl.Series:
    return text.str.replace(MIDNIGHT, "$1") if text.str.contains(MIDNIGHT).all() else text


def _find_sheet(book: Any, name: str, expected: Sequence[str], sheet: str | None) -> _Sheet:
    """The sheet that was named, or else the one visible sheet that has the columns."""
    if sheet is not None and (sheet := str(sheet)) not in book.sheet_names:
        raise InputError(f"{name} has no sheet {sheet!r}. {did_you_mean(sheet, book.sheet_names)}")
    found = [x for each in ([sheet] if sheet else book.sheet_names) if (x := _examined(book, each, expected))]
    if not found:
        raise InputError(f"{name} is empty.")
    shown = [each for each in found if sheet or not each.hidden]
    best = max(shown or found, key=lambda each: (each.needed, each.score))
    likeliest = max(found, key=lambda each: (each.needed, each.score))
    if not shown or (best.needed <= FEWEST_COLUMNS and best.needed < likeliest.needed > FEWEST_COLUMNS):
        raise InputError(
            f"{name} has such a table only on a hidden sheet. To read that, say sheet={likeliest.name!r}."
        )
    alike = [x.name for x in shown if x.score == best.score or x.needed == best.needed >= FEWEST_COLUMNS]
    if best.score[0] and len(alike) > 1:
        raise InputError(
            f"{name} has such a table on several sheets: {', '.join(alike)}. Name one with sheet=."
        )
    return best


def _examined(book: Any, name: str, expected: Sequence[str]) -> _Sheet | None:
    sheet = _load(book, name, "string")
    rows = (text := sheet.to_polars()).head(HEADER_WITHIN).rows()
    if not (scores := [header_score(row, expected) for row in rows]):
        return None
    at = scores.index(max(scores))
    needed, _ = header_score(rows[at], [each for each in expected if folded(each) not in OPTIONAL])
    return _Sheet(name, text, at + 1, scores[at], needed, sheet.visible != "visible")
