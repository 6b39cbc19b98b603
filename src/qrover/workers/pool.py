"""The worker pool: the one place where workers are started, replaced and stopped.

A vector env steps all of its workers together, with `call_each`. A sweep gives each task to whichever worker
is free, with `map_unordered`.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from qrover.core.concurrency import core_count
from qrover.core.errors import QroverError
from qrover.workers.cluster import connect
from qrover.workers.process import SECONDS_TO_CLOSE, LocalWorker, Worker, WorkerDied

Task = TypeVar("Task")
Reply = TypeVar("Reply")

ATTEMPTS = 2  # at a task whose worker dies
MOST_FAILED_STARTS = 3
SECONDS_BETWEEN_POLLS = 0.25


class _QueuedTask(NamedTuple):
    method: Callable[..., object]
    task: object
    attempt: int = 1


class WorkerPool(contextlib.AbstractContextManager["WorkerPool"]):
    """Numbered workers, each of which holds its own `hosted(*arguments)`.

    A worker starts when it is first called, and is kept, so that its imports and compiled code serve again.
    One that has died is replaced when its number is next called.

    The workers are processes on this machine, or actors on the cluster at `ray`. Without a `size`, there is
    one for each core. `close` is a method to call before they are stopped; without it, they are just killed.
    """

    def __init__(
        self,
        hosted: type,
        arguments: tuple[object, ...] = (),
        *,
        size: int | None,
        ray: str | None = None,
        reserve_cores: bool = False,
        close: Callable[..., object] | None = None,
    ) -> None:
        self._hosted, self._arguments, self._close = hosted, arguments, close
        self._cleanup = contextlib.ExitStack()
        cluster = None if ray is None else self._cleanup.enter_context(connect(ray, reserve_cores))
        self._start_worker: Callable[[], Worker] = cluster.start_worker if cluster else LocalWorker
        self.size = size or (cluster.cores if cluster else core_count())
        self.workers: dict[int, Worker] = {}  # those that are running, by number
        self._lock, self._closed = threading.Lock(), False
        self._threads: list[threading.Thread] = []
        self._waiting: queue.SimpleQueue[_QueuedTask | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[Any, Any] | Exception] = queue.SimpleQueue()
        self._cleanup.callback(self._stop_threads)
        self._cleanup.callback(self._stop_workers)

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def call_each(
        self, method: Callable[..., Reply], arguments: Mapping[int, tuple[object, ...]]
    ) -> dict[int, Reply | WorkerDied]:
        """Call a method in several workers at once. The arguments and the replies go by worker number."""
        missing = [number for number in arguments if number not in self.workers]
        if not missing:
            return self._exchange(method, arguments)
        deaths = self._start(missing)
        alive = {number: each for number, each in arguments.items() if number not in deaths}
        return {**deaths, **self._exchange(method, alive)}

    def map_unordered(
        self, method: Callable[[Any, Task], Reply], tasks: Sequence[Task], while_waiting: Callable[[], object]
    ) -> Iterator[tuple[Task, Reply | WorkerDied]]:
        """Each task with its reply, as they finish. A task whose worker dies is given to another, once.

        A thread waits on each worker, so the caller's own is free for Ctrl-C, and to call `while_waiting`.
        """
        for task in tasks:
            self._waiting.put(_QueuedTask(method, task))
        for number in range(len(self._threads), min(self.size, len(tasks))):
            self._threads.append(threading.Thread(target=self._take_tasks, args=(number,), daemon=True))
            self._threads[-1].start()
        for _ in tasks:
            yield self._next_finished(while_waiting)

    def _start(self, numbers: Sequence[int]) -> dict[int, WorkerDied]:
        """Start these workers, and give the deaths of any that failed to."""
        with self._lock:
            if self._closed:
                raise QroverError("The workers have been stopped.")
            for number in numbers:
                self.workers[number] = self._start_worker()
        replies = self._exchange(self._hosted, dict.fromkeys(numbers, self._arguments))
        return {number: reply for number, reply in replies.items() if isinstance(reply, WorkerDied)}

    def _exchange(
        self, function: Callable[..., Reply], arguments: Mapping[int, tuple[object, ...]]
    ) -> dict[int, Reply | WorkerDied]:
        for number, each in arguments.items():
            self.workers[number].send(function, *each)
        replies: dict[int, Reply | WorkerDied] = {}
        errors = []
        for number in arguments:
            try:
                replies[number] = self.workers[number].receive()
            except WorkerDied as death:
                replies[number] = death
                del self.workers[number]
            except QroverError as error:  # the other replies are still read, to keep the pipes in step
                errors.append(error)
        if errors:
            raise errors[0]
        return replies

    def _next_finished(self, while_waiting: Callable[[], object]) -> tuple[Any, Any]:
        while True:
            try:
                finished = self._finished.get(timeout=SECONDS_BETWEEN_POLLS)
            except queue.Empty:
                while_waiting()
                continue
            if isinstance(finished, Exception):
                raise finished
            return finished

    def _take_tasks(self, number: int) -> None:
        """The thread of one worker.

        It takes a task only once the worker has started: on a full cluster, that may never happen.
        """
        try:
            while True:
                self._ensure_started(number)
                if (queued := self._waiting.get()) is None:
                    return
                self._attempt(number, queued)
        except Exception as error:
            self._finished.put(error)

    def _ensure_started(self, number: int) -> None:
        for _ in range(MOST_FAILED_STARTS):
            if number in self.workers or not (deaths := self._start([number])):
                return
        raise QroverError(f"The work cannot start: {deaths[number]}. Is qrover installed where it runs?")

    def _attempt(self, number: int, queued: _QueuedTask) -> None:
        if isinstance(self._exchange(_ping, {number: ()})[number], WorkerDied):
            self._waiting.put(queued)  # the worker died while it was idle, which is no fault of this task
            return
        reply = self._exchange(queued.method, {number: (queued.task,)})[number]
        if isinstance(reply, WorkerDied) and queued.attempt < ATTEMPTS:
            self._waiting.put(queued._replace(attempt=queued.attempt + 1))
        else:
            self._finished.put((queued.task, reply))

    def _stop_workers(self) -> None:
        """Each may close its object, but one that is stuck is waited for only briefly."""
        with self._lock:
            self._closed, workers = True, list(self.workers.values())
        deadline = time.monotonic() + SECONDS_TO_CLOSE if self._close else None
        with contextlib.ExitStack() as stack:  # a second Ctrl-C must still stop the rest
            for worker in workers:
                stack.callback(worker.stop, deadline)
            if self._close:
                for worker in workers:
                    worker.send(self._close)

    def _stop_threads(self) -> None:
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join(timeout=1)


def _ping(hosted: object) -> None:
    """A call that any worker answers, if it is alive."""
