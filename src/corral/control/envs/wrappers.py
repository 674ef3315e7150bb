"""Putting `env.wrappers` around an env, and reaching its attributes through any wrappers."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from corral.core import references
from corral.core.config import CallConfig
from corral.core.errors import InputError, describe, suggest

_INNER_KEYS = {"env", "aec_env"}  # Where the wrappers of Gymnasium and PettingZoo keep their env.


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


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A result for each env within `env`."""
    holder = _holder_of(env, name)
    if holder is None:
        return list(env.unwrapped.call(name, *args, **kwargs))
    found = getattr(holder, name)
    if not callable(found) and (args or kwargs):
        raise InputError(
            f"The env's {name} is no method, and takes no arguments. To change it, use set_attr."
        )
    return [found(*args, **kwargs) if callable(found) else found]


def set_attr(env: Any, name: str, value: Any) -> None:
    holder = _holder_of(env, name)
    if holder is None:  # A list would be taken as a value for each env.
        env.unwrapped.set_attr(name, [deepcopy(value) for _ in range(env.num_envs)])
    elif inspect.isroutine(getattr(holder, name)):
        raise InputError(
            f"The env's {name} is a method, which setting would replace. Call it from a callback."
        )
    else:
        try:
            setattr(holder, name, deepcopy(value))
        except AttributeError as error:
            raise InputError(f"The env's {name} cannot be set: {error}.") from error


def _holder_of(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute, or None for the envs inside one of Gymnasium's batches."""
    inner, layers = env.unwrapped, [env]
    is_batch = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    if is_batch and all(inner.call("has_wrapper_attr", name)):
        return None
    while layers[-1] is not inner and (keys := _INNER_KEYS & vars(layers[-1]).keys()):
        layers.append(getattr(layers[-1], min(keys)))
    # Not hasattr: some wrappers pass on what is read from them, and keep what is written.
    names = {own: layer for layer in reversed([*layers, inner]) for own in dir(layer)}
    if name not in names:
        raise InputError(f"The env has no attribute '{name}'.{suggest(name, names)}")
    return names[name]
