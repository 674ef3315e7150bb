"""Which device does the maths, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from corral.core.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    counts = {"cpu": lambda: 1, "cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if (device.index or 0) >= (count := counts[device.type]()):
        raise InputError(f"device is {name}, but torch finds {count} such devices here. Use device=auto.")
    return device


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Set torch's and BLAS's threads, and give the caller its own back afterwards. None changes nothing."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with _thread_pools().limit(limits=count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
