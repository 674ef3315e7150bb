"""The verbs that bring in other libraries' files."""

from pathlib import Path

from corral.cli.common import config_changes, stdout_to_stderr
from corral.core.errors import InputError, expanded


def import_rllib(file: Path, /, *, out: Path, env: tuple[str, ...] = ()) -> None:
    """Turn an RLlib experiment file into recipes and a suite.

    Args:
        file: The YAML file of experiments.
        out: The new folder.
        env: The factory for a registered env's name, as in my_env=envs.py:make. Repeat it for each.
    """
    from corral.migrate.rllib import importing

    factories = {}
    for name, _, factory in (word.partition("=") for word in env):
        if not factory:
            raise InputError(f"--env takes NAME=FACTORY, as in my_env=envs.py:make, not '{name}'.")
        factories[name] = factory
    with stdout_to_stderr():
        notes = importing.import_experiments(expanded(file), expanded(out), factories)
    print(notes)


def import_sb3(file: Path, /, *overrides: str, out: Path, vecnormalize: Path | None = None) -> None:
    """Turn a saved Stable-Baselines3 PPO, A2C, DQN or SAC into a run.

    Args:
        file: The zip that model.save wrote. No code in it is run.
        overrides: The env that it was trained on, as in env.id=CartPole-v1, and any other config keys.
        out: The new run's folder.
        vecnormalize: The file that VecNormalize.save wrote, if training used one. No code in it is run.
    """
    from corral.migrate.sb3 import importing

    changes = config_changes(overrides, reserved=["out", "vecnormalize"])
    statistics = expanded(vecnormalize) if vecnormalize else None
    with stdout_to_stderr():
        notes = importing.import_model(expanded(file), expanded(out), changes, statistics)
    print(notes)
