"""A folder of seeds: a run in `seed-N` for each, or the recipe `seed-N.waiting.yaml` until it has begun."""

import re
from collections.abc import Iterable
from pathlib import Path

from corral.core.config import RunConfig
from corral.core.errors import InputError, expanded, plain_os_errors
from corral.runtime.storage import files
from corral.runtime.storage.run import PathLike, is_run


class SeedsFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = expanded(path)

    @plain_os_errors()
    def exists(self) -> bool:
        return not is_run(self.path) and bool(self.begun() or self.waiting())

    def run_path(self, seed: int) -> Path:
        return self.path / f"seed-{seed}"

    def recipe_path(self, seed: int) -> Path:
        return self.path / f"seed-{seed}.waiting.yaml"

    def begun(self) -> list[int]:
        return [seed for seed in self._named(r"seed-(0|[1-9]\d*)") if is_run(self.run_path(seed))]

    def waiting(self) -> list[int]:
        planned = self._named(r"seed-(0|[1-9]\d*)\.waiting\.yaml")
        return [seed for seed in planned if not is_run(self.run_path(seed))]

    def plan(self, configs: Iterable[RunConfig]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        for config in configs:
            files.write_atomically(self.recipe_path(config.seed), config.to_yaml())

    def tidy(self) -> None:
        """Drop the recipes of the seeds that have begun."""
        for seed in self.begun():
            self.recipe_path(seed).unlink(missing_ok=True)

    def _named(self, pattern: str) -> list[int]:
        matches = (re.fullmatch(pattern, entry.name) for entry in self.path.glob("seed-*"))
        return sorted(int(match[1]) for match in matches if match)
