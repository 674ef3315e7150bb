"""From envs to the compiled function that steps them, or to a message that says why Numba refused."""

import hashlib
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numba import typeof
from numba.core.errors import NumbaWarning

from corral.control.envs.compiled import stepping
from corral.control.envs.compiled.env import CompiledEnv, Unsuitable
from corral.control.envs.compiled.lowering import as_stored, env_maker, type_of, words_of
from corral.control.envs.compiled.refusals import Refusal, explained
from corral.control.envs.compiled.translation import Translation
from corral.fused.jit import IS_COMPILING, digest_of
from corral.fused.tasks import Task, TaskFunction

_functions: dict[str, TaskFunction] = {}
_serial_numbers = count()


class _Words(np.ndarray):
    """The attributes of each env, as compiled code reads them."""

    owners: Any
    """The arrays and envs that the words point into. They must live for as long as any task does."""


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
        except Refusal as refusal:
            raise refusal.for_env(self._name) from None
        self.digest = hashlib.sha256((self._translation.digest + _own_digest()).encode()).hexdigest()[:16]
        self._words: _Words | None = None
        self.read_attributes()

    def read_attributes(self) -> None:
        """Show compiled code the envs' attributes as they are now. Their types cannot change."""
        kinds = self._translation.attributes
        values = [tuple(as_stored(getattr(env, name, self)) for name in kinds) for env in self._envs]
        for own in values:
            for (name, kind), value in zip(kinds.items(), own, strict=True):
                if type_of(value) != kind:
                    fault = "its copies differ in" if self._words is None else "nothing may change"
                    raise Unsuitable(f"{fault} the type or text of self.{name}")
        words = np.array([[*words_of(own), 0] for own in values], np.int64)
        if self._words is None:
            self._words = _Words(words.shape, words.dtype)
        self._words[...], self._words.owners = words, (values, self._envs)

    def bind(self, mode: int, rows: np.ndarray, *arguments: Any) -> Task:
        """`stepping.step_env` for these envs. The first call compiles it, or finds it in the cache."""
        attributes = np.asarray(self._words) if IS_COMPILING else self._envs
        digest = hashlib.sha256(f"{self.digest}{rows.dtype}".encode()).hexdigest()[:16]
        if digest not in _functions:
            _functions[digest] = self._function(digest)
        quietly = warnings.catch_warnings(action="ignore", category=NumbaWarning)  # They name our lines.
        try:
            with quietly, explained(self._translation.copies.values()):
                return _functions[digest].bind(mode, attributes, rows, *arguments)
        except Refusal as refusal:
            del _functions[digest]  # The same code may come again, from other lines.
            raise refusal.for_env(self._name) from None

    def _function(self, digest: str) -> TaskFunction:
        namespace, own = vars(stepping).copy(), self._translation
        if IS_COMPILING:
            attributes = own.attributes | {name: typeof(function) for name, function in own.functions.items()}
            name = f"self_{digest}_{next(_serial_numbers)}"
            namespace["env_at"] = env_maker(name, attributes, own.methods, own.properties, own.refusals)
        function = FunctionType(stepping.step_env.__code__, namespace)
        function.__qualname__ += f"_{digest}"
        return TaskFunction(function, digest, fastmath=False)


@cache
def _own_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() + digest_of(stepping.step_env)
