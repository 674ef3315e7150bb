"""Copies of a control algorithm in workers, each with envs and a seed of its own."""

from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from corral.control.config import ControlConfig
from corral.control.envs import atari
from corral.control.envs.make import find_spec
from corral.core import references, registry
from corral.core.config import WorkersConfig
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import set_threads
from corral.runtime.seeds import derive_seed
from corral.runtime.workers import Workers


def start_replicas(algorithm: type[Algorithm], config: ControlConfig) -> Workers:
    alone = config.replace(
        algorithm=algorithm,
        workers=WorkersConfig(),
        init_from=None,
        device="cpu",
        threads=config.threads or 1,
    )
    # The user's script may have registered the env, and workers do not run that script.
    spec = None if references.is_code(config.env.id) else find_spec(str(config.env.id))
    known = None if spec is None or atari.is_game(spec) else spec
    return Workers(config.workers, partial(_build, known), dict(alone.dotted_values()))


def _build(spec: EnvSpec | None, settings: dict[str, Any], worker: int, restarts: int) -> Algorithm:
    if spec and ":" not in settings["env.id"]:
        gymnasium.registry[spec.id] = spec
    set_threads(settings["threads"])
    seed = derive_seed(settings["seed"], "worker", worker, restarts)
    return registry.config_class(settings["algorithm"]).from_dict({**settings, "seed": seed}).build()
