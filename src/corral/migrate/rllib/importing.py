"""Reading an experiment file, and writing what came of it."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from corral.core import recipes, references, yaml
from corral.core.config import CONFIG_FORMAT
from corral.core.errors import InputError, describe, suggest
from corral.core.section import flattened
from corral.migrate.rllib import envs
from corral.migrate.rllib.algorithms import TRANSLATORS
from corral.migrate.rllib.settings import RLlibKeys
from corral.regress.suite import SUITE_FORMAT, Case
from corral.runtime.storage import files

MAX_GRID = 100
_REWARDS = tuple(
    f"{phase}{group}{name}"
    for phase in ("", "evaluation/")
    for group in ("", "sampler_results/", "env_runners/")
    for name in ("episode_reward_mean", "episode_return_mean")
)
_STEPS = ("timesteps_total", "num_env_steps_sampled", "num_env_steps_sampled_lifetime")
_STEPS_WITHOUT_A_LIMIT = 1_000_000


class Imported(NamedTuple):
    recipe: dict[str, Any]
    case: dict[str, Any]
    lines: list[str]


def import_experiments(file: Path, out: Path, factories: Mapping[str, str]) -> str:
    """Write a recipe for each experiment that Corral can run, a suite, and the notes, which it returns."""
    factories = {name: references.anchor(factory, Path.cwd()) for name, factory in factories.items()}
    experiments = dict(_experiments(file))
    if not experiments:
        raise InputError(f"{file} holds no experiment.")
    names = {str(_env_of(experiment)) for experiment in experiments.values()}
    if unused := [name for name in factories if name not in names]:
        raise InputError(f"--env names '{unused[0]}', which no experiment uses.{suggest(unused[0], names)}")
    for factory in factories.values():
        if (source := references.file_of(factory)) and not source.is_file():
            raise InputError(f"--env names the file {source}, which does not exist.")
    imported, lines = {}, []
    for name, experiment in experiments.items():
        try:
            imported[name] = _translate(experiment, factories)
            lines += [f"{name}: {out / name}.yaml", *imported[name].lines, ""]
        except InputError as error:
            lines += [f"{name}: not imported. {error}", ""]
        except (TypeError, ValueError, ArithmeticError, LookupError) as error:
            lines += [f"{name}: not imported. A value has the wrong form. {describe(error)}", ""]
    notes = "\n".join(lines).rstrip()
    if not imported:
        raise InputError(notes)
    cases = [{"name": name, "recipe": f"{name}.yaml", **entry.case} for name, entry in imported.items()]
    with files.atomic_output(out) as folder:
        folder.mkdir()
        for name, entry in imported.items():
            (folder / f"{name}.yaml").write_text(yaml.dump(entry.recipe), encoding="utf-8")
        suite = {"format": SUITE_FORMAT, "cases": cases}
        (folder / "suite.yaml").write_text(yaml.dump(suite), encoding="utf-8")
        (folder / "notes.txt").write_text(notes + "\n", encoding="utf-8")
    return f"{notes}\n\nTry them with: corral regress {out / 'suite.yaml'} --smoke"


def _experiments(file: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each under a name that is safe for a file, with every `grid_search` written out."""
    if file.suffix.lower() == ".py":
        raise InputError(f"{file} is Python, which is not run. Write its config as a YAML experiment.")
    taken = {"suite"}
    for title, experiment in recipes.read_layer(file).items():
        if not isinstance(experiment, Mapping) or "run" not in experiment:
            raise InputError(f"{file} must map each experiment's name to its env, run, stop and config.")
        grids = [values for key, values in flattened(experiment) if key.endswith("grid_search")]
        count = math.prod(len(values) for values in grids if isinstance(values, list))
        if count > MAX_GRID:
            raise InputError(f"{title} is a grid of {count:,} experiments, past the limit of {MAX_GRID}.")
        stem = re.sub(r"[^\w-]+", "-", str(title)).strip("-")[:100] or "experiment"
        for point in _grid(experiment):
            numbered = [f"{stem}-{number}" for number in range(1, len(taken) + 2)]
            candidates = [stem, *numbered] if count == 1 else numbered
            name = next(name for name in candidates if name.lower() not in taken)
            taken.add(name.lower())
            yield name, point


