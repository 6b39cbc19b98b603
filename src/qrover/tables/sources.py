"""From a path or a data frame to a `Table`."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from qrover.core.concurrency import refuse_if_forked
from qrover.core.errors import InputError
from qrover.core.serialization import MAX_NESTING
from qrover.tables.delimited import read_delimited
from qrover.tables.files import OTHER_ENCODING, as_utf8, read_bytes, with_line_feeds
from qrover.tables.frames import as_series, read_frame
from qrover.tables.joined import Joined
from qrover.tables.table import Table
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


def read_table(
    source: Any,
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
            table = Table(name, *read_frame(each), "row", lambda row: row)
            table.source = name
        table.decimal = decimal
        parts.append(table)
    _refuse_repeats(sources, parts)
    if not (filled := [table for table in parts if len(table)]):
        raise InputError(f"{parts[0].name} has no rows below its header.")
    table = filled[0] if len(filled) == 1 else Joined(filled)
    table.paths = [path for part in parts for path in part.paths]
    return table


def _refuse_repeats(sources: Sequence[Any], parts: Sequence[Table]) -> None:
    seen: dict[Path | int, Table] = {}
    for source, part in zip(sources, parts, strict=True):
        key = Path(source).expanduser().resolve() if part.paths else id(source)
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
            return Table(name, cells.columns, cells, "row", lambda row: row + 1)
        for start, cause in _NOT_TABLES.items():
            if re.match(start, data, re.S):
                raise InputError(f"{name} is {cause}")
        data = as_utf8(data, name, encoding)
        if not data or data.isspace():
            raise InputError(f"{name} is empty.")
        if b"".join(data[:200].split()).startswith((b'{"', b'[{"')) or name.lower().endswith(".jsonl"):
            return _read_json(data, name)
        return read_delimited(data, name, expected)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this is not UTF-8 text. {OTHER_ENCODING}") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{name} cannot be read: {str(error).splitlines()[0]}") from error


def _read_json(data: bytes, name: str) -> Table:
    data = with_line_feeds(data)
    # Polars' time grows with the cube of the depth. Brackets in text are slow to rule out, so that is last.
    if _too_deep(data) and (deep := _too_deep(re.sub(rb'"(?:[^"\\\n]|\\.)*+"', b"", data))):
        raise InputError(f"{name}, line {deep}: values are nested over {MAX_NESTING} deep. Flatten them.")
    if data.lstrip().startswith(b"["):
        cells = pl.read_json(data, infer_schema_length=None)
        return Table(name, cells.columns, cells, "record", lambda row: row + 1)

    def lines() -> list[tuple[int, bytes]]:
        return [(number, line) for number, line in enumerate(data.split(b"\n"), 1) if line.strip()]

    try:
        cells = pl.read_ndjson(data, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        for number, line in lines():
            try:
                json.loads(line, parse_constant=_not_a_number)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise InputError(
                    f"{name}, line {number}: {cause}. Write one JSON object on each line."
                ) from None
        raise
    cells = _with_objects(cells, data)
    return Table(name, cells.columns, cells, "line", lambda row: lines()[row][0])


def _with_objects(cells: pl.DataFrame, data: bytes) -> pl.DataFrame:
    """Beside a name such as "end", Polars makes objects into text, where the order of keys counts."""
    doubtful = [x.name for x in cells if x.dtype == pl.String and x.str.contains(r"^[\[{]").any()]
    records = [json.loads(line) for line in data.split(b"\n") if line.strip()] if doubtful else []
    return cells.with_columns(as_series([(row or {}).get(x) for row in records]).alias(x) for x in doubtful)


def _too_deep(data: bytes) -> int | None:
    """The first line on which over `MAX_NESTING` brackets are open."""
    others = bytes(set(range(256)) - set(b"[{]}\n"))
    steps = data.translate(bytes.maketrans(b"[{]}\n", b"\x01\x01\xff\xff\x00"), others)
    deep = np.frombuffer(steps, np.int8).cumsum() > MAX_NESTING
    return steps.count(0, 0, deep.argmax()) + 1 if deep.any() else None


def _not_a_number(constant: str) -> None:
    raise ValueError(f"{constant} is not a finite number")
