"""Deriving independent seeds from a run's seed."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """An unrelated seed for each purpose. It has 30 bits, so that with an env's index added it fits in 31."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4]) >> 2
