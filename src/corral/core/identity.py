"""Knowing code and data by what they hold, wherever they lie and whatever they are called.

Source is parsed and never imported. Resuming, `report` and `regress` all compare what this gives.
"""

import ast
import glob
import hashlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from corral.core import references
from corral.core.errors import is_library_file
from corral.core.section import leaves

_SAMPLED_BYTES = 2**25
_DEEPEST_VALUE = 64
_EVERYTHING = "*"

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Identity(NamedTuple):
    name: str
    digest: str | None
    """None where there is nothing to look at: a file that is gone, or the stored mark of a lambda."""

    def matches(self, other: "Identity") -> bool:
        return self.digest == other.digest if self.digest and other.digest else self.name == other.name


def of_code(code: Any) -> Identity:
    """Of a reference, a function or class, or a name such as an env's id."""
    name = references.name_of(code)
    code = code if isinstance(code, str) else references.to_reference(code) or code
    if not isinstance(code, str):
        return Identity(name, digest(code))
    if code.startswith(references.UNIMPORTABLE):
        return Identity(name, None)
    source, _, member = code.rpartition(":")
    file = Path(source) if source.endswith(".py") else _own_module(source, None)
    if file is None:  # An installed package, which an upgrade does not make another one.
        return Identity(name, digest(code))
    try:
        if not references.is_reference(code):  # `module:Name-v0`, which all of the module may shape.
            return Identity(name, digest([member, list(_source(file, _EVERYTHING, set()))]))
        first, _, rest = member.partition(".")
        return Identity(name, digest([rest, list(_source(file, first, set()))]))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return Identity(name, None)


def of_data(source: Any) -> Identity:
    """Of a file, a folder, a pattern, a hub's name, or code that gives rows."""
    if references.is_code(source):
        return of_code(source)
    path = Path(source)
    if not path.is_absolute():  # Configs make the paths of files absolute.
        return Identity(path.name, digest(source))
    pattern = f"{glob.escape(source)}/**" if path.is_dir() else source
    files = [source] if path.is_file() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    samples = [_sample(file) for file in map(Path, files) if file.is_file()]
    return Identity(path.name, digest(samples) if samples else None)


def digests_of_code_in(settings: Any) -> dict[str, str]:
    """By dotted key, for all the code that a config or a recipe names."""
    found = {key: of_code(value).digest for key, value in leaves(settings) if references.is_code(value)}
    return {key: value for key, value in found.items() if value}


def digests_of_files_in(settings: Any) -> dict[str, str]:
    """By dotted key, for the files that any `kwargs` name. The user's code may read them, or write them."""
    texts = {key: value for key, value in leaves(settings) if ".kwargs." in key and isinstance(value, str)}
    files = {key: Path(text) for key, text in texts.items() if os.path.isfile(text)}  # noqa: PTH113 (never raises)
    return {key: digest(_sample(file)) for key, file in files.items() if os.access(file, os.R_OK)}


def digest(value: Any) -> str:
    return _hashed(_described(value, {}, 0))[:12]


def _hashed(plain: Any) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()


def _sample(file: Path) -> str:
    """A digest of a file's size, start and end. A model's weights are too large to read for this."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        content = hashlib.sha256(stream.read(_SAMPLED_BYTES))
        stream.seek(max(size - _SAMPLED_BYTES, _SAMPLED_BYTES))
        content.update(stream.read(_SAMPLED_BYTES))
    return f"{size} {content.hexdigest()}"


class _Statement(NamedTuple):
    node: ast.stmt
    defines: set[str]
    mentions: set[str]


def _source(file: Path, name: str, seen: set[tuple[Path, str]]) -> Iterator[str]:
    """The statements that can shape `name`, from its file and from the user's files that those import."""
    if (file, name) in seen:
        return
    is_root = not seen
    seen.add((file, name))
    if not file.is_file():
        raise FileNotFoundError(file)
    statements = _statements(file.read_bytes())
    # What defines nothing, such as a call of `register`, runs for its effect and so always counts.
    wanted, reached = {name}, list[_Statement]()
    while True:
        found = [own for own in statements if name == _EVERYTHING or not own.defines or own.defines & wanted]
        if len(found) == len(reached):
            break
        reached = found
        wanted = wanted.union(*(own.mentions for own in reached))
    for node, defines, _ in reached:
        text = ast.unparse(node)
        yield re.sub(rf"\b{name}\b", "", text, count=1) if is_root and name in defines else text
        for module, member in _imports(node):
            if imported := _own_module(module, file):
                yield from _source(imported, member, seen)


