"""What the tests of the pool put in workers. It imports no torch, so that they start quickly."""

import ctypes
import os
import subprocess
from pathlib import Path


class Guest:
    def __init__(self, settings, worker, restarts):
        self.worker, self.restarts = worker, restarts

    def echo(self, value):
        return value

    def identify(self):
        return self.worker, self.restarts, os.getpid()

    def misbehave(self, how, lives):
        """Worker 1 fails in each of its first `lives`."""
        if self.worker == 1 and self.restarts < lives:
            if how == "exit":
                os._exit(3)
            if how == "crash" and os.fork():  # The child lives on, with copies of the worker's descriptors.
                os.kill(os.getpid(), 9)
            ctypes.PyDLL(None).sleep(600)  # Holds the interpreter's lock, as a stuck simulator would.
        return self.worker, self.restarts

    def fail(self):
        raise ZeroDivisionError("the simulator fell over")

    def start_child(self):
        return subprocess.Popen(["sleep", "600"]).pid

    def close(self):
        Path(f"closed-{self.worker}").touch()
