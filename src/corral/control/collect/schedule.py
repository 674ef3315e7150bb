"""`env.schedule`: attributes of the training envs that change as training goes on."""

from typing import Any

from corral.control.envs.base import Envs
from corral.core.errors import InputError
from corral.core.protocols import Metrics
from corral.core.schedule import Schedule, staged
from corral.runtime.seeds import derive_seed


class EnvSchedule:
    def __init__(self, algorithm: Any, envs: Envs | None) -> None:
        """Without `envs` it only keeps the values, for the log. Then each worker follows it by itself."""
        self._algorithm, self._envs = algorithm, envs
        self._values: dict[str, Any] = {}
        self.follow()
        if envs and self._values:  # The first episodes must start with the first values.
            envs.reset(derive_seed(algorithm.config.seed, "envs"))

    def follow(self) -> None:
        config, steps = self._algorithm.config, self._algorithm.steps
        for name, plan in config.env.schedule.items():
            value = config.scheduled(plan, steps) if isinstance(plan, Schedule) else staged(plan, steps)
            if self._envs and (name not in self._values or value != self._values[name]):
                try:
                    self._envs.set_attr(name, value)
                except InputError as error:
                    raise InputError(f"env.schedule: {error}") from error
            self._values[name] = value

    def metrics(self) -> Metrics:
        return {f"env_{name}": value for name, value in self._values.items()}
