"""Envs that workers step, for an algorithm that chooses every action itself."""

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.config import ControlConfig, EnvConfig
from corral.control.envs.base import EnvBatch, Step
from corral.control.envs.make import Maker, register, registrations
from corral.runtime.seeds import derive_seed
from corral.runtime.workers import Workers


class RemoteEnvs(EnvBatch):
    def __init__(self, make: Maker, config: ControlConfig, seed: int) -> None:
        self.workers = Workers(config.workers, partial(_Share, make, registrations(), seed), dict(config.env))
        try:
            self.reset(seed)
        except BaseException:
            self.close()
            raise
        self.count = len(self.observations)

    def reset(self, seed: int) -> None:
        self.observations, self.masks = map(
            np.concatenate, zip(*self.workers.map("reset", seed), strict=True)
        )

    def step(self, actions: Any) -> Step:
        steps, observations, masks = zip(*self.workers.map("step", actions), strict=True)
        self.observations, self.masks = np.concatenate(observations), np.concatenate(masks)
        *columns, episodes = zip(*steps, strict=True)
        return Step._make([*map(np.concatenate, columns), [episode for part in episodes for episode in part]])

    def close(self) -> None:
        self.workers.close()


class _Share:
    """One worker's envs."""

    def __init__(
        self,
        make: Maker,
        specs: list[bytes],
        seed: int,
        settings: dict[str, Any],
        worker: int,
        restarts: int,
    ) -> None:
        register(specs)
        config = EnvConfig(**settings)
        self._envs = make(config, config.num_envs, derive_seed(seed, worker, restarts))
        self._worker, self._first = worker, worker * self._envs.count
        self._is_observed = False

    def reset(self, seed: int) -> tuple[ndarray, ndarray]:
        self._envs.reset(derive_seed(seed, self._worker))
        self._is_observed = True
        return self._envs.observations, self._envs.masks

    def step(self, actions: Any) -> tuple[Step, ndarray, ndarray]:
        envs = self._envs
        # A replacement is sent actions that were chosen for the envs of the worker before it.
        step = (
            envs.step(actions[self._first : self._first + envs.count])
            if self._is_observed
            else envs.no_step()
        )
        self._is_observed = True
        episodes = [episode._replace(env=self._first + episode.env) for episode in step.episodes]
        return step._replace(episodes=episodes), envs.observations, envs.masks

    def close(self) -> None:
        self._envs.close()
