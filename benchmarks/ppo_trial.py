"""One timed PPO trial of one library, in its own process: ppo_trial.py LIBRARY ENV THREADS SECONDS SEED.

Every library gets the same hyperparameters and otherwise runs as its documentation shows.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

ENVS, ROLLOUT_STEPS, MINIBATCH_SIZE, EPOCHS, HIDDEN = 8, 256, 64, 10, [64, 64]
LR, GAMMA, GAE_LAMBDA, CLIP, VALUE_COEF, MAX_GRAD_NORM = 3e-4, 0.99, 0.95, 0.2, 0.5, 0.5
WARM_UP_BATCHES = 2


class Stopwatch:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.marks: list[tuple[float, int]] = []

    def batch_done(self, steps: int) -> bool:
        """Call after each batch's last update. True once enough has been timed."""
        self.marks.append((time.time(), steps))
        timed = self.marks[WARM_UP_BATCHES - 1 :]
        return len(timed) > 1 and timed[-1][0] - timed[0][0] >= self.seconds

    def result(self) -> dict[str, float]:
        (start, start_steps), (end, end_steps) = self.marks[WARM_UP_BATCHES - 1], self.marks[-1]
        return {"speed": (end_steps - start_steps) / (end - start), "first_batch_at": self.marks[0][0]}


def run_corral(engine: str, env: str, seed: int, stopwatch: Stopwatch) -> None:
    import corral

    class Timer(corral.Callback):
        def on_step(self, row: dict[str, Any]) -> bool:
            assert row["engine"] == engine
            return stopwatch.batch_done(row["steps"])

    config = corral.PPOConfig(
        env={"id": env, "num_envs": ENVS},
        model={"hidden": HIDDEN, "log_std": 0},
        engine=engine,
        device="cpu",
        seed=seed,
        lr=LR,
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        clip=CLIP,
        value_coef=VALUE_COEF,
        max_grad_norm=MAX_GRAD_NORM,
        rollout_steps=ROLLOUT_STEPS,
        minibatch_size=MINIBATCH_SIZE,
        epochs=EPOCHS,
        normalize_observations=False,
        normalize_rewards=False,
        stop={"steps": None},
        eval={"episodes": 0},
    )
    with tempfile.TemporaryDirectory() as folder:
        corral.train(config, folder, callbacks=[Timer()])


def run_peer(library: str, env: str, seed: int, threads: int, stopwatch: Stopwatch) -> None:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Timer(BaseCallback):
        is_done = False

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps:
                self.is_done = stopwatch.batch_done(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return not self.is_done

    if library == "sbx":
        from flax.linen import tanh as activation
        from sbx import PPO
    else:
        from stable_baselines3 import PPO
        from torch.nn import Tanh as activation

    torch.set_num_threads(threads)
    PPO(
        "MlpPolicy",
        make_vec_env(env, ENVS, seed=seed, env_kwargs={"render_mode": None}),
        policy_kwargs={"net_arch": HIDDEN, "activation_fn": activation},
        device="cpu",
        seed=seed,
        learning_rate=LR,
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        clip_range=CLIP,
        vf_coef=VALUE_COEF,
        max_grad_norm=MAX_GRAD_NORM,
        n_steps=ROLLOUT_STEPS,
        batch_size=MINIBATCH_SIZE,
        n_epochs=EPOCHS,
    ).learn(10**9, callback=Timer())


def main(library: str, env: str, threads: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds))
    if library.startswith("corral-"):
        run_corral(library.removeprefix("corral-"), env, int(seed), stopwatch)
    else:
        if library == "sbx" and hasattr(
            os, "sched_setaffinity"
        ):  # XLA sizes its pool by the cores it may use.
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
        run_peer(library, env, int(seed), int(threads), stopwatch)
    print(json.dumps(stopwatch.result()))


if __name__ == "__main__":
    main(*sys.argv[1:])
