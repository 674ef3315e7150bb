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

from corral.core.errors import is_library_file


@dataclass(frozen=True)
class Sources:
    files: dict[Path, bytes]
    search_path: list[Path]
    working_folder: Path

    @classmethod
    def gather(cls, settings: Iterable[Any]) -> Self:
        """Each module imported so far from the working folder, or from beside a file that a setting names."""
        folders = {Path.cwd()} | {file.parent for file in map(_file_in, settings) if file}
        loaded = (vars(m).get("__file__") for m in list(sys.modules.values()) if isinstance(m, ModuleType))
        own = (Path(file) for file in loaded if isinstance(file, str) and not is_library_file(Path(file)))
        wanted = {file.resolve() for file in own if file.suffix == ".py" and file.is_file()}
        files = {file: file.read_bytes() for file in wanted if not folders.isdisjoint(file.parents)}
        return cls(files, [Path(folder).resolve() for folder in sys.path], Path.cwd())

    @contextmanager
    def installed(self) -> Iterator[Callable[[Any], Any]]:
        """Make the files importable as they were when the run began, and in the same order of search.

        Yields a function that points a `file.py:name` at the file's copy, if copies were needed.
        """
        if self.working_folder.is_dir():
            os.chdir(self.working_folder)
        if all(file.is_file() and file.read_bytes() == text for file, text in self.files.items()):
            sys.path[:0] = map(str, self.search_path)
            yield lambda value: value
            return
        with TemporaryDirectory(prefix="corral-sources-") as root:
            self._copy_to(root)
            sys.path[:0] = [path for folder in self.search_path for path in (f"{root}{folder}", str(folder))]
            yield lambda value: f"{root}{_absolute(value)}" if _file_in(value) else value

    def _copy_to(self, root: str) -> None:
        for file, text in self.files.items():
            copy = Path(f"{root}{file}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
        # Whatever this machine has beside them, such as data, is found beside the copies too.
        for folder in {folder for file in self.files for folder in file.parents}:
            for neighbour in folder.glob("*"):
                link = Path(f"{root}{neighbour}")
                if not os.path.lexists(link) and neighbour.name != "__pycache__":
                    link.symlink_to(neighbour)


def _file_in(value: Any) -> Path | None:
    """The file in `file.py:name`, or in `file.py:Name-v0`."""
    source = value.rpartition(":")[0] if isinstance(value, str) else ""
    return Path(source).resolve() if source.endswith(".py") else None


def _absolute(value: str) -> str:
    return f"{_file_in(value)}:{value.rpartition(':')[2]}"
