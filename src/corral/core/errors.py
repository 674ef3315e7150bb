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

EXTRAS = {
    "atari": ("ale_py",),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "llm": ("datasets", "math_verify", "peft", "transformers"),
    "mujoco": ("imageio", "mujoco"),
    "multiagent": ("mpe2", "pettingzoo"),
    "ope": ("lz4", "polars"),
    "ray": ("ray",),
    "report": ("jinja2", "matplotlib"),
    "robot": ("mani_skill",),
    "tensorboard": ("tensorboard",),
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
