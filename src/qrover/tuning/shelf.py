"""Where a sweep's runs are kept. A run's folder appears only once the run is finished."""

import contextlib
from pathlib import Path

from qrover.core.errors import InputError
from qrover.storage import commit
from qrover.storage.folder import DRAFT, RunFolder, read_manifest, read_record
from qrover.storage.record import Record


class Shelf:
    """The folders directly inside the sweep's, or its draft; with no folder, `kept` in memory.

    Each run carries the sweep's `mark`, so a run with other settings is never taken for it.
    """

    def __init__(self, folder: RunFolder | None, mark: str, resume: bool, overwrite: bool) -> None:
        self.folder, self.mark, self._resume = folder, mark, resume
        # A resumed draft was begun with leave to replace what is there.
        self._replacing = overwrite or bool(
            folder and folder.holds_run and _mark(folder.path, "sweep") != mark
        )
        self.kept: dict[str, Record] = {}

    def find(self, name: str) -> Record | None:
        """The run as an earlier sitting left it, or None if it is still to do."""
        if self.folder is None or not commit.holds(path := self._place(self.folder, name), commit.MANIFEST):
            return None
        if self._replacing and _mark(path, "train") != self.mark:
            return None
        try:
            with RunFolder.claim(path, overwrite=True):  # it finishes a save that was cut short
                record = read_record(path)
        except InputError:
            if self._resume:  # it is damaged, and its seed will give it back
                return None
            raise
        if not self._resume or (record.sweep and record.sweep.id) != self.mark:
            raise InputError(f"{path} holds a run that is not this sweep's. Move it elsewhere.")
        return record

    def put(self, name: str, run: Record | dict[str, bytes]) -> Record:
        if isinstance(run, Record):
            self.kept[name] = run
        elif self.folder:
            with RunFolder.claim(self.folder.draft.path / name, self._resume or self._replacing) as folder:
                folder.put(run)
        return self.get(name)

    def get(self, name: str) -> Record:
        return self.kept[name] if self.folder is None else read_record(self._place(self.folder, name))

    def publish(self) -> None:
        """Put the draft's runs in place of the earlier sweep's. They are copied, so this can be redone."""
        if self.folder is None:
            return
        drafted = _runs(self.folder.path / DRAFT, self.mark)
        earlier = _runs(self.folder.path, _mark(self.folder.path, "sweep")) if self._replacing else []
        for path in [self.folder.path, *earlier, *(self.folder.path / each.name for each in drafted)]:
            RunFolder(path, replacing=True).check_replaceable()
        for path in drafted:
            with RunFolder.claim(self.folder.path / path.name, overwrite=True) as folder:
                folder.copy_from(RunFolder(path, replacing=False))
        _remove_runs(self.folder.path, but=self.mark)

    def _place(self, folder: RunFolder, name: str) -> Path:
        drafted = folder.path / DRAFT / name
        return drafted if commit.holds(drafted, commit.MANIFEST) else folder.path / name


def _remove_runs(path: Path, but: str | None) -> None:
    """Delete the runs of the sweep at `path`, unless it has that mark. Anything else is the user's."""
    if (mark := _mark(path, "sweep")) != but:
        for inner in _runs(path, mark):
            with contextlib.suppress(InputError), RunFolder.claim(inner, overwrite=True) as folder:
                folder.remove()


def _runs(path: Path, mark: str | None) -> list[Path]:
    inner = sorted(path.iterdir()) if mark and path.is_dir() else []
    return [each for each in inner if not each.is_symlink() and _mark(each, "train") == mark]


def _mark(path: Path, kind: str) -> str | None:
    try:
        manifest = read_manifest(path)
    except InputError:
        return None
    return manifest.get("sweep", {}).get("id") if manifest["kind"] == kind else None
