"""Copies of a control algorithm in workers, each with envs and a seed of its own."""

from functools import partial
from typing import Any

from corral.control.config import ControlConfig
from corral.control.envs.make import register, registrations
from corral.core import registry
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
        cuda_graphs=False,
        threads=config.threads or 1,
    )
    return Workers(config.workers, partial(_build, registrations()), dict(alone.dotted_values()))


def _build(specs: list[bytes], settings: dict[str, Any], worker: int, restarts: int) -> Algorithm:
    register(specs)
    set_threads(settings["threads"])
    seed = derive_seed(settings["seed"], "worker", worker, restarts)
    return registry.config_class(settings["algorithm"]).from_dict({**settings, "seed": seed}).build()
