"""Finding all that an env's methods use, and copying it into a form that Numba can compile.

The digest is of exactly what is copied. So no edit is missed, whichever file or notebook cell it is in.
"""

import builtins
import ctypes
import dis
import hashlib
import inspect
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numba
import numpy as np
from numba.extending import is_jitted

from corral.control.envs.compiled.env import CompiledEnv
from corral.control.envs.compiled.lowering import AS_IN_PYTHON, as_stored, type_of
from corral.control.envs.compiled.refusals import Refusal
from corral.core.errors import is_library_file
from corral.core.log import warn_once
from corral.fused.native import exported

METHODS = ("start", "advance", "observe", "mask", "info")

_LARGEST_CACHED_ARRAY = 10**6  # In bytes.
_KNOWN_TO_NUMBA = ("builtins", "cmath", "math", "numpy", "operator", "_operator")
_USE_RNG = "Draw from the `rng` argument, which is seeded and saved with the run."
_NOT_ON_SELF = {
    "np_random": f"self.np_random is not available. {_USE_RNG}",
    "state": "self.state is not available. Use the `state` argument.",
}
_REFUSED_INSTRUCTIONS = {
    "STORE_ATTR": "Attributes are read-only after __init__. Keep what changes in `state`.",
    "STORE_GLOBAL": "Globals are read-only. Keep what changes in `state`.",
    "IMPORT_NAME": "Imports must stand at the top of the file.",
}


class NativeFunction:
    """A function of a C library, which an env can call both in Python and compiled."""

    def __init__(self, library: str, name: str, *arguments: Any) -> None:
        self.description = f"{name}{arguments}"
        self.compiled = exported(library, name, None, *arguments)
        self._interpreted = ctypes.CFUNCTYPE(None, *arguments)((name, ctypes.CDLL(library)))

    def __call__(self, *arguments: Any) -> None:
        self._interpreted(*arguments)


