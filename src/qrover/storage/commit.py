"""Writing files atomically: one that the user named, or several of a folder as one step.

A folder's new files are written to `.staging`, and take effect when that is renamed to `.commit`. They are
then moved into place. A reader looks in `.commit` first, so a writer that is killed at any point leaves
either all of the old files or all of the new.
"""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from qrover.core.errors import InputError, QroverError

MANIFEST = "run.json"


class IncompleteCommit(OSError):
    """A commit took effect, but some of its files could not be moved into place."""


def commit(
    folder: Path, files: Mapping[str, bytes], obsolete: Collection[str] = (), first: Iterable[str] = ()
) -> None:
    """Write `files` and delete the `obsolete` ones. The caller holds the folder's lock.

    The files in `first` are deleted just before the commit takes effect. An `OSError` means that the old
    files stand, unless it is an `IncompleteCommit`.
    """
    recover(folder)
    staging = folder / ".staging"
    staging.mkdir()
    try:
        for name, content in files.items():
            _write_through(staging / name, content)
        check_replaceable(folder, [*files, *obsolete])
        for name in first:
            (folder / name).unlink(missing_ok=True)
        staging.rename(folder / ".commit")
    finally:
        recover(folder, obsolete)


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raise if another program has a file open. Windows will not then move it, even onto itself."""
    for file in (folder / name for name in names):
        if file.is_dir():
            raise OSError(errno.EISDIR, f"{file.name} is a folder. Move it elsewhere")
        try:
            if file.exists():
                file.replace(file)
        except OSError as error:
            raise OSError(error.errno, _cannot_replace(file.name, error)) from error


def recover(folder: Path, obsolete: Iterable[str] = ()) -> None:
    """Finish a commit that took effect, and drop one that did not."""
    shutil.rmtree(folder / ".staging", ignore_errors=True)
    if not (pending := folder / ".commit").is_dir():
        return
    moves = sorted((file.name for file in pending.iterdir()), key=MANIFEST.__eq__)  # the manifest goes last
    failures = []
    for name in [*moves, *obsolete]:
        try:
            if name in moves:
                (pending / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        except OSError as error:
            failures.append(IncompleteCommit(error.errno, _cannot_replace(name, error)))
    with contextlib.suppress(OSError):
        pending.rmdir()
    if failures:
        raise failures[0]


def _cannot_replace(name: str, error: OSError) -> str:
    return f"{name} cannot be replaced ({error.strerror}). If it is open elsewhere, close it and try again"


def holds(folder: Path, name: str) -> bool:
    """Whether the folder has a committed file of this name."""
    return (folder / ".commit" / name).is_file() or (folder / name).is_file()


def read(folder: Path, name: str, most: int) -> bytes:
    """The first `most` bytes of a file's committed content."""
    try:
        file = (folder / ".commit" / name).open("rb")
    except FileNotFoundError:
        file = (folder / name).open("rb")
    with file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))


def save_file(path: str | os.PathLike[str], content: bytes, overwrite: bool) -> Path:
    """Write one file, all at once or not at all. A file that is there is replaced only with `overwrite`."""
    file = refuse_to_replace(path, overwrite)
    temporary = file.with_name(f".{uuid.uuid4().hex}.part")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_through(temporary, content)
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise QroverError(f"Cannot write {path}: {error.strerror or error}.") from error
    return file


def refuse_to_replace(path: str | os.PathLike[str], overwrite: bool) -> Path:
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    if file.exists() and not overwrite:
        raise InputError(
            f"{path} exists. Choose another name, or replace it with --overwrite (overwrite=True)."
        )
    return file
