"""Errors that are shown to the user as a message, and the helpers that word them."""

import difflib
import importlib.util
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
    "<frozen",
)


class CorralError(Exception):
    """A run or a check failed. The command exits with status 1."""


class InputError(CorralError, ValueError):
    """A config, file or argument is wrong. The command exits with status 2."""


class Diverged(CorralError):
    """NaN or infinity appeared, so the learner cannot be trusted and is not saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and the run was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or lists them all when none is close and they are few."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_lowercase, n=1):
        return f" Did you mean '{by_lowercase[close[0]]}'?"
    if 0 < len(by_lowercase) <= 12:
        return f" Choose from: {', '.join(by_lowercase.values())}."
    return ""


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def is_library_file(path: Path) -> bool:
    return str(path).startswith(_LIBRARY_FOLDERS)


def require_extra(extra: str, *, module: str, needed_by: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f'{needed_by} needs the {extra} extra. Install it: pip install "corral[{extra}]"')
