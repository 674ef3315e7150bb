"""Objects that live in other processes, here or on a Ray cluster, and are called without waiting."""

from corral.runtime.workers.pool import Workers

__all__ = ["Workers"]
