"""CartPole, made slow."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium


class Burning(gymnasium.Wrapper):
    """Each step also burns a millisecond of CPU time."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            sum(range(100))
        return self.env.step(action)


class Straggling(gymnasium.vector.VectorWrapper):
    """While the file `order` holds this process's id and some seconds, each step burns that long."""

    def __init__(self, num_envs: int, order: str) -> None:
        super().__init__(gymnasium.make_vec("CartPole-v1", num_envs))
        self._order, self._delay, self._steps = Path(order), 0.0, 0

    def step(self, actions: Any) -> Any:
        if self._steps % 100 == 0:
            pid, seconds = self._order.read_text().split()
            self._delay = float(seconds) * (int(pid) == os.getpid())
        self._steps += 1
        end = time.thread_time() + self._delay if self._delay else 0
        while end and time.thread_time() < end:
            sum(range(100))
        return self.env.step(actions)
