"""Gymnasium spaces as plain data, so that a policy loads without its env and without pickle."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corral.core.errors import InputError
from corral.core.protocols import State


def space_to_state(space: Space) -> State:
    match space:
        case spaces.Box():
            return {"type": "Box", "low": space.low, "high": space.high}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": np.asarray(space.start, space.dtype)}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "characters": "".join(space.character_list), **lengths}
        case spaces.Dict():
            parts = list(map(space_to_state, space.values()))
            return {"type": "Dict", "keys": list(space.keys()), "parts": parts}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": list(map(space_to_state, space.spaces))}
        case spaces.OneOf():
            return {"type": "OneOf", "parts": list(map(space_to_state, space.spaces))}
    raise InputError(
        f"The env's space {space} has no flat form of a fixed size. Wrap the env to give a Box, "
        "for example with gymnasium.wrappers.TransformObservation."
    )


def space_from_state(state: State) -> Space:
    parts = [space_from_state(part) for part in state.get("parts", ())]
    match state["type"]:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=state["low"].dtype)
        case "Discrete":
            return spaces.Discrete(state["n"], start=int(state["start"]), dtype=state["start"].dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], start=state["start"], dtype=state["nvec"].dtype)
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Text":
            shortest, longest = state["min_length"], state["max_length"]
            return spaces.Text(longest, min_length=shortest, charset=state["characters"])
        case "Dict":
            return spaces.Dict(list(zip(state["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case "OneOf":
            return spaces.OneOf(parts)
    raise InputError(f"The policy has a space of the unknown type {state['type']!r}. Upgrade Corral.")


def layout(space: Space) -> Any:
    """What a network depends on in an observation space: everything but the bounds."""
    if isinstance(space, spaces.Dict):
        return [(key, layout(part)) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [layout(part) for part in space]
    return space.shape if isinstance(space, spaces.Box) else space
