"""Where a sweep's runs are kept. A run's folder appears only once the run is finished."""

import contextlib
from pathlib import Path

from qrover.core.errors import InputError
from qrover.storage import commit
from qrover.storage.folder import DRAFT, RunFolder, read_manifest, read_record
from qrover.storage.record import Record

# A finished run: the files of its folder or, if the sweep has no folder, its record.
FinishedRun = dict[str, bytes] | Record


class RunStore:
    """Runs by name: the folders directly inside the sweep's or its draft or, with no folder, `in_memory`.

    Each run carries the sweep's id, so a run with other settings is never taken for one of them.
    """

    def __init__(self, folder: RunFolder | None, sweep_id: str, *, resume: bool, overwrite: bool) -> None:
        self.folder, self.sweep_id, self._resume = folder, sweep_id, resume
        holds_another = bool(folder and folder.holds_run and _sweep_id(folder.path, "sweep") != sweep_id)
        # If a resumed sweep finds another in its folder, it was begun with `overwrite`, and is still a draft.
        self._replacing = overwrite or holds_another
        self.in_memory: dict[str, Record] = {}

    def find(self, name: str) -> Record | None:
        """The run if it was finished before the sweep was resumed, or None if it is still to do."""
        if self.folder is None or not commit.holds(path := _run_path(self.folder, name), commit.MANIFEST):
            return None
        if self._replacing and _sweep_id(path, "train") != self.sweep_id:
            return None
        try:
            with RunFolder.claim(path, overwrite=True):  # claiming it finishes a save that was cut short
                record = read_record(path)
        except InputError:
            if self._resume:  # it is damaged, and running its seed again gives the same run
                return None
            raise
        if not self._resume or (record.sweep and record.sweep.id) != self.sweep_id:
            raise InputError(f"{path} holds a run that is not this sweep's. Move it elsewhere.")
        return record

    def put(self, name: str, run: FinishedRun) -> Record:
        if isinstance(run, Record):
            self.in_memory[name] = run
        elif self.folder:
            with RunFolder.claim(self.folder.draft.path / name, self._resume or self._replacing) as folder:
                folder.put(run)
        return self.get(name)

    def get(self, name: str) -> Record:
        return self.in_memory[name] if self.folder is None else read_record(_run_path(self.folder, name))

    def publish(self) -> None:
        """Put the draft's runs in place of the earlier sweep's. They are copied, so this can be redone."""
        if self.folder is None:
            return
        root, earlier_id = self.folder.path, _sweep_id(self.folder.path, "sweep")
        drafted = _run_folders(root / DRAFT, self.sweep_id)
        earlier = _run_folders(root, earlier_id) if self._replacing else []
        for path in [root, *earlier, *(root / each.name for each in drafted)]:
            RunFolder(path, replacing=True).check_replaceable()
        for path in drafted:
            with RunFolder.claim(root / path.name, overwrite=True) as folder:
                folder.copy_from(RunFolder(path, replacing=False))
        if earlier_id != self.sweep_id:
            for path in _run_folders(root, earlier_id):  # any other folder is the user's
                with contextlib.suppress(InputError), RunFolder.claim(path, overwrite=True) as folder:
                    folder.remove()


def _run_path(folder: RunFolder, name: str) -> Path:
    drafted = folder.path / DRAFT / name
    return drafted if commit.holds(drafted, commit.MANIFEST) else folder.path / name


def _run_folders(path: Path, sweep_id: str | None) -> list[Path]:
    inner = sorted(path.iterdir()) if sweep_id and path.is_dir() else []
    return [each for each in inner if not each.is_symlink() and _sweep_id(each, "train") == sweep_id]


def _sweep_id(path: Path, kind: str) -> str | None:
    """The sweep that a folder belongs to, if it holds a result of this kind."""
    try:
        manifest = read_manifest(path)
    except InputError:
        return None
    return manifest.get("sweep", {}).get("id") if manifest["kind"] == kind else None