@lru_cache(maxsize=256)
def _statements(source: bytes) -> list[_Statement]:
    """Without docstrings or the `__main__` block, and with one name an import."""
    with warnings.catch_warnings(action="ignore"):  # The import gives them, with the file's name.
        module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, _Definition | ast.Module) and ast.get_docstring(node) is not None:
            del node.body[0]
    nodes: list[ast.stmt] = []
    for node in module.body:
        if isinstance(node, ast.Import):
            nodes += [ast.Import([alias]) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            nodes += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"):
            nodes.append(node)
    used = _mentioned_in(module)
    # An `import` whose name is never used is there for its effect too.
    return [
        _Statement(
            node,
            _defined_by(node) & used if isinstance(node, ast.Import) else _defined_by(node),
            _mentioned_in(node),
        )
        for node in nodes
    ]


def _defined_by(node: ast.stmt) -> set[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if not node.decorator_list:
            return {node.name}  # A decorator may register it somewhere.
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return {name}
        case ast.Import([alias]) | ast.ImportFrom(names=[alias]) if alias.name != _EVERYTHING:
            return {alias.asname or alias.name.partition(".")[0]}
    return set()


def _mentioned_in(node: ast.AST) -> set[str]:
    """Text counts too, as in `entry_point="envs:Maze"`."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return names | {text.rpartition(":")[2] for text in texts if isinstance(text, str)}


def _imports(node: ast.stmt) -> Iterator[tuple[str, str]]:
    """Each module that a statement may import from, and the name that it takes."""
    for part in ast.walk(node):
        if isinstance(part, ast.Import):
            yield from ((alias.name, _EVERYTHING) for alias in part.names)
        elif isinstance(part, ast.ImportFrom):
            module = "." * part.level + (part.module or "")
            for alias in part.names:
                yield module, alias.name
                yield f"{module}.{alias.name}" if part.module else module + alias.name, _EVERYTHING


def _own_module(name: str, importer: Path | None) -> Path | None:
    """The file of a module that is the user's own, and not a library's. No package is imported on the way."""
    parts = name.lstrip(".").split(".")
    if name.startswith(".") and importer:
        level = len(name) - len(name.lstrip("."))
        places = [folder.joinpath(*parts) for folder in importer.parents[level - 1 : level]]
    elif all(part.isidentifier() for part in parts) and parts[0] not in sys.stdlib_module_names:
        places = [folder.joinpath(*parts) for folder in ([importer.parent] if importer else [])]
        with suppress(ValueError):  # A module without a spec, such as __main__.
            if spec := importlib.util.find_spec(parts[0]):
                tops = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
                places = [Path(top, *parts[1:]) for top in tops] + places
        places.append(Path.cwd().joinpath(*parts))
    else:
        return None
    files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
    file = next(filter(os.path.isfile, files), None)
    return None if file is None or is_library_file(file) else file


def _described(value: Any, seen: dict[int, tuple[int, Any]], depth: int) -> Any:
    """Plain data that is the same for the same value in any process. For code, what it does and holds."""
    describe = partial(_described, seen=seen, depth=depth + 1)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if depth > _DEEPEST_VALUE:
        return type(value).__name__
    if id(value) in seen:
        return "seen", seen[id(value)][0]
    if not isinstance(value, tuple):
        seen[id(value)] = len(seen), value  # Held, so that no other object takes its id.
    if isinstance(value, list | tuple):
        return _hashed([describe(item) for item in value])
    if isinstance(value, set | frozenset):
        return _hashed(sorted(ascii(describe(item)) for item in value))
    if isinstance(value, Mapping):
        return _hashed(sorted(ascii([describe(key), describe(item)]) for key, item in value.items()))
    return describe(_contents(value))


def _contents(value: Any) -> Any:
    if isinstance(value, type | FunctionType) and (reference := references.to_reference(value)):
        return of_code(reference).digest
    match value:
        case FunctionType():
            cells = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # A variable that has no value yet.
                    cells.append(cell.cell_contents)
            names = sorted(_names_in(value.__code__))
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [own for own in (*cells, *used) if isinstance(own, ModuleType) and not _is_library(own)]
            members = [vars(module)[name] for module in modules for name in names if name in vars(module)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, members]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return value.__func__
        case property():
            return value.fget
        case ModuleType():
            return value.__name__ if _is_library(value) else "module"
        case type():
            skipped = ("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__")
            return [value.__bases__, {key: item for key, item in vars(value).items() if key not in skipped}]
    if hasattr(type(value), "tobytes"):  # An array, whose repr leaves entries out.
        return hashlib.sha256(value.tobytes()).hexdigest()
    if hasattr(value, "__dict__") and not _is_library(sys.modules.get(type(value).__module__)):
        return [type(value), vars(value)]
    return [re.sub(r"0x[0-9a-fA-F]+", "", repr(value)), getattr(value, "__wrapped__", None)]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(own) for own in code.co_consts if isinstance(own, CodeType)))


def _is_library(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return is_library_file(Path(file)) if file else getattr(module, "__name__", "") != "__main__"
