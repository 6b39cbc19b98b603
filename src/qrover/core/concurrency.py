"""Threads, signals and forks: sharing work among the cores, deferring Ctrl-C, and refusing unsafe forks."""

import contextlib
import functools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar

from qrover.core.errors import QroverError

T = TypeVar("T")

ITEMS_FOR_A_THREAD = 250_000  # with fewer, waking a thread costs more than it saves


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(items: int) -> int:
    """How many threads repay one pass over so many items."""
    return max(min(core_count(), items // ITEMS_FOR_A_THREAD), 1)


def run_in_threads(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs side by side. This thread takes the first and any that are left waiting, so calls may nest."""
    futures = [_pool(os.getpid()).submit(job) for job in jobs[1:]]
    try:
        results = [jobs[0]()]
        ran_here = {future: job() for job, future in zip(jobs[1:], futures, strict=True) if future.cancel()}
        return results + [ran_here[future] if future in ran_here else future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def map_ranges(job: Callable[[int, int], T], count: int, parts: int) -> list[T]:
    """Call `job(first, last)` side by side, on equal parts of a range."""
    return run_in_threads(
        [functools.partial(job, count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    )


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, since a forked process has none of its parent's threads.

    It is kept because starting threads anew would double the time of a Bellman sweep of a mid-sized model.
    """
    return ThreadPoolExecutor(core_count(), "qrover")


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """For small matrices, on which more threads only wait for one another, and change the rounding."""
    return _thread_controller().limit(limits=1, user_api="blas")


@functools.cache
def _thread_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the block ends. Keep the block short."""
    if threading.current_thread() is not threading.main_thread():  # signals reach only the main thread
        yield
        return
    deferred: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: deferred.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if deferred:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set some for a library that reads them as it starts, and then put back what was there."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


# A forked process has none of its parent's threads, so a library that had started some waits for ever.
Library = Literal["polars", "jax"]

# Patterns for the names of each library's threads, which Linux shows.
_THREAD_NAMES: dict[Library, str] = {
    "polars": r"polars-\d|async-executor|tokio-",
    "jax": "tf_XLA|llvm-worker",
}
_running: set[Library] = set()  # those that had threads when this process last forked
_unusable: set[Library] = set()


def refuse_if_forked(library: Library) -> None:
    """Raise if the library would hang because this process was forked after using it."""
    if library in _unusable:
        raise QroverError(
            f"This process was forked from one that had used {library}, which would now hang. Start "
            'workers with spawn, as in multiprocessing.get_context("spawn").Pool().'
        )


def _note_running() -> None:
    loaded, names = [library for library in _THREAD_NAMES if library in sys.modules], ""
    for file in Path("/proc/self/task").glob("*/comm") if loaded else ():
        with contextlib.suppress(OSError):  # the thread has ended
            names += file.read_text(errors="replace")
    _running.update(library for library in loaded if not names or re.search(_THREAD_NAMES[library], names))


def watch_forks() -> None:
    """Have each fork note which libraries it leaves unusable in the child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_note_running, after_in_child=lambda: _unusable.update(_running))
