"""The process that does a pool's jobs, one after another."""

import gc
import io
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from corral.control.config.base import ControlConfig
from corral.core.errors import Interrupted
from corral.core.log import log
from corral.core.protocols import Metrics
from corral.parallel.jobs import Failure, Job, Result, perform
from corral.parallel.messages import Evaluated, Started
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.run import Run
from corral.runtime.workers.channel import Channel


class _LabelledLines(io.TextIOWrapper):
    """Stands in for stderr, which several runs share: whole lines only, and so no progress bar."""

    def __init__(self) -> None:
        super().__init__(io.FileIO(2, "w", closefd=False), errors="backslashreplace", write_through=True)
        self.label = ""
        self._pending = ""

    def isatty(self) -> bool:
        return False

    def write(self, text: str) -> int:
        *lines, self._pending = (self._pending + text).split("\n")
        with suppress(OSError):  # The terminal may have closed.
            super().write("".join(f"{self.label}: {line}\n" for line in lines))
        return len(text)


class _Reporter(Callback):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def on_start(self, run: Run, algorithm: Any) -> None:
        self._config = algorithm.config
        threads = self._ask(Started(_cores_used(algorithm)))
        # Only the kernels give way. Fewer threads for torch would round differently from a run on its own.
        if (kernel := _compiled_kernel(algorithm)) and not self._config.threads:
            kernel.threads.count = min(kernel.threads.count, threads)

    def on_evaluation(self, row: Metrics) -> bool:
        score = row[f"eval_{self._config.eval.metric}"]
        is_last = self._config.stop.reached(row["steps"], row["seconds"], score) is not None
        return self._ask(Evaluated(int(row["steps"]), score, is_last))

    def _ask(self, message: Started | Evaluated) -> Any:
        self._channel.send(message)
        return self._channel.receive()


def _compiled_kernel(algorithm: Any) -> Any:
    compiled = getattr(getattr(algorithm, "learner", None), "compiled", None)
    return getattr(compiled, "kernel", None)


def _cores_used(algorithm: Any) -> int | None:
    import torch

    from corral.control.networks.base import thread_count

    config, network = algorithm.config, getattr(algorithm.policy, "network", None)
    if not isinstance(config, ControlConfig) or not isinstance(network, torch.nn.Module):
        return None if torch.cuda.is_initialized() else config.threads
    if not all(parameter.is_cpu for parameter in network.parameters()):
        return None
    if _compiled_kernel(algorithm):
        threads: int | None = config.threads or 1
    else:
        batch_size = getattr(config, "minibatch_size", config.env.num_envs)
        threads = thread_count(config, network, batch_size)
    return threads and threads * max(config.workers.count, 1)


def _perform(job: Job, channel: Channel) -> Result:
    log.setLevel(logging.WARNING if job.is_quiet else logging.INFO)
    try:
        return perform(job, [_Reporter(channel)])
    except Interrupted as interrupt:
        return Result(job, Failure(f"Signal {interrupt.signal_number} stopped it."))


def serve(socket: int, file: int) -> None:
    channel = Channel(Connection(socket), file)
    os.set_inheritable(socket, False)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = lines = _LabelledLines()
    # Threads that spin while they wait would take the cores of the other runs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    gc.disable()
    import_module("corral.runtime.algorithm")  # It imports torch, which a spare process does as it waits.
    gc.freeze()
    gc.enable()
    with suppress(EOFError, ConnectionError):
        while True:
            # A run records the command that started it, which is the pool's.
            job, working_folder, sys.path[:], sys.argv[:] = channel.receive()
            os.chdir(working_folder)  # The last job's env may have left it.
            lines.label = job.label
            channel.send(_perform(job, channel))
            gc.collect()  # An algorithm and its parts refer to each other, and may hold a large buffer.


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
