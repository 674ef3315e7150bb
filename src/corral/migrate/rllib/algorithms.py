"""RLlib's algorithm keys as Corral's. The defaults are those of Ray 2.6, which had all of these."""

import math
from collections.abc import Callable
from typing import Any

from corral.migrate.rllib.settings import Recipe, RLlibKeys

_ACTIVATIONS = ("tanh", "relu", "elu")
_OBSERVATION_FILTERS = ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter")
_BUFFERS = (
    *("MultiAgentPrioritizedReplayBuffer", "PrioritizedReplayBuffer", "PrioritizedEpisodeReplayBuffer"),
    *("MultiAgentReplayBuffer", "ReplayBuffer", "EpisodeReplayBuffer"),
)
_FILTERS = {
    84: [[16, [8, 8], 4], [32, [4, 4], 2], [256, [11, 11], 1]],
    42: [[16, [4, 4], 2], [32, [4, 4], 2], [256, [11, 11], 1]],
}


def _a3c(config: RLlibKeys, side: int | None, is_synchronous: bool = False) -> Recipe:
    recipe, envs = _sampling(config, workers=2)
    if is_synchronous:  # One batch from all envs, which Corral steps in one process.
        recipe |= {"workers.count": 0, "env.num_envs": envs}
        steps = math.ceil(config.take("train_batch_size", 32) / envs)
        fragment = config.take("rollout_fragment_length", "auto")
        steps = steps if fragment == "auto" else math.ceil(steps / fragment) * fragment
    else:
        steps = config.take("rollout_fragment_length", 10)
    clip = config.take("grad_clip", 40.0)
    return {
        "algorithm": "a3c",
        **recipe,
        **_actor_critic(config, side, lr=1e-4, entropy=0.01),
        "rollout_steps": steps,
        # RLlib sums this loss over its rows and halves the squared error. Corral takes means, and does not.
        "value_coef": config.take("vf_loss_coeff", 0.5) / 2,
        "max_grad_norm": clip and clip / (steps * recipe["env.num_envs"]),
        "normalize_advantages": False,
    }


def _ppo(config: RLlibKeys, side: int | None) -> Recipe:
    recipe, envs = _sampling(config, workers=2)
    recipe |= _actor_critic(config, side, lr=5e-5, entropy=0.0)
    config.match("kl_coeff", 0, 0.2)
    config.match("vf_clip_param", math.inf, 10.0)
    if "model.lstm" in recipe:
        recipe["sequence_steps"] = config.take("model.max_seq_len", 20)
    return {
        "algorithm": "ppo",
        **recipe,
        "rollout_steps": math.ceil(config.take("train_batch_size", 4000) / envs),
        "minibatch_size": config.take("sgd_minibatch_size", 128),
        "epochs": config.take("num_sgd_iter", 30),
        "clip": config.take("clip_param", 0.3),
        "value_coef": config.take("vf_loss_coeff", 1.0),
        "max_grad_norm": config.take("grad_clip", None),
    }


def _dqn(config: RLlibKeys, side: int | None) -> Recipe:
    recipe = _replay(config, workers=0, fragment="auto", batch=32, capacity=50_000, warmup=1_000, tau=1.0)
    recipe |= _network(config, side)
    recipe["model.hidden"] = [*recipe["model.hidden"], *config.take("hiddens", [256])]
    kind = config.choose("replay_buffer_config.type", _BUFFERS[0], _BUFFERS)
    is_prioritized = config.take("replay_buffer_config.prioritized_replay", "Prioritized" in str(kind))
    return {
        "algorithm": "dqn",
        **recipe,
        **_priorities(config, is_prioritized),
        "lr": _scheduled(config, "lr", 5e-4),
        "model.dueling": config.take("dueling", True),
        "model.layer_norm": False,
        "double": config.take("double_q", True),
        "max_grad_norm": config.take("grad_clip", 40.0),
        "target_every_updates": max(
            round(config.take("target_network_update_freq", 500) * recipe["updates_per_step"]), 1
        ),
        "epsilon": {
            "start": config.take("exploration_config.initial_epsilon", 1.0),
            "end": config.take("exploration_config.final_epsilon", 0.02),
            "steps": config.take("exploration_config.epsilon_timesteps", 10_000),
        },
    }


def _sac(config: RLlibKeys, side: int | None) -> Recipe:
    recipe = _replay(config, workers=0, fragment="auto", batch=256, capacity=10**6, warmup=1_500, tau=5e-3)
    hidden = config.take("policy_model_config.fcnet_hiddens", [256, 256])
    activation = config.choose("policy_model_config.fcnet_activation", "relu", _ACTIVATIONS)
    lr = config.take("optimization.actor_learning_rate", 3e-4)
    entropy = config.take("target_entropy", "auto")
    config.match("q_model_config.fcnet_hiddens", hidden, [256, 256])
    config.match("q_model_config.fcnet_activation", activation, "relu")
    config.match("optimization.critic_learning_rate", lr, 3e-4)
    config.match("optimization.entropy_learning_rate", lr, 3e-4)
    config.match("twin_q", True, True)
    return {
        "algorithm": "sac",
        **recipe,
        **_priorities(config, config.take("replay_buffer_config.prioritized_replay", False)),
        "model.hidden": hidden,
        "model.activation": activation,
        "lr": lr,
        "entropy_coef": config.take("initial_alpha", 1.0),
        "target_entropy": None if entropy == "auto" else entropy,
        "max_grad_norm": config.take("grad_clip", None),
    }


