"""The history of a run, as TensorBoard's event files."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from qrover.core.errors import InputError, require
from qrover.core.progress import Callback, Progress


@contextlib.contextmanager
def logging_to(folder: str | os.PathLike[str], callback: Callback | None) -> Iterator[Callback]:
    """A callback that writes each row of the history, and then calls the user's own."""
    library = require("tensorboardX", "tensorboard", "TensorBoard output")
    path = Path(folder).expanduser().absolute()  # tensorboardX takes `name:` for a remote store
    try:
        path.mkdir(parents=True, exist_ok=True)
        writer = library.SummaryWriter(str(path), flush_secs=2)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error

    def log(event: Progress) -> None:
        for name, figure in event.row.items():
            if name != "steps":
                writer.add_scalar(name, figure, int(event.row["steps"]))
        if callback:
            callback(event)

    with contextlib.closing(writer):
        yield log
