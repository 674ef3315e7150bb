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
    """The descriptor of an anonymous file, which the system frees even if its processes are killed."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("corral")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """Messages are copied into shared memory and out again. The socket carries only their offsets."""

    def __init__(self, connection: Connection, file: int) -> None:
        self.connection = connection
        keep_from_forks(connection)
        self._file = file
        self._memory = memoryview(b"")

    def send(self, message: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        pickled = memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append))
        parts = [pickled, *(array.raw() for array in arrays)]
        offsets = list(accumulate(map(len, parts), initial=0))
        memory = self._reserve(offsets[-1])
        for part, (start, stop) in zip(parts, pairwise(offsets), strict=True):
            memory[start:stop] = part
        self.connection.send_bytes(pickle.dumps(offsets))

    def receive(self) -> Any:
        offsets = pickle.loads(self.connection.recv_bytes())
        memory = self._reserve(offsets[-1])
        pickled, *arrays = (bytearray(memory[start:stop]) for start, stop in pairwise(offsets))
        return pickle.loads(pickled, buffers=arrays)

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._file)
            self._memory = memoryview(b"")

    def _reserve(self, size: int) -> memoryview:
        if size > len(self._memory):
            if size > os.fstat(self._file).st_size:
                os.ftruncate(self._file, 2 * size)  # Pages that are never touched cost nothing.
            self._memory = memoryview(mmap.mmap(self._file, 0))
        return self._memory
