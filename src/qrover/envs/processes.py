"""An object kept in another process, and called from this one.

A worker is a fresh interpreter that talks over its own pipes. Nothing is forked, nothing listens, and the
user's script is never run again: its classes and functions travel by value.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from qrover.core.errors import QroverError

SECONDS_TO_CLOSE = 2.0
# Workers share the machine, so none may take all of its threads or of a GPU's memory.
SHARING = {"OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# A terminal sends Ctrl-C to every process; only the parent acts on it.
_LAUNCH = (
    "import signal, sys; signal.signal(signal.SIGINT, lambda *_: None); _, parent, *sys.path = sys.argv; "
    "del sys.argv[1:]; from qrover.envs.processes import serve; serve(int(parent))"
)


class WorkerDied(QroverError):
    """A worker, or the machine that it ran on, is gone."""


class WorkerTraceback(Exception):
    """The `__cause__` of an error that was raised in a worker."""


class Failure(NamedTuple):
    """An exception as plain data, since not every exception survives pickling."""

    kind: type[QroverError]
    message: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, QroverError):
            return cls(type(error), str(error), trace)
        return cls(QroverError, f"{type(error).__name__}: {error}", trace)

    def error(self) -> QroverError:
        error = self.kind(self.message)
        error.__cause__ = WorkerTraceback(self.trace) if self.trace else None
        return error


class Host:
    """The worker's end. A request names a method of the hosted object, or gives a class to build it from."""

    hosted: Any = None

    def answer(self, request: bytes) -> bytes:
        try:
            action, arguments = pickle.loads(request)
            if isinstance(action, str):
                return _packed(getattr(self.hosted, action)(*arguments))
            self.hosted = action(*arguments)
            return pickle.dumps(None)
        except Exception as error:
            return cloudpickle.dumps(Failure.of(error))


def _packed(reply: Any) -> bytes:
    """Plain pickling is quicker for arrays. It refuses what came by value, as a worker cannot import that."""
    try:
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(reply)


class Worker(ABC):
    """Each `send` is followed by one `receive`, so many workers can be set going before any is awaited."""

    def send(self, action: str | type, *arguments: Any) -> None:
        self._write(cloudpickle.dumps((action, arguments)))

    def receive(self) -> Any:
        """The result. It raises the worker's error, or `WorkerDied`."""
        reply = pickle.loads(self._read())
        if isinstance(reply, Failure):
            raise reply.error()
        return reply

    def call(self, action: str | type, *arguments: Any) -> Any:
        self.send(action, *arguments)
        return self.receive()

    @abstractmethod
    def stop(self, deadline: float = 0.0) -> None:
        """End it, once its requests are answered or `time.monotonic()` passes the deadline."""

    @abstractmethod
    def _write(self, request: bytes) -> None: ...

    @abstractmethod
    def _read(self) -> bytes: ...


class Process(Worker):
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", _LAUNCH, str(os.getpid()), *map(str, sys.path)]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=SHARING | dict(os.environ)
        )

    def _write(self, request: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # `_read` reports a death
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def _read(self) -> bytes:
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.stop(time.monotonic() + SECONDS_TO_CLOSE)
            status = self._process.returncode
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise WorkerDied(f"its worker process {cause}") from None

    def stop(self, deadline: float = 0.0) -> None:
        process = self._process
        if deadline:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.wait()
        for pipe in (process.stdout, process.stdin):
            with contextlib.suppress(OSError):
                pipe.close()


class Backend(NamedTuple):
    """Where workers run."""

    start: Callable[[], Worker]
    cores: int


def this_machine() -> Backend:
    affinity = getattr(os, "sched_getaffinity", None)
    return Backend(Process, len(affinity(0)) if affinity else os.cpu_count() or 1)


def close_all(workers: Sequence[Worker]) -> None:
    """Let each close its object, but wait only briefly for one that is stuck."""
    deadline = time.monotonic() + SECONDS_TO_CLOSE
    with contextlib.ExitStack() as stack:  # a second Ctrl-C must still stop the rest
        for worker in workers:
            stack.callback(worker.stop, deadline)
        for worker in workers:
            worker.send("close")


def serve(parent: int) -> None:
    """Answer requests until the parent closes the pipe, or dies."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a simulator prints must not mix with the replies, or with the parent's results
    sys.stdout = sys.stderr
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=replies.close)  # or a simulator's own child would hide our death
        threading.Thread(target=_outlive_no_parent, args=(parent,), daemon=True).start()
    host = Host()
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(host.answer(pickle.load(requests)), replies)
            replies.flush()
    os._exit(0)  # tearing the interpreter down would only keep the parent waiting


def _outlive_no_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
