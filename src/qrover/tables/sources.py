"""From a path or a data frame to a `Table`: telling the format, and reading CSV and JSON.

Every cell of a CSV file is read as text, so that `007` and `NA` stay what they are.
"""

import contextlib
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from qrover.core.concurrency import refuse_if_forked
from qrover.core.errors import InputError
from qrover.core.serialization import MAX_NESTING
from qrover.tables.files import OTHER_ENCODING, as_utf8, read_bytes, with_line_feeds
from qrover.tables.joined import JoinedTable
from qrover.tables.nested import MAX_COLUMNS, as_series, read_frame
from qrover.tables.table import HEADER_WITHIN, Table, header_score
from qrover.tables.workbook import read_workbook

_ARRAYS = (
    "For a model, load its arrays and call MDP.from_arrays; for a log, pass them as a dictionary of columns."
)
_AS_FRAME = "Load it with pandas or Polars, and pass the frame."
_NOT_TABLES = {
    rb"\x93NUMPY": f"a file of NumPy arrays, not a table. {_ARRAYS}",
    rb"MATLAB \d": f"a MATLAB file, not a table. {_ARRAYS}",
    rb"\x89HDF": f"an HDF5 file, not a table. {_ARRAYS}",
    rb"\x80[\x02-\x05]": f"a pickle, which can run code and so is never opened. {_AS_FRAME}",
    rb"SQLite format 3": f"an SQLite database. {_AS_FRAME}",
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": (
        "an archive, or compressed in a way that is not read. Unpack it, and name the table."
    ),
    rb"%PDF-": "a PDF document. Save the table as CSV.",
    rb"(?i)(?:\xef\xbb\xbf)?\s{0,99}<(?:\?xml|!doctype|html|table)": (
        "a web page or XML, whatever its name says. Open it in a spreadsheet, and save it as CSV or .xlsx."
    ),
}

SEPARATORS = ",;\t| "
HEAD_BYTES = 1 << 20
FEWEST_SPACED_NAMES = 3  # expected names that a header needs for spaces to outrank another separator
BATCH_ROWS = 100_000


def read_table(
    source: object,
    expected: Sequence[str],
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Table:
    """Read a file, a Polars or pandas frame, a mapping of columns, or a list of these as one table.

    Rows with nothing in them are left out. `expected` holds the column names that may occur; they tell the
    header from the titles above it.
    """
    refuse_if_forked("polars")
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r}.')
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("the list of tables is empty.")
    parts = []
    for number, each in enumerate(sources, 1):
        if isinstance(each, str | os.PathLike):
            table = _read_file(path := os.fspath(each), expected, sheet, encoding)
            table.source, table.paths = path, [path]
        else:
            name = f"table {number}" if len(sources) > 1 else "the table"
            table = Table(name, *read_frame(each), number=lambda row: row)
            table.source = name
        table.decimal = decimal
        parts.append(table)
    _refuse_repeats(sources, parts)
    if not (filled := [table for table in parts if len(table)]):
        raise InputError(f"{parts[0].name} has no rows below its header.")
    table = filled[0] if len(filled) == 1 else JoinedTable(filled)
    table.paths = [path for part in parts for path in part.paths]
    return table


def _refuse_repeats(sources: Sequence[object], parts: Sequence[Table]) -> None:
    seen: dict[Path | int, Table] = {}
    for source, part in zip(sources, parts, strict=True):
        key = Path(part.paths[0]).expanduser().resolve() if part.paths else id(source)
        if (first := seen.setdefault(key, part)) is not part:
            again = "" if first.source == part.source else f", once as {first.source}"
            raise InputError(
                f"{part.source} is given twice{again}, so its rows would count twice. Give it once."
            )


def _read_file(name: str, expected: Sequence[str], sheet: str | None, encoding: str | None) -> Table:
    """The content tells the format, since names often lie."""
    data = read_bytes(name)
    try:
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return read_workbook(data, name, expected, sheet)
        if data.startswith((b"PAR1", b"ARROW1")):
            cells = pl.read_parquet(data) if data.startswith(b"PAR1") else pl.read_ipc(data)
            return Table(name, cells.columns, cells)
        for start, cause in _NOT_TABLES.items():
            if re.match(start, data, re.S):
                raise InputError(f"{name} is {cause}")
        data = as_utf8(data, name, encoding)
        if not data or data.isspace():
            raise InputError(f"{name} is empty.")
        if b"".join(data[:200].split()).startswith((b'{"', b'[{"')) or name.lower().endswith(".jsonl"):
            return _read_json(data, name)
        return _read_delimited(data, name, expected)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this is not UTF-8 text. {OTHER_ENCODING}") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{name} cannot be read: {str(error).splitlines()[0]}") from error


