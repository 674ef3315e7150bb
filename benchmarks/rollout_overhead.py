"""The share of the bare envs' speed that PPO's rollouts keep, with its defaults.

The bare envs replay the actions of the rollout before them, so both step through like states.
Each figure is a median over the repeats.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from operator import truediv
from statistics import median
from typing import Any

import gymnasium
from numpy import ndarray

import corral
from corral.control.envs.make import make_local_envs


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


def step_ours(envs: Any, rows: ndarray) -> None:
    """The envs' side of a rollout: decoding actions, stepping, checks and the count of episodes."""
    envs.fill(envs.new_trace(len(rows)), rows.__getitem__)


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure(env_id: str, repeats: int) -> None:
    config = corral.PPOConfig(env={"id": env_id, "compiled": False})
    ppo: Any = config.build()
    count, codec = config.env.num_envs, ppo.envs.action_codec
    step_bare, envs = bare_envs(env_id, count), make_local_envs(config.env, count, seed=0)
    bare, whole, envs_side = [], [], []
    for _ in range(repeats):
        with ppo.learner.training(config.minibatch_size):
            started = time.perf_counter()
            rollout = ppo.collector.collect()
            whole.append(time.perf_counter() - started)
            bare.append(timed(step_bare, [codec.to_env(rows) for rows in rollout.actions]))
            envs_side.append(timed(step_ours, envs, rollout.actions))
    envs.close()
    ppo.close()
    speeds = [f"{rollout.rewards.size / median(seconds):,.0f}" for seconds in (bare, whole)]
    shares = [f"{median(map(truediv, bare, seconds)):.0%}" for seconds in (whole, envs_side)]
    print("|", " | ".join([env_id, *speeds, *shares]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    envs = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "HalfCheetah-v5"]
    parser.add_argument("--envs", nargs="+", default=envs)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print("| Env | Bare, steps/s | Rollout, steps/s | Share | Share without the policy |")
    print("|---|---|---|---|---|")
    for env_id in options.envs:
        measure(env_id, options.repeats)


if __name__ == "__main__":
    main()
