"""What every control algorithm does with envs, apart from training in them."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from corral.control.config import ControlConfig
from corral.control.envs import Maker, maker_for
from corral.control.evaluation import evaluate_policy
from corral.control.export import video
from corral.control.learn.engine import thread_count
from corral.core.protocols import Outcomes
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import limit_threads


class Control(Algorithm):
    config: ControlConfig
    policy: Any

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        with self._threads(min(episodes, self.config.eval.num_envs)):
            return evaluate_policy(self.policy, self._maker(), self.config, episodes, seed)

    def film(self, path: Path, seed: int) -> None:
        with self._threads(1):
            video.film(self.policy, self._maker(), self.config, seed, path)

    def _maker(self) -> Maker:
        return maker_for(self.config)

    def _threads(self, batch_size: int) -> AbstractContextManager[None]:
        return limit_threads(thread_count(self.config, self.policy.network, batch_size))
