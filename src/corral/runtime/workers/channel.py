"""Messages between two local processes that take turns."""

import mmap
import os
import pickle
import tempfile
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from typing import Any

from corral.runtime.workers.guard import keep_from_forks


def shared_file() -> int:
    """Memory without a name, which the system frees however its users end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("corral")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """Arrays are copied into shared memory and out again. The socket carries only where they lie."""

    def __init__(self, connection: Connection, file: int) -> None:
        self.connection = connection
        keep_from_forks(connection)
        self._file = file
        self._memory = memoryview(b"")

    def send(self, message: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        skeleton = memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append))
        parts = [skeleton, *(array.raw() for array in arrays)]
        edges = list(accumulate(map(len, parts), initial=0))
        memory = self._at_least(edges[-1])
        for part, (start, stop) in zip(parts, pairwise(edges), strict=True):
            memory[start:stop] = part
        self.connection.send_bytes(pickle.dumps(edges))

    def receive(self) -> Any:
        edges = pickle.loads(self.connection.recv_bytes())
        memory = self._at_least(edges[-1])
        skeleton, *arrays = (bytearray(memory[start:stop]) for start, stop in pairwise(edges))
        return pickle.loads(skeleton, buffers=arrays)

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._file)
            self._memory = memoryview(b"")

    def _at_least(self, size: int) -> memoryview:
        if size > len(self._memory):
            if size > os.fstat(self._file).st_size:
                os.ftruncate(self._file, 2 * size)  # Pages that are never touched cost nothing.
            self._memory = memoryview(mmap.mmap(self._file, 0))
        return self._memory
