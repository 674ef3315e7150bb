"""`defaults_trial.py ALGORITHM ENV STEPS SEED` prints the final score of Stable-Baselines3's defaults."""

import sys

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.distributions.Distribution.set_default_validate_args(False)  # Faster, with the same results.
algorithm, env, steps, seed = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
model = getattr(stable_baselines3, algorithm.upper())("MlpPolicy", env, seed=seed).learn(steps)
fresh = make_vec_env(env, 20, seed=10_000 + 100 * seed)
print(evaluate_policy(model, fresh, n_eval_episodes=100, deterministic=True)[0])
