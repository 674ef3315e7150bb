"""Logs for the built-in suites' cases of BC and IQL."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from corral.core.errors import require_extra

_ENV, _EPISODES, _RIGHT_SHARE = "CartPole-v1", 300, 0.65


def setup(folder: Path) -> dict[str, Any]:
    """The overrides of a run on the logs of a player who pushes the right way more often than not."""
    require_extra("ope", "A case that learns from logs")
    import polars as pl

    env, rng, rows = gymnasium.make(_ENV), np.random.default_rng(0), []
    for episode in range(_EPISODES):
        (obs, _), is_over = env.reset(seed=episode), False
        while not is_over:
            action = int((obs[2] + obs[3] / 2 > 0) == (rng.random() < _RIGHT_SHARE))
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs.tolist(), action, reward, terminated, truncated))
            obs, is_over = after, terminated or truncated
    names = ["obs", "action", "reward", "terminated", "truncated"]
    pl.DataFrame(rows, names, orient="row").write_parquet(file := folder / "cartpole.parquet")
    return {"logs": str(file), "env": _ENV}
