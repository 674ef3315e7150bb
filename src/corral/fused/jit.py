"""The decorator that makes a function a cached kernel."""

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

# Enough freedom to vectorise. Full fast-math would also assume that no value is NaN, and hide divergence.
_FAST_MATH = {"arcp", "contract", "nsz", "reassoc"}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk.

    A kernel calls other kernels by name, from its own file or from this package. Numba would not notice
    an edit to a callee in another file, or to the fields of a named tuple that the kernel takes. So a digest
    of both goes into the name of the cache.
    """
    if numba.config.DISABLE_JIT:  # NUMBA_DISABLE_JIT=1 runs kernels as Python, for a debugger.
        return function
    fields = repr([getattr(kind, "_fields", None) for kind in function.__annotations__.values()])
    function.__qualname__ += f"_{_digest(Path(inspect.getfile(function)), fields)}"
    compiled = numba.njit(fastmath=_FAST_MATH, error_model="numpy", nogil=True)(function)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles for itself.
        compiled.enable_caching()
    _notice.kernels.add(compiled)
    return compiled


@cache
def _digest(own_file: Path, fields: str) -> str:
    files = [own_file, *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(fields.encode() + b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the wait. Numba sends this event only when the cache has missed."""

    def __init__(self) -> None:
        self.kernels: set[Any] = set()
        self.shown = False

    def on_start(self, compilation: Any) -> None:
        if not self.shown and compilation.data["dispatcher"] in self.kernels:
            self.shown = True
            log.info("Compiling the fused engine. This happens once; later runs load it from the cache.")

    def on_end(self, compilation: Any) -> None:
        pass


_notice = _CompileNotice()
event.register("numba:compile", _notice)
