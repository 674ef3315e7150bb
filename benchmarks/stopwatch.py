"""Timing a library's own training loop from inside a trial."""

import json
import os
import tempfile
import time
from statistics import fmean
from typing import Any


def keep_to_cores(count: int) -> None:
    """XLA sizes its pool of threads by the cores that it may use."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


class Stopwatch:
    def __init__(self, seconds: float, warm_up_batches: int = 2, warm_up_steps: int = 0) -> None:
        self._seconds, self._warm_up = seconds, (warm_up_batches, warm_up_steps)
        self._marks: list[tuple[float, int]] = []
        self._start: tuple[float, int] | None = None

    def batch_done(self, steps: int, episode_return: float | None = None) -> bool:
        """Call after each batch's last update. True once enough has been timed."""
        self._marks.append((time.time(), steps))
        if self._start:
            return self._marks[-1][0] - self._start[0] >= self._seconds
        if len(self._marks) >= self._warm_up[0] and steps >= self._warm_up[1]:
            self._start = self._marks[-1]
        return False

    def time_corral(self, config: Any) -> dict[str, Any]:
        """Train through the whole pipeline, without evaluation. Gives the last row of metrics."""
        import corral

        class Timer(corral.Callback):
            def on_step(_, row: dict[str, Any]) -> bool:
                return self.batch_done(row["steps"], row.get("episode_return"))

        endless = config.replace(stop={"steps": None, "reward": None}, eval={"episodes": 0})
        with tempfile.TemporaryDirectory() as folder:
            return corral.train(endless, folder, callbacks=[Timer()]).metrics()[-1]

    def time_sb3(self, model: Any) -> None:
        from stable_baselines3.common.callbacks import BaseCallback

        stopwatch = self

        class Timer(BaseCallback):
            is_done = False

            def _on_rollout_start(self) -> None:
                if self.model.num_timesteps:
                    returns = [episode["r"] for episode in self.model.ep_info_buffer]
                    self.is_done = stopwatch.batch_done(self.model.num_timesteps, fmean(returns or [0]))

            def _on_step(self) -> bool:
                return not self.is_done

        model.learn(10**9, callback=Timer())

    def report(self) -> None:
        (start, start_steps), (end, end_steps) = self._start, self._marks[-1]
        print(
            json.dumps(
                {"speed": (end_steps - start_steps) / (end - start), "first_batch_at": self._marks[0][0]}
            )
        )
