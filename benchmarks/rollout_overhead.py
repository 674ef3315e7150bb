"""The share of the bare envs' speed that PPO's rollouts keep, with its defaults. Run it on an idle machine.

The bare envs replay the actions of the rollout before them, so both step through like states.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import gymnasium
from numpy import ndarray

import corral


def step_batch(envs: gymnasium.vector.VectorEnv, actions: list[ndarray]) -> None:
    for batch in actions:
        envs.step(batch)


def step_each(envs: list[gymnasium.Env], actions: list[ndarray]) -> None:
    for batch in actions:
        for env, action in zip(envs, batch, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()


def bare_envs(env_id: str, count: int) -> Callable[[list[ndarray]], None]:
    """Batched if the env has a batched version of its own, as in Corral."""
    if gymnasium.spec(env_id).vector_entry_point:
        batched = gymnasium.make_vec(env_id, count)
        batched.reset(seed=0)
        return partial(step_batch, batched)
    envs = [gymnasium.make(env_id) for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    return partial(step_each, envs)


def measure(env_id: str, repeats: int) -> None:
    config = corral.PPOConfig(env=env_id)
    ppo: Any = config.build()
    step_bare = bare_envs(env_id, config.env.num_envs)
    ours, bare = [], []
    for _ in range(repeats):
        started = time.perf_counter()
        with ppo.learner.training(config.minibatch_size):
            rollout = ppo.collector.collect()
        ours.append(time.perf_counter() - started)
        actions = [ppo.envs.action_codec.to_env(rows) for rows in rollout.actions]
        started = time.perf_counter()
        step_bare(actions)
        bare.append(time.perf_counter() - started)
    ppo.close()
    steps, share = rollout.rewards.size, median(b / o for b, o in zip(bare, ours, strict=True))
    print(f"| {env_id} | {steps / median(bare):,.0f} | {steps / median(ours):,.0f} | {share:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    envs = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "HalfCheetah-v5"]
    parser.add_argument("--envs", nargs="+", default=envs)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print("| Env | Bare, steps/s | Rollout, steps/s | Share |\n|---|---|---|---|")
    for env_id in options.envs:
        measure(env_id, options.repeats)


if __name__ == "__main__":
    main()
