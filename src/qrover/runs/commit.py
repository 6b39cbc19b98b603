"""Replacing several files of a folder as one step.

New files are written to a staging folder, whose renaming to `.commit` is the moment that they take
effect. They are then moved into place. A reader looks in `.commit` first, so a writer that is killed at
any point leaves either all of the old files or all of the new.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

MANIFEST = "run.json"


def commit(
    folder: Path, files: Mapping[str, bytes], obsolete: Iterable[str] = (), first: Iterable[str] = ()
) -> None:
    """The caller holds the folder's lock. `first` is deleted once the new files are known to fit."""
    settle(folder)
    staging = folder / ".staging"
    staging.mkdir()
    try:
        for name, content in files.items():
            with (staging / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name in first:
            (folder / name).unlink(missing_ok=True)
        staging.rename(folder / ".commit")
    finally:
        settle(folder)
    for name in obsolete:
        (folder / name).unlink(missing_ok=True)


def settle(folder: Path) -> None:
    """Finish a commit that took effect, and drop one that did not."""
    shutil.rmtree(folder / ".staging", ignore_errors=True)
    pending = folder / ".commit"
    if pending.is_dir():
        for file in sorted(pending.iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)
        pending.rmdir()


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
