"""What compiled code needs of the machine: C functions, addresses, aligned memory and atomic operations."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from corral.fused.jit import IS_COMPILING

ADDRESS = ctypes.c_int64
"""Stands for any pointer: `address_of(array)`, or an address that a library gave."""

_CACHE_LINE = 64
_INTEGER = ir.IntType(64)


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


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> ndarray:
    """On cache lines of its own, so that no vector straddles two, and no other thread's writes evict it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def _address_compiled(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _INTEGER)

    return types.int64(array), generate


def _address_interpreted(array: ndarray) -> int:
    return array.ctypes.data


address_of: Callable[[ndarray], int] = intrinsic(_address_compiled) if IS_COMPILING else _address_interpreted
"""For compiled code."""


def _prefetcher(is_for_writing: bool) -> Callable[[ndarray], None]:
    def prefetch(typing: Any, array: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            own, flag = context.make_array(array)(context, builder, values[0]), ir.IntType(32)
            start = builder.bitcast(own.data, ir.IntType(8).as_pointer())
            kind = ir.FunctionType(ir.VoidType(), [start.type, flag, flag, flag])
            hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            size = builder.mul(own.nitems, own.itemsize)
            with cgutils.for_range_slice(builder, _INTEGER(0), size, _INTEGER(_CACHE_LINE)) as (offset, _):
                builder.call(
                    hint, [builder.gep(start, [offset]), flag(int(is_for_writing)), flag(3), flag(1)]
                )
            return context.get_dummy_value()

        return types.void(array), generate

    return intrinsic(prefetch) if IS_COMPILING else lambda _: None


prefetch, prefetch_to_write = _prefetcher(False), _prefetcher(True)
"""Ask for all of a contiguous array at once. Lines that another core holds come slowly one by one."""


# Each of these takes the address of an int64. A thread that sees the result of one also sees all that was
# written before it.


def _load(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_pointer(builder, values[0]), "acquire", 8, typ=_INTEGER)

    return types.int64(types.int64), generate


def _store(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("xchg", _pointer(builder, values[0]), values[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


def _decrement(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        before = builder.atomic_rmw("sub", _pointer(builder, values[0]), _INTEGER(1), "seq_cst")
        return builder.sub(before, _INTEGER(1))

    return types.int64(types.int64), generate


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _INTEGER.as_pointer())


atomic_load: Callable[[int], int] = intrinsic(_load)
atomic_store: Callable[[int, int], object] = intrinsic(_store)
atomic_decrement: Callable[[int], int] = intrinsic(_decrement)
"""Gives the new value."""
