"""Scoring a policy: during training, and afterwards on fresh episodes, with an interval."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any

from corral.control.config.base import ControlConfig
from corral.core.config import RunConfig
from corral.core.errors import InputError, expanded, require_extra
from corral.core.protocols import Outcomes, outcomes_of
from corral.functional.intervals import mean_interval
from corral.runtime.parts import parts_of
from corral.runtime.seeds import derive_seed
from corral.runtime.storage.policies import restored
from corral.runtime.storage.run import PathLike, RunFolder

DEFAULT_EPISODES = 100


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
    trust_code: bool = True,
    **overrides: Any,
) -> Score:
    """Score a run on episodes (100 by default) that played no part in training or in choosing the best."""
    config = RunFolder.open(run).config_for_playing(overrides, trust_code=trust_code)
    if isinstance(config, ControlConfig):
        for key in config.eval.env.hidden_keys(config.layered(overrides).get("env", {})):
            raise InputError(
                f"env.{key} would change nothing, as eval.env.{key} replaces it. Set that instead."
            )
    if episodes is None:
        asked = type(config).layered(overrides).get("eval", {})
        episodes = config.eval.episodes if "episodes" in asked else DEFAULT_EPISODES
    if not isinstance(episodes, Integral) or episodes < 1:
        raise InputError(f"episodes must be a whole number, at least 1 (got {episodes}).")
    with _rendering(video), restored(config, run, checkpoint) as (algorithm, found):
        seed = derive_seed(config.seed, "held out")
        if video is not None:
            _record_video(algorithm, expanded(video), seed)
        for part in parts_of(algorithm):
            if hasattr(part, "recall_run"):
                part.recall_run(RunFolder.open(run).stored_config())
        outcomes = algorithm.evaluate(episodes, seed)
    metric = config.eval.metric
    low, high = mean_interval(outcomes_of(metric, outcomes))
    means = {name: fmean(values) for name, values in outcomes.items()}
    count, steps = len(outcomes[metric]), found.manifest.steps
    return Score(means[metric], low, high, count, metric, means, str(found.path), steps)


def training_evaluator(config: RunConfig, algorithm: Any) -> Callable[[int, int], Outcomes]:
    """What judges the policy during training, given a number of episodes and a seed."""
    if not (isinstance(config, ControlConfig) and config.eval.logs.path):
        return algorithm.evaluate
    require_extra("ope", "eval.logs")
    from corral.ope.during_training import LogEvaluator

    return LogEvaluator(config, algorithm.policy)


def _rendering(video: PathLike | None) -> AbstractContextManager[None]:
    if video is None:
        return nullcontext()
    from corral.control.export.video import off_screen

    return off_screen()


def _record_video(algorithm: Any, path: Path, seed: int) -> None:
    evaluators = [part for part in parts_of(algorithm) if hasattr(part, "record_video")]
    if not evaluators:
        raise InputError(f"{type(algorithm).__name__} has no env to make a video of.")
    evaluators[0].record_video(path, seed)
