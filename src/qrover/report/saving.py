"""Writing one file that the user named."""

import os
import uuid
from pathlib import Path

from qrover.core.errors import InputError, QroverError


def save_file(path: str | os.PathLike[str], content: bytes, overwrite: bool) -> Path:
    """All at once or not at all. A file that is there is replaced only with `overwrite`."""
    file = refuse_to_replace(path, overwrite)
    draft = file.with_name(f".{uuid.uuid4().hex}.part")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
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
