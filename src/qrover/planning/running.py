"""Calling kernels so that tiny jobs compile nothing, large ones use every core, and Ctrl-C is heard."""

import collections
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from qrover.core.concurrency import core_count, run_in_threads
from qrover.mdp.dynamics import Dynamics

T = TypeVar("T")

INTERPRETED_STEPS = 60_000  # in all; Python runs these in about the time that Numba needs to start
SHARED_FROM = 150_000  # steps for each core, below which waking a thread costs more than it saves
CHUNK = 10_000_000  # steps, about a tenth of a second at worst

_steps_run = 0


def size(dynamics: Dynamics) -> int:
    """The steps in one pass over a model."""
    return len(dynamics.next_state) + len(dynamics.reward) + len(dynamics.terminal_value)


def _fitting(kernel: Callable[..., T], steps: int) -> Callable[..., T]:
    """Both forms of a kernel round alike, so the choice never changes a result."""
    global _steps_run
    _steps_run += steps + 20
    return getattr(kernel, "py_func", kernel) if _steps_run <= INTERPRETED_STEPS else kernel


def run(kernel: Callable[..., T], steps: int, *arguments: Any) -> T:
    """Call a kernel that cannot be split. A long one gets its own thread, which Ctrl-C leaves behind."""
    kernel = _fitting(kernel, steps)
    if steps <= CHUNK:
        return kernel(*arguments)
    result: Future[T] = Future()

    def call() -> None:
        try:
            result.set_result(kernel(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return result.result()


def over_states(kernel: Callable[..., T], steps: int, dynamics: Dynamics, *arguments: Any) -> list[T]:
    """Call `kernel(first, last, dynamics, *arguments)` on ranges of states. The results come in no order.

    Each thread takes the next range that is free, so a busy core delays nothing.
    """
    kernel, states = _fitting(kernel, steps), len(dynamics.terminal_value)
    if steps < 2 * SHARED_FROM:
        return [kernel(0, states, dynamics, *arguments)]
    threads = min(core_count(), steps // SHARED_FROM)
    parts = max(min(4 * threads, steps // SHARED_FROM), steps // CHUNK)
    outcomes = np.arange(1, parts) * len(dynamics.next_state) // parts
    cuts = [0, *dynamics.state_start.searchsorted(dynamics.row_start.searchsorted(outcomes)).tolist(), states]
    ranges, results = collections.deque(itertools.pairwise(cuts)), []

    def work() -> None:
        while True:
            try:
                first, last = ranges.popleft()
            except IndexError:
                return
            results.append(kernel(first, last, dynamics, *arguments))

    try:
        run_in_threads([work] * threads)
    finally:
        ranges.clear()
    return results