def _grid(value: Any) -> list[Any]:
    if not isinstance(value, Mapping):
        return [value]
    if isinstance(value.get("grid_search"), list):
        return value["grid_search"]
    return [dict(zip(value, point, strict=True)) for point in product(*map(_grid, value.values()))]


def _env_of(experiment: Mapping[str, Any]) -> Any:
    config = experiment.get("config")
    return experiment.get("env") or (config.get("env") if isinstance(config, Mapping) else None)


def _translate(experiment: Mapping[str, Any], factories: Mapping[str, str]) -> Imported:
    run = str(experiment["run"]).removeprefix("contrib/").upper()
    env = _env_of(experiment)
    if run not in TRANSLATORS:
        raise InputError(f"Corral has no {experiment['run']}. It imports {', '.join(TRANSLATORS)}.")
    if not isinstance(env, str):
        raise InputError("It names no env.")
    groups = ("config", "stop", "pass_criteria")
    config, stop, criteria = (RLlibKeys(experiment.get(group), group) for group in groups)
    config.take("env", None)
    recipe, side = envs.translate(env, config, factories)
    recipe |= TRANSLATORS[run](config, side)
    reward, steps, seconds = stop.first(*_REWARDS), stop.first(*_STEPS), stop.first("time_total_s")
    bar = {"reward": criteria.first(*_REWARDS), "within_steps": criteria.first(*_STEPS) or steps}
    bar["reward"] = reward if bar["reward"] is None else bar["reward"]
    notes = []
    steps = steps or bar["within_steps"]
    if not (steps or seconds):
        steps = _STEPS_WITHOUT_A_LIMIT
        notes.append(f"It sets no limit of steps or time, so it stops at {steps:,} steps.")
    recipe["stop"] = {"steps": steps, "seconds": seconds, "reward": reward}
    recipe["seed"] = config.first("seed") or 0
    checked: Any = recipes.config_from(recipe)
    notes += envs.review(checked.env, recipe["algorithm"])
    nested = checked.layered(recipe)
    recipe = {"format": CONFIG_FORMAT, "algorithm": recipe["algorithm"], **nested}
    env_id = recipe["env"]["id"]
    if envs.is_unknown(env_id):
        notes.append(f"The env '{env}' looks like a registered name. Give --env {env}=file.py:function.")
    elif env_id != env:
        aside = " It gets env_config as keyword arguments." if references.is_reference(env_id) else ""
        notes.append(f"The env {env} is now {env_id}.{aside}")
    others = {key: value for key, value in experiment.items() if key not in ("env", "run", *groups)}
    lost = {**dict(flattened(others)), **config.unread(), **stop.unread(), **criteria.unread()}
    lines = [*(f"  {note}" for note in notes), *_listed("RLlib's defaults, filled in", config.defaults)]
    case: dict[str, Any] = {"pass": {key: value for key, value in bar.items() if value is not None}}
    case["timeout_seconds"] = min(2 * seconds + 600, 10**6) if seconds else 86_400
    if reward is not None:  # Stopping when a few episodes touch the bar would often leave the score under it.
        case["overrides"] = {"stop.reward": None}
    Case.of({"name": run, "recipe": run, **case})
    return Imported(recipe, case, [*lines, *_listed("Not carried over", lost)])


def _listed(title: str, values: Mapping[str, Any]) -> list[str]:
    rows = [f"    {key}: {yaml.dump(value, inline=True).strip()}" for key, value in values.items()]
    return [f"  {title}:", *rows] if rows else []
