"""Workers as processes on this machine."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from corral.runtime.workers.channel import Channel, shared_file
from corral.runtime.workers.guard import OWN_GROUP, guard
from corral.runtime.workers.host import Host
from corral.runtime.workers.links import WORKER_ENVIRONMENT, Lost


class ProcessLink:
    """A fresh interpreter, which inherits no threads and does not run the user's script again.

    It has a process group of its own, so Ctrl-C leaves it to finish the step, and its children end with it.
    """

    def __init__(self, module: str = __name__) -> None:
        """`module` is run as a script, and given the two descriptors of its end of the channel."""
        ours, theirs = Pipe()
        file = shared_file()
        self.channel = Channel(ours, file)
        self._guard = guard([OWN_GROUP])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(file)],
                stdin=subprocess.DEVNULL,
                env={**WORKER_ENVIRONMENT, **os.environ},
                pass_fds=(theirs.fileno(), file),
                process_group=self._guard.pid,
            )

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with suppress(ConnectionError):
            self.channel.send((method, arguments))

    def receive(self) -> Any:
        try:
            return self.channel.receive()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            status = self.process.returncode or 0
            if status < 0:
                raise Lost(f"died (signal {-status}: {signal.strsignal(-status)})") from None
            raise Lost(f"died (exit status {status})") from None

    def kill(self) -> None:
        self.channel.close()
        if self._guard.returncode is None:  # Until the guard is reaped, no other group can have its pid.
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self.process.kill()
        self.process.wait()


class ProcessBackend:
    def launch(self, is_replacement: bool) -> ProcessLink:
        return ProcessLink()

    def wait(self, links: Sequence[ProcessLink], seconds: float) -> list[ProcessLink]:
        ready = wait([link.channel.connection for link in links], seconds)
        return [link for link in links if link.channel.connection in ready]

    def close(self, links: Sequence[ProcessLink], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for link in links:
            link.channel.close()
        for link in links:
            with suppress(subprocess.TimeoutExpired):
                link.process.wait(deadline - time.monotonic())
            link.kill()


def serve(socket: int, file: int) -> None:
    channel = Channel(Connection(socket), file)
    os.set_inheritable(socket, False)
    with closing(Host()) as host, suppress(EOFError, ConnectionError):
        while True:
            channel.send(host.call(*channel.receive()))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
