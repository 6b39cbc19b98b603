"""A forked process has none of its parent's threads, so a library that had started some waits for ever."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Literal

from qrover.core.errors import QroverError

Library = Literal["polars", "jax"]

# The names of each library's workers, where Linux shows them.
_WORKERS: dict[Library, str] = {"polars": r"polars-\d|async-executor|tokio-", "jax": "tf_XLA"}
_running: set[Library] = set()  # in this process, when it last forked
_broken: set[Library] = set()


def refuse_if_forked(library: Library) -> None:
    """Call this before using one of the libraries."""
    if library in _broken:
        raise QroverError(
            f"This process was forked from one that had used {library}, which would now hang. Start "
            'workers with spawn, as in multiprocessing.get_context("spawn").Pool().'
        )


def _note_running() -> None:
    loaded, names = [library for library in _WORKERS if library in sys.modules], ""
    for file in Path("/proc/self/task").glob("*/comm") if loaded else ():
        with contextlib.suppress(OSError):  # the thread has ended
            names += file.read_text(errors="replace")
    _running.update(library for library in loaded if not names or re.search(_WORKERS[library], names))


def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_note_running, after_in_child=lambda: _broken.update(_running))
