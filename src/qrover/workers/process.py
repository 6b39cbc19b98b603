"""An object kept in another process, and called from this one.

A local worker is a fresh interpreter that talks over its own pipes. Nothing is forked, nothing listens, and
the user's script is never run again: its classes and functions are pickled by value.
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
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from qrover.core.errors import QroverError

SECONDS_TO_CLOSE = 2.0
# Workers share the machine, so none may take all of its threads or of a GPU's memory.
RESOURCE_LIMITS = {
    "OPENBLAS_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
# A terminal sends Ctrl-C to every process, and only the parent should act on it.
_WORKER_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, lambda *_: None); _, parent, *sys.path = sys.argv; "
    f"del sys.argv[1:]; from {__name__} import serve; serve(int(parent))"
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


class Worker(ABC):
    """The caller's end. Each `send` is followed by one `receive`, so many workers can run at once."""

    def send(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the worker build the object that it hosts, given a class, or call a method of that object."""
        self._write(cloudpickle.dumps((function, arguments)))

    def receive(self) -> Any:
        """What the method returned. This raises the worker's error, or `WorkerDied`."""
        result, failure = pickle.loads(self._read())
        if failure:
            raise failure.error()
        return result

    @abstractmethod
    def stop(self, deadline: float | None = None) -> None:
        """Kill it: now, or once its requests are answered or `time.monotonic()` passes the deadline."""

    @abstractmethod
    def _write(self, request: bytes) -> None: ...

    @abstractmethod
    def _read(self) -> bytes: ...


class Host:
    """The worker's end, which holds the object and answers each `Worker.send`."""

    hosted: object = None

    def answer(self, request: bytes) -> bytes:
        """The pickled pair of a result and a `Failure`, either of which may be None."""
        try:
            function, arguments = pickle.loads(request)
            if isinstance(function, type):
                self.hosted = function(*arguments)
                return pickle.dumps((None, None))
            return _pickled_reply((function(self.hosted, *arguments), None))
        except Exception as error:
            return cloudpickle.dumps((None, Failure.of(error)))


def _pickled_reply(reply: object) -> bytes:
    """Plain pickling is quicker for arrays, but refuses a class that the worker was sent by value."""
    try:
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(reply)


class LocalWorker(Worker):
    """A process on this machine, which runs `serve`."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", _WORKER_PROGRAM, str(os.getpid()), *map(str, sys.path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=RESOURCE_LIMITS | dict(os.environ)
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def _write(self, request: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # `_read` reports a death
            pickle.dump(request, self._requests)
            self._requests.flush()

    def _read(self) -> bytes:
        try:
            return pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.stop(time.monotonic() + SECONDS_TO_CLOSE)
            status = self._process.returncode
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise WorkerDied(f"its worker process {cause}") from None

    def stop(self, deadline: float | None = None) -> None:
        if deadline is not None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._requests.close()
                self._process.wait(max(0.0, deadline - time.monotonic()))
        self._process.kill()
        self._process.wait()
        for pipe in (self._replies, self._requests):
            with contextlib.suppress(OSError):
                pipe.close()


def serve(parent: int) -> None:
    """Answer requests until the parent process closes the pipe, or dies."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a simulator prints must not mix with the replies, or with the parent's results
    sys.stdout = sys.stderr
    if sys.platform != "win32":
        # If a simulator's own child kept the pipe open, the parent would not notice this process dying.
        os.register_at_fork(after_in_child=replies.close)
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    host = Host()
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(host.answer(pickle.load(requests)), replies)
            replies.flush()
    os._exit(0)  # tearing the interpreter down would only keep the parent waiting


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
