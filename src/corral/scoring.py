"""The score of a stored run on fresh episodes, with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any

from corral.core.errors import InputError
from corral.core.protocols import outcomes_of
from corral.runtime.policies import restored
from corral.runtime.run import PathLike, RunFolder
from corral.runtime.seeds import derive_seed

DEFAULT_EPISODES = 100
_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Score:
    mean: float
    low: float | None
    """With `high`, the 95% interval of the mean. One episode gives none."""
    high: float | None
    episodes: int
    metric: str
    """The run's `eval.metric`, which the three figures are of."""
    means: dict[str, float]
    """The mean of every metric."""
    checkpoint: str
    steps: int
    """How long that checkpoint was trained."""


def evaluate(
    run: PathLike,
    /,
    *,
    episodes: int | None = None,
    checkpoint: PathLike = "best",
    video: PathLike | None = None,
    **overrides: Any,
) -> Score:
    """Score a run on episodes (100 by default) that played no part in training or in choosing the best."""
    config = RunFolder.open(run).read_config({"device": "auto", **overrides})
    if episodes is None:
        asked = type(config).layered(overrides).get("eval", {})
        episodes = config.eval.episodes if "episodes" in asked else DEFAULT_EPISODES
    if not isinstance(episodes, Integral) or episodes < 1:
        raise InputError(f"episodes must be a whole number, at least 1 (got {episodes}).")
    with restored(config, run, checkpoint) as (algorithm, found):
        seed = derive_seed(config.seed, "held out")
        if video is not None:
            algorithm.film(Path(video).expanduser(), seed)
        outcomes = algorithm.evaluate(episodes, seed)
    metric = config.eval.metric
    low, high = mean_interval(outcomes_of(metric, outcomes))
    means = {name: fmean(values) for name, values in outcomes.items()}
    return Score(
        means[metric], low, high, len(outcomes[metric]), metric, means, str(found.path), found.manifest.steps
    )


def mean_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """95%: Student's t, or Wilson's for outcomes of 0 and 1, where 100 wins in 100 are still no certainty."""
    from scipy.special import stdtrit

    count, mean = len(values), fmean(values)
    if count < 2:
        return None, None
    if set(values) <= {0, 1}:
        z = NormalDist().inv_cdf(_UPPER_QUANTILE)
        center = (count * mean + z**2 / 2) / (count + z**2)
        margin = z * math.sqrt(count * mean * (1 - mean) + z**2 / 4) / (count + z**2)
        return max(min(center - margin, mean), 0.0), min(max(center + margin, mean), 1.0)
    margin = float(stdtrit(count - 1, _UPPER_QUANTILE)) * stdev(values) / math.sqrt(count)
    return mean - margin, mean + margin