def _read_json(data: bytes, name: str) -> Table:
    data = with_line_feeds(data)
    # Polars takes time cubic in the depth. Removing quoted text is slow, so it is done only to confirm.
    if _first_too_deep_line(data) and (
        deep := _first_too_deep_line(re.sub(rb'"(?:[^"\\\n]|\\.)*+"', b"", data))
    ):
        raise InputError(f"{name}, line {deep}: values are nested over {MAX_NESTING} deep. Flatten them.")
    if data.lstrip().startswith(b"["):
        cells = pl.read_json(data, infer_schema_length=None)
        return Table(name, cells.columns, cells, unit="record")

    def lines() -> list[tuple[int, bytes]]:
        return [(number, line) for number, line in enumerate(data.split(b"\n"), 1) if line.strip()]

    try:
        cells = pl.read_ndjson(data, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        for number, line in lines():
            try:
                json.loads(line, parse_constant=_refuse_constant)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise InputError(
                    f"{name}, line {number}: {cause}. Write one JSON object on each line."
                ) from None
        raise
    cells = _restore_objects(cells, data)
    return Table(name, cells.columns, cells, unit="line", number=lambda row: lines()[row][0])


def _restore_objects(cells: pl.DataFrame, data: bytes) -> pl.DataFrame:
    """In a column that also holds names, Polars turns objects into text, so that the order of keys counts."""
    nested = [x.name for x in cells if x.dtype == pl.String and x.str.contains(r"^[\[{]").any()]
    records = [json.loads(line) for line in data.split(b"\n") if line.strip()] if nested else []
    return cells.with_columns(as_series([(row or {}).get(x) for row in records]).alias(x) for x in nested)


def _first_too_deep_line(data: bytes) -> int | None:
    """The first line on which over `MAX_NESTING` brackets are open."""
    others = bytes(set(range(256)) - set(b"[{]}\n"))
    steps = data.translate(bytes.maketrans(b"[{]}\n", b"\x01\x01\xff\xff\x00"), others)
    deep = np.frombuffer(steps, np.int8).cumsum() > MAX_NESTING
    return steps.count(0, 0, deep.argmax()) + 1 if deep.any() else None


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a finite number")


def _read_delimited(data: bytes, name: str, expected: Sequence[str]) -> Table:
    """A table from CSV or the like, in UTF-8."""
    data = with_line_feeds(data)
    separator, header, above = _find_header(data[:HEAD_BYTES].decode(errors="ignore"), name, expected)
    schema = {str(i): pl.String for i in range(len(header))}
    title_lines = above - 1 - sum(cell.count("\n") for cell in header)
    cells = _read_with_polars(data, separator, title_lines, schema)
    if cells is None:
        cells = pl.concat(_read_with_csv_module(data, name, separator, above, schema))

    def line(row: int) -> int:
        breaks = cells.head(row).select(pl.all().str.count_matches("\n", literal=True).sum())
        return above + 1 + row + sum(breaks.row(0))

    return Table(name, header, cells, unit="line", number=line, untyped=True, separator=separator)


def _csv_reader(text: str, separator: str) -> Any:
    if separator == " ":  # columns may be lined up, and NumPy puts # before the header
        text = re.sub(r"\A#|(?m:(?<! ) ++(?=\r?$))", "", text.replace("\t", " "))
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _find_header(head: str, name: str, expected: Sequence[str]) -> tuple[str, list[str], int]:
    """The separator, the column names, and the number of lines down to the header's end."""
    found = []
    for separator in SEPARATORS:
        records = _csv_reader(head, separator)
        with contextlib.suppress(csv.Error):  # a quote left open is reported with its line later
            for row in itertools.islice(records, HEADER_WITHIN):
                if len(row) <= MAX_COLUMNS:
                    found.append((header_score(row, expected), -records.line_num, len(row), separator, row))
    if not found or max(found)[0] == (0, 0):
        raise InputError(
            f"{name} has no header of up to {MAX_COLUMNS:,} columns in its first {HEADER_WITHIN} rows."
        )
    # Titles and names have spaces too, so those separate only if nothing else does, or many names agree.
    if others := [candidate for candidate in found if candidate[3] != " "]:
        matches, cells = max(others)[0]
        if (matches or cells > 1) and max(found)[0][0] <= max(matches, FEWEST_SPACED_NAMES - 1):
            found = others
    _, line, _, separator, header = max(found, key=lambda candidate: candidate[:3])
    return separator, header, -line


def _read_with_polars(
    data: bytes, separator: str, title_lines: int, schema: dict[str, type[pl.String]]
) -> pl.DataFrame | None:
    """The cells, or None where the quoting or the lengths of the rows are not strictly regular."""
    if separator == " " or (b'"' in data and f'{separator} "'.encode() in data):
        return None
    try:
        # The header is read as a row, since Polars counts the columns on the first row that it reads.
        return pl.read_csv(
            data, has_header=False, separator=separator, skip_lines=title_lines, schema=schema
        )[1:]
    except pl.exceptions.PolarsError:
        return None


def _read_with_csv_module(
    data: bytes, name: str, separator: str, above: int, schema: dict[str, type[pl.String]]
) -> Iterator[pl.DataFrame]:
    rows = _padded_rows(data.decode(), name, separator, above, len(schema))
    yield pl.DataFrame(schema=schema)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        yield pl.DataFrame(batch, schema=schema, orient="row")


def _padded_rows(text: str, name: str, separator: str, above: int, width: int) -> Iterator[list[str | None]]:
    # A quote that is left open swallows the rest of the file, and with it this end mark.
    records, line, mark = _csv_reader(text.rstrip("\r\n") + "\n\x00", separator), 1, ["\x00"]
    with contextlib.suppress(csv.Error):
        for row in records:
            if row == mark:
                return
            if row and row[-1].endswith("\n\x00"):
                break
            if line > above:
                if any(cell.strip() for cell in row[width:]):
                    raise InputError(
                        f"{name}, line {line}: there are {len(row)} cells, but the header has {width}. "
                        f"Put quotes around a cell that holds {separator!r}."
                    )
                if separator == " " and 0 < len(row) < width:
                    raise InputError(
                        f"{name}, line {line}: there are {len(row)} cells, but the header has {width}, and "
                        "spaces do not show which is empty. Separate the columns by commas."
                    )
                yield [cell or None for cell in row[:width]] + [None] * (width - len(row))
            line = records.line_num + 1
    raise InputError(f'{name}, line {line}: a cell does not end. Is a closing quote (") missing?')
