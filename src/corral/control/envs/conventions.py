"""Where envs put their masks and their success, and the check that what they give is finite."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy import ndarray

from corral.core.errors import Diverged
from corral.core.log import warn_once

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
STACK_ATTRIBUTE = "stack_size"  # Of Gymnasium's FrameStackObservation.
SUCCESS_KEYS = ("is_success", "success")
ONE_FOR_EACH_ENV = "A vector env must give one observation and one reward for each of its envs."
STRAY_MASK = (
    f"The env gives info['{MASK_KEY}'] from step() but not from reset(). Give it from both, "
    "or set env.action_masks=false."
)


def is_success(flag: Any) -> bool:
    """Whether a value of `info["success"]` means success. With a flag for each goal, all must be reached."""
    if isinstance(flag, bool | np.bool_ | None):
        return bool(flag)
    if isinstance(flag, Mapping):
        flag = list(flag.values())
    if hasattr(flag, "tolist"):  # An array or a tensor.
        flag = flag.tolist()
    if isinstance(flag, list | tuple):
        return bool(flag) and all(map(is_success, flag))
    if not isinstance(flag, Real):
        warn_once(f"The env's success is a {type(flag).__name__}, which counts as 0. Give true or false.")
        return False
    return float(flag) >= 1  # A share of the way, or NaN, is no success.


def success_in(info: Mapping[str, Any]) -> bool | None:
    """What one env's info says of success, or None if it says nothing."""
    for key in SUCCESS_KEYS:
        if key in info:
            return is_success(info[key])
    return None


def check_finite(values: ndarray, name: str, lengths: ndarray) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:
        where = tuple(np.argwhere(~np.isfinite(values))[0])
        entry = f" (entry {where[1]})" if len(where) > 1 else ""
        raise Diverged(
            f"Env {where[0]} returned {values[where]} in its {name}{entry}, "
            f"{lengths[where[0]]} steps into an episode. It must return finite numbers."
        )
