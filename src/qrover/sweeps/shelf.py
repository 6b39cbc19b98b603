"""Where a sweep's runs are kept. A run's folder appears only once the run is finished."""

import contextlib
from pathlib import Path

from qrover.core.errors import InputError
from qrover.record import Record
from qrover.runs import commit
from qrover.runs.folder import RunFolder
from qrover.runs.reading import read_manifest, read_record


class Shelf:
    """The folders directly inside `path` or, with no path, `kept` in memory.

    Each run carries the sweep's `mark` in its details, so a run with other settings is never taken for it.
    """

    def __init__(self, path: Path | None, mark: str, resume: bool, overwrite: bool) -> None:
        self.path, self.mark, self._resume, self._overwrite = path, mark, resume, overwrite
        self.kept: dict[str, Record] = {}

    def find(self, name: str) -> Record | None:
        """The run as an earlier sitting left it, or None if it is still to do."""
        if self.path is None or self._overwrite or not commit.holds(self.path / name, commit.MANIFEST):
            return None
        try:
            with RunFolder.claim(self.path / name, overwrite=True):  # it finishes a save that was cut short
                record = read_record(self.path / name)
        except InputError:
            if self._resume:  # it is damaged, and its seed will give it back
                return None
            raise
        if not self._resume or record.details.get("sweep") != self.mark:
            raise InputError(f"{self.path / name} holds a run that is not this sweep's. Move it elsewhere.")
        return record

    def put(self, name: str, run: Record | dict[str, bytes]) -> Record:
        if isinstance(run, Record):
            self.kept[name] = run
        elif self.path:
            with RunFolder.claim(self.path / name, self._resume or self._overwrite) as folder:
                folder.put(run)
        return self.get(name)

    def get(self, name: str) -> Record:
        return self.kept[name] if self.path is None else read_record(self.path / name)


def remove_runs(path: Path) -> None:
    """Delete the runs of any sweep that is saved at `path`. Anything else in its folder is the user's."""
    if (mark := _mark(path, "sweep")) is None:
        return
    for inner in list(path.iterdir()):
        if not inner.is_symlink() and _mark(inner, "train") == mark:
            with contextlib.suppress(InputError), RunFolder.claim(inner, overwrite=True) as folder:
                folder.remove()


def _mark(path: Path, kind: str) -> str | None:
    try:
        manifest = read_manifest(path)
    except InputError:
        return None
    return manifest["details"].get("sweep") if manifest["kind"] == kind else None
