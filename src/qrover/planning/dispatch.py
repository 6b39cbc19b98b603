"""Calling kernels so that a tiny job compiles nothing, a large one uses every core, and Ctrl-C is heard."""

import collections
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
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


def run_kernel(kernel: Callable[P, T], steps: int, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a kernel that cannot be split. A long one gets its own thread, which Ctrl-C leaves behind."""
    kernel = compiled_if_large(kernel, steps + STEPS_FOR_A_CALL)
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
    kernel = compiled_if_large(kernel, steps + STEPS_FOR_A_CALL)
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
