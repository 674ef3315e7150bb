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
from corral.core.log import log
from corral.core.protocols import Outcomes, outcomes_of
from corral.functional.intervals import mean_interval
from corral.runtime.parts import parts_of
from corral.runtime.seeds import derive_seed
from corral.runtime.storage.policies import restored
from corral.runtime.storage.run import PathLike, RunFolder
from corral.runtime.storage.seeds import SeedsFolder
from corral.runtime.storage.settings import Settings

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


@dataclass(frozen=True)
class SeedsScore(Score):
    """Of a folder of seeds. The figures are of the seeds' means, and `episodes` is each seed's number.

    `checkpoint` is `best` or `latest`, and `steps` the fewest that any of those checkpoints was trained.
    """

    seeds: dict[int, Score]


def evaluate(
    run: PathLike,
    /,
    *,
    episodes: int | None = None,
    checkpoint: PathLike = "best",
    video: PathLike | None = None,
    render: bool = False,
    trust_code: bool = True,
    **overrides: Any,
) -> Score:
    """Score a run on episodes (100 by default) that played no part in training or in choosing the best.

    Given a folder of seeds, it scores each, and the interval is across them.
    """
    if (folder := SeedsFolder(run)).exists():
        _refuse_what_needs_one_run(folder, checkpoint, is_drawn=render or video is not None)
        return _across_seeds(
            {
                seed: evaluate(
                    path, episodes=episodes, checkpoint=checkpoint, trust_code=trust_code, **overrides
                )
                for seed, path in _poolable_runs(folder, overrides, trust_code).items()
            },
            str(checkpoint),
        )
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
    if render and video is not None:
        raise InputError("A video is drawn off screen. Give either --render or --video.")
    with _rendering(video), restored(config, run, checkpoint) as (algorithm, found):
        seed = derive_seed(config.seed, "held out")
        if video is not None:
            _env_evaluator(algorithm, "make a video of").record_video(expanded(video), seed)
        if render:
            _env_evaluator(algorithm, "render").watch(episodes, seed)
        for part in parts_of(algorithm):
            if hasattr(part, "recall_run"):
                part.recall_run(RunFolder.open(run).stored_config())
        outcomes = algorithm.evaluate(episodes, seed)
        for part in parts_of(algorithm):
            if hasattr(part, "point_out_sampling"):
                part.point_out_sampling(outcomes, seed)
    metric = config.eval.metric
    low, high = mean_interval(outcomes_of(metric, outcomes))
    means = {name: fmean(values) for name, values in outcomes.items()}
    count, steps = len(outcomes[metric]), found.manifest.steps
    return Score(means[metric], low, high, count, metric, means, str(found.path), steps)


def _refuse_what_needs_one_run(folder: SeedsFolder, checkpoint: PathLike, is_drawn: bool) -> None:
    if is_drawn or checkpoint not in ("best", "latest"):
        wanted = "a video or a window" if is_drawn else "a checkpoint other than best or latest"
        example = folder.run_path([*folder.begun(), *folder.waiting()][0])
        raise InputError(f"{folder.path} holds several seeds. For {wanted}, give one, such as {example}.")


def _poolable_runs(folder: SeedsFolder, overrides: dict[str, Any], trust_code: bool) -> dict[int, Path]:
    """The seeds that have a policy. Says which are missing or unfinished, since that bends the mean."""
    runs, settings, unfinished, untrained = {}, {}, [], folder.waiting()
    for seed in folder.begun():
        run = RunFolder.open(folder.run_path(seed))
        # An algorithm that has moved can only be imported by its override.
        moved = {key: value for key, value in overrides.items() if key == "algorithm"}
        config = run.read_config(moved, trust_code=trust_code, will_build=False)
        if config.seed != seed:
            raise InputError(f"{run.path} was trained with seed={config.seed}. Rename it, or move it away.")
        if not any(run.checkpoints.folder.glob("step-*")):
            untrained.append(seed)
            continue
        latest = run.checkpoints.pick("latest").manifest
        if not config.stop.reached(latest.steps, latest.seconds, latest.score):
            unfinished.append(f"seed {seed} (at {latest.steps:,} steps)")
        runs[seed], settings[seed] = run.path, _all_but_the_seed(run, config)
    how_to_resume = f"`corral resume {RunFolder(folder.path).shell_path}`"
    if not runs:
        raise InputError(f"No seed in {folder.path} has a checkpoint yet. {how_to_resume} trains them.")
    first = min(runs)
    for seed in runs:
        if changes := settings[first].differences(settings[seed]):
            raise InputError(
                f"{runs[first]} and {runs[seed]} differ in more than the seed, so they cannot be pooled: "
                f"{changes}. Evaluate each by itself."
            )
    if untrained:
        names = ", ".join(f"seed {seed}" for seed in sorted(untrained))
        log.warning(f"Left out, for want of a checkpoint: {names}. {how_to_resume} trains them.")
    if unfinished:
        log.warning(f"Counted, though short of a stop rule: {', '.join(unfinished)}.")
    return runs


def _all_but_the_seed(run: RunFolder, config: RunConfig) -> Settings:
    starts = run.record()["starts"]
    digests = starts[-1].get("digests", {}) if starts and isinstance(starts[-1], dict) else {}
    return Settings(config.replace(seed=0).to_dict(), digests)


def _across_seeds(scores: dict[int, Score], checkpoint: str) -> SeedsScore:
    each = list(scores.values())
    shared = [name for name in each[0].means if all(name in score.means for score in each)]
    means = {name: fmean(score.means[name] for score in each) for name in shared}
    low, high = mean_interval([score.mean for score in each])
    metric, episodes, steps = each[0].metric, each[0].episodes, min(score.steps for score in each)
    return SeedsScore(means[metric], low, high, episodes, metric, means, checkpoint, steps, scores)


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


def _env_evaluator(algorithm: Any, purpose: str) -> Any:
    evaluators = [part for part in parts_of(algorithm) if hasattr(part, "record_video")]
    if not evaluators:
        raise InputError(f"{type(algorithm).__name__} has no env to {purpose}.")
    return evaluators[0]
