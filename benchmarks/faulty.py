"""PPO with the fault that the variable FAULT names, as a careless change might plant it."""

import os
import time
from typing import Any

import corral

FAULT = os.environ.get("FAULT")
SLOWDOWN = 0.3
LEAKED_BYTES_A_STEP = 4096
_leaked: list[bytes] = []


def _flipped(minibatch: Any) -> Any:
    return minibatch._replace(batch=minibatch.batch._replace(advantages=-minibatch.batch.advantages))


class PPO(corral.PPO):
    def __init__(self, config: corral.PPOConfig) -> None:
        super().__init__(config)
        if FAULT == "flipped-advantage":
            fit = self.learner.fit
            self.learner.fit = lambda minibatches, *rest: fit(map(_flipped, minibatches), *rest)

    def step(self) -> dict[str, Any]:
        started, steps = time.perf_counter(), self.steps
        metrics = super().step()
        deadline = started + (time.perf_counter() - started) * (1 + SLOWDOWN)
        while FAULT == "slowdown" and time.perf_counter() < deadline:
            pass
        if FAULT == "leak":
            _leaked.append(b"x" * (LEAKED_BYTES_A_STEP * (self.steps - steps)))
        return metrics

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.lr *= 1e-5 if FAULT == "tiny-lr" else 1
