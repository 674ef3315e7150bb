"""Training curves, and which runs may share a band."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.core.protocols import Metrics
from corral.core.section import flattened
from corral.runtime.storage.run import RunFolder

POINTS = 200


class Band(NamedTuple):
    """The median over runs, between their lowest and their highest."""

    x: ndarray
    middle: ndarray
    low: ndarray
    high: ndarray


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    label: str
    config: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    paths: list[str] = field(default_factory=list)
    seeds: list[Any] = field(default_factory=list)
    runs: list[list[Metrics]] = field(default_factory=list)

    def band(self, x: str, y: str) -> Band | None:
        """Only where every run has data, so that a run that ended never bends the band."""
        lines = [line for rows in self.runs if len(line := _points(rows, x, y))]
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
        return [float(line[-1, 1]) for rows in self.runs if len(line := _points(rows, "steps", key))]

    def total(self, key: str) -> float:
        """The sum of `key` over a run, averaged over the runs."""
        return sum(float(_points(rows, "steps", key)[:, 1].sum()) for rows in self.runs) / len(self.runs)


def pool(paths: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    for path in paths:
        folder = RunFolder.open(path)
        config = dict(flattened(folder.stored_config()))
        seed, name = config.pop("seed", None), str(config.pop("name", None) or path.name)
        record = folder.record()
        codes = [start.get("code") if isinstance(start, dict) else None for start in record["starts"]]
        code = " ".join(dict.fromkeys(map(str, codes))) if codes and all(codes) else f"unknown {record['id']}"
        alike = [group for group in groups if (group.label, group.config, group.code) == (name, config, code)]
        group = alike[0] if alike else Group(name, config, code)
        if not alike:
            groups.append(group)
        group.paths.append(str(path))
        group.seeds.append(seed)
        group.runs.append(list(folder.metrics.rows()))
    labels = [group.label for group in groups]
    for group in groups:
        if labels.count(group.label) > 1:
            group.label += f" ({group.paths[0]})"
    return groups


def _points(rows: Sequence[Metrics], x: str, y: str) -> ndarray:
    pairs = [(row.get(x), row.get(y)) for row in rows]
    numbers = [pair for pair in pairs if all(isinstance(value, int | float) for value in pair)]
    points = np.array(numbers, float).reshape(-1, 2)
    return points[np.isfinite(points).all(1)]
