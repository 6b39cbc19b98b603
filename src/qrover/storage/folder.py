"""Claiming a run folder and writing to it."""

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Self

from qrover.core.arrays import Arrays
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, QroverError
from qrover.storage import commit, format, views
from qrover.storage.commit import MANIFEST
from qrover.storage.reading import DRAFT, read_manifest
from qrover.storage.record import Record
from qrover.storage.views import REPORT

if TYPE_CHECKING:
    import polars as pl

_LOCK = ".lock"
_USUAL_NAMES = (format.POLICY, format.DATA, format.CHECKPOINT, "policy.csv", "history.csv", REPORT)


class RunFolder:
    """A folder that this process alone may write a run to."""

    def __init__(self, path: Path, replacing: bool) -> None:
        self.path = path
        self._replacing, self._keeping = replacing, False

    @classmethod
    @contextlib.contextmanager
    def claim(cls, path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Self]:
        """Refuse, before any work is done, a folder that is in use or holds a run."""
        import filelock

        folder = cls(Path(path).expanduser(), overwrite)
        new = not folder.path.exists()
        lock = filelock.FileLock(folder.path / _LOCK, blocking=False)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{path} is in use by another run. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            cause = "it is a file" if folder.path.is_file() else error.strerror
            raise InputError(f"Cannot save in {path}: {cause}. Choose another folder.") from error
        try:
            with folder._saving():
                commit.settle(
                    folder.path
                )  # a killed run's files come into view, even if nothing more is saved
            # Leave to replace a run is none to replace files that merely have the names of a run's.
            folder._replacing &= folder.holds_run or commit.holds(folder.path, format.DATA)
            folder._refuse_to_replace(_USUAL_NAMES)
            yield folder
        finally:
            lock.release()
            with contextlib.suppress(OSError):
                if all(file.name == _LOCK for file in folder.path.iterdir()):
                    (folder.path / _LOCK).unlink()
                if new:
                    folder.path.rmdir()

    @property
    def holds_run(self) -> bool:
        return commit.holds(self.path, MANIFEST)

    def keep_until_finished(self) -> None:
        """Have the run that is here stay until `write` replaces it. Work under way goes to the `draft`."""
        self._keeping = self.holds_run

    @property
    def draft(self) -> "RunFolder":
        """Where unfinished work is saved: here or, while a run is kept or its files are held, inside."""
        if not self._keeping:
            try:
                self.check_replaceable()
            except QroverError:  # to look at history.csv in a spreadsheet must not end the training
                self._keeping = True
        return RunFolder(self.path / DRAFT, replacing=True) if self._keeping else self

    def check_replaceable(self) -> None:
        with self._saving():
            commit.check_replaceable(self.path, sorted(self._own_files()))

    def discard_draft(self) -> None:
        with contextlib.suppress(OSError):  # first, so that what a kill leaves is no run
            (self.path / DRAFT / MANIFEST).unlink()
        shutil.rmtree(self.path / DRAFT, ignore_errors=True)

    def write(
        self,
        record: Record,
        tables: Mapping[str, "pl.DataFrame"] | None = None,
        checkpoint: Arrays | None = None,
        report: bool = True,
    ) -> None:
        """Replace the folder's run with this one, all at once or not at all."""
        self.put(files_of(record, tables, checkpoint, report))

    def put(self, files: Mapping[str, bytes]) -> None:
        """As `write`, with what `files_of` gave, perhaps on another machine."""
        self._refuse_to_replace(tuple(files))
        self._commit(files, self._own_files() - set(files))
        self._keeping = False
        self.discard_draft()

    def copy_from(self, other: "RunFolder") -> None:
        """Replace this folder's run with that of another."""
        names = [name for name in [MANIFEST, *other._own_files()] if commit.holds(other.path, name)]
        self.put({name: commit.read(other.path, name, sys.maxsize) for name in names})

    def remove(self) -> None:
        """Delete the run, and the folder too unless it holds something else."""
        commit.settle(self.path)
        with contextlib.suppress(OSError):
            for name in [MANIFEST, *self._own_files(), _LOCK]:
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()

    def amend(self, record: Record) -> None:
        """Give the run just written a drawing and its arrays, and a report of them, if there is room."""
        if page := views.report(record):
            with contextlib.suppress(QroverError):
                self._commit(page | format.amend(read_manifest(self.path), record))

    def replace_report(self, page: bytes) -> None:
        self._commit({REPORT: page})

    def _commit(self, files: Mapping[str, bytes], obsolete: Set[str] = frozenset()) -> None:
        with self._saving():
            self.path.mkdir(exist_ok=True)
            commit.settle(self.path)
        with (
            self._saving("The new run is saved, and opens, but that file is the old run's."),
            uninterrupted(),
        ):
            # A report is never found beside a newer run than its own.
            commit.commit(self.path, files, obsolete, first=obsolete & {REPORT})
            self._replacing = True

    @contextlib.contextmanager
    def _saving(self, unsettled: str = "Until then, that file is out of date.") -> Iterator[None]:
        try:
            yield
        except commit.Unsettled as error:
            raise QroverError(
                f"Cannot finish saving in {self.path}: {error.strerror}. {unsettled}"
            ) from error
        except OSError as error:
            path = self.path.parent if self.path.name == DRAFT else self.path
            kept = " What was saved there before is intact." if commit.holds(path, MANIFEST) else ""
            raise QroverError(f"Cannot save in {path}: {error.strerror or error}.{kept}") from error

    def _refuse_to_replace(self, names: tuple[str, ...]) -> None:
        if self._replacing:
            return
        if self.holds_run:
            raise InputError(
                f"{self.path} already holds a run. Choose another folder, or replace it with --overwrite "
                "(overwrite=True)."
            )
        for name in names:
            if (self.path / name).exists():
                raise InputError(f"Saving would replace {self.path / name}. Choose another folder.")

    def _own_files(self) -> set[str]:
        """The files of the run that is there. Anything else in the folder is the user's."""
        try:
            manifest = read_manifest(self.path)
        except InputError:
            return set()
        names = [*manifest["files"], *manifest["views"], REPORT]
        return {name for name in names if re.fullmatch(r"\w+\.(csv|html|safetensors)", name)}


def files_of(
    record: Record,
    tables: Mapping[str, "pl.DataFrame"] | None = None,
    checkpoint: Arrays | None = None,
    report: bool = True,
) -> dict[str, bytes]:
    shown = views.views(record, tables or {})
    return shown | format.encode(record, checkpoint, list(shown)) | (views.report(record) if report else {})


@contextlib.contextmanager
def unused_folder(problem: str, parent: Path = Path("runs")) -> Iterator[Path]:
    """A new folder for a run that was given none. It is made at once, as other runs may be starting too."""
    stem = re.sub(r"[^\w-]+", "-", Path(problem.rpartition(":")[2]).name).strip("-")[:100] or "run"
    try:
        parent.mkdir(exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := parent / (f"{stem}-{number}" if number > 1 else stem)).mkdir()
                break
    except OSError as error:
        raise InputError(f"Cannot save in {parent}: {error.strerror}. Give a folder as --out.") from error
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # it stays unless it is empty
            path.rmdir()
