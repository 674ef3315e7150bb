"""PPO on a tensor env, with CUDA graphs and without, in turns. It needs a GPU: `make benchmark-cuda`."""

import argparse
import time
from contextlib import closing
from statistics import median

from tensor_env import Reach

from corral import PPOConfig


def rate(device: str, envs: int, has_graphs: bool, batches: int) -> float:
    """Steps a second, with ManiSkill's usual sizes."""
    config = PPOConfig(
        env={"id": Reach, "num_envs": envs, "kwargs": {"device": device}},
        model={"hidden": [256, 256, 256]},
        rollout_steps=50,
        minibatch_size=envs * 50 // 32,
        epochs=4,
        target_kl=0.1,
        cuda_graphs=has_graphs,
    )
    with closing(config.build()) as algorithm:
        algorithm.step()
        steps, started = algorithm.steps, time.perf_counter()
        for _ in range(batches):
            algorithm.step()  # Its metrics wait for the device.
        return (algorithm.steps - steps) / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu times the eager path alone")
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=10)
    options = parser.parse_args()
    kinds = {"eager": False} | ({} if options.device == "cpu" else {"graphs": True})
    trials = [
        [rate(options.device, options.envs, own, options.batches) for own in kinds.values()] for _ in range(3)
    ]
    rates = [median(column) for column in zip(*trials, strict=True)]
    for name, own in zip(kinds, rates, strict=True):
        print(f"{name}: {own:,.0f} steps/s, {own / rates[0]:.2f}x eager")
