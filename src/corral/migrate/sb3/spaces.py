"""Comparing the env's spaces with the text that a zip keeps beside its pickled ones."""

import re
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corral.control.envs.base import AgentSpec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.core.log import log

# An entry in the repr of a dict, or of an OrderedDict as a list of pairs.
_DICT_ENTRY = re.compile(r"""['"]([^'"]*)['"][:,] (Box|Discrete|MultiDiscrete|MultiBinary)\(""")
_FIX = "Give the env.id, env.kwargs and env.wrappers that it was trained with."


def check_spaces(data: dict[str, Any], spec: AgentSpec) -> None:
    observations, actions = spec.observation_codec.space, spec.action_codec.space
    for _, part, image in spec.observation_codec.leaves:
        # Each library rescales and transposes what it takes for an image.
        if image or (len(part.shape or ()) == 3 and part.dtype == np.uint8):
            raise InputError(f"The env observes an image, {part}, and only policies of vectors are imported.")
    for space in (actions, *(part for _, part, _ in spec.observation_codec.leaves)):
        if np.any(getattr(space, "start", 0)):
            raise InputError(f"The env's {space} does not start at 0, which Stable-Baselines3 assumes.")
    for role, space in (("observation", observations), ("action", actions)):
        saved, given = _describe_saved(data[f"{role}_space"]), _describe(space)
        if saved != given:
            raise InputError(f"Its {role} space is {saved}, and the env's is {given}. {_FIX}")
    if bounds := _other_bounds(data["action_space"], actions):
        raise InputError(f"Its actions run from {bounds}, and the env's are {actions}. {_FIX}")
    if bounds := _other_bounds(data["observation_space"], observations):
        log.warning(
            f"The model's observations run from {bounds}, and the env's are {observations}. "
            f"If this is another env, the policy acts wrongly. {_FIX}"
        )


def saved_columns(data: dict[str, Any], codec: ObservationCodec) -> list[int]:
    """For each input of Corral's network, the saved network's. A Dict's keys may be in another order."""
    if not isinstance(codec.space, spaces.Dict):
        return list(range(codec.size))
    columns, start = {}, 0
    for key in _saved_parts(data["observation_space"]):
        stop = start + spaces.flatdim(codec.space[key])
        columns[key], start = range(start, stop), stop
    return [column for key in codec.space for column in columns[key]]


def _describe(space: Space) -> str:
    """The kind and the sizes, in the words of `_describe_saved`."""
    if isinstance(space, spaces.Dict):
        return _describe_dict({key: _describe(part) for key, part in space.items()})
    if isinstance(space, spaces.Discrete):
        return _sized("Discrete", space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return _sized("MultiDiscrete", space.nvec)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _sized("Box" if isinstance(space, spaces.Box) else "MultiBinary", space.shape)
    return str(space)


def _describe_saved(saved: dict[str, Any]) -> str:
    kind = saved[":type:"].removesuffix("'>").rpartition(".")[2]
    if kind == "Dict":
        return _describe_dict(_saved_parts(saved))
    sizes = {"Discrete": "n", "MultiDiscrete": "nvec"}.get(kind, "_shape")
    return _sized(kind, saved[sizes])


def _saved_parts(saved: dict[str, Any]) -> dict[str, str]:
    """A Dict's parts, in the order in which its network reads them."""
    _, *pieces = _DICT_ENTRY.split(saved["spaces"])
    parts = {}
    for key, kind, arguments in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        # As in Box(-1.0, 1.0, (3,), float32), and Discrete(3, dtype=int32).
        sizes = arguments.partition("(")[2] if kind == "Box" else arguments
        parts[key] = _sized(kind, re.split(r"[a-z)]", sizes)[0])
    return parts


def _describe_dict(parts: dict[str, str]) -> str:
    return f"Dict({', '.join(sorted(f'{key}: {part}' for key, part in parts.items()))})"


def _sized(kind: str, sizes: object) -> str:
    numbers = re.findall(r"\d+", str(sizes))
    return f"{kind}({', '.join(numbers)})"


def _other_bounds(saved: dict[str, Any], space: Space) -> str | None:
    """A saved Box's bounds, if they are not those of `space`."""
    if not isinstance(space, spaces.Box):
        return None
    for text, bound in ((saved["low"], space.low), (saved["high"], space.high)):
        if "..." in text or space.dtype == np.bool_:  # NumPy abridges a long array.
            continue
        numbers = np.array(re.findall(r"[^\s\[\]]+", text), float)
        if not np.allclose(numbers, bound.ravel(), rtol=1e-3):  # The text is rounded.
            return " ".join(f"{saved['low']} to {saved['high']}".split())
    return None
