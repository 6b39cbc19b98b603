"""Threads, signals and forks: sharing work among the cores, deferring Ctrl-C, and refusing unsafe forks."""

import contextlib
import functools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

from qrover.core.errors import QroverError

T = TypeVar("T")

ITEMS_FOR_A_THREAD = 250_000  # for a pass over fewer, waking it costs more than it saves


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(items: int) -> int:
    return max(min(core_count(), items // ITEMS_FOR_A_THREAD), 1)


def run_in_threads(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs side by side. This thread takes the first and any that are left waiting, so calls may nest."""
    waiting = [_pool(os.getpid()).submit(job) for job in jobs[1:]]
    try:
        results = [jobs[0]()]
        mine = {other: job() for job, other in zip(jobs[1:], waiting, strict=True) if other.cancel()}
        return results + [mine[other] if other in mine else other.result() for other in waiting]
    finally:
        for other in waiting:
            other.cancel()


def map_ranges(job: Callable[[int, int], T], count: int, parts: int) -> list[T]:
    """Call `job(first, last)` side by side, on equal parts of a range."""
    return run_in_threads(
        [functools.partial(job, count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    )


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting threads anew would double the time of a middling sweep. A forked process needs its own."""
    return ThreadPoolExecutor(core_count(), "qrover")


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends, so keep the block short."""
    if threading.current_thread() is not threading.main_thread():  # signals reach only the main thread
        yield
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)


# A forked process has none of its parent's threads, so a library that had started some waits for ever.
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


def watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_note_running, after_in_child=lambda: _broken.update(_running))
