"""The user's Python files, which travel to workers whose machine does not have them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, Self

from corral.core import references
from corral.core.errors import is_library_file


@dataclass(frozen=True)
class Sources:
    files: dict[Path, bytes]
    search_path: list[Path]
    working_folder: Path

    @classmethod
    def gather(cls, settings: Iterable[Any]) -> Self:
        """Each module imported so far from the working folder, or from beside a file that a setting names."""
        named = [file for value in settings if isinstance(value, str) and (file := references.file_of(value))]
        folders = {Path.cwd(), *(file.parent for file in named)}
        loaded = (vars(m).get("__file__") for m in list(sys.modules.values()) if isinstance(m, ModuleType))
        own = (Path(file) for file in loaded if isinstance(file, str) and not is_library_file(Path(file)))
        wanted = {file.resolve() for file in own if file.suffix == ".py" and file.is_file()}
        files = {file: file.read_bytes() for file in wanted if not folders.isdisjoint(file.parents)}
        search_path = [Path(folder).resolve() for folder in sys.path if not is_library_file(Path(folder))]
        return cls(files, search_path, Path.cwd())

    @contextmanager
    def installed(self) -> Iterator[Callable[[Any], Any]]:
        """Make the files importable. Gives the function that points a `file.py:name` at its copy.

        Where they are already in place they are used there, so that data files beside them are found.
        """
        if self.working_folder.is_dir():
            os.chdir(self.working_folder)
        if all(file.is_file() and file.read_bytes() == text for file, text in self.files.items()):
            sys.path += map(str, self.search_path)
            yield lambda value: value
            return
        with TemporaryDirectory(prefix="corral-sources-") as root:
            for file, text in self.files.items():
                (copy := Path(root, *file.parts[1:])).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
            sys.path[:0] = [f"{root}{folder}" for folder in self.search_path]
            sys.path += map(str, self.search_path)
            yield (
                lambda value: root + value if isinstance(value, str) and references.file_of(value) else value
            )
