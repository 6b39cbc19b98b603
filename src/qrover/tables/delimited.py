"""CSV and its kin. Every cell is read as text, so that `007` and `NA` stay what they are."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from qrover.core.errors import InputError
from qrover.tables.files import with_line_feeds
from qrover.tables.header import HEADER_WITHIN, MAX_COLUMNS, header_score
from qrover.tables.table import Table

SEPARATORS = ",;\t| "
HEAD_BYTES = 1 << 20
FEWEST_SPACED = 3
BATCH_ROWS = 100_000


def read_delimited(data: bytes, name: str, expected: Sequence[str]) -> Table:
    """A table from UTF-8 text."""
    data = with_line_feeds(data)
    separator, header, above = _find_header(data[:HEAD_BYTES].decode(errors="ignore"), name, expected)
    schema = {str(i): pl.String for i in range(len(header))}
    cells = _read_quickly(data, separator, above, schema)
    if cells is None:
        cells = pl.concat(_read_patiently(data, name, separator, above, schema))

    def line(row: int) -> int:
        breaks = cells.head(row).select(pl.all().str.count_matches("\n", literal=True).sum())
        return above + 1 + row + sum(breaks.row(0))

    return Table(name, header, cells, "line", line, text=True, separator=separator)


def _records(text: str, separator: str) -> Any:
    if separator == " ":  # columns may be lined up, and NumPy puts # before the header
        text = re.sub(r"\A#|(?m:(?<! ) ++(?=\r?$))", "", text.replace("\t", " "))
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _find_header(head: str, name: str, expected: Sequence[str]) -> tuple[str, list[str], int]:
    """The separator, the column names, and the number of lines down to the header's end."""
    found = []
    for separator in SEPARATORS:
        records = _records(head, separator)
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
        if (matches or cells > 1) and max(found)[0][0] <= max(matches, FEWEST_SPACED - 1):
            found = others
    _, line, _, separator, header = max(found, key=lambda candidate: candidate[:3])
    return separator, header, -line


def _read_quickly(
    data: bytes, separator: str, above: int, schema: dict[str, type[pl.String]]
) -> pl.DataFrame | None:
    """None where the quoting or the lengths of the rows are not strictly regular."""
    if separator == " " or (b'"' in data and f'{separator} "'.encode() in data):
        return None
    try:
        return pl.read_csv(
            data,
            has_header=False,
            separator=separator,
            skip_lines=above,
            schema=schema,
            missing_columns="insert",
            raise_if_empty=False,
        )
    except pl.exceptions.PolarsError:
        return None


def _read_patiently(
    data: bytes, name: str, separator: str, above: int, schema: dict[str, type[pl.String]]
) -> Iterator[pl.DataFrame]:
    rows = _even_rows(data.decode(), name, separator, above, len(schema))
    yield pl.DataFrame(schema=schema)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        yield pl.DataFrame(batch, schema=schema, orient="row")


def _even_rows(text: str, name: str, separator: str, above: int, width: int) -> Iterator[list[str | None]]:
    # A quote left open swallows the rest of the file, and so this mark.
    records, line, mark = _records(text.rstrip("\r\n") + "\n\x00", separator), 1, ["\x00"]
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
