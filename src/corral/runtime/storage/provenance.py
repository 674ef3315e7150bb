"""What a run was trained with."""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from corral.core import references

_CORE_PACKAGES = ("corral", "torch", "numpy", "numba", "gymnasium")
_OPTIONAL_PACKAGES = ("mujoco", "ale-py", "pettingzoo", "mani-skill", "transformers", "peft")
_HASHED_BYTES = 2**26


def describe_start(steps: int, settings: Any) -> dict[str, Any]:
    """The record of one start or resume."""
    commit = _git("rev-parse", "HEAD")
    is_dirty = bool(_git("status", "--porcelain", "--untracked-files=no")) if commit else None
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "steps": steps,
        "command": list(map(str, sys.argv)),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **_versions()},
        "commit": commit,
        "uncommitted_changes": is_dirty,
        "code": code_digest(settings),
    }


def code_digest(settings: Any) -> str:
    """A hash of Corral's source, the working directory's commit and diff, and the files in `settings`."""
    digest = hashlib.sha256(ascii([_versions(), _git("rev-parse", "HEAD"), _git("diff", "HEAD")]).encode())
    for file in [*sorted(Path(__file__).parents[2].rglob("*.py")), *_named_files(settings)]:
        with suppress(OSError), file.open("rb") as stream:
            digest.update(b"%d %b" % (file.stat().st_size, stream.read(_HASHED_BYTES)))
    return digest.hexdigest()[:12]


def _named_files(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named_files(item)
    elif isinstance(value, str):  # A data file, file.py:name, or module:name in the working directory.
        names = value, references.file_of(value), value.rpartition(":")[0].replace(".", "/") + ".py"
        yield from (Path(name) for name in names if name and os.path.isfile(name))  # noqa: PTH113


def _versions() -> dict[str, str]:
    found = {}
    for name in _CORE_PACKAGES + _OPTIONAL_PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _git(*arguments: str) -> str | None:
    command = ["git", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=True, timeout=10)
        return done.stdout.strip()
    except (OSError, subprocess.SubprocessError):  # No git, or no repository around the working directory.
        return None
