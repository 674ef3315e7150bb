"""What a run was trained with."""

import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

_PACKAGES = ("corral", "torch", "numpy", "numba", "gymnasium", "mujoco")


def describe_start(steps: int) -> dict[str, Any]:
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
    }


def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _git(*arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["git", *arguments], capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):  # No git, or no repository around the working directory.
        return None
