"""Training curves, and which runs may share a band."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.core import references
from corral.core.protocols import Metrics
from corral.core.section import flattened, leaves
from corral.report.history import History, read_history
from corral.runtime.storage import files
from corral.runtime.storage.run import RunFolder

POINTS = 200
LARGEST = 1e300
"""Beyond this size, means and the ticks of an axis overflow."""


class Band(NamedTuple):
    """The median over runs, between their lowest and their highest."""

    x: ndarray
    middle: ndarray
    low: ndarray
    high: ndarray


class Columns:
    """The numbers of a run's metrics. As rows of Python's objects they would take ten times the memory."""

    def __init__(self, rows: Iterable[Metrics]) -> None:
        self._values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._rows: dict[str, array[int]] = defaultdict(lambda: array("I"))
        self.rows_with_samples = array("I")
        self.other_keys: dict[str, None] = {}
        """Those that held text, a list or a mapping, in order."""
        for index, row in enumerate(rows):
            for key, value in row.items():
                if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                    self._values[key].append(value)
                    self._rows[key].append(index)
                elif value is not None:
                    self.other_keys[key] = None
            if isinstance(row.get("samples"), list) and row["samples"]:
                self.rows_with_samples.append(index)

    def __len__(self) -> int:
        return len(self._rows["steps"])

    def numeric_keys(self) -> list[str]:
        return [key for key, values in self._values.items() if values]

    def points(self, x: str, y: str) -> ndarray:
        """A pair from each row that has both."""
        _, *places = np.intersect1d(self._rows[x], self._rows[y], assume_unique=True, return_indices=True)
        return np.stack(
            [np.asarray(self._values[key])[at] for key, at in zip((x, y), places, strict=True)], 1
        )


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    label: str
    config: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    digests: Mapping[str, str] = field(default_factory=dict)
    """By key, those of the code and data that the config names."""
    paths: list[str] = field(default_factory=list)
    seeds: list[Any] = field(default_factory=list)
    runs: list[Columns] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)

    @property
    def training_key(self) -> str:
        if self.finals("episode_return"):  # A callback may add a `reward` to the rows of an env's run.
            return "episode_return"
        if self.finals("reward"):
            return "reward"
        return "loss" if "data.completion_column" in self.config else "episode_return"

    @property
    def evaluation_key(self) -> str:
        return f"eval_{self.config.get('eval.metric')}"

    def evaluations(self) -> list[ndarray]:
        """For each run, the steps and score of each evaluation on the task that it has now."""
        lines = [run.points("steps", self.evaluation_key) for run in self.runs]
        return [line[line[:, 0] > own.task_since] for line, own in zip(lines, self.histories, strict=False)]

    def info_reductions(self) -> dict[str, str]:
        """For each key of log.info, sum or last."""
        entries = self.config.get("log.info")
        if not isinstance(entries, list):
            return {}
        entries = [entry if isinstance(entry, dict) else {"key": entry} for entry in entries]
        return {str(entry.get("key")): str(entry.get("reduce", "sum")) for entry in entries}

    def band(self, x: str, y: str) -> Band | None:
        """Only where every run has data, so that a run that ended never bends the band."""
        lines = [line.clip(-LARGEST, LARGEST) for run in self.runs if len(line := run.points(x, y))]
        if not lines:
            return None
        first, last = max(line[0, 0] for line in lines), min(line[-1, 0] for line in lines)
        if first > last:  # Such as one evaluation each, at slightly different steps.
            ends = np.array([line[-1] for line in lines])
            grid, values = np.median(ends[:, :1], 0), ends[:, 1:]
        else:
            grid = np.unique(np.clip(max(lines, key=len)[:, 0], first, last))
            values = np.array([np.interp(grid, *line.T) for line in lines])
        bins = np.array_split(np.vstack([grid, values]), min(POINTS, len(grid)), axis=1)
        means = np.stack([part.mean(1) for part in bins], 1)
        return Band(means[0], np.median(means[1:], 0), means[1:].min(0), means[1:].max(0))

    def finals(self, key: str) -> list[float]:
        return [float(line[-1, 1]) for run in self.runs if len(line := run.points("steps", key))]

    def total(self, key: str) -> float:
        """The sum of `key` over a run, averaged over the runs."""
        return sum(float(run.points("steps", key)[:, 1].sum()) for run in self.runs) / len(self.runs)


class _Stored(NamedTuple):
    alone: Group
    """A group of this run only."""
    id: Any
    checksum: tuple[int, int] | None
    """The size and checksum of its metrics."""

    def may_pool_with(self, other: Group) -> bool:
        def traits(group: Group) -> list[Any]:
            # Code and data are known by their digests, wherever they lay.
            config = {key: value for key, value in group.config.items() if key not in group.digests}
            return [group.label, config, group.code, group.digests]

        return traits(self.alone) == traits(other)

    def is_copy_of(self, other: "_Stored") -> bool:
        """Identical, or copied from it earlier in its training."""
        is_identical = self.checksum is not None and self.checksum == other.checksum
        return is_identical or (
            self.id == other.id and self.alone.seeds == other.alone.seeds and self._starts(other)
        )

    def _starts(self, other: "_Stored") -> bool:
        own, longer = (run.alone.runs[0].points("steps", "seconds") for run in (self, other))
        return np.array_equal(own, longer[: len(own)])


def pool(paths: Sequence[Path]) -> tuple[list[Group], list[str]]:
    """The groups, and warnings of what would have been counted twice."""
    runs, warnings = _without_copies([_read(path) for path in paths])
    groups: list[Group] = []
    for run in runs:
        group = next(filter(run.may_pool_with, groups), None)
        if group is None:
            groups.append(run.alone)
            continue
        if (seed := run.alone.seeds[0]) in group.seeds:
            twin = group.paths[group.seeds.index(seed)]
            warnings.append(f"{run.alone.paths[0]} and {twin} both have seed {seed}, and both are counted.")
        group.paths += run.alone.paths
        group.seeds += run.alone.seeds
        group.runs += run.alone.runs
        group.histories += run.alone.histories
    labels = [group.label for group in groups]
    for group in groups:
        if labels.count(group.label) > 1:
            group.label += f" ({_place_of(group, groups)})"
    return groups, warnings


def _place_of(group: Group, groups: Sequence[Group]) -> Path:
    """The folder that holds its runs and no others, or else its first run."""
    first = Path(group.paths[0])
    inside = [path for own in groups for path in own.paths if Path(path).parent == first.parent]
    return first.parent if len(group.paths) > 1 and inside == group.paths else first


def _without_copies(runs: list[_Stored]) -> tuple[list[_Stored], list[str]]:
    kept: list[_Stored] = []
    warnings = []
    for run in sorted(runs, key=lambda run: -len(run.alone.runs[0])):
        if original := next(filter(run.is_copy_of, kept), None):
            warnings.append(
                f"{run.alone.paths[0]} is a copy of {original.alone.paths[0]}, and is counted once."
            )
        else:
            kept.append(run)
    return [run for run in runs if any(run is own for own in kept)], warnings


def _read(path: Path) -> _Stored:
    folder = RunFolder.open(path)
    stored, record = folder.stored_config(), folder.record()
    config = dict(flattened(stored))
    seed, name = config.pop("seed", None), str(config.pop("name", None) or path.name)
    starts = [start if isinstance(start, dict) else {} for start in record["starts"]]
    unknown = f"unknown {record['id']}"
    codes = [start.get("code") for start in starts]
    code = " ".join(dict.fromkeys(map(str, codes))) if codes and all(codes) else unknown
    # Without a digest, nothing says that two lambdas were alike.
    digests = {
        key: unknown for key, value in leaves(stored) if str(value).startswith(references.UNIMPORTABLE)
    }
    for kind in "digests", "files":
        recorded = [start[kind] for start in starts if isinstance(start.get(kind), dict)]
        for key in recorded[-1] if recorded else ():
            digests[key] = " ".join(dict.fromkeys(str(own[key]) for own in recorded if key in own))
    columns, file = Columns(folder.metrics.rows()), folder.metrics.path
    checksum = (file.stat().st_size, files.checksum(file)) if len(columns) else None
    alone = Group(name, config, code, digests, [str(path)], [seed], [columns], [read_history(folder, record)])
    return _Stored(alone, record["id"], checksum)
