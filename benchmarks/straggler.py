"""Whether one A3C worker keeps its rate of gradients while the other is slowed tenfold."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from slow_envs import Straggling

import corral

ROUNDS, SECONDS, SLOWDOWN = 5, 3, 10


def gradient_rates(a3c: corral.A3C) -> np.ndarray:
    a3c.step()  # Lets a change of speed take hold.
    counts, started = np.zeros(2), time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        counts += a3c.step()["worker_gradients"]
    return counts / elapsed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        order = Path(folder, "order")

        def slow_down(pid: int, seconds: float) -> None:
            Path(folder, "draft").write_text(f"{pid} {seconds}")
            Path(folder, "draft").replace(order)

        slow_down(0, 0)
        env = {"id": Straggling, "kwargs": {"order": str(order)}}
        config = corral.load_config("a3c-cartpole", env=env, lr=1e-3, stop={"steps": None})
        with closing(config.build()) as a3c:
            workers = [child for child in psutil.Process().children() if child.name() != "sh"]
            last = max(workers, key=lambda child: (child.create_time(), child.pid))
            even, uneven = [], []
            for _ in range(ROUNDS):
                slow_down(0, 0)
                even.append(gradient_rates(a3c))
                slow_down(last.pid, (SLOWDOWN - 1) / even[-1][1] / config.rollout_steps)
                uneven.append(gradient_rates(a3c))
    print("| Gradients a second | Worker 0 | Worker 1 |\n|---|---|---|")
    for name, rates in (("Both at full speed", even), ("Worker 1 slowed", uneven)):
        print(f"| {name} |", " | ".join(f"{median(column):,.0f}" for column in zip(*rates, strict=True)), "|")


if __name__ == "__main__":
    main()
