"""A run folder: claiming it, writing to it, and opening it. What is damaged is refused, never loaded."""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Self

from safetensors import SafetensorError

from qrover.core.arrays import Arrays
from qrover.core.concurrency import refuse_if_forked, uninterrupted
from qrover.core.errors import InputError, QroverError
from qrover.core.serialization import JsonObject
from qrover.policies.packing import unpack_policy
from qrover.storage import commit, format
from qrover.storage.commit import MANIFEST
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

_LOCK = ".lock"

MOST_MANIFEST_BYTES = 64 * 2**20
DRAFT = ".unfinished"  # a run folder inside a run folder, for the run that is to replace it
REPORT = "report.html"
_USUAL_NAMES = (format.POLICY, format.DATA, format.CHECKPOINT, "policy.csv", "history.csv", REPORT)
# Text that a spreadsheet would run as a formula; a number with a sign is not.
_FORMULA, _NUMBER = r"^\s*[=+\-@]|^[\t\r]", r"^[+\-]\d+(\.\d+)?$"


class RunFolder:
    """A folder that this process alone may write a run to."""

    def __init__(self, path: Path, replacing: bool) -> None:
        self.path = path
        self._replacing, self._keep_old_run = replacing, False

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
                # This brings a killed run's files into view, even if nothing more is saved.
                commit.recover(folder.path)
            # `overwrite` permits replacing a run, but not a user's files that happen to have the same names.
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
        """Keep the run that is here until `put` replaces it. Work under way goes to the `draft`."""
        self._keep_old_run = self.holds_run

    @property
    def draft(self) -> "RunFolder":
        """Where unfinished work is saved: here, or in a subfolder while the files here cannot be replaced."""
        if not self._keep_old_run:
            try:
                self.check_replaceable()
            except QroverError:  # opening history.csv in a spreadsheet must not end the training
                self._keep_old_run = True
        return RunFolder(self.path / DRAFT, replacing=True) if self._keep_old_run else self

    def check_replaceable(self) -> None:
        with self._saving():
            commit.check_replaceable(self.path, sorted(self._own_files()))

    def discard_draft(self) -> None:
        with contextlib.suppress(OSError):  # the manifest goes first, so a kill leaves no half run
            (self.path / DRAFT / MANIFEST).unlink()
        shutil.rmtree(self.path / DRAFT, ignore_errors=True)

    def put(self, files: Mapping[str, bytes]) -> None:
        """Replace the folder's run with these files, all at once or not at all."""
        self._refuse_to_replace(tuple(files))
        self._commit(files, self._own_files() - set(files))
        self._keep_old_run = False
        self.discard_draft()

    def copy_from(self, other: "RunFolder") -> None:
        """Replace this folder's run with that of another."""
        names = [name for name in [MANIFEST, *other._own_files()] if commit.holds(other.path, name)]
        self.put({name: commit.read(other.path, name, sys.maxsize) for name in names})

    def remove(self) -> None:
        """Delete the run, and the folder too unless it holds something else."""
        commit.recover(self.path)
        with contextlib.suppress(OSError):
            for name in [MANIFEST, *self._own_files(), _LOCK]:
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()

    def amend(self, record: Record, page: bytes) -> None:
        """Give the run just written a drawing, its arrays and a new report. A failure leaves it as it is."""
        with contextlib.suppress(QroverError):
            self._commit({REPORT: page} | format.amend(read_manifest(self.path), record))

    def replace_report(self, page: bytes) -> None:
        self._commit({REPORT: page})

    def _commit(self, files: Mapping[str, bytes], obsolete: Set[str] = frozenset()) -> None:
        with self._saving():
            self.path.mkdir(exist_ok=True)
            commit.recover(self.path)
        with (
            self._saving("The new run is saved, and opens, but that file is the old run's."),
            uninterrupted(),
        ):
            # The old report goes first, so that it is never found beside a newer run.
            commit.commit(self.path, files, obsolete, first=obsolete & {REPORT})
            self._replacing = True

    @contextlib.contextmanager
    def _saving(self, if_incomplete: str = "Until then, that file is out of date.") -> Iterator[None]:
        try:
            yield
        except commit.IncompleteCommit as error:
            raise QroverError(
                f"Cannot finish saving in {self.path}: {error.strerror}. {if_incomplete}"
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


@contextlib.contextmanager
def checking(folder: Path, name: str) -> Iterator[None]:
    """Turn any failure to make sense of a file into an error that names it."""
    try:
        yield
    except format.Newer:
        raise InputError(f"{folder} was saved by a newer qrover. Upgrade qrover to open it.") from None
    except FileNotFoundError:
        raise InputError(f"{folder / name} is missing. Restore the whole folder from a copy.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise InputError(f"{folder / name} is damaged ({cause}). Restore it from a copy.") from error


def read_manifest(folder: Path) -> JsonObject:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the folder that a run was saved in.")
    if not commit.holds(folder, MANIFEST):
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    with checking(folder, MANIFEST):
        return format.decode_manifest(commit.read(folder, MANIFEST, MOST_MANIFEST_BYTES))


def read_record(path: str | os.PathLike[str]) -> Record:
    """The run in a folder. If a checkpoint replaces the files meanwhile, they are read again."""
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    while True:
        try:
            return _read_files(folder, manifest)
        except InputError:
            earlier, manifest = manifest, read_manifest(folder)
            if manifest == earlier:
                raise


def resumable(path: str | os.PathLike[str]) -> Path:
    """The folder with the latest work: this one, or the draft of the run that is to replace it."""
    folder = Path(path).expanduser()
    return folder / DRAFT if commit.holds(folder / DRAFT, MANIFEST) else folder


def read_checkpoint(folder: Path) -> Arrays | None:
    manifest = read_manifest(folder := resumable(folder))
    return (
        _read_arrays(folder, manifest, format.CHECKPOINT) if format.CHECKPOINT in manifest["files"] else None
    )


def _read_files(folder: Path, manifest: JsonObject) -> Record:
    data, policy = _read_arrays(folder, manifest, format.DATA), None
    if format.POLICY in manifest["files"]:
        arrays = _read_arrays(folder, manifest, format.POLICY)
        with checking(folder, format.POLICY):
            policy = unpack_policy(arrays)
    with checking(folder, MANIFEST):
        return format.to_record(manifest, data, policy)


def _read_arrays(folder: Path, manifest: JsonObject, name: str) -> Arrays:
    with checking(folder, name):
        return format.decode_arrays(manifest, name, functools.partial(commit.read, folder))


def encode_folder(
    record: Record,
    tables: Mapping[str, "pl.DataFrame"],
    checkpoint: Arrays | None = None,
    page: bytes | None = None,
) -> dict[str, bytes]:
    """The files of a run folder, for `RunFolder.put`. The `tables` and the report's `page` are for people."""
    files = {f"{name}.csv": spreadsheet_csv(table) for name, table in tables.items()}
    if record.history:
        files["history.csv"] = _history_csv(record.history)
    files |= format.encode(record, checkpoint, list(files))
    return files | ({REPORT: page} if page else {})


def spreadsheet_csv(table: "pl.DataFrame") -> bytes:
    """A table as CSV. Text that looks like a formula gets a leading apostrophe, so that it stays text."""
    import polars as pl

    def escaped(text: pl.Expr) -> pl.Expr:
        formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
        return pl.when(formula).then("'" + text).otherwise(text)

    refuse_if_forked("polars")
    texts = [i for i, kind in enumerate(table.dtypes) if kind in (pl.String, pl.Categorical, pl.Enum)]
    table = table.with_columns(escaped(pl.nth(i).cast(pl.String)).alias(table.columns[i]) for i in texts)
    table.columns = (
        pl.select(escaped(pl.lit(pl.Series(table.columns, dtype=pl.String)))).to_series().to_list()
    )
    table.write_csv(content := io.BytesIO())
    return content.getvalue()


def _history_csv(history: Arrays) -> bytes:
    """Written without Polars, whose import would add over a tenth to the time of a short `qrover train`."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(history)
    rows = zip(*(column.tolist() for column in history.values()), strict=True)
    writer.writerows([x if x == x else "" for x in row] for row in rows)
    return text.getvalue().encode()
