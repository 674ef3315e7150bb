"""A run's folder."""

import json
import os
import re
import shlex
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from corral.core.config import RunConfig
from corral.core.errors import (
    CorralError,
    InputError,
    LaterFormat,
    check_format,
    expanded,
    plain_os_errors,
    suggest,
)
from corral.core.log import warn_once
from corral.core.protocols import Metrics
from corral.core.recipes import CONFIG, RECORD, read_layer, reviewed_config
from corral.runtime.storage import files
from corral.runtime.storage.checkpoints import Checkpoint, Checkpoints
from corral.runtime.storage.metrics import MetricsFile
from corral.runtime.storage.provenance import describe_start
from corral.runtime.storage.tasks import Tasks

RUN_FORMAT = 1
LOCK = ".lock"
DEFAULT_PARENT = Path("runs")
WARM_START = "warm_start"
"""The folder, within a run's, of the run that trained first."""

VALUES_BEFORE_KEYS = {("env", "num_envs"): {"compiled": False}, ("model", "hidden"): {"layer_norm": False}}
"""How runs behaved before a key existed, where that is not its default: by group, and an older key in it."""

PathLike = str | os.PathLike[str]


class Run:
    """A stored run, to read. It can stand wherever a run's path can."""

    def __init__(self, path: PathLike, *, trust_code: bool = True) -> None:
        """With `trust_code=False`, no call that is given this run imports code that the run names."""
        self._trusts_code = trusts_code(path, trust_code)
        self._folder = RunFolder.open(path)
        self.path = self._folder.path

    @property
    def config(self) -> RunConfig:
        return self._folder.read_config({}, trust_code=self._trusts_code, will_build=False)

    def metrics(self) -> list[Metrics]:
        """The rows of `metrics.jsonl`."""
        return list(self._folder.metrics.rows())

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / RECORD).is_file()


def trusts_code(run: PathLike, trust_code: bool) -> bool:
    return trust_code and (not isinstance(run, Run) or run._trusts_code)


class MovedRun(CorralError):
    """The run's path no longer leads to the folder that this process was writing."""


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = expanded(path)
        self._given = path
        self._held: int | None = None
        self._absolute = self.path.absolute()  # The user's env may change the working directory.
        self.checkpoints = Checkpoints(self._absolute / "checkpoints")
        self.metrics = MetricsFile(self._absolute / "metrics.jsonl")

    @classmethod
    @plain_os_errors()
    def open(cls, path: PathLike) -> "RunFolder":
        folder = cls(path)
        if not is_run(folder.path):
            if seeds := sorted(record.parent for record in folder.path.glob(f"seed-*/{RECORD}")):
                raise InputError(
                    f"{folder.path} is not a run, but a folder of seeds. Give one, such as {seeds[0]}. "
                    f"`corral eval {folder.shell_path}` scores each."
                )
            nearby = chain(folder.path.glob(f"*/{RECORD}"), folder.path.parent.glob(f"*/{RECORD}"))
            hint = suggest(str(folder.path), sorted(str(record.parent) for record in nearby))
            raise InputError(f"{folder.path} is not a run: it lacks {CONFIG} or {RECORD}.{hint}")
        folder.record()
        return folder

    @property
    def shell_path(self) -> str:
        return shlex.quote(str(self.path))

    def refuse_if_run(self) -> None:
        if is_run(self.path):
            raise InputError(
                f"{self.path} already holds a run. Continue it with `corral resume {self.shell_path}`, "
                "or choose another --out."
            )

    @plain_os_errors()
    def refuse_if_occupied(self) -> None:
        self.refuse_if_run()
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a new folder.")
        entries = self.path.iterdir()
        names = {entry.name for entry in entries if not entry.name.startswith(files.TEMPORARY_PREFIX)}
        # A start that died before it wrote its config leaves no more than these.
        if names not in (set(), {LOCK}, {LOCK, RECORD}):
            raise InputError(f"{self.path} is not empty. Give --out a new folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when a process dies, so it is never stale."""
        lock = FileLock(self._absolute / LOCK, blocking=False)
        try:
            self._absolute.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            self._held = os.open(self._absolute, os.O_RDONLY)  # Open, so that no new folder gets its inode.
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or wait for it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            os.close(self._held)
            self._held = None
            lock.release()

    def refuse_if_moved(self) -> None:
        """Call before each write: the path may by now be another run's."""
        assert self._held is not None, "only the holder of the lock writes"
        if not (self._absolute.exists() and os.path.samestat(os.fstat(self._held), self._absolute.stat())):
            raise MovedRun(
                f"{self.path} was moved or deleted during the run, so nothing more is written. "
                "Go on from its last checkpoint with `corral resume` and the folder's new place."
            )

    def record(self) -> dict[str, Any]:
        """`run.json`. It only describes the run, so damage to it stops nothing."""
        try:
            record = json.loads((self._absolute / RECORD).read_bytes())
            check_format(record["format"], RUN_FORMAT, self.path)
            return {**_new_record(), **record, "starts": list(record["starts"])}
        except LaterFormat:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            warn_once(f"{self.path / RECORD} is damaged, so the run's earlier starts are not on record.")
            return _new_record()

    def read_config(
        self, overrides: Mapping[str, Any], *, trust_code: bool = True, will_build: bool = True
    ) -> RunConfig:
        is_trusted, layers = trusts_code(self._given, trust_code), [self.stored_config()]
        return reviewed_config(self.path, layers, overrides, trust_code=is_trusted, will_build=will_build)

    def config_for_playing(self, overrides: Mapping[str, Any], *, trust_code: bool) -> RunConfig:
        """A run from a GPU plays on whatever this machine has. One that asked for the CPU stays there."""
        device = "cpu" if self.stored_config().get("device") == "cpu" else "auto"
        return self.read_config({"device": device, **overrides}, trust_code=trust_code)

    def stored_config(self) -> dict[str, Any]:
        """With the keys that were added since it was written, at the values that it ran with."""
        stored = read_layer(self._absolute / CONFIG)
        for (group, older_key), values in VALUES_BEFORE_KEYS.items():
            if isinstance(stored.get(group), dict) and older_key in stored[group]:
                stored[group] = values | stored[group]
        return stored

    def rewind(self, config: RunConfig, tasks: Tasks, start: Checkpoint | None, damaged: list[Path]) -> None:
        """Make the folder ready to go on from `start`."""
        self.refuse_if_moved()
        self.checkpoints.tidy(damaged)
        if start:
            self.metrics.rewind(start.manifest.steps)
        else:
            self.metrics.set_aside()
        self.write_start(config, tasks, start.manifest.steps if start else 0)

    def write_start(self, config: RunConfig, tasks: Tasks, steps: int) -> None:
        """Record a start or a resume. The config comes last: with it, the folder is a run."""
        is_new = not (self._absolute / CONFIG).exists()
        record = _new_record() if is_new else self.record()
        record["starts"].append(
            describe_start(steps, config.to_dict()) | {"digests": tasks.digests, "files": tasks.files}
        )
        record["tasks"] = tasks.known
        files.write_atomically(self._absolute / RECORD, json.dumps(record, indent=2) + "\n")
        files.write_atomically(self._absolute / CONFIG, config.to_yaml())


def _new_record() -> dict[str, Any]:
    return {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "starts": []}


def unused_path(name: str) -> Path:
    """`runs/NAME`, or the first of `runs/NAME-2`, `runs/NAME-3` and so on that is free."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "run"
    paths = (DEFAULT_PARENT / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())
