"""One timed trial of Corral or rejax, in its own process: compiled_trial.py LIBRARY CASE SECONDS SEED.

Both get the same hyperparameters and make the same number of updates, with no normalisers or evaluation.
"""

import os
import sys
from typing import Any, NamedTuple

from stopwatch import Stopwatch, keep_to_cores

HIDDEN, LR, GAMMA = (64, 64), 3e-4, 0.99
GAE_LAMBDA, CLIP, VALUE_COEF, PPO_MAX_GRAD_NORM = 0.95, 0.2, 0.5, 0.5
TAU, EPSILON, TARGET_EVERY_UPDATES, DQN_MAX_GRAD_NORM = 0.005, 0.05, 100, 10.0
# rejax draws a random number for every slot of its buffer at each update, so a large one would slow it alone.
REPLAY_SIZE, WARM_UP_STEPS = 1_000, 500


class Case(NamedTuple):
    algorithm: str
    env: str
    minibatch_size: int
    envs: int = 1
    rollout_steps: int = 1
    epochs: int = 1

    @property
    def title(self) -> str:
        shape = f", {self.envs} envs x {self.rollout_steps}" if self.algorithm == "ppo" else ""
        return f"{self.algorithm.upper()} on {self.env}{shape}"

    @property
    def activation(self) -> str:
        return "tanh" if self.algorithm == "ppo" else "relu"


CASES = {
    "ppo-cartpole": Case("ppo", "CartPole-v1", 64, envs=8, rollout_steps=256, epochs=10),
    "ppo-cartpole-wide": Case("ppo", "CartPole-v1", 1_024, envs=64, rollout_steps=64, epochs=2),
    "ppo-pendulum-wide": Case("ppo", "Pendulum-v1", 1_024, envs=64, rollout_steps=64, epochs=2),
    "ppo-acrobot-wide": Case("ppo", "Acrobot-v1", 1_024, envs=64, rollout_steps=64, epochs=2),
    "sac-pendulum": Case("sac", "Pendulum-v1", 100),
    "dqn-cartpole": Case("dqn", "CartPole-v1", 64),
}


def corral_config(case: Case, seed: int) -> Any:
    import corral

    model = {"hidden": HIDDEN, "activation": case.activation}
    shared = {
        "env": {"id": case.env, "num_envs": case.envs},
        "device": "cpu",
        "seed": seed,
        "lr": LR,
        "gamma": GAMMA,
        "rollout_steps": case.rollout_steps,
        "minibatch_size": case.minibatch_size,
        "normalize_observations": False,
    }
    if case.algorithm == "ppo":
        return corral.PPOConfig(
            model=model | {"log_std": 0},
            epochs=case.epochs,
            gae_lambda=GAE_LAMBDA,
            clip=CLIP,
            value_clip=CLIP,  # rejax always clips values.
            value_coef=VALUE_COEF,
            entropy_coef=0,
            max_grad_norm=PPO_MAX_GRAD_NORM,
            normalize_rewards=False,
            **shared,
        )
    shared |= {
        "replay": {"size": REPLAY_SIZE, "n_step": 1},
        "warmup_steps": WARM_UP_STEPS,
        "updates_per_step": 1,
    }
    if case.algorithm == "sac":
        return corral.SACConfig(model=model, tau=TAU, **shared)
    return corral.DQNConfig(
        model=model | {"dueling": False, "layer_norm": False},
        double=True,
        epsilon=EPSILON,
        target_every_updates=TARGET_EVERY_UPDATES,
        max_grad_norm=DQN_MAX_GRAD_NORM,
        **shared,
    )


def rejax_algorithm(case: Case) -> Any:
    import rejax

    batch_size = case.envs * case.rollout_steps
    # Enough work in a call that dispatching it costs next to nothing.
    steps_per_call = 16 * batch_size if case.algorithm == "ppo" else 1_000
    shared = {
        "env": case.env,
        "num_envs": case.envs,
        "agent_kwargs": {"activation": case.activation},
        "learning_rate": LR,
        "gamma": GAMMA,
        "num_epochs": case.epochs,  # For SAC and DQN, the updates after each step.
        "normalize_observations": False,
        "normalize_rewards": False,
        "total_timesteps": steps_per_call,
        "eval_freq": steps_per_call,
        "skip_initial_evaluation": True,
    }
    if case.algorithm == "ppo":
        shared["agent_kwargs"]["hidden_layer_sizes"] = HIDDEN
        return rejax.PPO.create(
            num_steps=case.rollout_steps,
            num_minibatches=batch_size // case.minibatch_size,
            gae_lambda=GAE_LAMBDA,
            clip_eps=CLIP,
            vf_coef=2 * VALUE_COEF,  # It halves the squared error.
            ent_coef=0.0,
            max_grad_norm=PPO_MAX_GRAD_NORM,
            **shared,
        )
    shared |= {"buffer_size": REPLAY_SIZE, "fill_buffer": WARM_UP_STEPS, "batch_size": case.minibatch_size}
    if case.algorithm == "sac":
        return rejax.SAC.create(hidden_layer_sizes=HIDDEN, polyak=1 - TAU, target_update_freq=1, **shared)
    # Its DQN is always 64x64.
    return rejax.DQN.create(
        ddqn=True,
        eps_start=EPSILON,
        eps_end=EPSILON,
        polyak=0.0,
        target_update_freq=TARGET_EVERY_UPDATES,
        max_grad_norm=DQN_MAX_GRAD_NORM,
        **shared,
    )


def run_rejax(case: Case, seed: int, stopwatch: Stopwatch) -> None:
    keep_to_cores(int(os.environ["OMP_NUM_THREADS"]))
    import jax

    jax.config.update("jax_platforms", "cpu")
    algorithm = rejax_algorithm(case).replace(eval_callback=lambda *_: None)
    state = algorithm.init_state(jax.random.PRNGKey(seed))
    # Each call goes on from the last one's state, so the start and the filling of the buffer are not timed.
    train = jax.jit(lambda state: algorithm.train(train_state=state)[0]).lower(state).compile()
    while True:
        state = jax.block_until_ready(train(state))
        if stopwatch.batch_done(int(state.global_step)):
            return


def main(library: str, case: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds), warm_up_steps=2 * WARM_UP_STEPS)
    if library.startswith("corral"):
        config = corral_config(CASES[case], int(seed))
        stopwatch.time_corral(config.replace(env={"compiled": library != "corral-python"}))
    else:
        run_rejax(CASES[case], int(seed), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
