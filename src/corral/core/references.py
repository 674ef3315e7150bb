"""References to code, written `package.module:name` or `file.py:name`."""

import importlib
import importlib.util
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from corral.core.errors import InputError, describe, is_library_file, suggest
from corral.core.log import log

UNIMPORTABLE = "<not importable> "
"""Starts the text that a stored config holds in place of a lambda, a closure or a notebook's function."""

_REFERENCE = re.compile(r"(?P<source>.+\.py|\w+(\.\w+)*):(?P<name>[^\W\d]\w*(\.\w+)*)")
_MAIN_GUARD = re.compile(rb"""^if __name__ *== *["']__main__["']""", re.MULTILINE)


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def is_code(value: Any) -> bool:
    """Whether a config value stands for code: a reference, a callable, or an `UNIMPORTABLE` placeholder."""
    if isinstance(value, str):
        return is_reference(value) or value.startswith(UNIMPORTABLE)
    return callable(value)


def file_of(text: str) -> Path | None:
    """The file in a `file.py:name` reference."""
    match = _REFERENCE.fullmatch(text)
    is_file = match and match["source"].endswith(".py")
    return Path(os.path.expanduser(match["source"])) if match and is_file else None  # noqa: PTH111 (never raises)


def anchor(text: str, folder: Path) -> str:
    """Make a reference's file absolute, so that it means the same from any working directory."""
    file = file_of(text)
    return f"{(folder / file).resolve()}:{text.rpartition(':')[2]}" if file else text


def to_reference(code: Callable[..., Any]) -> str | None:
    """The reference by which another process can import `code`, if there is one."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    name = getattr(code, "__qualname__", "")
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if module is None or found is not code:
        return None
    file = Path(getattr(module, "__file__", None) or "").resolve()
    if module.__name__ == "__main__":
        # Importing a script that has no guard would start its training all over again.
        return f"{file}:{name}" if file.is_file() and _MAIN_GUARD.search(file.read_bytes()) else None
    is_loose_file = file.is_file() and not module.__package__ and not is_library_file(file)
    return f"{file if is_loose_file else module.__name__}:{name}"


def to_text(code: str | Callable[..., Any]) -> str:
    if isinstance(code, str):
        return code
    return to_reference(code) or UNIMPORTABLE + getattr(code, "__qualname__", type(code).__name__)


def name_of(code: str | Callable[..., Any]) -> str:
    """The code's name without its file or module, for labels. `identity` tells what it is."""
    text = to_text(code)
    return re.split(r"[:. ]", text)[-1].strip("<>") if is_code(text) else text


def resolve(code: str | Callable[..., Any], key: str) -> Any:
    """Import the function or class that `code` refers to. `key` is its config key, for error messages."""
    found = find(code, key)
    if isinstance(code, str) and not callable(found):
        raise InputError(f"{key}: {code} must be a function or a class, not {type(found).__name__}.")
    return found


def find(code: str | Callable[..., Any], key: str) -> Any:
    """As `resolve`, for an object of any kind."""
    if not isinstance(code, str):
        return code
    if code.startswith(UNIMPORTABLE):
        raise InputError(
            f"{key} was {code.removeprefix(UNIMPORTABLE)}, which cannot be imported. Pass it again: "
            f"{key}=file.py:name on the command line, or the object itself from Python."
        )
    source, _, name = code.rpartition(":")
    found = import_source(source, key)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
            raise InputError(f"{key}: {source} has no '{name}'.{suggest(part, public)}")
        found = getattr(found, part)
    return found


def import_source(source: str, key: str) -> ModuleType:
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}: there is no file {source}. Give {key} the place where it is now.")
    try:
        return _import_file(Path(source).resolve()) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {describe(error)}") from error


def _import_module(name: str) -> ModuleType:
    if name not in sys.modules and name.partition(".")[0] != "corral":
        log.info(f"Importing {name}")
        _add_to_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        loaded = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(loaded, str) and loaded.endswith(file.name) and Path(loaded).resolve() == file:
            return module
    log.info(f"Importing {file}")
    _add_to_path(file.parent)
    name = _module_name(file)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _add_to_path(folder: Path) -> None:
    """Let the user's code import its neighbours, without shadowing installed packages."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _module_name(file: Path) -> str:
    """The file's own name if an import of that finds it, as it must in a process that an env spawns.

    Otherwise a checksum keeps two users' `env.py`, or a `random.py`, from taking each other's place.
    """
    if file.stem.isidentifier() and file.stem not in sys.modules:
        spec = importlib.util.find_spec(file.stem)
        if spec and spec.origin == str(file):
            return file.stem
    return f"{file.stem.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
