"""Calling kernels so that a tiny job compiles nothing, a large one uses every core, and Ctrl-C is heard."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from qrover.core.concurrency import core_count, run_in_threads
from qrover.core.jit import compiled_if_large
from qrover.mdp.dynamics import Dynamics

P = ParamSpec("P")
T = TypeVar("T")

# A step is the handling of one state, row or outcome.
STEPS_FOR_A_CALL = 20  # what a call costs, however small its model
STEPS_FOR_A_THREAD = 150_000  # for fewer, waking a thread costs more than it saves
STEPS_IN_A_CHUNK = 10_000_000  # about a tenth of a second at worst

_job_steps: ContextVar[int | None] = ContextVar("job_steps", default=None)


@contextlib.contextmanager
def one_job(expected_steps: int = 0) -> Iterator[None]:
    """Count the calls in a block or a function as one job, so that many small ones get compiled too."""
    if _job_steps.get() is not None:  # it is part of a larger job
        yield
        return
    token = _job_steps.set(expected_steps)
    try:
        yield
    finally:
        _job_steps.reset(token)


def _compiled_or_plain(kernel: Callable[P, T], steps: int) -> Callable[P, T]:
    """Both forms of a kernel round alike, so the choice never changes a result."""
    if (earlier := _job_steps.get()) is not None:
        steps += earlier + STEPS_FOR_A_CALL
        _job_steps.set(steps)
    return compiled_if_large(kernel, steps)


def run_kernel(kernel: Callable[P, T], steps: int, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a kernel that cannot be split. A long one gets its own thread, which Ctrl-C leaves behind."""
    kernel = _compiled_or_plain(kernel, steps)
    if steps <= STEPS_IN_A_CHUNK:
        return kernel(*args, **kwargs)
    result: Future[T] = Future()

    def call() -> None:
        try:
            result.set_result(kernel(*args, **kwargs))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return result.result()


def run_over_states(
    kernel: Callable[Concatenate[int, int, Dynamics, P], T],
    steps: int,
    dynamics: Dynamics,
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[T]:
    """Call `kernel(first, last, dynamics, ...)` on ranges of states. The results come in no order.

    Each thread takes the next range that is free, so a busy core delays nothing.
    """
    kernel = _compiled_or_plain(kernel, steps)
    if steps < 2 * STEPS_FOR_A_THREAD:
        return [kernel(0, dynamics.state_count, dynamics, *args, **kwargs)]
    threads = min(core_count(), steps // STEPS_FOR_A_THREAD)
    parts = max(min(4 * threads, steps // STEPS_FOR_A_THREAD), steps // STEPS_IN_A_CHUNK)
    outcomes = np.arange(1, parts) * len(dynamics.next_state) // parts
    cuts = dynamics.state_start.searchsorted(dynamics.row_start.searchsorted(outcomes)).tolist()
    ranges, results = collections.deque(itertools.pairwise([0, *cuts, dynamics.state_count])), []

    def work() -> None:
        while True:
            try:
                first, last = ranges.popleft()
            except IndexError:
                return
            results.append(kernel(first, last, dynamics, *args, **kwargs))

    try:
        run_in_threads([work] * threads)
    finally:
        ranges.clear()
    return results
