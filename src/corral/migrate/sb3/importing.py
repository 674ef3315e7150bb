"""Writing a saved model as a run, and saying what came of it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from corral.control.envs.make import one_python_env
from corral.core import recipes
from corral.core.errors import InputError
from corral.core.log import log, rounded
from corral.core.protocols import Metrics, outcomes_of
from corral.migrate.sb3 import networks, spaces, support
from corral.migrate.sb3.archive import SavedModel, read_model
from corral.migrate.sb3.settings import Settings
from corral.migrate.sb3.vecnormalize import Statistics, read_statistics
from corral.runtime.algorithm import Algorithm
from corral.runtime.storage import files
from corral.runtime.storage.checkpoints import Manifest
from corral.runtime.storage.run import RunFolder
from corral.runtime.storage.tasks import Tasks
from corral.scoring import training_evaluator

_ALGORITHMS = {"PPO": "ppo", "A2C": "a3c", "DQN": "dqn", "SAC": "sac"}
_ON_POLICY = ("PPO", "A2C")
_FIXED_BY_THE_FILE = ("algorithm", "model", "init_from", "normalize_observations", "normalize_rewards")
_GIVE_STATISTICS = "import it again with --vecnormalize and the file that VecNormalize.save wrote"


def import_model(file: Path, out: Path, overrides: Mapping[str, Any], vecnormalize: Path | None) -> str:
    """Write the run `out`, with the saved model as its checkpoint at step 0. Returns the notes on it."""
    _check_overrides(overrides)
    RunFolder(out).refuse_if_occupied()
    with _reading(file):
        model = read_model(file)
        algorithm = support.algorithm_of(model.data)
        support.check_policy(model)
        shape: dict[str, Any] = {
            "algorithm": _ALGORITHMS[algorithm],
            "model": networks.model_keys(model, algorithm),
        }

    # The spaces come first, since the statistics need them, and the settings need the statistics.
    config: Any = recipes.config_from(shape, {key: overrides[key] for key in overrides if _is_env(key)})
    with closing(one_python_env(config)) as envs, _reading(file):
        spaces.check_spaces(model.data, envs.spec)
    statistics = read_statistics(vecnormalize, envs.spec.observation_codec) if vecnormalize else Statistics()
    shape["normalize_observations"] = statistics.observations is not None
    if algorithm in _ON_POLICY:
        shape["normalize_rewards"] = statistics.returns is not None
    with _reading(file):
        settings = Settings(model, algorithm, statistics.reward_unit())
    config = recipes.config_from(shape, settings.keys, overrides)
    config = config.replace(name=config.label())

    # A checkpoint is the same on either engine, and this way little needs compiling.
    with closing(config.replace(engine="torch", env={"compiled": False}).build()) as built:
        with _reading(file):
            networks.load_networks(built, model, algorithm, statistics)
        row, score = _evaluate(built)
        lines = [f"Imported {algorithm} from {file} as {config.algorithm}, in {out}"]
        if score is not None:
            lines.append(
                f"Its {config.eval.metric} is {rounded(score)} over {config.eval.episodes} episodes."
            )
        lines += _review_normalization(model, algorithm, vecnormalize)
        lines += [*settings.estimated, "Not carried over:", *(f"  {item}" for item in settings.lost)]
        notes = "\n".join(lines)
        with files.atomic_output(out) as draft:
            _write_run(RunFolder(draft), config, built, row, score)
            files.write_atomically(draft / "notes.txt", notes + "\n")
    return f"{notes}\n\nTrain on with: corral resume {RunFolder(out).shell_path} stop.steps=N"


def _is_env(key: str) -> bool:
    return key.partition(".")[0] == "env"


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if key.partition(".")[0] in _FIXED_BY_THE_FILE:
            raise InputError(f"{key} cannot be set, since it follows from the saved model. Leave it out.")
    if not overrides.keys() & {"env", "env.id"}:
        raise InputError("A zip does not name its env. Give the one it was trained on: env.id=CartPole-v1.")


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Names the file in a refusal, and words a field that is missing or of the wrong form."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot import {file}. {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(
            f"Cannot import {file}. A field is missing or has an unknown form ({error!r}). "
            "Load the model in Stable-Baselines3 2.x, and save it again."
        ) from error


def _review_normalization(model: SavedModel, algorithm: str, vecnormalize: Path | None) -> list[str]:
    """Only VecNormalize makes PPO and A2C keep an original observation. DQN and SAC always keep one."""
    if algorithm not in _ON_POLICY:
        doubt = f"A zip of {algorithm} does not show whether it was trained with VecNormalize."
        return [] if vecnormalize else [f"{doubt} If it was, the policy acts wrongly: {_GIVE_STATISTICS}."]
    was_normalized = model.data.get("_last_original_obs") is not None
    if was_normalized and not vecnormalize:
        log.warning(
            "The model was trained with VecNormalize. Without its statistics the policy acts wrongly, "
            f"unless norm_obs was False: {_GIVE_STATISTICS}."
        )
        return ["VecNormalize's statistics are missing."]
    if vecnormalize and not was_normalized:
        log.warning(
            f"The model shows no sign of VecNormalize. If it had none, {vecnormalize} makes it act wrongly."
        )
    return []


def _evaluate(built: Algorithm) -> tuple[Metrics, float | None]:
    """With a score, the imported checkpoint stays the best until training on has beaten it."""
    row: Metrics = {"steps": 0, "updates": 0, "seconds": 0.0, built.config.headline: None}
    settings = built.config.eval
    if not settings.episodes:
        return row, None
    outcomes = training_evaluator(built.config, built)(settings.episodes, built.selection_seed)
    row |= {f"eval_{name}": fmean(values) for name, values in outcomes.items()}
    return row, fmean(outcomes_of(settings.metric, outcomes))


def _write_run(folder: RunFolder, config: Any, built: Algorithm, row: Metrics, score: float | None) -> None:
    tasks, state = Tasks.at_start(config), built.state_dict()
    if "starts_at_random" in state:  # As after init_from, the policy itself fills the new replay buffer.
        state["starts_at_random"] = False
    manifest = Manifest(
        steps=0, updates=0, seconds=0, policy=built.policy.kind, score=score, task=tasks.label
    )
    folder.checkpoints.save(state, manifest, config.checkpoint.keep)
    folder.metrics.append(row)
    folder.write_start(config, tasks, steps=0)
