"""Workers as actors on a Ray cluster that the user has started."""

import contextlib
import functools
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from qrover.core.errors import InputError, QroverError, require
from qrover.envs.processes import SHARING, Backend, Host, Worker, WorkerDied, this_machine

SECONDS_TO_CONNECT = 5
_HINT = "`ray start --head` starts a cluster, and prints its address."


@contextlib.contextmanager
def place_for(address: str | None, reserve: bool) -> Iterator[Backend]:
    """This machine or, with an address, that cluster. There each worker may `reserve` a core."""
    if address is None:
        yield this_machine()
        return
    with _connected(address) as ray:
        actors = ray.remote(num_cpus=int(reserve), scheduling_strategy="SPREAD")(RayHost)
        cores = max(1, int(ray.cluster_resources().get("CPU", 0)))
        yield Backend(functools.partial(Actor, ray, actors), cores)


class RayHost(Host):
    def __init__(self, paths: list[str]) -> None:
        os.environ.update(SHARING | dict(os.environ))
        sys.path += [path for path in paths if path not in sys.path]


class Actor(Worker):
    def __init__(self, ray: Any, actors: Any) -> None:
        self._ray, self._actor = ray, actors.remote(list(map(str, sys.path)))
        self._reply: Any = None

    def _write(self, request: bytes) -> None:
        self._reply = self._actor.answer.remote(request)

    def _read(self) -> bytes:
        try:
            return self._ray.get(self._reply)
        except self._ray.exceptions.RayError as error:
            self.stop()  # it may only be out of reach
            cause = str(error).strip().rpartition("\n")[2][:200]
            raise WorkerDied(f"its Ray actor was lost ({cause})") from error

    def stop(self, deadline: float = 0.0) -> None:
        if deadline and self._reply is not None:
            self._ray.wait([self._reply], timeout=max(0.0, deadline - time.monotonic()))
        self._ray.kill(self._actor)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    """A connection that the user made is used, and left open. A cluster is never started."""
    if address != "auto":
        _knock(address)
    ray = _import_ray()
    if ray.is_initialized():
        _check_same_cluster(ray, address)
        yield ray
        return
    try:
        # Workers' prints would be mixed into the results on standard output.
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise QroverError(f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray tries a wrong address for minutes, and takes "local" as an order to start a cluster."""
    try:
        parts = urlsplit(address if "://" in str(address) else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f'ray must be a cluster\'s HOST:PORT or "auto", not {address!r}. {_HINT}')
    try:
        socket.create_connection((host, port), SECONDS_TO_CONNECT).close()
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). {_HINT}"
        ) from None


def _import_ray() -> Any:
    """By default Ray swaps a loopback address for this machine's outward one, which the user did not name."""
    switch = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # read once, on import, on every system
    with contextlib.ExitStack() as stack:
        if switch not in os.environ:
            os.environ[switch] = "0"
            stack.callback(os.environ.pop, switch)
        return require("ray", "ray", "Running on a cluster")


def _check_same_cluster(ray: Any, address: str) -> None:
    if address == "auto" or "://" in address:
        return
    joined = ray.get_runtime_context().gcs_address
    if address.replace("localhost", "127.0.0.1") != joined:
        raise InputError(
            f'This process is connected to Ray at {joined}, not {address}. Give ray="auto" to use that '
            "cluster, or call ray.shutdown() first."
        )
