"""The decorators that compile a function with Numba, and keep its machine code on disk."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

from corral.core.log import log

Function = TypeVar("Function", bound=Callable[..., Any])

IS_COMPILING = not numba.config.DISABLE_JIT
"""NUMBA_DISABLE_JIT=1 runs kernels as Python, for a debugger."""

# Enough freedom to vectorise. Full fast-math would also assume that no value is NaN, and hide divergence.
_FAST_MATH = {"arcp", "contract", "nsz", "reassoc"}
_OPTIONS = {"fastmath": _FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """For Python to call. It is compiled on first use, and cached."""
    return cached(function, digest_of(function))


def subkernel(function: Function, **options: Any) -> Function:
    """For compiled code to call, and cached as part of its caller. It cannot allocate.

    That spares it the counting of references, and compiles in a fraction of the time.
    """
    return numba.njit(**{**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True, **options})(function)


def cached(function: Function, digest: str, **options: Any) -> Function:
    """Code that was cached under another `digest` is never used."""
    if not IS_COMPILING:
        return function
    function.__qualname__ += f"_{digest}"
    compiled = numba.njit(**{**_OPTIONS, "nogil": True, **options})(function)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles for itself.
        compiled.enable_caching()
    _notice.kernels.add(compiled)
    return compiled


def digest_of(function: Callable[..., Any]) -> str:
    """Of the function's own file, of this package, and of the fields of the named tuples that it takes.

    Numba would not notice an edit to a callee in another file, or to those fields. So compiled code calls by
    name only what is in its own file or in this package, and reaches anything else as a `Task`.
    """
    fields = repr([getattr(kind, "_fields", None) for kind in function.__annotations__.values()])
    return _digest(Path(inspect.getfile(function)), fields)


@cache
def _digest(own_file: Path, fields: str) -> str:
    files = [own_file, *sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(fields.encode() + b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the wait. Numba sends this event only when the cache has missed."""

    def __init__(self) -> None:
        self.kernels: set[Any] = set()
        self.shown = False

    def on_start(self, compilation: Any) -> None:
        if not self.shown and compilation.data["dispatcher"] in self.kernels:
            self.shown = True
            log.info("Compiling. This happens once for new code; later runs load it from the cache.")

    def on_end(self, compilation: Any) -> None:
        pass


_notice = _CompileNotice()
event.register("numba:compile", _notice)
