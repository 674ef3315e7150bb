"""Which device does the maths, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

import psutil
import torch
from threadpoolctl import ThreadpoolController

from corral.core.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    counts = {"cpu": lambda: 1, "cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    count = counts[device.type]()
    if (device.index or 0) >= count:
        raise InputError(f"device is {name}, but torch finds {count} such devices here. Use device=auto.")
    return device


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Set torch's and BLAS's thread counts, and restore them afterwards. None changes nothing."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with _thread_pools().limit(limits=count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def set_threads(count: int) -> None:
    """Set torch's and BLAS's thread counts for good. Only for processes that Corral started."""
    torch.set_num_threads(count)
    _thread_pools().limit(limits=count, user_api="blas")


def free_memory() -> int:
    """In bytes. A container may allow less than the machine has."""
    free = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdecimal() else free


@cache
def _thread_pools() -> ThreadpoolController:
    import_module("scipy.linalg")  # The controller sees only what is loaded, and kernels use SciPy's BLAS.
    return ThreadpoolController()
