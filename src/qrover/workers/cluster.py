"""Workers as actors on a Ray cluster that the user has started and named. None is ever started here."""

import contextlib
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from qrover.core.concurrency import environment_variables
from qrover.core.errors import InputError, QroverError, require
from qrover.workers.process import RESOURCE_LIMITS, Host, Worker, WorkerDied

SECONDS_TO_CONNECT = 5
_HINT = "`ray start --head` starts a cluster, and prints its address."


class RayHost(Host):
    """The actor. It looks for modules where the caller does, too."""

    def __init__(self, paths: list[str]) -> None:
        os.environ.update(RESOURCE_LIMITS | dict(os.environ))
        sys.path += [path for path in paths if path not in sys.path]


class RayWorker(Worker):
    def __init__(self, ray: ModuleType, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self._reply: object = None  # Ray's reference to the answer to the last request

    def _write(self, request: bytes) -> None:
        self._reply = self._actor.answer.remote(request)

    def _read(self) -> bytes:
        try:
            return self._ray.get(self._reply)
        except self._ray.exceptions.RayError as error:
            self.stop()  # it may be alive, and only out of reach
            cause = str(error).strip().rpartition("\n")[2][:200]
            raise WorkerDied(f"its Ray actor was lost ({cause})") from error

    def stop(self, deadline: float | None = None) -> None:
        if deadline is not None and self._reply is not None:
            self._ray.wait([self._reply], timeout=max(0.0, deadline - time.monotonic()))
        self._ray.kill(self._actor)


class RayCluster:
    """With `reserve_cores`, Ray gives each worker a core to itself, and makes any others wait."""

    def __init__(self, ray: ModuleType, reserve_cores: bool) -> None:
        self._ray = ray
        self._actor_class = ray.remote(num_cpus=int(reserve_cores), scheduling_strategy="SPREAD")(RayHost)
        self.cores = max(1, int(ray.cluster_resources().get("CPU", 0)))

    def start_worker(self) -> Worker:
        return RayWorker(self._ray, self._actor_class.remote(list(map(str, sys.path))))


@contextlib.contextmanager
def connect(address: str, reserve_cores: bool) -> Iterator[RayCluster]:
    """The cluster at HOST:PORT, or "auto". A connection that the user made is used, and left open."""
    if address != "auto":
        _check_reachable(address)
    ray = _import_ray()
    if ray.is_initialized():
        _check_same_cluster(ray, address)
        yield RayCluster(ray, reserve_cores)
        return
    try:
        # What workers print would be mixed into the results on standard output.
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise QroverError(f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}") from error
    try:
        yield RayCluster(ray, reserve_cores)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray tries a wrong address for minutes, and takes "local" as an order to start a cluster."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f'ray must be a cluster\'s HOST:PORT or "auto", not {address!r}. {_HINT}')
    try:
        socket.create_connection((host, port), SECONDS_TO_CONNECT).close()
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"No Ray cluster answers at {address} ({cause}). {_HINT}") from None


def _import_ray() -> ModuleType:
    """`ray.init` swaps a loopback address for this machine's outward one, which the user did not name.

    None of its arguments prevents that. This variable does, on every system. Ray reads it once, on import.
    """
    switch = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    with environment_variables({switch: os.environ.get(switch, "0")}):
        return require("ray", "ray", "Running on a cluster")


def _check_same_cluster(ray: ModuleType, address: str) -> None:
    if address == "auto" or "://" in address:
        return
    joined = ray.get_runtime_context().gcs_address
    if address.replace("localhost", "127.0.0.1") != joined:
        raise InputError(
            f'This process is connected to Ray at {joined}, not {address}. Give ray="auto" to use that '
            "cluster, or call ray.shutdown() first."
        )
