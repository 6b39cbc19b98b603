"""Printing results: text for people, or one JSON object."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qrover.record import Record


def printable(value: object) -> str:
    """Users' text with control characters spelled out, so that it cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))


def print_json(document: dict[str, Any]) -> None:
    from qrover.core.documents import jsonable  # NumPy must load inside `main`, where Ctrl-C is caught

    print(json.dumps(jsonable(document)))


def print_record(record: "Record", arguments: argparse.Namespace, folder: Path | None, **more: Any) -> None:
    """The answer and where it is saved. With `--json`, the result's figures and `more`."""
    if arguments.json:
        print_json({"problem": record.problem, **record.result, **more, "out": folder and str(folder)})
    else:
        print(printable(record.answer + (f"\nSaved in {folder}" if folder else "")))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{x:.6g}" if isinstance(x, float) else printable(x)) for x in row))
    Console().print(table)
