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
    files: dict[str, str]
    """The same for files in `kwargs`. They are no part of the task, since an env may write its own log."""

    @classmethod
    def at_start(cls, config: RunConfig) -> "Tasks":
        task = config.task_identities()
        label = identity.digest(task)
        named = {key: own.digest for key, own in task.items() if own.name and own.digest}
        digests = identity.digests_of_code_in(config) | named
        return cls(label, {label: task}, [], digests, identity.digests_of_files_in(config))

    def continuing(self, last: str, stored: RunConfig, record: Mapping[str, Any]) -> "Tasks":
        """After the checkpoint labelled `last`. The run's `stored` config fills in what `record` lacks."""
        task, known = self.known[self.label], recorded(record)
        known = {last: stored.task_identities() | known.pop(last, {}), **known}
        label = next((label for label, own in known.items() if not _differences(own, task)), self.label)
        return self._replace(
            label=label, known=known | {label: task}, changed=_differences(known[last], task)
        )

    def changed_files(self, record: Mapping[str, Any]) -> list[str]:
        """The keys whose file is not as it was when the run last started."""
        last = record["starts"][-1] if record["starts"] else None
        earlier = last.get("files") if isinstance(last, dict) else None
        if not isinstance(earlier, dict):
            return []
        return [key for key, digest in self.files.items() if earlier.get(key, digest) != digest]


def recorded(record: Mapping[str, Any]) -> dict[str, Task]:
    try:
        return TypeAdapter(dict[str, Task]).validate_python(record.get("tasks", {}))
    except ValidationError:
        return {}


def _differences(earlier: Task, task: Task) -> list[str]:
    return [key for key in task if key in earlier and not task[key].matches(earlier[key])]
