"""From envs to the compiled function that steps them, or to a message that says why Numba refused."""

import hashlib
import linecache
import re
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numba import typeof
from numba.core.errors import NumbaTypeSafetyWarning

from corral.control.envs.compiled import stepping
from corral.control.envs.compiled.env import CompiledEnv, Unsuitable
from corral.control.envs.compiled.lowering import as_stored, env_maker, type_of, words_of
from corral.control.envs.compiled.translation import Translation, Untranslatable
from corral.core.errors import InputError
from corral.fused.jit import IS_COMPILING, digest_of
from corral.fused.tasks import Task, TaskFunction

_functions: dict[str, TaskFunction] = {}


class Program:
    """The code that some envs share, and the attributes of each."""

    def __init__(self, envs: Sequence[CompiledEnv], obey_mask: bool) -> None:
        self._envs, self._name = envs, type(envs[0]).__name__
        try:
            self._translation = Translation(envs[0], obey_mask)
            for env in envs[1:]:
                is_plain_copy = type(env) is type(envs[0]) and not any(map(callable, vars(env).values()))
                if not is_plain_copy and Translation(env, obey_mask).digest != self._translation.digest:
                    raise Unsuitable("its copies do not all run the same code")
        except Untranslatable as error:
            raise self._refusal(error.reason, error.file, error.line) from None
        self.digest = hashlib.sha256((self._translation.digest + _own_digest()).encode()).hexdigest()[:16]
        self._words: Any = None
        self.read_attributes()

    def read_attributes(self) -> None:
        """Show compiled code the envs' attributes as they are now. Their types cannot change."""
        kinds = self._translation.attributes
        values = [tuple(as_stored(getattr(env, name, self)) for name in kinds) for env in self._envs]
        for own in values:
            for (name, kind), value in zip(kinds.items(), own, strict=True):
                if type_of(value) != kind:
                    raise Unsuitable(f"its copies differ in the type or text of self.{name}")
        words = np.array([[*words_of(own), 0] for own in values], np.int64)
        if self._words is None:
            self._words = words
        self._words[...], self._values = words, values  # The words point into the arrays among the values.

    def bind(self, mode: int, rows: np.ndarray, *arguments: Any) -> Task:
        """`stepping.step_env` for these envs. The first call compiles it, or finds it in the cache."""
        attributes = self._words if IS_COMPILING else self._envs
        digest = hashlib.sha256(f"{self.digest}{rows.dtype}".encode()).hexdigest()[:16]
        if digest not in _functions:
            _functions[digest] = self._function(digest)
        try:
            with warnings.catch_warnings(action="ignore", category=NumbaTypeSafetyWarning):
                return _functions[digest].bind(mode, attributes, rows, *arguments)
        except OSError:
            raise
        except Exception as error:  # Numba raises many kinds besides its own.
            del _functions[digest]
            raise self._refusal(*_explain(error, self._name)) from None

    def _function(self, digest: str) -> TaskFunction:
        namespace, own = vars(stepping).copy(), self._translation
        if IS_COMPILING:
            attributes = own.attributes | {name: typeof(function) for name, function in own.functions.items()}
            name = f"self_{digest}_{len(_functions)}_{id(own)}"
            namespace["env_at"] = env_maker(name, attributes, own.methods, own.properties, own.refusals)
        function = FunctionType(stepping.step_env.__code__, namespace)
        function.__qualname__ += f"_{digest}"
        return TaskFunction(function, digest, fastmath=False)

    def _refusal(self, reason: str, file: str, line: int) -> InputError:
        source = linecache.getline(file, line).strip()
        place = f" at {file}, line {line}:" if file else "."
        lines = [f"Cannot compile {self._name}{place}", *([f"    {source}"] if source else []), reason]
        return InputError("\n".join([*lines, "Change that, or set env.compiled=false to run it as Python."]))


@cache
def _own_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() + digest_of(stepping.step_env)


def _explain(error: Exception, name: str) -> tuple[str, str, int]:
    """The reason, file and line. Numba nests the error of a callee inside that of its caller."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    return text, "", 0
