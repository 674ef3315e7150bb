"""A run's checkpoints: written whole or not at all, and verified before they are used."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from corral.core.errors import CorralError, InputError, LaterFormat, check_format, expanded, plain_os_errors
from corral.core.log import log
from corral.core.protocols import Policy, State
from corral.runtime.storage import files

CHECKPOINT_FORMAT = 1
MANIFEST = "manifest.json"
PARTS = ("policy", "training")

_FOLDER_NAME = re.compile(r"step-\d+")
_MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class DamagedCheckpoint(CorralError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}.")


class RemovedCheckpoint(CorralError):
    """The run is training, and dropped the checkpoint while it was being read."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with plain_os_errors():  # Such as a lack of permission, which is no damage.
            yield
    except Exception as error:
        if os.path.lexists(path) or not os.access(path.parent, os.X_OK):
            raise
        raise RemovedCheckpoint(f"{path} was deleted while it was read. Ask for best or latest.") from error


class Manifest(BaseModel):
    format: int = CHECKPOINT_FORMAT
    steps: int
    updates: int
    seconds: float
    policy: str
    """The policy's `kind`."""
    score: float | None
    """The evaluation's `eval.metric` at exactly this step, if there was one."""
    task: str
    """A label that checkpoints share if their scores can be compared."""
    checksums: dict[str, int] = {}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    _ahead: dict[str, State] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        with _reading(path):
            try:
                values = json.loads((path / MANIFEST).read_bytes())
                check_format(values["format"], CHECKPOINT_FORMAT, path)
                return cls(path, Manifest(**values))
            except LaterFormat:
                raise
            except (*_MISSING, ValueError, LookupError, TypeError, RecursionError) as error:
                raise DamagedCheckpoint(path, f"{MANIFEST} cannot be read") from error

    def verify(self, parts: Sequence[str] = PARTS) -> None:
        with _reading(self.path):
            for part in parts:
                if fault := self._fault_of(f"{part}.json") or self._fault_of(f"{part}.safetensors"):
                    raise DamagedCheckpoint(self.path, fault)

    def hold_policy(self) -> None:
        """Verify the policy, and keep it for the next `read`: by then a live run may have deleted it."""
        self.verify(["policy"])
        self._ahead["policy"] = self.read("policy")

    def held_policy(self) -> State:
        return self._ahead["policy"]

    def _fault_of(self, name: str) -> str | None:
        try:
            is_intact = files.checksum(self.path / name) == self.manifest.checksums.get(name)
        except _MISSING:
            return f"{name} is missing"
        return None if is_intact else f"{name} fails its checksum"

    def _check_shard(self, name: str) -> bool:
        """Whether a shard is intact. Damage only warns: older checkpoints link to the same file."""
        if fault := self._fault_of(name):
            log.warning(f"{DamagedCheckpoint(self.path, fault)} Going on without what that file held.")
            self.manifest.checksums.pop(name, None)  # The next checkpoint must not link to it.
        return not fault

    def read(self, part: str) -> State:
        from corral.runtime.storage.state import load_state  # Listing checkpoints needs no torch.

        if part in self._ahead:
            return self._ahead.pop(part)
        with _reading(self.path):
            return load_state(self.path / part, self._check_shard)

    def read_all(self) -> State:
        return {"policy": self.read("policy"), **self.read("training")}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(
        self, state: State, manifest: Manifest, keep: int, previous: Checkpoint | None = None
    ) -> Checkpoint:
        """Add a checkpoint, and only then drop all but the best and the `keep` latest.

        Shards that have not changed since `previous` become hard links to its files.
        """
        path = self.folder / f"step-{manifest.steps:010d}"
        draft = files.temporary(path)
        with files.writing(path):
            try:
                draft.mkdir(parents=True)
                manifest.checksums = _write_parts(state, draft, previous)
                _finish(draft, manifest)
                draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            files.sync(self.folder)
            self._prune(keep)
        return Checkpoint(path, manifest)

    def best(self, task: str) -> Checkpoint | None:
        return next(iter(_by_score(self._listed(), task)), None)

    def pick(self, which: str) -> Checkpoint:
        """The `best` or `latest` checkpoint whose policy is intact. Without scores, latest is best."""
        while True:
            with suppress(RemovedCheckpoint):  # Then a newer one has taken its place.
                return self._pick(which)

    def _pick(self, which: str) -> Checkpoint:
        listed = self._listed(warn=True)
        scored = _by_score(listed, listed[0].manifest.task) if listed and which == "best" else []
        for checkpoint in scored + [checkpoint for checkpoint in listed if checkpoint not in scored]:
            try:
                checkpoint.hold_policy()
                return checkpoint
            except DamagedCheckpoint as damage:
                log.warning(f"{damage} Skipping it.")
        if self._paths():
            raise self._all_damaged()
        raise InputError(f"{self.folder.parent} has no checkpoint yet. `corral resume` trains it.")

    def latest_and_damaged(self) -> tuple[Checkpoint | None, list[Path]]:
        """The latest intact checkpoint, and the paths of the damaged ones."""
        intact, damaged = [], []
        for path in self._paths():
            try:
                checkpoint = Checkpoint.open(path)
                checkpoint.verify()
                intact.append(checkpoint)
            except DamagedCheckpoint as damage:
                log.warning(f"{damage} Skipping it.")
                damaged.append(path)
        if damaged and not intact:
            raise self._all_damaged()
        return next(iter(intact), None), damaged

    def tidy(self, damaged: list[Path]) -> None:
        """Remove what a crash left half written, and move damaged checkpoints out of the way."""
        with files.writing(self.folder):
            for draft in self.folder.glob(f"{files.TEMPORARY_PREFIX}*"):
                shutil.rmtree(draft)
            for path in damaged:
                files.set_aside(path, "damaged")

    def _all_damaged(self) -> CorralError:
        return CorralError(
            f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or train anew."
        )

    def _paths(self) -> list[Path]:
        """Latest first."""
        with plain_os_errors():  # glob would take a folder that it may not read for an empty one.
            entries = list(self.folder.iterdir()) if self.folder.is_dir() else []
        paths = [path for path in entries if _FOLDER_NAME.fullmatch(path.name)]
        return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))

    def _listed(self, warn: bool = False) -> list[Checkpoint]:
        """The checkpoints whose manifests can be read, latest first."""
        checkpoints = []
        for path in self._paths():
            try:
                checkpoints.append(Checkpoint.open(path))
            except DamagedCheckpoint as damage:
                if warn:
                    log.warning(f"{damage} Skipping it.")
        return checkpoints

    def _prune(self, keep: int) -> None:
        listed = self._listed()
        for checkpoint in listed[keep:]:
            if checkpoint not in _by_score(listed, checkpoint.manifest.task)[:1]:
                # Renamed first, so that a crash in the middle does not look like damage.
                shutil.rmtree(checkpoint.path.rename(files.temporary(checkpoint.path)))


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """A new folder, which is a checkpoint without the state of training."""
    from corral.runtime.storage.state import save_state

    with files.atomic_output(expanded(path)) as draft:
        draft.mkdir()
        save_state(policy.state_dict(), draft / "policy")
        checksums = {file.name: files.checksum(file) for file in sorted(draft.iterdir())}
        manifest = Manifest(
            steps=0, updates=0, seconds=0, policy=policy.kind, score=None, task="", checksums=checksums
        )
        _finish(draft, manifest)


