"""Making sure that no process outlives the run, even after `kill -9`."""

import os
import subprocess
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

OWN_GROUP = 0

_closed_in_forks: WeakSet[Any] = WeakSet()


def keep_from_forks(end: Any) -> None:
    """Close our end of a pipe in each forked child. A child that held it open would hide our death."""
    _closed_in_forks.add(end)


os.register_at_fork(after_in_child=lambda: [end.close() for end in list(_closed_in_forks)])


def guard(pids: Iterable[int]) -> subprocess.Popen[bytes]:
    """A shell that leads a new process group, and kills `pids` when its input closes, as it does if we die.

    A thread in a worker could not do that while an env holds the interpreter's lock.
    """
    script = "trap '' HUP INT TERM; read _; kill -KILL \"$@\" 2>/dev/null"
    command = ["/bin/sh", "-c", script, "guard", *map(str, pids)]
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
    keep_from_forks(shell.stdin)
    return shell
