"""What a run was trained with."""

import hashlib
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

_PACKAGES = ("corral", "torch", "numpy", "numba", "gymnasium", "mujoco")


def describe_start(steps: int, settings: Any) -> dict[str, Any]:
    """The record of one start or resume."""
    commit = _git("rev-parse", "HEAD")
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "steps": steps,
        "command": sys.argv,
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **_versions()},
        "commit": commit,
        "uncommitted_changes": bool(_git("status", "--porcelain", "--untracked-files=no"))
        if commit
        else None,
        "code": code_digest(settings),
    }


def code_digest(settings: Any) -> str:
    """Of Corral's source, the working directory's repository as it stands, and the files in `settings`."""
    digest = hashlib.sha256(ascii([_versions(), _git("rev-parse", "HEAD"), _git("diff", "HEAD")]).encode())
    for file in [*sorted(Path(__file__).parents[1].rglob("*.py")), *_named_files(settings)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _named_files(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named_files(item)
    elif isinstance(value, str) and (file := references.file_of(value)) and file.is_file():
        yield file


def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _git(*arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["git", *arguments], capture_output=True, errors="replace", check=True, timeout=10
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):  # No git, or no repository around the working directory.
        return None
