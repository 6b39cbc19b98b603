"""Opening a run folder. What is damaged is refused, never loaded as if whole."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from qrover.core.arrays import Arrays
from qrover.core.errors import InputError
from qrover.policies.packing import unpack_policy
from qrover.storage import commit, format
from qrover.storage.commit import MANIFEST
from qrover.storage.record import Record

MOST_MANIFEST_BYTES = 64 * 2**20
DRAFT = ".unfinished"  # a run folder inside a run folder, for the run that is to replace it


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


def read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the folder that a run was saved in.")
    if not commit.holds(folder, MANIFEST):
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    with checking(folder, MANIFEST):
        return format.decode_manifest(commit.read(folder, MANIFEST, MOST_MANIFEST_BYTES))


def read_record(path: str | os.PathLike[str]) -> Record:
    """Safe to call while a run is writing checkpoints to the folder."""
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    while True:
        try:
            return _record(folder, manifest)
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
    return _arrays(folder, manifest, format.CHECKPOINT) if format.CHECKPOINT in manifest["files"] else None


def _record(folder: Path, manifest: dict[str, Any]) -> Record:
    data, policy = _arrays(folder, manifest, format.DATA), None
    if format.POLICY in manifest["files"]:
        arrays = _arrays(folder, manifest, format.POLICY)
        with checking(folder, format.POLICY):
            policy = unpack_policy(arrays)
    with checking(folder, MANIFEST):
        return format.to_record(manifest, data, policy)


def _arrays(folder: Path, manifest: dict[str, Any], name: str) -> Arrays:
    with checking(folder, name):
        return format.decode_arrays(manifest, name, functools.partial(commit.read, folder))
