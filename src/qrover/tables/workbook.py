"""Excel and OpenDocument workbooks. Cells become text, as in a CSV file, since a column has no one type.

A formula that failed, or was never calculated, would read as empty or as 0. It is marked, to be refused.
"""

import functools
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import polars as pl

from qrover.core.errors import InputError, did_you_mean
from qrover.tables.files import check_unpacked
from qrover.tables.table import HEADER_WITHIN, UNCALCULATED, Table, header_score, name_key

if TYPE_CHECKING:
    from fastexcel import ExcelReader, ExcelSheet

MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
OPTIONAL = ("terminated", "truncated", "propensity", "time")  # a sheet is no less the table for lacking these
FEWEST_COLUMNS = 2  # of those expected, for a sheet to be a table and not a note

# Formula errors as a spreadsheet shows them, by the names that fastexcel gives them.
_ERROR_SPELLINGS = {
    "NA": "#N/A",
    "Ref": "#REF!",
    "Div0": "#DIV/0!",
    "Name": "#NAME?",
    "Num": "#NUM!",
    "Null": "#NULL!",
}
# A library that writes formulas cannot calculate them, so it asks Excel to. Excel drops that when it saves.
_RECALCULATE = re.compile(
    rb"""<(?:\w+:)?calcPr\b[^>]*\b(?:fullCalcOnLoad=.(?:1|true)|calcOnSave=.(?:0|false))"""
)
_FORMULA = re.compile(rb"<(?:\w+:)?f[ />]")
_NO_VALUE = re.compile(rb"f>(?<=[/:]f>)(?=<)(?!<(?:\w+:)?v>[^<])")  # after the end of a formula
_ZERO = re.compile(rb"f><(?:\w+:)?v>0<")
_CELL = re.compile(rb"<(?P<space>(?:\w+:)?)c(?P<tag>(?: [^<>]*)?)(?<!/)>(?P<body>.*?)</(?P=space)c>", re.S)
_VALUE = re.compile(rb"<(?:\w+:)?(?:v|t)\b[^<>]*>([^<]*)")
_TYPE = re.compile(rb""" t=["'](\w+)["']""")
_ADDRESS = re.compile(rb""" r=["']([A-Z]+)(\d+)""")
_ARRAY = re.compile(rb"""<(?:\w+:)?f\b(?=[^<>]* t=["']array)[^<>]* ref=["']([A-Z]+)(\d+):([A-Z]+)(\d+)""")
_ODS_FORMULA_CELL = re.compile(rb"<table:table-cell ([^<>]*?table:formula=[^<>]*?)(/?)>")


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
        book = fastexcel.read_excel(_checked_and_marked(data, name) if data.startswith(b"PK") else data)
        found = _find_sheet(book, name, expected, sheet)
        sheet, text, above = found.name, found.text, found.above
        if any(column.has_nulls() for column in text[above:]):
            text = _with_errors(book, sheet, text)
        body = text[above:]
        if any(column.str.contains(r"^-?0$|\.\d").any() for column in body):
            body = pl.DataFrame(
                list(map(_full_precision, body, _load_sheet(book, sheet, "float").to_polars()[above:]))
            )
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} cannot be read as a workbook: {str(error).splitlines()[0]}") from error
    place = f"{name}, sheet {sheet!r}" if len(book.sheet_names) > 1 else name
    header = [cell or "" for cell in text.row(above - 1)]
    cells = pl.DataFrame(list(map(_without_midnight, body)))
    return Table(place, header, cells, number=lambda row: above + 1 + row, untyped=True)


def _checked_and_marked(data: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as book:
        check_unpacked(name, len(data), sum(part.file_size for part in book.infolist()))
        return _mark_uncalculated(book) or data


def _with_errors(book: "ExcelReader", sheet: str, text: pl.DataFrame) -> pl.DataFrame:
    """A formula's error reads as empty, so it is put back as a spreadsheet shows it."""
    _, failed = _load_sheet(book, sheet, "string").to_arrow_with_errors()
    found: dict[int, dict[int, str]] = {}
    for cell in failed.errors if failed else ():
        if kind := re.search(r"Error\((\w+)\)", cell.detail):
            row, column = cell.offset_position
            found.setdefault(column, {})[row] = _ERROR_SPELLINGS.get(kind[1], "#VALUE!")
    return text.with_columns(text.to_series(i).scatter(list(x), list(x.values())) for i, x in found.items())


def _load_sheet(book: "ExcelReader", sheet: str, kind: Literal["string", "float"]) -> "ExcelSheet":
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind)


def _full_precision(text: pl.Series, exact: pl.Series) -> pl.Series:
    """Restore the digits that fastexcel drops: as text, it cuts a number to nine decimal places."""
    cut = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
    return exact.cast(pl.String).zip_with(cut, text).alias(text.name)


def _without_midnight(text: pl.Series) -> pl.Series:
    return text.str.replace(MIDNIGHT, "$1") if text.str.contains(MIDNIGHT).all() else text


