"""d3rlpy's IQL on HalfCheetah logs, in its own process: d3rlpy_trial.py score|speed LOGS AMOUNT SEED.

`score` trains for AMOUNT updates as d3rlpy's own reproduction of the paper does, and plays 100 episodes.
`speed` times its defaults for AMOUNT seconds.
"""

import json
import sys
from statistics import fmean

import d3rlpy
import gymnasium
import numpy as np
import polars as pl
from d3rlpy.optimizers import AdamFactory, CosineAnnealingLRFactory
from d3rlpy.preprocessing import ReturnBasedRewardScaler, StandardObservationScaler
from stopwatch import Stopwatch

SILENT = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}


def read(logs: str) -> d3rlpy.dataset.MDPDataset:
    frame = pl.read_parquet(logs)
    obs, actions = (np.array(frame[name].to_list(), np.float32) for name in ("obs", "action"))
    ends = frame["terminated"].to_numpy(), frame["truncated"].to_numpy()
    return d3rlpy.dataset.MDPDataset(obs, actions, frame["reward"].to_numpy().astype(np.float32), *ends)


def score(logs: str, updates: int) -> None:
    iql = d3rlpy.algos.IQLConfig(
        actor_optim_factory=AdamFactory(lr_scheduler_factory=CosineAnnealingLRFactory(T_max=updates)),
        observation_scaler=StandardObservationScaler(),
        reward_scaler=ReturnBasedRewardScaler(multiplier=1000.0),
    ).create(device="cpu")
    iql.fit(read(logs), n_steps=updates, n_steps_per_epoch=updates, **SILENT)
    envs = gymnasium.make_vec("HalfCheetah-v5", 100, "sync")
    (obs, _), returns = envs.reset(seed=10**6), np.zeros(100)
    for _ in range(1_000):
        obs, rewards, *_ = envs.step(iql.predict(obs.astype(np.float32)))
        returns += rewards
    print(json.dumps({"score": fmean(returns)}))


def speed(logs: str, seconds: float) -> None:
    stopwatch, iql = Stopwatch(seconds), d3rlpy.algos.IQLConfig().create(device="cpu")
    for epoch, _ in iql.fitter(read(logs), n_steps=10**8, n_steps_per_epoch=50, **SILENT):
        if stopwatch.batch_done(50 * epoch):
            break
    stopwatch.report()


if __name__ == "__main__":
    job, logs, amount, seed = sys.argv[1:]
    d3rlpy.seed(int(seed))
    if job == "score":
        score(logs, int(amount))
    else:
        speed(logs, float(amount))
