"""Workers as Ray actors."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import RayError

from corral.core.errors import InputError, describe
from corral.core.log import log
from corral.runtime.workers.guard import OWN_GROUP, guard
from corral.runtime.workers.host import Host
from corral.runtime.workers.links import WORKER_ENVIRONMENT, Lost

_SECONDS_TO_CONNECT = 5
_OBJECT_STORE_BYTES = 2**30  # Ray's own default is a third of the machine's memory.


class _Actor(Host):
    def __init__(self) -> None:
        super().__init__()
        # An env's processes then end with the actor, as they do with a local worker.
        self._guard = guard([OWN_GROUP])
        os.setpgid(0, self._guard.pid)


class RayLink:
    def __init__(self, cpus: int) -> None:
        self.actor: Any = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_Actor).remote()
        self.answer: Any = None

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        self.answer = self.actor.call.remote(method, arguments)

    def receive(self) -> Any:
        try:
            return ray.get(self.answer)
        except RayError as error:
            if isinstance(error, ray.exceptions.ActorDiedError) and "ModuleNotFoundError" in str(error):
                raise InputError(
                    f"Install the run's packages on every node of the cluster. {error}"
                ) from error
            raise Lost(f"was lost with its process or its node ({type(error).__name__})") from error

    def kill(self) -> None:
        ray.kill(self.actor)


class RayBackend:
    """Uses the connection of a user who has called `ray.init`. Otherwise all open pools share a new one."""

    _open_backends: ClassVar[set["RayBackend"]] = set()
    _connection: ClassVar[ExitStack] = ExitStack()
    _address: ClassVar[str | None] = None

    def __init__(self, address: str | None, count: int) -> None:
        if self._open_backends and address != RayBackend._address:
            raise InputError("Another run in this process uses a different workers.address. Close it first.")
        user_connected = ray.is_initialized() and not self._open_backends
        if user_connected and address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise InputError(
                "This program has already called ray.init. Set workers.address=null to use that."
            )
        if not ray.is_initialized():
            with _keep_sigterm_handler():
                self._connection.enter_context(_remote_cluster(address) if address else _local_cluster())
        if not user_connected:
            self._open_backends.add(self)
            RayBackend._address = address
        self._is_shared = user_connected or address is not None
        if self._is_shared and count > (free := ray.available_resources().get("CPU", 0)):
            log.warning(f"The cluster has {free:g} free CPUs for {count} workers. Waiting for it to grow.")

    def launch(self, is_replacement: bool) -> RayLink:
        # A replacement reserves no CPU, so that it can start on what is left of a full cluster.
        return RayLink(cpus=int(self._is_shared and not is_replacement))

    def wait(self, links: Sequence[RayLink], seconds: float) -> list[RayLink]:
        # Ray names the first ready answer in the order given, which is oldest first.
        ready, _ = ray.wait([link.answer for link in links], timeout=seconds)
        return [link for link in links if link.answer in ready]

    def close(self, links: Sequence[RayLink], seconds: float) -> None:
        with suppress(RayError):
            if links:
                closing = [link.actor.close.remote() for link in links]
                ray.wait(closing, num_returns=len(links), timeout=seconds)
            for link in links:
                link.kill()
        if self._open_backends == {self}:
            self._connection.close()
        self._open_backends.discard(self)


@contextmanager
def on_loopback_only() -> Iterator[None]:
    """Ray nodes that start in here listen on loopback, and contact nothing else.

    No setting stops a head's API server from probing cloud metadata addresses, so it is not started.
    """
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        yield


@contextmanager
def _local_cluster() -> Iterator[None]:
    ours = set(psutil.Process().children(recursive=True))
    # By default Ray's workers yield to every other program on the machine.
    defaults = {**WORKER_ENVIRONMENT, "RAY_worker_niceness": "0"}
    # Under `uv run`, Ray would upload the working directory and start its workers in another environment.
    without_uv = patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    with on_loopback_only(), without_uv, patch.dict(os.environ, {**defaults, **os.environ}):
        ray.init(
            "local",
            num_cpus=0,
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    # When a driver is killed, Ray's agents linger for a minute.
    started = set(psutil.Process().children(recursive=True)) - ours
    with guard(process.pid for process in started) as watch:
        try:
            yield
        finally:
            watch.kill()
            ray.shutdown()


@contextmanager
def _remote_cluster(address: str) -> Iterator[None]:
    try:
        if address != "auto":  # Ray would go on trying for minutes.
            place = urlsplit(f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("it must be host:port or auto")
            socket.create_connection((place.hostname, place.port), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        start = "Start one with `ray start --head`, or set" if isinstance(error, OSError) else "Or set"
        raise InputError(
            f"Cannot join a Ray cluster at workers.address={address} ({describe(error)}). "
            f"{start} workers.address=null to run Ray on this machine."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Ray's handler for SIGTERM would end the run without saving it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
