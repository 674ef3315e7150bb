"""Scoring a policy: during training, and afterwards on fresh episodes, with an interval."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any

from corral.control.config.base import ControlConfig
from corral.core import identity, registry
from corral.core.config import RunConfig
from corral.core.errors import InputError, exits_as_failures, expanded, require_extra
from corral.core.log import log, rounded
from corral.core.protocols import Outcomes, outcomes_of
from corral.core.recipes import built_in_recipes, load_config
from corral.core.section import leaves
from corral.functional.intervals import mean_interval
from corral.language.config.base import LanguageConfig
from corral.runtime import ranks
from corral.runtime.parts import parts_of
from corral.runtime.seeds import derive_seed
from corral.runtime.storage import files
from corral.runtime.storage.policies import restored
from corral.runtime.storage.run import WARM_START, PathLike, RunFolder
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
    run: PathLike | RunConfig,
    /,
    *,
    episodes: int | None = None,
    checkpoint: PathLike = "best",
    video: PathLike | None = None,
    render: bool = False,
    completions: PathLike | None = None,
    trust_code: bool = True,
    **overrides: Any,
) -> Score:
    """Score a run on episodes (100 by default) that played no part in training or in choosing the best.

    Given a folder of seeds, it scores each, and the interval is across them. Given a language model's config
    or recipe, it scores that model as it is, on every prompt. `completions` is a new file for those.
    """
    is_drawn = render or video is not None
    if isinstance(run, RunConfig) or _is_recipe(run):
        if is_drawn or checkpoint != "best":
            raise InputError("A checkpoint, a video or a window needs a run's folder, and not a recipe.")
        return _score_model(run, episodes, completions, trust_code, overrides)
    if (folder := SeedsFolder(run)).exists():
        _refuse_what_needs_one_run(folder, checkpoint, is_drawn, completions)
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
    episodes = _episodes_asked(config, episodes, overrides) or DEFAULT_EPISODES
    _point_out_edits(RunFolder.open(run), config)
    if render and video is not None:
        raise InputError("A video is drawn off screen. Give either --render or --video.")
    with (
        _completions_file(completions, config) as file,
        _rendering(video),
        restored(config, run, checkpoint) as (algorithm, found),
    ):
        seed = derive_seed(config.seed, "held out")
        if video is not None:
            _env_evaluator(algorithm, "make a video of").record_video(expanded(video), seed)
        if render:
            _env_evaluator(algorithm, "render").watch(episodes, seed)
        if isinstance(config, LanguageConfig):
            _prepare_prompts(algorithm, RunFolder.open(run), file)
        outcomes = algorithm.evaluate(episodes, seed)
        if isinstance(config, ControlConfig):
            _point_out_sampling(algorithm, outcomes, seed)
    return _score(config.eval.metric, outcomes, str(found.path), found.manifest.steps)


def _point_out_edits(run: RunFolder, config: RunConfig) -> None:
    """The score is of the code and the files as they are now, though the config names them as it did."""
    starts, stored, given = (
        run.record()["starts"],
        dict(leaves(run.stored_config())),
        dict(leaves(config.to_dict())),
    )
    start = starts[-1] if starts and isinstance(starts[-1], dict) else {}
    for kind, digests_in in ("digests", identity.digests_of_code_in), ("files", identity.digests_of_files_in):
        earlier = start[kind] if isinstance(start.get(kind), dict) else {}
        for key, digest in digests_in(config).items():
            if earlier.get(key, digest) != digest and stored.get(key) == given.get(key):
                log.info(f"What {key} names has been edited since training, and is used as it is now.")


def _prepare_prompts(algorithm: Any, run: RunFolder, completions: Path | None) -> None:
    from corral.language.evaluation import PromptEvaluator

    for evaluator in parts_of(algorithm, PromptEvaluator):
        evaluator.recall_run(run.stored_config())
        evaluator.completions_file = completions


def _point_out_sampling(algorithm: Any, outcomes: Outcomes, seed: int) -> None:
    from corral.control.team_evaluation import TeamEvaluator

    for evaluator in parts_of(algorithm, TeamEvaluator):
        evaluator.point_out_sampling(outcomes, seed)


def _is_recipe(run: PathLike) -> bool:
    name, path = os.fspath(run), expanded(run)
    is_built_in = name in built_in_recipes() or name in registry.ALGORITHMS
    is_file = path.suffix in (".yaml", ".yml") and path.is_file()
    return is_file or (is_built_in and not path.is_dir())


def _score_model(
    recipe: PathLike | RunConfig,
    episodes: int | None,
    completions: PathLike | None,
    trust_code: bool,
    overrides: dict[str, Any],
) -> Score:
    if isinstance(recipe, RunConfig):
        config = recipe.replace(**overrides)
    else:
        config = load_config(recipe, trust_code=trust_code, **overrides)
    if not isinstance(config, LanguageConfig):
        raise InputError(
            f"{config.label()} is a recipe, and has no policy yet. Train it, and give the run's folder."
        )
    episodes = _episodes_asked(config, episodes, overrides)
    registry.require_extra_of("language")
    from corral.language.benchmark import score_model

    with _completions_file(completions, config) as file, exits_as_failures():
        outcomes = score_model(config, episodes, file)
    return _score(config.eval.metric, outcomes, config.init_from or config.model.name, steps=0)


def _episodes_asked(config: RunConfig, episodes: int | None, overrides: dict[str, Any]) -> int | None:
    if episodes is None and "episodes" in type(config).layered(overrides).get("eval", {}):
        episodes = config.eval.episodes
    if episodes is not None and (not isinstance(episodes, Integral) or episodes < 1):
        raise InputError(f"episodes must be a whole number, at least 1 (got {episodes}).")
    return episodes


@contextmanager
def _completions_file(path: PathLike | None, config: RunConfig) -> Iterator[Path | None]:
    """It is written as scoring goes, so that a failure loses none that were done."""
    if path is None:
        yield None
        return
    if not (isinstance(config, LanguageConfig) and config.is_rewarded()):
        raise InputError("Only a language model that has rewards gives completions to save.")
    file = expanded(path)

    def create() -> None:
        if file.exists():
            raise InputError(f"{file} already exists. Give the completions a new path.")
        with files.writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()

    ranks.on_leader(create)
    try:
        yield file
    finally:
        if ranks.is_leader() and not file.stat().st_size:
            file.unlink()


def _score(metric: str, outcomes: Outcomes, checkpoint: str, steps: int) -> Score:
    values = outcomes_of(metric, outcomes)
    low, high = mean_interval(values)
    if len(values) > 1 and len(set(values)) == 1:
        log.info(
            f"Every episode scored {rounded(values[0])}. "
            + (
                "The interval takes that for a success rate, whose outcomes are 0 and 1."
                if values[0] in (0, 1)
                else f"The interval cannot show an outcome that is too rare to come in {len(values)}."
            )
        )
    means = {name: fmean(values) for name, values in outcomes.items()}
    return Score(means[metric], low, high, len(outcomes[metric]), metric, means, checkpoint, steps)


def _refuse_what_needs_one_run(
    folder: SeedsFolder, checkpoint: PathLike, is_drawn: bool, completions: PathLike | None
) -> None:
    needs = {
        "a video or a window": is_drawn,
        "a file of completions": completions is not None,
        "a checkpoint other than best or latest": checkpoint not in ("best", "latest", WARM_START),
    }
    for wanted in (name for name, is_asked in needs.items() if is_asked):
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
    if not (isinstance(config, ControlConfig) and config.evaluates_on_logs()):
        return algorithm.evaluate
    require_extra("ope", "eval.logs")
    from corral.ope.during_training import LogEvaluator

    return LogEvaluator(config, algorithm)


def _rendering(video: PathLike | None) -> AbstractContextManager[None]:
    if video is None:
        return nullcontext()
    from corral.control.export.video import off_screen

    return off_screen()


def _env_evaluator(algorithm: Any, purpose: str) -> Any:
    from corral.control.evaluation import EnvEvaluator

    evaluators = parts_of(algorithm, EnvEvaluator)
    if not evaluators:
        raise InputError(f"{type(algorithm).__name__} has no env to {purpose}.")
    return evaluators[0]
