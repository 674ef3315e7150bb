"""Finding the files of a table, and naming what goes wrong in reading one."""

import csv
import glob
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from corral.core.errors import InputError, expanded, suggest
from corral.core.log import log
from corral.data.names import natural_key

FORMATS = {
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
}
_SUFFIXES = ", ".join(FORMATS)


def format_of(file: Path) -> str:
    if not file.is_file():
        nearby = [str(other) for other in file.parent.glob("*") if other.suffix.lower() in FORMATS]
        raise InputError(f"There is no file {file}.{suggest(str(file), nearby)}")
    if file.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot read {file}. Save it as one of: {_SUFFIXES}.")
    return FORMATS[file.suffix.lower()]


@contextmanager
def reading(file: Path, *library_errors: type[Exception]) -> Iterator[None]:
    unreadable: tuple[type[Exception], ...] = (OSError, csv.Error, *library_errors)
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except UnicodeEncodeError as error:
        raise InputError(f"{file} holds half of a character, such as a cut emoji. Remove it.") from error
    except unreadable as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"Cannot read {file}: {cause}") from error


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The files, folders and patterns as files, each once, in the order in which their rows follow."""
    texts = list(map(str, paths))
    # A shell expands part-* in the order of text, with or without regard to punctuation.
    is_sorted = texts in (sorted(texts), sorted(texts, key=lambda text: re.sub(r"[\W_]", "", text).lower()))
    if is_sorted and len({re.sub(r"\d+", "", text) for text in texts}) == 1:
        paths = sorted(paths, key=lambda path: natural_key(str(path)))
    files = {file.resolve(): file for path in paths for file in _expand(expanded(path))}
    by_stem: dict[Path, Path] = {}
    distinct = _without_copies(list(files.values()))
    for file in distinct:
        if (twin := by_stem.setdefault(file.resolve().with_suffix(""), file)) != file:
            log.warning(f"Both {twin} and {file} are read. If they hold the same rows, give only one.")
    return distinct


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    matches = [str(path)] if path.is_dir() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    below = (glob.glob(f"{glob.escape(name)}/**/*", recursive=True) for name in matches)  # noqa: PTH207
    names = sorted(set(matches).union(*below), key=lambda name: (natural_key(name), name))
    found = [file for file in map(Path, names) if file.is_file()]
    if not (found or path.is_dir()):
        return [path]  # Reading it says that it is missing.
    files = [file for file in found if file.suffix.lower() in FORMATS and file.stat().st_size]
    if not files:
        raise InputError(f"{path} holds no logs: files that end in {_SUFFIXES}.")
    if others := sorted(set(found) - set(files)):
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        log.warning(f"Left out, being empty or not {_SUFFIXES}: {', '.join(map(str, others[:5]))}{more}")
    return files


def _without_copies(files: list[Path]) -> list[Path]:
    """Of identical files, the one with the shortest name stays, so that `log (1).csv` changes no order."""
    sizes = {file: file.stat().st_size for file in files if file.is_file()}
    counts = Counter(sizes.values())
    originals: dict[bytes, Path] = {}
    copies = set()
    for file in sorted((file for file in sizes if counts[sizes[file]] > 1), key=lambda file: len(str(file))):
        with reading(file), file.open("rb") as stream:
            original = originals.setdefault(hashlib.file_digest(stream, "sha256").digest(), file)
        if original != file:
            log.warning(f"{file} is identical to {original}, so its rows are counted once.")
            copies.add(file)
    return [file for file in files if file not in copies]
