"""Making sure that no process outlives the run, even after `kill -9`."""

import subprocess
from collections.abc import Iterable

OWN_GROUP = 0


def guard(pids: Iterable[int]) -> subprocess.Popen[bytes]:
    """A shell that leads a new process group, and kills `pids` when its input closes, as it does if we die.

    A thread in a worker could not do that while an env holds the interpreter's lock.
    """
    script = "trap '' HUP INT TERM; read _; kill -KILL \"$@\" 2>/dev/null"
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "guard", *map(str, pids)], stdin=subprocess.PIPE, process_group=0
    )
