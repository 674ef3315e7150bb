"""A user's environment: one object for each rollout, which answers the model's text and pays rewards."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.core import references
from corral.core.errors import CorralError, InputError, describe
from corral.data.names import find_column
from corral.language.config.base import EnvironmentConfig
from corral.language.data.prompts import Content
from corral.runtime.concurrency import Caller


def numbered_games() -> list[dict[str, int]]:
    """The rows of an environment that makes up its own tasks."""
    return [{"game": number} for number in range(10_000)]


class Step(NamedTuple):
    observation: str
    reward: float
    is_done: bool
    is_truncated: bool


class Environment:
    """Its faults stop the run. Unlike a tool's, they could not be told from the rules of the game."""

    def __init__(self, config: EnvironmentConfig, caller: Caller) -> None:
        assert config.name
        self._make, self._kwargs = references.resolve(config.name, "environment"), config.kwargs
        self._name, self._caller = references.name_of(config.name), caller
        try:
            inspect.signature(self._make).bind(**self._kwargs)
        except TypeError as error:
            raise InputError(f"environment.kwargs do not fit {self._name}: {error}.") from error

    async def make(self) -> Any:
        game = await self._call("starting", self._make, **self._kwargs)
        if not (hasattr(game, "reset") and hasattr(game, "step")):
            raise InputError(f"environment: {self._name} needs the methods reset() and step(text).")
        return game

    async def reset(self, game: Any, seed: int, columns: Mapping[str, Any]) -> Content | None:
        """It gets those of the seed and the row's columns that it takes."""
        given, parameters = {"seed": seed, **columns}, inspect.signature(game.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        named = {name: given[column] for name in parameters if (column := find_column(name, list(given)))}
        arguments = given | named if takes_any else named
        first = await self._call("reset", game.reset, **arguments)
        first = first[0] if isinstance(first, tuple) and len(first) == 2 else first  # Gymnasium adds an info.
        if not isinstance(first, str | list | None):
            raise CorralError(f"{self._name}.reset must return text, messages or None (got {first!r:.80}).")
        return first

    async def step(self, game: Any, text: str) -> Step:
        result = await self._call(f"step({text[:80]!r})", game.step, text)
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise CorralError(
                f"{self._name}.step must return (observation, reward, done) (got {result!r:.80})."
            )
        observation, reward, is_done = result[:3]
        is_truncated = len(result) == 5 and result[3]
        if not hasattr(reward, "__float__") or np.ndim(reward) or not math.isfinite(reward):
            raise CorralError(
                f"{self._name}.step gave the reward {reward!r:.80}. It must be a finite number."
            )
        if not (is_done or is_truncated or isinstance(observation, str)):
            raise CorralError(f"{self._name}.step gave the observation {observation!r:.80}. It must be text.")
        return Step(
            observation, float(reward), bool(is_done or is_truncated), bool(is_truncated and not is_done)
        )

    async def close(self, game: Any) -> None:
        if hasattr(game, "close"):
            await self._call("close", game.close)

    async def _call(
        self, doing: str, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        try:
            return await self._caller.call(function, *arguments, **options)
        except Exception as error:
            hint = " See call_timeout_seconds." if isinstance(error, TimeoutError) else ""
            raise CorralError(
                f"The environment {self._name} failed in {doing}. {describe(error)}{hint}"
            ) from error
