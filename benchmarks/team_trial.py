"""One timed MADDPG trial on spread, in its own process: team_trial.py LIBRARY SECONDS SEED.

All run AgileRL's default batch and rate of updates, with two layers of 64 and no parameter sharing.
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from typing import Any

from stopwatch import Stopwatch

ENVS, BATCH, STEPS_PER_UPDATE, HIDDEN, REPLAY = 10, 64, 5, [64, 64], 100_000
LR, CRITIC_LR, GAMMA, TAU, WARM_UP_STEPS = 1e-3, 1e-2, 0.95, 0.01, 250


class Finished(Exception):
    pass


def run_corral(seed: int, stopwatch: Stopwatch, compiled: bool) -> None:
    import corral

    config = corral.MADDPGConfig(
        env={"id": "simple_spread_v4", "num_envs": ENVS, "compiled": compiled},
        model={"hidden": HIDDEN},
        replay={"size": REPLAY},
        minibatch_size=BATCH,
        updates_per_step=1 / STEPS_PER_UPDATE,
        warmup_steps=WARM_UP_STEPS,
        report_steps=WARM_UP_STEPS,
        lr=LR,
        critic_lr=CRITIC_LR,
        gamma=GAMMA,
        tau=TAU,
        normalize_observations=False,
        device="cpu",
        seed=seed,
    )
    stopwatch.time_corral(config)


def run_agilerl(seed: int, stopwatch: Stopwatch) -> None:
    import torch
    from agilerl.algorithms import MADDPG
    from agilerl.components.replay_buffer import ReplayBuffer
    from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
    from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
    from mpe2 import simple_spread_v4

    class TimedBuffer(ReplayBuffer):
        def add(self, *arguments: Any) -> None:
            if stopwatch.batch_done(self.counter):
                raise Finished
            super().add(*arguments)

    torch.manual_seed(seed)
    envs = AsyncPettingZooVecEnv([simple_spread_v4.parallel_env] * ENVS)
    envs.reset(seed=seed)
    # Its networks are an encoder and a head. This is the nearest that they come to two layers of 64.
    layers = {"hidden_size": HIDDEN[:1], "layer_norm": False}
    agent = MADDPG(
        [envs.single_observation_space(name) for name in envs.agents],
        [envs.single_action_space(name) for name in envs.agents],
        envs.agents,
        vect_noise_dim=ENVS,
        net_config={"encoder_config": dict(layers), "head_config": dict(layers)},
        batch_size=BATCH,
        learn_step=STEPS_PER_UPDATE,
        lr_actor=LR,
        lr_critic=CRITIC_LR,
        gamma=GAMMA,
        tau=TAU,
    )
    endless = {"max_steps": 10**9, "evo_steps": 10**9, "learning_delay": WARM_UP_STEPS, "verbose": False}
    with suppress(Finished):
        train_multi_agent_off_policy(envs, "spread", "MADDPG", [agent], TimedBuffer(REPLAY), **endless)
    envs.close()


def run_benchmarl(seed: int, stopwatch: Stopwatch) -> None:
    import torch
    from benchmarl.algorithms import MaddpgConfig
    from benchmarl.environments import PettingZooTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.experiment.callback import Callback
    from benchmarl.models import MlpConfig
    from mpe2 import simple_spread_v4
    from torchrl.envs import PettingZooWrapper

    class Timer(Callback):
        def __reduce__(self) -> Any:  # An experiment pickles its callbacks.
            return Callback, ()

        def on_train_end(self, *_: Any) -> None:
            if stopwatch.batch_done(self.experiment.total_frames):
                raise Finished

    def spread() -> PettingZooWrapper:  # Its MADDPG takes only continuous actions.
        return PettingZooWrapper(
            simple_spread_v4.parallel_env(continuous_actions=True), return_state=True, seed=seed
        )

    task = PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
    task.config["max_cycles"], type(task).get_env_fun = 25, lambda *_, **__: spread
    config, algorithm = ExperimentConfig.get_from_yaml(), MaddpgConfig.get_from_yaml()
    algorithm.share_param_critic = config.share_policy_params = config.evaluation = config.render = False
    config.lr, config.gamma, config.polyak_tau, config.loggers, config.create_json = LR, GAMMA, TAU, [], False
    config.off_policy_n_envs_per_worker, config.off_policy_collected_frames_per_batch = ENVS, WARM_UP_STEPS
    config.off_policy_n_optimizer_steps = WARM_UP_STEPS // STEPS_PER_UPDATE
    config.off_policy_train_batch_size, config.off_policy_memory_size = BATCH, REPLAY
    model = MlpConfig(num_cells=HIDDEN, activation_class=torch.nn.ReLU, layer_class=torch.nn.Linear)
    with tempfile.TemporaryDirectory() as config.save_folder, suppress(Finished):
        Experiment(task, algorithm, model, seed, config, callbacks=[Timer()]).run()


def main(library: str, seconds: str, seed: str) -> None:
    warnings.simplefilter("ignore")
    stopwatch = Stopwatch(float(seconds), warm_up_steps=2 * WARM_UP_STEPS)
    if library.startswith("corral"):
        run_corral(int(seed), stopwatch, compiled=library != "corral-python")
    else:
        {"agilerl": run_agilerl, "benchmarl": run_benchmarl}[library](int(seed), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
