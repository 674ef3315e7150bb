"""The verbs that make and use runs. Each imports its work late, so that `--help` is quick."""

import dataclasses
import json as json_format
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from corral.cli.common import across_seeds, config_changes, stdout_to_stderr
from corral.core.errors import InputError
from corral.core.log import log, rounded
from corral.runtime import ranks

if TYPE_CHECKING:
    from corral.scoring import Score


def train(
    recipe: str,
    /,
    *overrides: str,
    out: Path | None = None,
    seeds: str | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    no_trust_code: bool = False,
) -> None:
    """Train a policy, and print its run folder.

    Args:
        recipe: A built-in recipe, a YAML file, or an algorithm's name for its defaults.
        overrides: Config keys, as in env.id=Acrobot-v1 stop.steps=1e6. Values are YAML.
        out: The new run's folder. By default runs/NAME.
        seeds: Train once for each, as in 0,1,2, into OUT/seed-N.
        jobs: How many seeds train at once. By default as many as the cores allow.
        dry_run: Check the config and the env, print the resolved config, and write nothing.
        no_trust_code: Refuse a recipe that names code, instead of importing it.
    """
    from corral import pipeline, preflight
    from corral.core.recipes import load_config
    from corral.parallel import seeds as parallel
    from corral.runtime.monitoring.trackers import trackers
    from corral.runtime.storage.run import RunFolder, unused_path
    from corral.runtime.storage.seeds import SeedsFolder

    changes = config_changes(overrides, reserved=[])
    config = load_config(recipe, trust_code=not no_trust_code, **changes)
    plans = [(config, out)]
    if seeds is not None:
        if "seed" in changes:
            raise InputError("Give either seed= or --seeds, not both.")
        parent = SeedsFolder(out or ranks.on_leader(lambda: unused_path(config.label())))
        RunFolder(parent.path).refuse_if_run()
        plans = [(config.replace(seed=seed), parent.run_path(seed)) for seed in _parse_seeds(seeds)]
        jobs = parallel.pool_size(config, jobs)
    elif jobs is not None:
        raise InputError(
            "--jobs says how many seeds train at once, so it needs --seeds, as in --seeds 0,1,2."
        )
    for _, folder in plans:
        if folder is not None:
            RunFolder(folder).refuse_if_occupied()
    if dry_run:
        with stdout_to_stderr():
            trackers(config.log)
            preflight.check(config)
            log.info("The checks passed, and nothing was written. This is the config:")
        print("---\n".join(planned.replace(name=planned.label()).to_yaml() for planned, _ in plans), end="")
        return
    if seeds is None:
        with stdout_to_stderr():
            run = pipeline.train(config, out)
        if ranks.is_leader():
            print(run.path, flush=True)
        return
    with closing(parallel.train(parent, [planned for planned, _ in plans], jobs)) as finished:
        while True:
            with stdout_to_stderr():
                path = next(finished, None)
            if path is None:
                break
            if ranks.is_leader():
                print(path, flush=True)


def resume(run: Path, /, *overrides: str, jobs: int | None = None, no_trust_code: bool = False) -> None:
    """Go on from a run's latest checkpoint.

    Args:
        run: The run's folder, or a folder of seeds.
        overrides: Config keys to change. stop.steps=N extends a finished run.
        jobs: How many seeds train at once. By default as many as the cores allow.
        no_trust_code: Refuse a run that names code, instead of importing it.
    """
    from corral import pipeline
    from corral.parallel import seeds
    from corral.runtime.storage.seeds import SeedsFolder

    changes = config_changes(overrides, reserved=["callbacks"])
    if (folder := SeedsFolder(run)).exists():
        seeds.resume(folder, changes, jobs, trust_code=not no_trust_code)
    elif jobs is not None:
        raise InputError(f"--jobs is for a folder of seeds, and {run} is none. Leave it out.")
    else:
        pipeline.resume(run, trust_code=not no_trust_code, **changes)


