"""The files of a run folder that are there for people."""

import csv
import io
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qrover.core.arrays import Arrays
from qrover.core.concurrency import refuse_if_forked
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

REPORT = "report.html"
# Text that a spreadsheet would run as a formula; a number with a sign is not.
_FORMULA, _NUMBER = r"^\s*[=+\-@]|^[\t\r]", r"^[+\-]\d+(\.\d+)?$"


def views(record: Record, tables: Mapping[str, "pl.DataFrame"]) -> dict[str, bytes]:
    files = {f"{name}.csv": spreadsheet_csv(table) for name, table in tables.items()}
    return files | ({"history.csv": _history_csv(record.history)} if record.history else {})


def report(record: Record) -> dict[str, bytes]:
    """The page, or nothing: a report that fails never costs the run."""
    try:
        from qrover.report.pages import page_of

        return {REPORT: page_of(record).html().encode()}
    except Exception as error:
        # Not a warning, which a filter could turn into an error.
        logging.getLogger("qrover").warning("The run is saved without its report, which failed: %r", error)
        return {}


def spreadsheet_csv(table: "pl.DataFrame") -> bytes:
    """Text that looks like a formula gets a leading apostrophe, so that it stays text."""
    import polars as pl

    def inert(text: pl.Expr) -> pl.Expr:
        formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
        return pl.when(formula).then("'" + text).otherwise(text)

    refuse_if_forked("polars")
    texts = [i for i, kind in enumerate(table.dtypes) if kind in (pl.String, pl.Categorical, pl.Enum)]
    table = table.with_columns(inert(pl.nth(i).cast(pl.String)).alias(table.columns[i]) for i in texts)
    table.columns = pl.select(inert(pl.lit(pl.Series(table.columns, dtype=pl.String)))).to_series().to_list()
    table.write_csv(content := io.BytesIO())
    return content.getvalue()


def _history_csv(history: Arrays) -> bytes:
    """A few hundred numbers do not repay importing Polars."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(history)
    rows = zip(*(column.tolist() for column in history.values()), strict=True)
    writer.writerows([x if x == x else "" for x in row] for row in rows)
    return text.getvalue().encode()
