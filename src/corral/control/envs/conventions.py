"""Where envs put their masks and their success, and the check that what they give is finite."""

import numpy as np
from numpy import ndarray

from corral.core.errors import Diverged

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
STACK_ATTRIBUTE = "stack_size"  # Of Gymnasium's FrameStackObservation.
SUCCESS_KEYS = ("is_success", "success")
STRAY_MASK = (
    f"The env gives info['{MASK_KEY}'] from step() but not from reset(). Give it from both, "
    "or set env.action_masks=false."
)


def check_finite(values: ndarray, name: str, lengths: ndarray) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:
        where = tuple(np.argwhere(~np.isfinite(values))[0])
        entry = f" (entry {where[1]})" if len(where) > 1 else ""
        raise Diverged(
            f"Env {where[0]} returned {values[where]} in its {name}{entry}, "
            f"{lengths[where[0]]} steps into an episode. It must return finite numbers."
        )