def _maddpg(config: RLlibKeys, side: int | None) -> Recipe:
    recipe = _replay(config, workers=1, fragment=100, batch=1024, capacity=10**6, warmup=25_600, tau=0.01)
    hidden = config.take("actor_hiddens", [64, 64])
    activation = config.choose("actor_hidden_activation", "relu", _ACTIVATIONS)
    config.match("critic_hiddens", hidden, [64, 64])
    config.match("critic_hidden_activation", activation, "relu")
    return {
        "algorithm": "maddpg",
        **recipe,
        "model.hidden": hidden,
        "model.activation": activation,
        "lr": config.take("actor_lr", 1e-2),
        "critic_lr": config.take("critic_lr", 1e-2),
        "output_penalty": config.take("actor_feature_reg", 1e-3) or 0,
        "max_grad_norm": config.take("grad_norm_clipping", 0.5),
        "local_critics": config.take("use_local_critic", False),
    }


TRANSLATORS: dict[str, Callable[[RLlibKeys, int | None], Recipe]] = {
    "A2C": lambda config, side: _a3c(config, side, is_synchronous=True),
    "A3C": _a3c,
    "DQN": _dqn,
    "MADDPG": _maddpg,
    "PPO": _ppo,
    "SAC": _sac,
}
"""Each takes the config, and the side of the env's images in pixels, if it is known to give images."""


def _sampling(config: RLlibKeys, workers: int) -> tuple[Recipe, int]:
    """Also gives the number of envs in all."""
    workers, envs = config.take("num_workers", workers), config.take("num_envs_per_worker", 1)
    recipe = {"workers.count": workers, "env.num_envs": envs, "gamma": config.take("gamma", 0.99)}
    observation_filter = config.choose("observation_filter", "NoFilter", _OBSERVATION_FILTERS)
    recipe["normalize_observations"] = observation_filter != "NoFilter"
    return recipe, envs * max(workers, 1)


def _actor_critic(config: RLlibKeys, side: int | None, lr: float, entropy: float) -> Recipe:
    has_lstm = config.take("model.use_lstm", False)
    lstm = {"model.lstm": config.take("model.lstm_cell_size", 256)} if has_lstm else {}
    return {
        **_network(config, side),
        **lstm,
        "model.log_std": 0,
        "lr": _scheduled(config, "lr", lr),
        "entropy_coef": _scheduled(config, "entropy_coeff", entropy),
        "gae_lambda": config.take("lambda", 1.0),
        "normalize_rewards": False,
    }


def _network(config: RLlibKeys, side: int | None) -> Recipe:
    filters = config.take("model.conv_filters", _FILTERS.get(side or 0))
    if not (filters or side):
        hidden = config.take("model.fcnet_hiddens", [256, 256])
        activation = config.choose("model.fcnet_activation", "tanh", _ACTIVATIONS)
        return {"model.hidden": hidden, "model.activation": activation}
    # RLlib pads every layer but the last so that the map shrinks by the stride alone.
    side = side or config.take("model.dim", 84)
    layers = []
    for channels, kernel, stride in (filters or [])[:-1]:
        widest = max(kernel) if isinstance(kernel, list) else kernel
        after = math.ceil(side / stride)
        layers.append([channels, kernel, stride, math.ceil(max((after - 1) * stride + widest - side, 0) / 2)])
        side = after
    return {
        "model.convolutions": [*layers, filters[-1]] if filters else None,
        "model.image_activation": config.choose("model.conv_activation", "relu", ("relu", "elu")),
        "model.image_features": None,
        "model.hidden": config.take("model.post_fcnet_hiddens", []),
        "model.activation": config.choose("model.post_fcnet_activation", "relu", _ACTIVATIONS),
    }


def _replay(
    config: RLlibKeys,
    *,
    workers: int,
    fragment: int | str,
    batch: int,
    capacity: int,
    warmup: int,
    tau: float,
) -> Recipe:
    recipe, envs = _sampling(config, workers)
    n_step = config.take("n_step", 1)
    batch = config.take("train_batch_size", batch)
    steps = config.take("rollout_fragment_length", fragment)
    intensity = config.take("training_intensity", None)
    steps = n_step if steps == "auto" else steps
    return {
        **recipe,
        "rollout_steps": steps,
        "updates_per_step": intensity / batch if intensity else 1 / (steps * envs),
        "minibatch_size": batch,
        "warmup_steps": config.take("num_steps_sampled_before_learning_starts", warmup),
        "tau": config.take("tau", tau),
        "replay.size": config.take("replay_buffer_config.capacity", capacity),
        "replay.n_step": n_step,
    }


def _priorities(config: RLlibKeys, is_prioritized: bool) -> Recipe:
    if not is_prioritized:
        return {}
    return {
        "replay.prioritized": True,
        "replay.alpha": config.take("replay_buffer_config.prioritized_replay_alpha", 0.6),
        "replay.beta": config.take("replay_buffer_config.prioritized_replay_beta", 0.4),
    }


def _scheduled(config: RLlibKeys, key: str, default: float) -> Any:
    schedule = config.take(f"{key}_schedule", None)
    match schedule:
        case [[0, start], [steps, end]]:
            config.take(key, None)  # The schedule overrules it.
            return {"start": start, "end": end, "steps": steps}
    if schedule is not None:
        config.leave(f"{key}_schedule", schedule)
    return config.take(key, default)
