"""From Stable-Baselines3's state dicts to Corral's networks."""

import math
import re
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from corral.control.networks.mlp import MLP
from corral.control.spaces.actions import BoxActions
from corral.core.errors import InputError
from corral.migrate.sb3.archive import SavedModel
from corral.migrate.sb3.spaces import saved_columns
from corral.migrate.sb3.support import activation_of
from corral.migrate.sb3.vecnormalize import Statistics

_ACTOR_CRITIC_NAMES = r"log_std|(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)"
_NAMES = {
    "PPO": _ACTOR_CRITIC_NAMES,
    "A2C": _ACTOR_CRITIC_NAMES,
    "DQN": r"q_net(_target)?\.q_net\.\d+\.(weight|bias)",
    "SAC": r"(actor\.(latent_pi\.\d+|mu|log_std)|critic(_target)?\.qf\d+\.\d+)\.(weight|bias)",
}


class Layer(NamedTuple):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor


def model_keys(model: SavedModel, algorithm: str) -> dict[str, Any]:
    """The `model` group of a config whose networks have the saved shapes."""
    if other := next((name for name in model.weights if not re.fullmatch(_NAMES[algorithm], name)), None):
        raise InputError(f"It has the weight {other}, which is no part of {algorithm}'s MlpPolicy.")
    if algorithm == "DQN":
        hidden = _widths(_sequence(model, "q_net.q_net")[:-1])
        activation = activation_of(model.data, "relu")
        return {"hidden": hidden, "activation": activation, "dueling": False, "layer_norm": False}
    if algorithm == "SAC":
        actor, critic = _sequence(model, "actor.latent_pi"), _sequence(model, "critic.qf0")[:-1]
    else:
        actor, critic = (_sequence(model, f"mlp_extractor.{name}") for name in ("policy_net", "value_net"))
    return {
        "hidden": _widths(actor),
        "critic_hidden": None if _widths(critic) == _widths(actor) else _widths(critic),
        "activation": activation_of(model.data, "relu" if algorithm == "SAC" else "tanh"),
    }


@torch.no_grad()
def load_networks(built: Any, model: SavedModel, algorithm: str, statistics: Statistics) -> None:
    """Give the algorithm that was `built` the saved policy, critics and statistics."""
    columns = saved_columns(model.data, built.policy.spec.observation_codec)
    if statistics.observations:
        built.policy.normalizer.load_state_dict(statistics.observations)
    if algorithm == "DQN":
        _load_dqn(built, model, columns, statistics.reward_unit())
    elif algorithm == "SAC":
        _load_sac(built, model, columns, statistics.reward_unit())
    else:
        _load_actor_critic(built, model, columns, statistics)


def _load_actor_critic(built: Any, model: SavedModel, columns: list[int], statistics: Statistics) -> None:
    network, actions = built.policy.network, built.policy.actions
    head = _layer(model, "action_net")
    if isinstance(actions, BoxActions):
        # The saved Gaussian is in the env's units. In Corral's, -1 to 1 spans the bounds.
        center, scale = torch.from_numpy(actions.center), torch.from_numpy(actions.scale)
        head = Layer(head.weight / scale[:, None], (head.bias - center) / scale)
        network.log_std.copy_(model.weights["log_std"] - scale.log())
    elif isinstance(actions.space, spaces.MultiBinary):
        # A Bernoulli with the logit x is a choice between the logits 0 and x.
        head = Layer(*(torch.stack([torch.zeros_like(rows), rows], 1).flatten(0, 1) for rows in head))
    _fill(network.actor, [*_sequence(model, "mlp_extractor.policy_net"), head], columns)

    factor = 1.0
    if returns := statistics.returns:
        # VecNormalize divides rewards by the returns' std, and Corral by their root mean square.
        built.collector.reward_scalers[0].load_state_dict(returns)
        factor = statistics.reward_unit() / math.hypot(statistics.reward_unit(), returns["mean"])
    critic = [*_sequence(model, "mlp_extractor.value_net"), _layer(model, "value_net")]
    _fill(network.critic, _scaled(critic, factor), columns)


def _load_dqn(built: Any, model: SavedModel, columns: list[int], reward_unit: float) -> None:
    network = built.policy.network
    _fill(network.head, _scaled(_sequence(model, "q_net.q_net"), reward_unit), columns)
    network.epsilon.fill_(model.data["exploration_rate"])


def _load_sac(built: Any, model: SavedModel, columns: list[int], reward_unit: float) -> None:
    mean, log_std = _layer(model, "actor.mu"), _layer(model, "actor.log_std")
    head = Layer(torch.cat([mean.weight, log_std.weight]), torch.cat([mean.bias, log_std.bias]))
    _fill(built.policy.network.actor, [*_sequence(model, "actor.latent_pi"), head], columns)

    # In both libraries, a critic reads the observation and then the action, from -1 to 1.
    with_actions = [*columns, *range(len(columns), len(columns) + built.policy.actions.width)]
    last = model.data["policy_kwargs"].get("n_critics", 2) - 1
    for twin, number in zip(built.learner.networks["critics"].twins, (0, last), strict=True):
        _fill(twin, _scaled(_sequence(model, f"critic.qf{number}"), reward_unit), with_actions)


def _layer(model: SavedModel, name: str) -> Layer:
    return Layer(model.weights[f"{name}.weight"], model.weights[f"{name}.bias"])


def _sequence(model: SavedModel, name: str) -> list[Layer]:
    """The linear layers of a Sequential, in which an activation follows each."""
    count = sum(key.startswith(f"{name}.") and key.endswith(".weight") for key in model.weights)
    return [_layer(model, f"{name}.{2 * depth}") for depth in range(count)]


def _widths(layers: list[Layer]) -> list[int]:
    return [len(layer.bias) for layer in layers]


def _scaled(layers: list[Layer], factor: float) -> list[Layer]:
    *hidden, last = layers
    return [*hidden, Layer(last.weight * factor, last.bias * factor)]


def _fill(mlp: MLP, layers: list[Layer], columns: list[int]) -> None:
    """`columns` holds the saved place of each of the MLP's inputs."""
    saved = [(layer.weight.shape, layer.bias.shape) for layer in layers]
    if saved != [(linear.weight.shape, linear.bias.shape) for linear in mlp.linears()]:
        raise InputError(
            "The shapes of its weights do not fit its spaces, so its network is not the usual MLP."
        )
    first, *others = layers
    for linear, layer in zip(
        mlp.linears(), [Layer(first.weight[:, columns], first.bias), *others], strict=True
    ):
        linear.weight.copy_(layer.weight)
        linear.bias.copy_(layer.bias)
