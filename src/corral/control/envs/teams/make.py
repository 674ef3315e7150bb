"""From `env.id` to running PettingZoo envs."""

import importlib
import re
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import pettingzoo
from pettingzoo.utils.conversions import aec_to_parallel

from corral.control.config.env import EnvConfig
from corral.control.envs.make import is_pettingzoo_name, started
from corral.control.envs.teams.parallel import TeamEnvs
from corral.control.envs.teams.two_step import TwoStep
from corral.control.envs.wrappers import made_and_wrapped
from corral.core import references
from corral.core.errors import InputError, suggest


def make_team_envs(config: EnvConfig, count: int, seed: int, *, with_state: bool) -> TeamEnvs:
    """`count` envs, reset."""
    if keys := config.changed_keys("bootstrap_on_success", "partial_resets"):
        raise InputError(f"env.{keys[0]} is for envs of one agent. Leave it out.")
    if config.compiled is True:
        raise InputError("env.compiled=true is for envs of one agent. Leave it out.")
    is_factory = references.is_code(config.id) and not is_pettingzoo_name(config.id)
    make = references.resolve(config.id, "env.id") if is_factory else _registered(str(config.id))

    def bare() -> Any:
        return _parallel(make(**config.arguments()))

    def build() -> TeamEnvs:
        envs = [_parallel(made_and_wrapped(bare, config.wrappers)) for _ in range(count)]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise InputError("env.id returned the same env twice. It must build a new one on each call.")
        return TeamEnvs(envs, config.action_masks, with_state)

    return started(build, config, seed)


def _parallel(env: Any) -> Any:
    if isinstance(env, pettingzoo.AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise InputError(
                f"The agents of {type(env.unwrapped).__module__} take turns, and MADDPG needs them to act at "
                "once. If it changes only at the end of each cycle, set its metadata['is_parallelizable']."
            )
        env = aec_to_parallel(env)
    if not isinstance(env, pettingzoo.ParallelEnv):
        raise InputError(
            f"env.id must return a PettingZoo env, not {type(env).__name__}. "
            "For one agent, use ppo, dqn or sac."
        )
    if not getattr(env, "possible_agents", None):
        raise InputError("The env must list every agent that can appear in possible_agents.")
    if odd := [name for name in env.possible_agents if not isinstance(name, str | Integral)]:
        raise InputError(
            f"An agent's name must be text or a whole number, to be saved. {odd[0]!r} is neither."
        )
    return env


def _registered(env_id: str) -> Callable[..., Any]:
    """A name from PettingZoo's registry, with or without its family: mpe/simple_tag-v4, simple_tag_v4."""
    module, _, name = env_id.rpartition(":")
    if module:
        references.import_source(module, "env.id")
    importlib.import_module("mpe2")
    makers: dict[str, Callable[..., Any]] = {"two_step": TwoStep}
    makers |= {key: partial(pettingzoo.make, "aec", key) for key in pettingzoo.aec_registry}
    makers |= {key: partial(pettingzoo.make, "parallel", key) for key in pettingzoo.parallel_registry}
    path = re.sub(r"_(v\d+)$", r"-\1", name).replace(".", "/")
    wanted = path.removeprefix("pettingzoo/").replace("mpe2/", "mpe/")
    if found := [key for key in makers if f"/{key}".endswith(f"/{wanted}")]:
        return makers[wanted if wanted in makers else found[0]]
    raise InputError(
        f"Unknown PettingZoo env '{name}'.{suggest(name, (key.rpartition('/')[2] for key in makers))} "
        "Write a factory as file.py:function. For a Gymnasium env, use ppo, dqn or sac."
    )
