"""One timed trial, in its own process: workers_trial.py CASE OPTION SECONDS SEED.

Both libraries get the same hyperparameters, and otherwise run as their documentation shows.
"""

import sys

from stopwatch import Stopwatch

ENVS, FRAGMENT, LR, GAE_LAMBDA = 8, 20, 1e-3, 0.95
PONG_ROLLOUT, PONG_MINIBATCH, PONG_EPOCHS, PONG_LR, PONG_CLIP, PONG_ENTROPY = 128, 256, 4, 2.5e-4, 0.1, 0.01
UNNORMALISED = {"normalize_observations": False, "normalize_rewards": False}


def corral_a3c(workers: str, seed: int, stopwatch: Stopwatch) -> None:
    from corral import A3CConfig

    env = {"id": "CartPole-v1", "num_envs": ENVS}
    settings = {"rollout_steps": FRAGMENT, "lr": LR, "gae_lambda": GAE_LAMBDA, **UNNORMALISED}
    stopwatch.time_corral(A3CConfig(env=env, workers=int(workers), seed=seed, **settings))


def sb3_a2c(_: str, seed: int, stopwatch: Stopwatch) -> None:
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("CartPole-v1", ENVS, seed=seed, env_kwargs={"render_mode": None})
    settings = {"n_steps": FRAGMENT, "learning_rate": LR, "gae_lambda": GAE_LAMBDA}
    stopwatch.time_sb3(A2C("MlpPolicy", envs, device="cpu", seed=seed, **settings))


def corral_pong(_: str, seed: int, stopwatch: Stopwatch) -> None:
    from corral import load_config

    sizes = {"rollout_steps": PONG_ROLLOUT, "minibatch_size": PONG_MINIBATCH, "epochs": PONG_EPOCHS}
    settings = {"lr": PONG_LR, "clip": PONG_CLIP, "entropy_coef": PONG_ENTROPY, **sizes, **UNNORMALISED}
    stopwatch.time_corral(
        load_config("ppo-pong", env={"num_envs": ENVS}, device="cpu", seed=seed, **settings)
    )


def sb3_pong(vector_env: str, seed: int, stopwatch: Stopwatch) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_atari_env

    kind = getattr(vec_env, vector_env)
    envs = make_atari_env(
        "ale_py:PongNoFrameskip-v4", ENVS, seed, vec_env_cls=kind, env_kwargs={"render_mode": None}
    )
    sizes = {"n_steps": PONG_ROLLOUT, "batch_size": PONG_MINIBATCH, "n_epochs": PONG_EPOCHS}
    settings = {"learning_rate": PONG_LR, "clip_range": PONG_CLIP, "ent_coef": PONG_ENTROPY, **sizes}
    stopwatch.time_sb3(PPO("CnnPolicy", vec_env.VecFrameStack(envs, 4), device="cpu", seed=seed, **settings))


def corral_burning(option: str, seed: int, stopwatch: Stopwatch) -> None:
    from slow_envs import Burning

    from corral import load_config

    algorithm, workers = option.split(",")
    stopwatch.time_corral(load_config(algorithm, env=Burning, workers=int(workers), seed=seed))


def main(case: str, option: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds), warm_up_batches=1, warm_up_steps=1_000)
    cases = {run.__name__: run for run in (corral_a3c, sb3_a2c, corral_pong, sb3_pong, corral_burning)}
    cases[case](option, int(seed), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