class Translation:
    def __init__(self, env: CompiledEnv, obey_mask: bool) -> None:
        self.attributes: dict[str, Any] = {}
        """The type of each value that the code reads from `self`. The values are not part of the code."""
        self.functions: dict[str, Any] = {}
        """Attributes that are functions, and take no `self`."""
        self.methods: dict[str, FunctionType] = {}
        self.properties: dict[str, FunctionType] = {}
        self.refusals: dict[str, str] = {}
        """Why a name cannot be read from `self`. It may be that the code reads it from something else."""
        self.copies: dict[FunctionType, FunctionType] = {}
        """Of every function that the env calls, by its original."""
        self._env = env
        self._helpers: dict[FunctionType, Any] = {}
        self._facts: list[Any] = []
        self._seen = set() if obey_mask else {"mask"}
        if not obey_mask:
            self.methods["mask"] = self._copy(CompiledEnv.mask)
        for name in METHODS:
            self._add_member(name)
        self.digest = hashlib.sha256(ascii(self._facts).encode()).hexdigest()[:16]
        for copy in self.copies.values():  # Cached code of two envs must never share the name of a symbol.
            copy.__qualname__ += f"_{self.digest}"

    def _add_member(self, name: str) -> None:
        """Take in what `self.NAME` would be."""
        if name in self._seen:
            return
        self._seen.add(name)
        env = self._env
        if name in _NOT_ON_SELF or (hasattr(gymnasium.Env, name) and name != "render_mode"):
            self.refusals[name] = _NOT_ON_SELF.get(name, f"self.{name} is not available.")
            return
        declared = inspect.getattr_static(env, name, self)
        if declared is self:
            return
        self._facts.append(("self", name, isinstance(declared, property)))
        if isinstance(declared, property):
            self.properties[name] = self._copy(declared.fget)
            return
        value = as_stored(getattr(env, name))
        if isinstance(value, MethodType) and value.__self__ is env:
            self.methods[name] = self._copy(value.__func__)
        elif isinstance(value, FunctionType) or is_jitted(value):
            self._facts.append("function")
            self.functions[name] = self._convert(value, ())
        elif (kind := type_of(value)) is not None:
            self._facts.append(_describe_type(kind))
            self.attributes[name] = kind
        else:
            self.refusals[name] = (
                f"self.{name} is a {type(value).__name__}. Only numbers, text, and tuples, lists and arrays "
                "of numbers can be read from self, so copy what is needed into those in __init__."
            )

    def _copy(self, function: Any) -> FunctionType:
        """The function, with globals and a closure that hold only what Numba can take."""
        function = function.py_func if is_jitted(function) else function
        if not isinstance(function, FunctionType):
            raise Refusal(f"{function!r} is not a plain Python function.")
        if function in self.copies:
            self._facts.append(("again", list(self.copies).index(function)))
            return self.copies[function]
        code = function.__code__
        cells = {name: CellType() for name in code.co_freevars}
        # Numba imports the module of cached code, and the same env may come from a file of another name.
        namespace = {"__name__": __name__, "__builtins__": vars(builtins)}
        copy = self.copies[function] = FunctionType(code, namespace, closure=tuple(cells.values()))
        self._facts.append(_describe_code(code))
        if function.__kwdefaults__:
            reason = "A keyword-only argument cannot have a default. Remove the * before it."
            raise Refusal(reason, code.co_filename, code.co_firstlineno)
        enclosed = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        line = code.co_firstlineno
        try:
            copy.__defaults__ = (
                tuple(self._convert(value, ()) for value in function.__defaults__ or ()) or None
            )
            for (is_global, name), (line, paths) in _uses(code).items():  # noqa: B007 (an error names the line)
                if name in ("super", "__class__"):
                    raise Refusal("super() is not available. Write Base.method(self, ...) instead.")
                self._facts.append(name)
                if is_global and name in function.__globals__:
                    namespace[name] = self._convert(function.__globals__[name], paths, name)
                elif not is_global and name in cells:
                    cells[name].cell_contents = self._convert(enclosed[name].cell_contents, paths, name)
                elif is_global and not hasattr(builtins, name):
                    raise Refusal(f"{name} is not defined.")
        except Refusal as error:
            if error.file and not is_library_file(Path(error.file)):
                raise
            reason = f"{name} is a library's function. {error.reason}" if error.file else error.reason
            raise Refusal(reason, code.co_filename, line) from None
        for instruction in _instructions(code):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._add_member(instruction.argval)
            elif refused := _REFUSED_INSTRUCTIONS.get(instruction.opname):
                raise Refusal(refused, code.co_filename, _line_of(instruction, code))
        return copy

    def _convert(self, value: Any, paths: tuple[tuple[str, ...], ...], name: str = "A default") -> Any:
        """A global as compiled code has it. `paths` are the chains of attributes that are read from it."""
        value = as_stored(value)
        home = value.__name__ if isinstance(value, ModuleType) else _home_of(value)
        if (
            home == "random"
            or f"{home}.".startswith("numpy.random.")
            or (home == "numpy" and any(path[:1] == ("random",) for path in paths))
        ):
            raise Refusal(f"{name} would draw random numbers that no seed controls. {_USE_RNG}")
        if (constant := _describe_constant(value)) is not None:
            self._facts.append(constant)
            if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_CACHED_ARRAY:
                warn_once(f"{name} is too large to cache, so each start compiles the env. Put it on self.")
                return value.copy()  # Numba would keep only its address.
            return value
        if isinstance(value, NativeFunction):
            self._facts.append(value.description)
            return value.compiled
        if home.partition(".")[0] in _KNOWN_TO_NUMBA and (callable(value) or isinstance(value, ModuleType)):
            self._facts.append(
                (home, getattr(value, "__name__", None), re.sub(r"0x\w+", "", repr(type(value))))
            )
            return value
        if isinstance(value, FunctionType) or is_jitted(value):
            copy = self._copy(value)
            if copy not in self._helpers:
                options = {**AS_IN_PYTHON, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
                self._helpers[copy] = numba.njit(**options)(copy)
            return self._helpers[copy]
        if paths and all(paths) and not isinstance(value, dict | list | set):
            return self._namespace(value, paths, name)
        raise Refusal(
            f"{name} is a {type(value).__name__}. Only functions, numbers, text, and tuples, lists and "
            "arrays of numbers can come from outside a method."
        )

    def _namespace(self, owner: Any, paths: tuple[tuple[str, ...], ...], name: str) -> ModuleType:
        """Stands for a module, a class or an object of settings."""
        namespace = ModuleType(name)
        for key in dict.fromkeys(path[0] for path in paths):
            if not hasattr(owner, key):
                raise Refusal(f"{name} has no attribute '{key}'.")
            self._facts.append(key)
            rests = tuple(path[1:] for path in paths if path[0] == key)
            setattr(namespace, key, self._convert(getattr(owner, key), rests, f"{name}.{key}"))
        return namespace


def _home_of(value: Any) -> str:
    """The module that a function or a class is from."""
    if isinstance(value, np.ufunc):
        return "numpy" if getattr(np, value.__name__, None) is value else ""
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):  # A bound method, as random.random is.
        return home if "random" in (home := type(owner).__module__) else ""
    return str(getattr(value, "__module__", None) or "")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions and comprehensions too."""
    yield from (own for own in dis.get_instructions(code) if own.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _line_of(instruction: dis.Instruction, code: CodeType) -> int:
    return (instruction.positions and instruction.positions.lineno) or code.co_firstlineno


def _uses(code: CodeType) -> dict[tuple[bool, str], tuple[int, tuple[tuple[str, ...], ...]]]:
    """For each global or enclosed name: the line of its first use, and the attributes that each use reads."""
    uses: dict[tuple[bool, str], tuple[int, tuple[tuple[str, ...], ...]]] = {}
    instructions = list(_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
            continue
        end = index + 1
        while instructions[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        key = instruction.opname == "LOAD_GLOBAL", instruction.argval
        line, paths = uses.get(key, (_line_of(instruction, code), ()))
        uses[key] = line, (*paths, tuple(own.argval for own in instructions[index + 1 : end]))
    return uses


def _describe_code(code: CodeType) -> Any:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_describe_code(constant))
        elif isinstance(constant, frozenset):  # Its order differs between processes.
            constants.append(sorted(map(ascii, constant)))
        else:
            constants.append(constant)
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    return code.co_code, constants, code.co_names, code.co_freevars, code.co_exceptiontable, arguments


def _describe_type(kind: Any) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        return getattr(kind, "fields", None), [_describe_type(part) for part in kind]
    return str(kind)


def _describe_constant(value: Any) -> Any:
    """None unless Numba can freeze the value into the code."""
    match value:
        case Enum():
            return _describe_constant(type(value)), value.name
        case None | int() | float() | complex() | str() | bytes() | np.generic() | np.dtype() | slice():
            return repr(value)
        case np.ndarray() if not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case tuple():
            parts = [_describe_constant(item) for item in value]
            return None if None in parts else (getattr(value, "_fields", None), parts)
        case type() if issubclass(value, Enum):
            return issubclass(value, int), [(key, repr(own.value)) for key, own in value.__members__.items()]
        case type() if issubclass(value, tuple) and hasattr(value, "_fields"):
            return value._fields, repr(getattr(value, "_field_defaults", None))
        case type() if issubclass(value, Exception):
            return value.__name__
    return None
