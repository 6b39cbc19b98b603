"""`compare`: reports of results and saved runs, alone or side by side."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qrover.api.results.base import Result
from qrover.core.errors import InputError
from qrover.report.comparison import comparison_page
from qrover.report.page import Report
from qrover.report.pages import page_of
from qrover.storage.commit import MANIFEST
from qrover.storage.folder import REPORT, RunFolder, checking, read_manifest, read_record
from qrover.storage.record import Record

MOST_COMPARED = 200

ResultOrFolder = Result | str | os.PathLike[str]


def compare(*runs: ResultOrFolder | Sequence[ResultOrFolder] | Mapping[Any, ResultOrFolder]) -> Report:
    """One page for several results or run folders, or for a mapping from names to them.

    It shows in Jupyter, and has `.save(path)` and `.plot()`. A single run gets its usual report.
    """
    names, given = None, list[object](runs)
    if len(runs) == 1 and isinstance(runs[0], list | tuple):
        given = list(runs[0])
    if len(given) == 1 and isinstance(given[0], Mapping):
        names, given = list(map(str, given[0])), list(given[0].values())
    if not 1 <= len(given) <= MOST_COMPARED:
        raise InputError(f"Give from 1 to {MOST_COMPARED} runs to compare, not {len(given):,}.")
    if len(given) == 1:
        return given[0].report() if isinstance(given[0], Result) else Report(page_of(_record(given[0])))
    records = list(map(_record, given))
    folders = [os.fspath(run) for run in given if isinstance(run, str | os.PathLike)]
    if len(folders) < len(given):  # no command can repeat a comparison of results that are in memory
        folders = []
    named = dict(zip(names or _names(folders, records), records, strict=True))
    return Report(comparison_page(named, folders))


def rebuild_report(path: str | os.PathLike[str]) -> Path:
    """Write a folder's report.html afresh. The folder is held meanwhile, so the page is of the run there."""
    read_manifest(Path(path).expanduser())  # or claiming would make the folder
    with RunFolder.claim(path, overwrite=True) as folder:
        record = read_record(folder.path)
        with checking(folder.path, MANIFEST):
            page = page_of(record).html()
        folder.replace_report(page.encode())
    return folder.path / REPORT


def _record(run: object) -> Record:
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"compare takes results or run folders, not a {type(run).__name__}.")
    return run.to_record() if isinstance(run, Result) else read_record(run)


def _names(folders: list[str], records: list[Record]) -> list[str]:
    """The shortest kind of name that tells the runs apart."""
    methods = [str(record.settings.get("method") or record.kind) for record in records]
    kinds = [[Path(x).absolute().name for x in folders], folders, methods, [x.problem for x in records]]
    distinct = (names for names in kinds if max(Counter(names).values(), default=0) == 1)
    return next(distinct, [f"run {number}" for number in range(1, len(records) + 1)])
