"""Sharing work that releases the GIL among the cores."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

ITEMS_FOR_A_THREAD = 250_000  # for a pass over fewer, waking it costs more than it saves


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(items: int) -> int:
    return max(min(cores(), items // ITEMS_FOR_A_THREAD), 1)


def together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs side by side. This thread takes the first and any that are left waiting, so calls may nest."""
    waiting = [_pool(os.getpid()).submit(job) for job in jobs[1:]]
    try:
        results = [jobs[0]()]
        mine = {other: job() for job, other in zip(jobs[1:], waiting, strict=True) if other.cancel()}
        return results + [mine[other] if other in mine else other.result() for other in waiting]
    finally:
        for other in waiting:
            other.cancel()


def in_ranges(job: Callable[[int, int], T], count: int, parts: int) -> list[T]:
    """Call `job(first, last)` side by side, on equal parts of a range."""
    return together(
        [functools.partial(job, count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    )


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting threads anew would double the time of a middling sweep. A forked process needs its own."""
    return ThreadPoolExecutor(cores(), "qrover")
