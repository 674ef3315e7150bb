"""One timed DQN or SAC trial, in its own process: replay_trial.py LIBRARY ALGORITHM SECONDS SEED.

All run Stable-Baselines3's default hyperparameters, with one env.
"""

import os
import sys

from stopwatch import Stopwatch, keep_to_cores

WARM_UP_STEPS, EPSILON = 100, 0.05


def run_corral(algorithm: str, seed: int, stopwatch: Stopwatch) -> None:
    import corral

    shared = {
        "env.num_envs": 1,
        "warmup_steps": WARM_UP_STEPS,
        "replay.size": 10**6,
        "seed": seed,
        "device": "cpu",
    }
    if algorithm == "dqn":
        model = {"hidden": [64, 64], "dueling": False, "layer_norm": False}
        plain = {"model": model, "double": False, "replay.n_step": 1, "normalize_observations": False}
        rhythm = {
            "rollout_steps": 4,
            "updates_per_step": 0.25,
            "target_every_updates": 2_500,
            "minibatch_size": 32,
        }
        config = corral.DQNConfig(env="CartPole-v1", lr=1e-4, epsilon=EPSILON, **plain, **rhythm, **shared)
    else:
        config = corral.SACConfig(env="HalfCheetah-v5", report_steps=100, **shared)
    stopwatch.time_corral(config)


def run_peer(library: str, algorithm: str, seed: int, stopwatch: Stopwatch) -> None:
    if library == "sbx":
        keep_to_cores(int(os.environ["OMP_NUM_THREADS"]))
    import gymnasium

    peer = __import__({"sb3": "stable_baselines3"}.get(library, library))
    shared = {"learning_starts": WARM_UP_STEPS, "seed": seed, "device": "cpu"}
    if algorithm == "dqn":
        epsilon = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
        stopwatch.time_sb3(peer.DQN("MlpPolicy", gymnasium.make("CartPole-v1"), **epsilon, **shared))
    else:
        stopwatch.time_sb3(peer.SAC("MlpPolicy", gymnasium.make("HalfCheetah-v5"), **shared))


def main(library: str, algorithm: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds), warm_up_steps=2 * WARM_UP_STEPS)
    if library == "corral":
        run_corral(algorithm, int(seed), stopwatch)
    else:
        run_peer(library, algorithm, int(seed), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
