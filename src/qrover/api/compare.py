"""Reports of saved runs, alone and side by side."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrover.api.results.base import Result
from qrover.core.errors import InputError
from qrover.report.comparison import comparison
from qrover.report.pages import Report, page_of
from qrover.storage.commit import MANIFEST
from qrover.storage.folder import RunFolder
from qrover.storage.reading import checking, read_manifest, read_record
from qrover.storage.record import Record
from qrover.storage.views import REPORT

MOST_COMPARED = 200


def compare(*runs: Any) -> Report:
    """One page for several results or run folders, or for a mapping from names to them.

    It shows in Jupyter, and has `.save(path)` and `.plot()`. A single run gets its usual report.
    """
    if len(runs) == 1 and isinstance(runs[0], list | tuple):
        runs = tuple(runs[0])
    names = None
    if len(runs) == 1 and isinstance(runs[0], Mapping):
        names, runs = list(map(str, runs[0])), tuple(runs[0].values())
    if not 1 <= len(runs) <= MOST_COMPARED:
        raise InputError(f"Give from 1 to {MOST_COMPARED} runs to compare, not {len(runs):,}.")
    if len(runs) == 1:
        return runs[0].report() if isinstance(runs[0], Result) else Report(page_of(_record(runs[0])))
    records = list(map(_record, runs))
    folders = [] if any(isinstance(run, Result) for run in runs) else list(map(os.fspath, runs))
    return Report(comparison(dict(zip(names or _names(folders, records), records, strict=True)), folders))


def rebuild_report(path: str | os.PathLike[str]) -> Path:
    """Write a folder's report.html afresh. The folder is held meanwhile, so the page is of the run there."""
    read_manifest(Path(path).expanduser())  # or claiming would make the folder
    with RunFolder.claim(path, overwrite=True) as folder:
        record = read_record(folder.path)
        with checking(folder.path, MANIFEST):
            page = page_of(record).html()
        folder.replace_report(page.encode())
    return folder.path / REPORT


def unused_file(usual: Path) -> Path:
    names = (usual.with_stem(f"{usual.stem}-{n}") if n > 1 else usual for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def _record(run: Any) -> Record:
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"compare takes results or run folders, not a {type(run).__name__}.")
    return run.to_record() if isinstance(run, Result) else read_record(run)


def _names(folders: list[str], records: list[Record]) -> list[str]:
    """The shortest kind of name that tells the runs apart."""
    methods = [str(record.settings.get("method") or record.kind) for record in records]
    kinds = [[Path(x).absolute().name for x in folders], folders, methods, [x.problem for x in records]]
    distinct = (names for names in kinds if max(Counter(names).values(), default=0) == 1)
    return next(distinct, [f"run {number}" for number in range(1, len(records) + 1)])
