"""Many independent seeds from a run's one."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """An unrelated seed for each purpose, small enough to add an env's index to within 31 bits."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4]) >> 2