def _finish(draft: Path, manifest: Manifest) -> None:
    (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    for written in (*draft.iterdir(), draft):
        files.sync(written)


def _write_parts(state: State, folder: Path, previous: Checkpoint | None) -> dict[str, int]:
    """Write the policy and the training state into `folder`, and return each file's checksum."""
    from corral.runtime.storage.state import save_shard, save_state, shard_path

    linked: dict[str, int] = {}
    training = {key: value for key, value in state.items() if key != "policy"}
    for stem, part in ((folder / "policy", state["policy"]), (folder / "training", training)):
        for shard in save_state(part, stem):
            file = shard_path(stem, shard.name)
            if previous and file.name in previous.manifest.checksums:
                with suppress(OSError):  # Not every file system has hard links.
                    file.hardlink_to(previous.path / file.name)
                    linked[file.name] = previous.manifest.checksums[file.name]
            if file.name not in linked:
                save_shard(shard, stem)
    written = sorted(file for file in folder.iterdir() if file.name not in linked)
    return {file.name: files.checksum(file) for file in written} | linked


def _by_score(checkpoints: list[Checkpoint], task: str) -> list[Checkpoint]:
    """Those evaluated on `task`, best first. Of equals, the one trained longer comes first."""
    scored = [c for c in checkpoints if c.manifest.score is not None and c.manifest.task == task]
    return sorted(scored, key=lambda c: (c.manifest.score, c.manifest.steps), reverse=True)
