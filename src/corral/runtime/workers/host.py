"""The side of a worker that is the same on every backend."""

import logging
import pickle
import traceback
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

from corral.core.errors import CorralError, Diverged, InputError
from corral.core.log import log
from corral.runtime.workers.sources import Sources

START = "<start>"


class Failure(NamedTuple):
    """An exception as text, because the user's own class may not survive the journey."""

    kind: type[CorralError]
    text: str


class Host:
    def __init__(self) -> None:
        self._resources = ExitStack()
        self._guest: Any = None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return (self._start if method == START else attrgetter(method)(self._guest))(*arguments)
        except CorralError as error:
            kind = next(kind for kind in (InputError, Diverged, CorralError) if isinstance(error, kind))
            return Failure(kind, str(error))
        except Exception:
            return Failure(CorralError, traceback.format_exc().rstrip())

    def close(self) -> None:
        self._resources.close()

    def _start(self, sources: Sources, recipe: bytes, worker: int, restarts: int, calls: list[Any]) -> None:
        log.setLevel(logging.WARNING)  # The run has already said the rest.
        relocate = self._resources.enter_context(sources.installed())
        build, settings = pickle.loads(recipe)  # Only now can the code that it names be imported.
        self._guest = build({key: relocate(value) for key, value in settings.items()}, worker, restarts)
        self._resources.callback(self._guest.close)
        for method, arguments in calls:
            attrgetter(method)(self._guest)(*arguments)
