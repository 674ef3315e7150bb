"""Copies of an on-policy algorithm in workers, each with envs and a seed of its own."""

from functools import partial
from typing import Any, NamedTuple

from numpy import ndarray

from corral.control.envs.make import register, registrations
from corral.core import registry
from corral.core.config import WorkersConfig
from corral.core.protocols import State
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import set_threads
from corral.runtime.parts import Part, parts_of
from corral.runtime.seeds import derive_seed
from corral.runtime.workers.pool import Workers


class Snapshot(NamedTuple):
    """All that a replica needs of the run, to act and to compute a gradient as the run would."""

    weights: list[ndarray]
    moments: list[State]
    """Of the observations and of the rewards."""
    opponent: State | None
    """The past policy to play against."""
    steps: int
    updates: int
    resumed_at: int


class Replica:
    """The run's own class, built without workers. So a user's network or loss runs here unchanged."""

    def __init__(
        self, collector: type[Part], specs: list[bytes], settings: dict[str, Any], worker: int, restarts: int
    ) -> None:
        register(specs)
        set_threads(settings["threads"])
        seed = derive_seed(settings["seed"], "worker", worker, restarts)
        config = registry.config_class(settings["algorithm"]).from_dict({**settings, "seed": seed})
        self.algorithm = config.build()
        self.collector = parts_of(self.algorithm, collector)[0]
        self.envs = self.collector.envs

    def close(self) -> None:
        self.algorithm.close()


def start_replicas(algorithm: Algorithm, collector: type[Part]) -> Workers:
    """A call to the workers names a method of a `Replica`, as in "collector.sample_for"."""
    config = algorithm.config
    alone = config.replace(
        algorithm=type(algorithm),
        workers=WorkersConfig(),
        init_from=None,
        eval=config.eval.for_workers(),
        device="cpu",
        cuda_graphs=False,
        threads=config.threads or 1,
    )
    return Workers(config.workers, partial(Replica, collector, registrations()), dict(alone.dotted_values()))
