"""Printing results: text for people, or one JSON object."""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qrover.core.errors import printable

if TYPE_CHECKING:
    from qrover.storage.record import Record

SHOWN_STATES, JSON_STATES = 30, 10_000


def print_text(text: str) -> None:
    print(printable(text))


def print_json(document: Mapping[str, object]) -> None:
    from qrover.core.serialization import jsonable

    print(json.dumps(jsonable(document)))


def print_record(
    record: "Record", arguments: argparse.Namespace, folder: Path | None, **more: object
) -> None:
    """The answer and where it is saved. With `--json`, the result's figures and `more`."""
    if arguments.json:
        print_json({"problem": record.problem, **record.result, **more, "out": folder and str(folder)})
    else:
        print_text(f"{record.answer}\n{saved_text(folder)}")


def saved_text(folder: Path | None) -> str:
    if folder is None:
        return "For a page with tables and charts, add --out FOLDER."
    page = folder / "report.html"
    return f"Saved in {folder}" + f". Open {page} for the report." * page.is_file()


def print_saved(file: Path, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print_json({"out": str(file)})
    else:
        print_text(f"Saved in {file}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table that is too wide for the terminal is printed row by row, so that no cell is broken."""
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    names, console = list(map(printable, header)), Console()
    cells = [[f"{x:.6g}" if isinstance(x, float) else printable(x) for x in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(names, *cells, strict=True)]
    if sum(widths) + 3 * len(widths) - 1 <= console.width:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for name in names:
            table.add_column(Text(name))
        for row in cells:
            table.add_row(*map(Text, row))
        console.print(table)
    else:
        _print_rows(names, cells, console.width)


def _print_rows(names: Sequence[str], cells: Sequence[Sequence[str]], width: int) -> None:
    from rich.cells import cell_len

    for row in cells:
        lines = [""]
        for item in (
            f"{name}: {cell}" if name else cell for name, cell in zip(names, row, strict=True) if cell
        ):
            if lines[-1] and cell_len(lines[-1] + item) > width:
                lines.append("")
            lines[-1] += f"{item}   "
        print(*map(str.rstrip, lines), sep="\n", end="\n\n")
