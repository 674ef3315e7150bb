"""The envs that a run trains in: here, or stepped by workers with the actions that the run chooses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.config.base import ControlConfig, InfoConfig
from corral.control.config.env import EnvConfig
from corral.control.config.on_policy import OnPolicyConfig
from corral.control.envs.base import Envs, Step
from corral.control.envs.compiled.choice import has_twin
from corral.control.envs.make import Maker, as_python, register, registrations, training_maker_for
from corral.core.errors import InputError
from corral.core.log import warn_once
from corral.core.protocols import Metrics
from corral.runtime.seeds import derive_seed
from corral.runtime.workers import Workers


def make_envs(config: ControlConfig, make: Maker | None = None) -> Envs:
    """The envs of `config.env`, in `config.workers` if there are any. `make` is for envs of another kind."""
    make, seed = make or training_maker_for(config), derive_seed(config.seed, "envs")
    count = 1 if config.workers.count else config.env.num_envs
    env = _with_real_info(config)
    local = make(env, count, seed)
    try:
        local.track(config.log.info)
    except BaseException:
        local.close()
        raise
    local.describe(count)
    if not config.workers.count:
        return local
    local.close()
    if isinstance(config, OnPolicyConfig):
        return local  # Only its spec is used: the collector's workers act by themselves, in their own envs.
    return RemoteEnvs(make, config.model_copy(update={"env": env}), seed, local)


def _with_real_info(config: ControlConfig) -> EnvConfig:
    if not (config.log.info and config.env.compiled and has_twin(config.env.id)):
        return config.env
    if config.env.compiled is True:
        raise InputError(f"env.compiled=true, but the twin of {config.env.id} gives no info for log.info.")
    warn_once(f"{config.env.id} runs as Python, not compiled, because its twin gives no info for log.info.")
    return as_python(config.env)


class RemoteEnvs(Envs):
    workers: Workers

    def __init__(self, make: Maker, config: ControlConfig, seed: int, local: Envs) -> None:
        """`local` is an env of the same kind, which shows what rows look like."""
        self.spec, self._blank = local.spec, local.no_step()
        build = partial(_WorkerEnvs, make, registrations(), config.log.info, seed)
        self.workers = Workers(config.workers, build, dict(config.env))
        try:
            self.reset(seed)
        except BaseException:
            self.close()
            raise
        self.count = len(self.observations)

    def reset(self, seed: int) -> None:
        observations, masks = zip(*self.workers.map("reset", seed), strict=True)
        self.observations, self.masks = np.concatenate(observations), np.concatenate(masks)

    def step(self, actions: Any) -> Step:
        steps, observations, masks = zip(*self.workers.map("step", actions), strict=True)
        self.observations, self.masks = np.concatenate(observations), np.concatenate(masks)
        *columns, episodes = zip(*steps, strict=True)
        return Step._make([*map(np.concatenate, columns), [episode for part in episodes for episode in part]])

    def no_step(self) -> Step:
        return self._blank

    def metrics(self) -> Metrics:
        return self.workers.metrics()

    def close(self) -> None:
        self.workers.close()


class _WorkerEnvs:
    """One worker's envs."""

    def __init__(
        self,
        make: Maker,
        specs: list[bytes],
        infos: Sequence[InfoConfig],
        seed: int,
        settings: dict,
        worker: int,
        restarts: int,
    ) -> None:
        register(specs)
        config = EnvConfig(**settings)
        self.envs = make(config, config.num_envs, derive_seed(seed, worker, restarts))
        self.envs.track(infos)
        self._worker, self._first = worker, worker * self.envs.count
        self._is_observed = False

    def reset(self, seed: int) -> tuple[ndarray, ndarray]:
        self.envs.reset(derive_seed(seed, self._worker))
        self._is_observed = True
        return self.envs.observations, self.envs.masks

    def step(self, actions: Any) -> tuple[Step, ndarray, ndarray]:
        envs = self.envs
        # A replacement skips its first actions, which were chosen for the lost worker's envs.
        own_actions = actions[self._first : self._first + envs.count]
        step = envs.step(own_actions) if self._is_observed else envs.no_step()
        self._is_observed = True
        episodes = [episode._replace(env=self._first + episode.env) for episode in step.episodes]
        return step._replace(episodes=episodes), envs.observations, envs.masks

    def close(self) -> None:
        self.envs.close()
