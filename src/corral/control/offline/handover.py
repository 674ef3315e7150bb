"""Taking a policy that learned from logs into an env."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from corral.control.envs.base import AgentSpec
from corral.control.offline.policy import OfflinePolicy
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.spaces.actions import BoxActions
from corral.control.spaces.storage import layout, space_from_state, space_to_state
from corral.core.errors import InputError
from corral.core.protocols import State
from corral.runtime.storage.checkpoints import Checkpoint

KIND = OfflinePolicy.kind
_SETTLED_COUNT = 10**15
_FIX = "Train it with this env, as in env=NAME, so that it has the env's spaces."


def check_fit(state: State, spec: AgentSpec) -> None:
    """`state` is an `OfflinePolicy`'s. Only the bounds of a Box may differ from the env's."""
    observed, acted = map(space_from_state, (state["observation_space"], state["action_space"]))
    env_observed, env_acted = spec.observation_codec.space, spec.action_codec.space
    if layout(observed) != layout(env_observed):
        raise InputError(f"The policy observes {observed}, and the env gives {env_observed}. {_FIX}")
    if names := state["logs"]["action_names"]:
        raise InputError(f"The policy's actions are {names[:8]}, and the env takes {env_acted}. {_FIX}")
    is_box = isinstance(acted, spaces.Box) and isinstance(env_acted, spaces.Box)
    if acted.shape != env_acted.shape if is_box else acted != env_acted:
        raise InputError(f"The policy acts in {acted}, and the env takes {env_acted}. {_FIX}")


def take_actor(policy: ActorCriticPolicy, found: Checkpoint) -> None:
    """The critic stays new, since IQL's has learned rewards in other units."""
    state = _in_env_units(found.read("policy"), policy.spec)
    critic = {name: own for name, own in policy.network.state_dict().items() if name.startswith("critic.")}
    actor = {name: own for name, own in state["weights"].items() if not name.startswith("critic.")}
    model = state["model"] | {"critic_hidden": policy.state_dict()["model"]["critic_hidden"]}
    policy.load_state_dict(state | {"weights": actor | critic, "model": model})


def in_env(found: Checkpoint, spec: AgentSpec, network: Any) -> OfflinePolicy:
    """`network` is the user's own, if the config names it."""
    state = _in_env_units(found.read("policy"), spec)
    if state["model"]["network"] and not network:
        raise InputError(
            f"The saved policy's network is {state['model']['network']}. Name it in model.network."
        )
    return OfflinePolicy.from_state(state, trust_code=False, network=state["model"]["network"] and network)


def _in_env_units(state: State, spec: AgentSpec) -> State:
    """The state of the same policy in the env's action space, whose bounds the logs may not have reached."""
    check_fit(state, spec)
    if normalizer := state["normalizer"]:  # If it moved with the new observations, so would the actions.
        state = state | {"normalizer": normalizer | {"count": _SETTLED_COUNT}}
    own, wanted = space_from_state(state["action_space"]), spec.action_codec
    if own == wanted.space:
        return state
    assert isinstance(own, spaces.Box) and isinstance(wanted, BoxActions)
    if state["model"]["network"]:
        raise InputError(f"The policy acts in {own}, and its own network cannot be scaled to the env. {_FIX}")
    codec, weights = BoxActions(own), dict(state["weights"])
    stretch, shift = (
        torch.from_numpy((numbers / wanted.scale).astype(np.float32))
        for numbers in (codec.scale, codec.center - wanted.center)
    )
    last = f"actor.layers.{len(state['model']['hidden'])}"
    weights[f"{last}.weight"] = weights[f"{last}.weight"] * stretch[:, None]
    weights[f"{last}.bias"] = weights[f"{last}.bias"] * stretch + shift
    weights["log_std"] = weights["log_std"] + stretch.log()
    return state | {"weights": weights, "action_space": space_to_state(wanted.space)}
