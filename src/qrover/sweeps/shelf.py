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


def remove_runs(path: Path, mark: str) -> None:
    """Delete the runs of a sweep that is being replaced. Anything else in its folder is the user's."""
    for inner in filter(Path.is_dir, list(path.iterdir())):
        with contextlib.suppress(InputError):
            if not inner.is_symlink() and read_manifest(inner)["details"].get("sweep") == mark:
                with RunFolder.claim(inner, overwrite=True) as folder:
                    folder.remove()
