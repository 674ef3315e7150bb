"""One timed PPO trial of one library, in its own process: ppo_trial.py LIBRARY ENV THREADS SECONDS SEED.

Every library gets the same hyperparameters and otherwise runs as its documentation shows.
"""

import sys
from pathlib import Path

from stopwatch import Stopwatch, keep_to_cores

ENVS, ROLLOUT_STEPS, MINIBATCH_SIZE, EPOCHS, HIDDEN = 8, 256, 64, 10, [64, 64]
LR, GAMMA, GAE_LAMBDA, CLIP, VALUE_COEF, MAX_GRAD_NORM = 3e-4, 0.99, 0.95, 0.2, 0.5, 0.5
ROOT = Path(__file__).parent.parent
VARIANTS = {
    "fused": {},
    "python": {"env.compiled": False},
    "torch": {"engine": "torch", "env.compiled": False},
}


def env_for(name: str) -> object:
    """An id, or the class of examples/stock_control.py. The peers import Corral for its base class alone."""
    if name != "Shop":
        return name
    sys.path += [str(ROOT / "src"), str(ROOT / "examples")]
    from stock_control import Shop

    return Shop


def run_corral(variant: str, env: str, seed: int, stopwatch: Stopwatch) -> None:
    import corral

    config = corral.PPOConfig(
        env={"id": env_for(env), "num_envs": ENVS},
        model={"hidden": HIDDEN, "log_std": 0},
        engine="fused",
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
    ).replace(**VARIANTS[variant])
    assert stopwatch.time_corral(config)["engine"] == config.engine


def run_peer(library: str, env: str, seed: int, threads: int, stopwatch: Stopwatch) -> None:
    if library == "sbx":
        keep_to_cores(threads)
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    if library == "sbx":
        from flax.linen import tanh as activation
        from sbx import PPO
    else:
        from stable_baselines3 import PPO
        from torch.nn import Tanh as activation

    torch.set_num_threads(threads)
    model = PPO(
        "MlpPolicy",
        make_vec_env(
            env_for(env), ENVS, seed=seed, env_kwargs={} if env == "Shop" else {"render_mode": None}
        ),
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
    )
    stopwatch.time_sb3(model)


def main(library: str, env: str, threads: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds))
    if library.startswith("corral-"):
        run_corral(library.removeprefix("corral-"), env, int(seed), stopwatch)
    else:
        run_peer(library, env, int(seed), int(threads), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
