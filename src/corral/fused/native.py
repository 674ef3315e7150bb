"""Calling a library's C functions from compiled code, in a way that can be cached."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding
from numba import from_dtype, types

from corral.fused.jit import IS_COMPILING

ADDRESS = ctypes.c_int64
"""Stands for any pointer: `array.ctypes.data`, or an address that a library gave."""


def c_function(name: str, address: int, result: Any, *arguments: Any) -> Callable[..., Any]:
    """The types are those of ctypes, and None for no result.

    Cached code finds the function by `name`, since its address differs in each process.
    """
    if not IS_COMPILING:
        return ctypes.CFUNCTYPE(result, *arguments)(address)
    binding.add_symbol(f"corral_{name}", address)
    kinds = [from_dtype(np.dtype(kind)) if kind else types.void for kind in (result, *arguments)]
    return types.ExternalFunction(f"corral_{name}", kinds[0](*kinds[1:]))


def exported(library: str | None, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of the shared library in that file, or with None, of the C library."""
    address = ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value
    assert address
    return c_function(name, address, result, *arguments)