def _find_sheet(book: "ExcelReader", name: str, expected: Sequence[str], sheet: str | None) -> _Sheet:
    """The sheet that was named, or else the one visible sheet that has the columns."""
    if sheet is not None and (sheet := str(sheet)) not in book.sheet_names:
        raise InputError(f"{name} has no sheet {sheet!r}. {did_you_mean(sheet, book.sheet_names)}")
    found = [
        x for each in ([sheet] if sheet else book.sheet_names) if (x := _score_sheet(book, each, expected))
    ]
    if not found:
        raise InputError(f"{name} is empty.")
    visible = [each for each in found if sheet or not each.hidden]
    best = max(visible or found, key=lambda each: (each.needed, each.score))
    likeliest = max(found, key=lambda each: (each.needed, each.score))
    if not visible or (best.needed <= FEWEST_COLUMNS and best.needed < likeliest.needed > FEWEST_COLUMNS):
        raise InputError(
            f"{name} has such a table only on a hidden sheet. To read that, say sheet={likeliest.name!r}."
        )
    tied = [x.name for x in visible if x.score == best.score or x.needed == best.needed >= FEWEST_COLUMNS]
    if best.score[0] and len(tied) > 1:
        raise InputError(
            f"{name} has such a table on several sheets: {', '.join(tied)}. Name one with sheet=."
        )
    return best


def _score_sheet(book: "ExcelReader", name: str, expected: Sequence[str]) -> _Sheet | None:
    sheet = _load_sheet(book, name, "string")
    rows = (text := sheet.to_polars()).head(HEADER_WITHIN).rows()
    if not (scores := [header_score(row, expected) for row in rows]):
        return None
    at = scores.index(max(scores))
    needed, _ = header_score(rows[at], [each for each in expected if name_key(each) not in OPTIONAL])
    return _Sheet(
        name, text, above=at + 1, score=scores[at], needed=needed, hidden=sheet.visible != "visible"
    )


def _mark_uncalculated(book: zipfile.ZipFile) -> bytes | None:
    """An .xlsx or .ods workbook with text in place of each formula that has no value, if there are any."""
    names = book.namelist()
    marker: Callable[[bytes], bytes]
    if "content.xml" in names:
        sheets, marker = ["content.xml"], functools.partial(_ODS_FORMULA_CELL.sub, _mark_ods_cell)
    else:
        stale = any(_RECALCULATE.search(book.read(x)) for x in names if x.endswith("workbook.xml"))
        sheets = [x for x in names if re.search(r"worksheets/[^/]+\.xml$", x)]
        marker = functools.partial(_mark_xlsx_sheet, stale=stale)
    changed = {name: new for name in sheets if (new := marker(xml := book.read(name))) != xml}
    if not changed:
        return None
    with zipfile.ZipFile(retyped := io.BytesIO(), "w") as copy:
        for name in names:
            copy.writestr(name, changed.get(name) or book.read(name))
    return retyped.getvalue()


def _mark_xlsx_sheet(xml: bytes, stale: bool) -> bytes:
    """Mark the formulas without a value.

    In a `stale` workbook, one that asks to be recalculated, a formula's 0 is only a placeholder, unless
    another formula of its column has a value.
    """
    if not (_NO_VALUE.search(xml) or (stale and _ZERO.search(xml))):
        return xml
    missing: list[tuple[re.Match[bytes], int | None]] = []
    calculated, arrays = set[int](), list[tuple[range, range]]()
    for cell in _CELL.finditer(xml):
        address = _ADDRESS.search(cell["tag"])
        column, row = (_column_number(address[1]), int(address[2])) if address else (0, 0)
        if span := _ARRAY.search(cell["body"]):  # only the first of its cells holds the formula
            arrays = [each for each in arrays if row in each[1]]
            arrays.append((range(column, _column_number(span[3]) + 1), range(row, int(span[4]) + 1)))
        if not (_FORMULA.search(cell["body"]) or any(column in x and row in y for x, y in arrays)):
            continue
        value, kind = _VALUE.search(cell["body"]), _TYPE.search(cell["tag"])
        if value and value[1] == b"0" and not (kind and kind[1] != b"n"):
            missing += [(cell, column)] * stale
        elif value and (value[1] or (kind and kind[1] in (b"str", b"inlineStr"))):
            calculated.add(column)
        else:
            missing.append((cell, None))
    pieces, end = [], 0
    for cell in (cell for cell, column in missing if column not in calculated):
        marked = b'<%(x)bc%(tag)b t="str"><%(x)bv>%(text)b</%(x)bv></%(x)bc>'
        parts = {b"x": cell["space"], b"tag": _TYPE.sub(b"", cell["tag"]), b"text": UNCALCULATED.encode()}
        pieces += [xml[end : cell.start()], marked % parts]
        end = cell.end()
    return b"".join([*pieces, xml[end:]])


def _column_number(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: 26 * number + letter - ord("@"), letters[:3], 0)


def _mark_ods_cell(cell: re.Match[bytes]) -> bytes:
    """LibreOffice gives a failed formula an empty string as its value, and shows the error as its text."""
    if b'value-type="error"' in cell[1]:
        kept = re.sub(rb'office:(?:string-value|value|value-type)="[^"]*"', b"", cell[1])
        return b'<table:table-cell office:value-type="string" %b%b>' % (kept, cell[2])
    if b"office:value-type=" in cell[1] or not cell[2]:
        return cell[0]
    marked = b'<table:table-cell office:value-type="string" office:string-value="%b" %b/>'
    return marked % (UNCALCULATED.encode(), cell[1])
