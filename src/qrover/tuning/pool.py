"""Jobs shared out among workers. A thread waits on each worker, so the caller's stays free for Ctrl-C."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qrover.core.errors import QroverError
from qrover.envs.parcel import PickledProblem
from qrover.envs.processes import Backend, Failure, Worker, WorkerDied
from qrover.tuning.job import Job, Reply, SweepWorker

# A run is fixed by its seed, so one that was lost with its machine can simply be done again.
ATTEMPTS = 2
MOST_FAILED_STARTS = 3


class Pool(contextlib.AbstractContextManager["Pool"]):
    """Workers start when there is work, and are kept: their imports and compiled code serve again."""

    def __init__(self, place: Backend, size: int, parcel: PickledProblem) -> None:
        self._place, self._size, self._parcel = place, size, parcel
        self._waiting: queue.SimpleQueue[tuple[Job, int] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._workers: set[Worker] = set()
        self._lock, self._closed = threading.Lock(), False

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
        for worker in list(self._workers):
            worker.stop()
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join(timeout=1)

    def run(self, jobs: Sequence[Job], tick: Callable[[], object]) -> Iterator[tuple[Job, list[Reply]]]:
        """Each job with its replies, as they finish. `tick` is called while there is none."""
        for job in jobs:
            self._waiting.put((job, 1))
        while len(self._threads) < min(self._size, len(jobs)):
            self._threads.append(threading.Thread(target=self._serve, daemon=True))
            self._threads[-1].start()
        for _ in jobs:
            yield self._next(tick)

    def _next(self, tick: Callable[[], object]) -> tuple[Job, list[Reply]]:
        while True:
            try:
                done = self._done.get(timeout=0.25)
            except queue.Empty:
                tick()
                continue
            if isinstance(done, Exception):
                raise done
            return done

    def _serve(self) -> None:
        try:
            while worker := self._hire():
                self._work(worker)
                self._workers.discard(worker)
        except Exception as error:
            self._done.put(error)

    def _hire(self) -> Worker | None:
        """A worker that is ready. Until it is, as on a full cluster, it keeps no job from the others."""
        for _ in range(MOST_FAILED_STARTS):
            with self._lock:
                if self._closed:
                    return None
                self._workers.add(worker := self._place.start())
            try:
                worker.call(SweepWorker, self._parcel)
            except WorkerDied as death:
                cause = death
            else:
                return worker
        raise QroverError(f"The sweep cannot start a run: {cause}. Is qrover installed where it runs?")

    def _work(self, worker: Worker) -> None:
        """Until the worker dies, or the pool closes."""
        while item := self._waiting.get():
            job, attempt = item
            try:
                worker.call("ready")
            except WorkerDied:  # while it was idle, which is no fault of this job
                self._waiting.put(item)
                return
            try:
                self._done.put((job, worker.call("train", job)))
            except WorkerDied as death:
                if attempt < ATTEMPTS:
                    self._waiting.put((job, attempt + 1))
                else:
                    self._done.put(
                        (job, [Failure(QroverError, f"It crashed twice: {death}.")] * len(job.seeds))
                    )
                return