def evaluate(
    run: Path,
    /,
    *overrides: str,
    episodes: int | None = None,
    checkpoint: str = "best",
    json: bool = False,
    video: Path | None = None,
    render: bool = False,
    completions: Path | None = None,
    no_trust_code: bool = False,
) -> None:
    """Score a run's policy on fresh episodes.

    Args:
        run: The run's folder, a folder of seeds, or a language model's recipe, to score it untrained.
        overrides: Config keys to change for this evaluation, as in env.kwargs.g=5.
        episodes: How many to play. By default 100, or for a recipe every prompt.
        checkpoint: best, latest, warm_start, or a checkpoint's folder.
        json: Print one JSON object.
        video: Also write one episode to this new .mp4 or .gif.
        render: First show episodes in a window, until you close it.
        completions: Also write a language model's completions and their scores to this new .jsonl.
        no_trust_code: Refuse a run that names code, instead of importing it.
    """
    from corral import scoring

    changes = config_changes(overrides, reserved=["episodes", "checkpoint", "video", "render", "completions"])
    with stdout_to_stderr():
        score = scoring.evaluate(
            run,
            episodes=episodes,
            checkpoint=checkpoint,
            video=video,
            render=render,
            completions=completions,
            trust_code=not no_trust_code,
            **changes,
        )
    if not ranks.is_leader():
        return
    if json:
        print(json_format.dumps(dataclasses.asdict(score)))
    elif isinstance(score, scoring.SeedsScore):
        for seed, own in score.seeds.items():
            print(f"seed {seed}: {_in_words(own)}")
        print(across_seeds(score.metric, score.mean, score.low, score.high, len(score.seeds)))
    else:
        print(_in_words(score))
    if not json:
        for line in _details(score):
            print(line)


def export(
    run: Path,
    /,
    *,
    out: Path,
    checkpoint: str = "best",
    merge_lora: bool = False,
    no_trust_code: bool = False,
) -> None:
    """Write a policy for use without Corral: ONNX, or for a language model a transformers folder.

    Args:
        run: The run's folder.
        out: The new file, as in policy.onnx, or for a language model the new folder.
        checkpoint: best, latest, or a checkpoint's folder.
        merge_lora: Write a whole model with LoRA merged in, instead of the adapter alone.
        no_trust_code: Refuse a run that names code, instead of importing it.
    """
    from corral.runtime.storage import policies

    with stdout_to_stderr():
        paths = policies.export(
            run, out, checkpoint=checkpoint, merge_lora=merge_lora, trust_code=not no_trust_code
        )
    print(*paths, sep="\n")


def _details(score: "Score") -> Iterator[str]:
    means = score.means
    returns = [name for name in means if name.startswith("return")]
    if len(returns) > 1:
        yield ", ".join(f"{name} {rounded(means[name])}" for name in returns if name != score.metric)
    if "completion_length" in means:
        yield ", ".join(f"{name} {rounded(mean)}" for name, mean in means.items() if name != score.metric)
    pairings = [name.removeprefix("win_as_") for name in means if name.startswith("win_as_")]
    for pairing in sorted(pairings, key=lambda own: "_against_" in own):
        shares = (f"{ending} {means[f'{ending}_as_{pairing}']:.1%}" for ending in ("win", "draw", "loss"))
        yield f"as {pairing.replace('_against_', ' against ')}: {', '.join(shares)}"


def _in_words(score: "Score") -> str:
    if score.low is None:
        return f"{score.metric} {rounded(score.mean)} in one episode"
    interval = f"95% interval {rounded(score.low)} to {rounded(score.high)}"
    return f"{score.metric} {rounded(score.mean)} ({interval}) over {score.episodes} episodes"


def _parse_seeds(text: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) <= 10 for word in words):
        raise InputError(f"--seeds takes whole numbers with commas between them, as in 0,1,2 (got '{text}').")
    seeds = list(map(int, words))
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds names a seed twice (got '{text}').")
    return seeds
