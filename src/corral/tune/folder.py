"""A search's folder: starting in it, or going on with the same search."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.core.config import RunConfig
from corral.core.errors import InputError, expanded
from corral.core.log import log
from corral.runtime.storage import files
from corral.runtime.storage.run import WARM_START, RunFolder
from corral.runtime.storage.settings import Settings
from corral.runtime.storage.tasks import Tasks
from corral.tune.record import RECORD, UNTUNED, Record
from corral.tune.space import Space

BEST = "best.yaml"


class SearchFolder:
    def __init__(self, path: Path) -> None:
        self.path = expanded(path)
        self._lock = RunFolder(self.path)

    def trial_path(self, number: int) -> Path:
        return self.path / "trials" / str(number)

    def finalist_path(self, number: int) -> Path:
        return self.path / "finalists" / ("untuned" if number == UNTUNED else str(number))

    @contextmanager
    def opened(self, config: RunConfig, space: Space) -> Iterator[Record]:
        """Be its only writer. Gives the record to go on from, or a new one."""
        record = Record(
            name=config.label(),
            metric=config.eval.metric,
            space={key: dimension.spec for key, dimension in space.items()},
            config=config.to_dict(),
            digests=Tasks.at_start(config).digests,
        )
        if not (self.path / RECORD).exists():
            self._lock.refuse_if_occupied()
        with self._lock.locked():
            if (self.path / RECORD).exists():
                record = self._continued(Record.read(self.path), record, type(config))
            self.write(record)
            yield record

    def write(self, record: Record) -> None:
        self._lock.refuse_if_moved()
        record.write(self.path)

    def write_best(self, config: RunConfig, summary: str) -> None:
        files.write_atomically(self.path / BEST, f"# {summary}\n{config.to_yaml()}")

    def drop_checkpoints(self, number: int) -> None:
        """Those of a trial that has ended. Nothing reads them again, and they may hold a replay buffer."""
        for run in self.trial_path(number), self.trial_path(number) / WARM_START:
            shutil.rmtree(run / "checkpoints", ignore_errors=True)

    def _continued(self, stored: Record, wanted: Record, config_class: type[RunConfig]) -> Record:
        if all(trial.state == "failed" for trial in stored.trials):
            log.info(f"No trial in {self.path} has worked, so the search starts anew")
            for number in range(len(stored.trials)):
                shutil.rmtree(self.trial_path(number), ignore_errors=True)
            return wanted
        if changes := _settings(stored, config_class).differences(_settings(wanted, config_class)):
            raise InputError(
                f"{self.path} holds another search. The two differ in {changes}. "
                "Give the same recipe and keys to go on, or give --out a new folder."
            )
        log.info(f"Going on with the search in {self.path}, which has {len(stored.trials)} trials")
        return stored


def _settings(record: Record, config_class: type[RunConfig]) -> Settings:
    values = json.loads(json.dumps(record.config))  # As it is read back, whether or not it has been.
    with suppress(InputError):  # This adds the keys that are newer than the search, if it is of this class.
        values = config_class.from_dict(values).to_dict()
    return Settings(values | {f"--search {key}": spec for key, spec in record.space.items()}, record.digests)
