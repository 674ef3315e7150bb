"""Why an env cannot be compiled, told in a few lines that point at its own code."""

import linecache
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from numba.core import event

from corral.core.errors import InputError

# Numba's wording for the commonest mistakes, and ours.
_REWORDINGS = {
    r"setitem\(readonly": "Arrays on self and global arrays are read-only. Keep what changes in `state`.",
    r"[gs]etitem\(.*array\(\w+, \dd, \w\), float": "An index must be an integer. Write int(...) around it.",
    r">>> clip\((float|int)": "np.clip takes only arrays. For one number, write min(max(x, low), high).",
    r"Unknown attribute '(\w+)' of type self_": r"There is no self.\1. Set it on the class or in __init__.",
    r"^self\.\w+ is .*": r"\g<0>",  # Already ours.
    r">>> (.+)": r"Numba has no version of \1.",
}


class Refusal(Exception):
    def __init__(self, reason: str, file: str = "", line: int = 0) -> None:
        super().__init__(reason)
        self.reason, self.file, self.line = reason, file, line

    def for_env(self, name: str) -> InputError:
        lines = [f"Cannot compile {name}" + (f" at {self.file}, line {self.line}:" if self.file else ".")]
        if source := linecache.getline(self.file, self.line).strip():
            lines.append(f"    {source}")
        lines += [self.reason, "Change that, or set env.compiled=false to run it as Python."]
        return InputError("\n".join(lines))


class _Failures(event.Listener):  # type: ignore[misc]
    """Numba buries a callee's error in the text of its caller's, so this catches each as it is raised."""

    def __init__(self) -> None:
        self.errors: list[tuple[FunctionType, BaseException]] = []
        self._unrelated = sys.exception()

    def on_start(self, compilation: Any) -> None:
        pass

    def on_end(self, compilation: Any) -> None:
        if (error := sys.exception()) and error is not self._unrelated:
            self.errors.append((compilation.data["dispatcher"].py_func, error))


@contextmanager
def explained(own_functions: Collection[FunctionType]) -> Iterator[None]:
    """Turns what Numba raises into a `Refusal`, at the innermost of these functions that failed."""
    failures = _Failures()
    try:
        with event.install_listener("numba:compile", failures):
            yield
    except OSError:
        raise
    except Exception as error:  # Numba raises many kinds besides its own.
        for function, inner in failures.errors:
            if function in own_functions:
                raise Refusal(_reason(inner), function.__code__.co_filename, _line(inner, function)) from None
        raise Refusal(_reason(failures.errors[0][1] if failures.errors else error)) from None


def _text(error: BaseException) -> str:
    return re.sub(r"\x1b\[[\d;]*m|Failed in nopython mode.*", "", str(error)).strip()


def _reason(error: BaseException) -> str:
    text = _text(error)
    for pattern, wording in _REWORDINGS.items():
        if found := re.search(pattern, text):
            return found.expand(wording)
    return "Numba says: " + re.sub(r"(, defined at|\.? Raised from) .*", "", text.partition("\n")[0])


def _line(error: BaseException, function: FunctionType) -> int:
    code = function.__code__
    name = re.escape(code.co_filename.rpartition("/")[2])
    found = re.search(rf'{name}(?:", line | \()(\d+)', _text(error))
    return int(found[1]) if found else code.co_firstlineno
