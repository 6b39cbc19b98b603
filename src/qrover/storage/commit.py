"""Replacing several files of a folder as one step.

New files are written to a staging folder, whose renaming to `.commit` is the moment that they take
effect. They are then moved into place. A reader looks in `.commit` first, so a writer that is killed at
any point leaves either all of the old files or all of the new.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

MANIFEST = "run.json"


class Unsettled(OSError):
    """A commit took effect, but some of its files could not be moved into place."""


def commit(
    folder: Path, files: Mapping[str, bytes], obsolete: Collection[str] = (), first: Iterable[str] = ()
) -> None:
    """The caller holds the folder's lock. `first` is deleted once the new files are known to fit.

    An `OSError` means that the old files stand, unless it is an `Unsettled`.
    """
    settle(folder)
    staging = folder / ".staging"
    staging.mkdir()
    try:
        for name, content in files.items():
            with (staging / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        check_replaceable(folder, [*files, *obsolete])
        for name in first:
            (folder / name).unlink(missing_ok=True)
        staging.rename(folder / ".commit")
    finally:
        settle(folder, obsolete)


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Windows will not move a file that another program has open, even onto itself."""
    for file in (folder / name for name in names):
        if file.is_dir():
            raise OSError(errno.EISDIR, f"{file.name} is a folder. Move it elsewhere")
        try:
            if file.exists():
                file.replace(file)
        except OSError as error:
            raise OSError(error.errno, _held(file.name, error)) from error


def settle(folder: Path, obsolete: Iterable[str] = ()) -> None:
    """Finish a commit that took effect, and drop one that did not."""
    shutil.rmtree(folder / ".staging", ignore_errors=True)
    if not (pending := folder / ".commit").is_dir():
        return
    moves = sorted((file.name for file in pending.iterdir()), key=MANIFEST.__eq__)
    failures = []
    for name in [*moves, *obsolete]:
        try:
            if name in moves:
                (pending / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        except OSError as error:
            failures.append(Unsettled(error.errno, _held(name, error)))
    with contextlib.suppress(OSError):
        pending.rmdir()
    if failures:
        raise failures[0]


def _held(name: str, error: OSError) -> str:
    return f"{name} cannot be replaced ({error.strerror}). If it is open elsewhere, close it and try again"


def holds(folder: Path, name: str) -> bool:
    return (folder / ".commit" / name).is_file() or (folder / name).is_file()


def read(folder: Path, name: str, most: int) -> bytes:
    """The first `most` bytes of a file's committed content."""
    try:
        file = (folder / ".commit" / name).open("rb")
    except FileNotFoundError:
        file = (folder / name).open("rb")
    with file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))
