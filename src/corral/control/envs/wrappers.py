"""`env.wrappers`: finding each wrapper, and putting it around an env."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from corral.core import references
from corral.core.config import CallConfig
from corral.core.errors import InputError, describe, suggest


def made_and_wrapped(make: Callable[[], Any], wrappers: Sequence[CallConfig]) -> Any:
    env = make()
    for wrapper in wrappers:
        wrap, name = _find(wrapper.name, env), references.name_of(wrapper.name)
        try:
            env = wrap(env, **wrapper.kwargs)
        except Exception as error:
            raise InputError(f"env.wrappers: {name} cannot wrap this env. {describe(error)}") from error
        if not hasattr(env, "step"):
            raise InputError(f"env.wrappers: {name} must return the wrapped env, not {type(env).__name__}.")
    return env


def _find(name: Any, env: Any) -> Callable[..., Any]:
    if references.is_code(name):
        return references.resolve(name, "env.wrappers")
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InputError(
            f"env.wrappers: {name} would be Gymnasium's, and this env is not. Write file.py:name."
        )
    module = gymnasium.wrappers.vector if isinstance(env, VectorEnv) else gymnasium.wrappers
    names = [own for own in module.__all__ if own[0].isupper()]
    if name not in names:
        raise InputError(
            f"env.wrappers: {module.__name__} has no '{name}'.{suggest(name, names)} "
            "Write any other as file.py:Class or package.module:Class."
        )
    return getattr(module, name)
