"""Whether a resumed run is still judged on the same task. Scores of different tasks are never compared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from corral.core import identity
from corral.core.config import RunConfig
from corral.core.identity import Identity

Task = dict[str, Identity]
"""All that a score depends on, by config key."""


class Tasks(NamedTuple):
    label: str
    """What this start's manifests hold as their `task`."""
    known: dict[str, Task]
    """What each label in the run stands for. `run.json` keeps it."""
    changed: list[str]
    """The keys that differ from the checkpoint that the run goes on from."""
    digests: dict[str, str]
    """By key, those of the code and data that this start uses."""

    @classmethod
    def at_start(cls, config: RunConfig) -> "Tasks":
        task = config.task_identities()
        label = identity.digest(task)
        named = {key: own.digest for key, own in task.items() if own.name and own.digest}
        return cls(label, {label: task}, [], identity.digests_of_code_in(config) | named)

    def continuing(self, last: str, stored: RunConfig, record: Mapping[str, Any]) -> "Tasks":
        """After the checkpoint labelled `last`. The run's `stored` config fills in what `record` lacks."""
        task, known = self.known[self.label], recorded(record)
        known = {last: stored.task_identities() | known.pop(last, {}), **known}
        label = next((label for label, own in known.items() if not _differences(own, task)), self.label)
        return Tasks(label, known | {label: task}, _differences(known[last], task), self.digests)


def recorded(record: Mapping[str, Any]) -> dict[str, Task]:
    try:
        return TypeAdapter(dict[str, Task]).validate_python(record.get("tasks", {}))
    except ValidationError:
        return {}


def _differences(earlier: Task, task: Task) -> list[str]:
    return [key for key in task if key in earlier and not task[key].matches(earlier[key])]
