"""Writes that a crash or a full disk cannot leave half done."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from corral.core.errors import CorralError, InputError

TEMPORARY_PREFIX = ".tmp-"


def temporary(path: Path) -> Path:
    return path.with_name(TEMPORARY_PREFIX + path.name)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CorralError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, text: str) -> None:
    with writing(path):
        temporary(path).write_text(text, encoding="utf-8")
        sync(temporary(path))
        temporary(path).replace(path)
        sync(path.parent)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path. On success, it and any files written beside it move to `path`'s folder."""
    _refuse_if_taken(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.absolute().parent) as folder:
            yield Path(folder, path.absolute().name)
            drafts = {draft: path.absolute().with_name(draft.name) for draft in Path(folder).iterdir()}
            for final in drafts.values():
                _refuse_if_taken(final)
            for draft, final in drafts.items():
                draft.rename(final)


def _refuse_if_taken(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Give a new path.")


def set_aside(path: Path, label: str) -> Path:
    names = (path.with_name(f"{label}-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int:
    """CRC-32, which is there to catch damage and keeps up with a disk."""
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            total = zlib.crc32(chunk, total)
    return total
