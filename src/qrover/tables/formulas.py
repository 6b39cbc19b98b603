"""Formulas that failed, or were never calculated. Their cells would read as empty, or as 0."""

import functools
import io
import re
import zipfile
from collections.abc import Callable

UNCALCULATED = "#UNCALCULATED"
# By the names that the workbook reader gives them.
SPELLINGS = {
    "NA": "#N/A",
    "Ref": "#REF!",
    "Div0": "#DIV/0!",
    "Name": "#NAME?",
    "Num": "#NUM!",
    "Null": "#NULL!",
}
ERRORS = rf"^(?:#(?:N/A|NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!)|Err:\d\d\d|{UNCALCULATED})$"

# A library that writes formulas cannot calculate them, so it asks Excel to. Excel drops that when it saves.
_UNSETTLED = re.compile(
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
_OPEN_CELL = re.compile(rb"<table:table-cell ([^<>]*?table:formula=[^<>]*?)(/?)>")


def with_missing_values_marked(book: zipfile.ZipFile) -> bytes | None:
    """An .xlsx or .ods workbook with text in place of each formula that has no value, if there are any."""
    names = book.namelist()
    marker: Callable[[bytes], bytes]
    if "content.xml" in names:
        sheets, marker = ["content.xml"], functools.partial(_OPEN_CELL.sub, _marked_open_cell)
    else:
        unsettled = any(_UNSETTLED.search(book.read(x)) for x in names if x.endswith("workbook.xml"))
        sheets = [x for x in names if re.search(r"worksheets/[^/]+\.xml$", x)]
        marker = functools.partial(_marked_sheet, unsettled=unsettled)
    changed = {name: new for name in sheets if (new := marker(xml := book.read(name))) != xml}
    if not changed:
        return None
    with zipfile.ZipFile(retyped := io.BytesIO(), "w") as copy:
        for name in names:
            copy.writestr(name, changed.get(name) or book.read(name))
    return retyped.getvalue()


def _marked_sheet(xml: bytes, unsettled: bool) -> bytes:
    """In an `unsettled` workbook 0 stands in for a value, unless another formula of its column has one."""
    if not (_NO_VALUE.search(xml) or (unsettled and _ZERO.search(xml))):
        return xml
    missing: list[tuple[re.Match[bytes], int | None]] = []
    calculated, arrays = set[int](), list[tuple[range, range]]()
    for cell in _CELL.finditer(xml):
        address = _ADDRESS.search(cell["tag"])
        column, row = (_number(address[1]), int(address[2])) if address else (0, 0)
        if span := _ARRAY.search(cell["body"]):  # only the first of its cells holds the formula
            arrays = [each for each in arrays if row in each[1]]
            arrays.append((range(column, _number(span[3]) + 1), range(row, int(span[4]) + 1)))
        if not (_FORMULA.search(cell["body"]) or any(column in x and row in y for x, y in arrays)):
            continue
        value, kind = _VALUE.search(cell["body"]), _TYPE.search(cell["tag"])
        if value and value[1] == b"0" and not (kind and kind[1] != b"n"):
            missing += [(cell, column)] * unsettled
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


def _number(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: 26 * number + letter - ord("@"), letters[:3], 0)


def _marked_open_cell(cell: re.Match[bytes]) -> bytes:
    """LibreOffice gives a failed formula an empty string as its value, and shows the error as its text."""
    if b'value-type="error"' in cell[1]:
        kept = re.sub(rb'office:(?:string-value|value|value-type)="[^"]*"', b"", cell[1])
        return b'<table:table-cell office:value-type="string" %b%b>' % (kept, cell[2])
    if b"office:value-type=" in cell[1] or not cell[2]:
        return cell[0]
    marked = b'<table:table-cell office:value-type="string" office:string-value="%b" %b/>'
    return marked % (UNCALCULATED.encode(), cell[1])
