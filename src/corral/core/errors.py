"""Errors that are shown to the user as a message, and the helpers that word them."""

import difflib
import errno
import importlib.util
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_BAD_PATH = (
    errno.EACCES,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EROFS,
)

EXTRAS = {
    "atari": ("ale_py",),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "llm": ("datasets", "math_verify", "peft", "transformers"),
    "minari": ("h5py",),
    "mujoco": ("imageio", "mujoco"),
    "multiagent": ("mpe2", "pettingzoo"),
    "ope": ("lz4", "polars"),
    "ray": ("ray",),
    "report": ("jinja2", "matplotlib"),
    "robot": ("mani_skill",),
    "sklearn": ("pandas", "pyarrow", "sklearn"),
    "tensorboard": ("tensorboard",),
    "tune": ("optuna",),
    "video": ("imageio_ffmpeg", "pygame"),
    "wandb": ("wandb",),
}
"""The modules that each of pyproject.toml's extras brings."""


class CorralError(Exception):
    """A run or a check failed. The command exits with status 1."""


class InputError(CorralError, ValueError):
    """A config, file or argument is wrong. The command exits with status 2."""


class LaterFormat(InputError):
    """A later Corral wrote the file. It is intact, and must not be treated as damaged."""


class Diverged(CorralError):
    """NaN or infinity appeared, so the learner cannot be trusted and is not saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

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
    return str(path).startswith(_LIBRARY_FOLDERS) or "site-packages" in path.parts


@contextmanager
def plain_os_errors() -> Iterator[None]:
    """Word whatever the system refuses as an error of Corral's."""
    try:
        yield
    except OSError as error:
        own_code = describe(error).removeprefix(f"{type(error).__name__}: {error}")
        place = f"Cannot use {error.filename}: " if error.filename else ""
        message = "\n".join(
            [f"{place}{error.strerror or error}{own_code}.", *getattr(error, "__notes__", ())]
        )
        raise (InputError if error.errno in _BAD_PATH else CorralError)(message) from error


@contextmanager
def exits_as_failures() -> Iterator[None]:
    """Wraps calls of the user's code, whose `sys.exit(0)` would pass for a finished run."""
    try:
        yield
    except SystemExit as error:
        raise CorralError(f"The work was cut short by a call of sys.exit. {describe(error)}") from error


def expanded(path: str | os.PathLike[str]) -> Path:
    """With its leading `~` written out."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(
            f"{path} starts with the home folder of an unknown user. Give a full path."
        ) from None


def check_format(found: object, latest: int, source: object) -> None:
    """Every earlier format opens. A later one is refused, since it might be misread."""
    if type(found) is not int or found < 1:
        raise InputError(f"{source} is damaged: its format must be a whole number (got {found!r}).")
    if found > latest:
        raise LaterFormat(f"{source} has format {found}, which needs a later Corral.")


def has_extra(extra: str) -> bool:
    # find_spec also finds a plain folder, such as a wandb/ of old logs. Only a real module has an origin.
    return all(spec and spec.origin for spec in map(importlib.util.find_spec, EXTRAS[extra]))


def require_extra(extra: str, needed_by: str) -> None:
    if not has_extra(extra):
        raise InputError(f'{needed_by} needs the {extra} extra. Install it: pip install "corral[{extra}]"')
