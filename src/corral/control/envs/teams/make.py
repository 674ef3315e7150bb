"""From `env.id` to a team's running envs, and the choice between those and one agent's."""

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium

from corral.control.config.base import ControlConfig
from corral.control.config.env import EnvConfig
from corral.control.envs.base import LocalEnvs
from corral.control.envs.compiled import choice
from corral.control.envs.compiled.env import Unsuitable
from corral.control.envs.make import (
    IsTeam,
    Maker,
    is_pettingzoo_name,
    is_tuple_team,
    started,
    training_maker_for,
)
from corral.control.envs.teams.adapters import Tuples, Turns
from corral.control.envs.teams.compiled import CompiledTeams
from corral.control.envs.teams.parallel import TeamEnvs
from corral.control.envs.wrappers import made_and_wrapped
from corral.core import references
from corral.core.errors import InputError, has_extra, require_extra, suggest


def any_maker_for(run: ControlConfig, *, with_state: bool) -> Maker:
    """It makes one agent's envs, or a team's if the env turns out to have several."""

    def make(config: EnvConfig, count: int, seed: int) -> LocalEnvs:
        if not _is_in_pettingzoo(config.id):
            with suppress(IsTeam):
                return training_maker_for(run)(config, count, seed)
        return make_team_envs(config, count, seed, with_state=with_state)

    return make


def make_team_envs(config: EnvConfig, count: int, seed: int, *, with_state: bool) -> LocalEnvs:
    """`count` envs, reset."""
    if keys := config.changed_keys("bootstrap_on_success", "partial_resets"):
        raise InputError(f"env.{keys[0]} is for envs of one agent. Leave it out.")
    key, make = _find(config.id)

    def bare() -> Any:
        return _at_once_if_possible(make(**config.arguments()))

    def as_python(made: list[Any]) -> TeamEnvs:
        envs = [_adapted(env) for env in made or each()]
        return TeamEnvs(envs, config.action_masks, with_state)

    def each() -> list[Any]:
        made = [made_and_wrapped(bare, config.wrappers) for _ in range(count)]
        if len({id(getattr(env, "unwrapped", env)) for env in made}) < count:
            raise InputError("env.id returned the same env twice. It must build a new one on each call.")
        return made

    def compiled(made: list[Any]) -> CompiledTeams:
        if with_state:
            raise Unsuitable("critic_input=state needs its state()")
        if made:
            return CompiledTeams(choice.compile_envs(made, config))
        return CompiledTeams(choice.team_twins_of(key, bare, config, count))

    def build() -> LocalEnvs:
        made = [] if config.compiled and key in choice.TEAM_TWINS else each()
        if config.compiled and (not made or (is_tuple_team(made[0]) and choice.is_compiled_env(made[0]))):
            return choice.compiled_or(partial(as_python, made), partial(compiled, made), config)
        if config.compiled is True:
            raise InputError(
                "env.compiled=true needs a corral.CompiledEnv, or a team's env with a twin: "
                f"{', '.join(choice.TEAM_TWINS)}. Use env.compiled=auto."
            )
        return as_python(made)

    return started(build, config, seed)


def _is_pettingzoo(env: Any, kind: str) -> bool:
    """Only a program that has imported it can hold one of its envs."""
    return "pettingzoo" in sys.modules and isinstance(env, getattr(sys.modules["pettingzoo"], kind))


def _at_once_if_possible(env: Any) -> Any:
    if _is_pettingzoo(env, "AECEnv") and getattr(env, "metadata", {}).get("is_parallelizable"):
        from pettingzoo.utils.conversions import aec_to_parallel

        return aec_to_parallel(env)
    return env


def _adapted(env: Any) -> Any:
    if is_tuple_team(env):
        return Tuples(env)
    env = _at_once_if_possible(env)
    if not (_is_pettingzoo(env, "ParallelEnv") or _is_pettingzoo(env, "AECEnv")):
        raise InputError(
            "env.id must return a PettingZoo env, or a Gymnasium env with n_agents and a Tuple of actions, "
            f"not {type(getattr(env, 'unwrapped', env)).__name__}. For one agent, use ppo, dqn or sac."
        )
    if not getattr(env, "possible_agents", None):
        raise InputError("The env must list every agent that can appear in possible_agents.")
    if odd := [name for name in env.possible_agents if not isinstance(name, str | Integral)]:
        raise InputError(
            f"An agent's name must be text or a whole number, to be saved. {odd[0]!r} is neither."
        )
    return Turns(env) if _is_pettingzoo(env, "AECEnv") else env


def _find(env_id: Any) -> tuple[str, Callable[..., Any]]:
    """Its key in PettingZoo's registry, if it has one, and what makes it."""
    if references.is_code(env_id) and not is_pettingzoo_name(env_id):
        return "", references.resolve(env_id, "env.id")
    module, _, name = env_id.rpartition(":")
    if module:
        references.import_source(module, "env.id")
    if name in gymnasium.registry:
        return "", partial(gymnasium.make, name, disable_env_checker=True)  # It warns of a list of rewards.
    require_extra("multiagent", f"The env {name}")
    makers = _pettingzoo_makers()
    if key := _key_of(name, makers):
        return key, makers[key]
    raise InputError(
        f"Unknown PettingZoo env '{name}'.{suggest(name, (key.rpartition('/')[2] for key in makers))} "
        "Write a factory as file.py:function. For one agent, use ppo, dqn or sac."
    )


def _is_in_pettingzoo(env_id: Any) -> bool:
    """Its names are in lower case, so Gymnasium's usual ones never wait for its import."""
    if is_pettingzoo_name(env_id):
        return True
    if references.is_code(env_id) or env_id in gymnasium.registry or env_id != env_id.lower():
        return False
    if re.fullmatch(r"[\w./]+_v\d+", env_id):  # Even if misspelt, so that the hint is of the right kind.
        return True
    return has_extra("multiagent") and bool(_key_of(env_id, _pettingzoo_makers()))


def _pettingzoo_makers() -> dict[str, Callable[..., Any]]:
    import pettingzoo

    from corral.control.envs.teams.two_step import TwoStep

    importlib.import_module("mpe2")
    makers: dict[str, Callable[..., Any]] = {"two_step": TwoStep}
    makers |= {key: partial(pettingzoo.make, "aec", key) for key in pettingzoo.aec_registry}
    return makers | {key: partial(pettingzoo.make, "parallel", key) for key in pettingzoo.parallel_registry}


def _key_of(name: str, keys: Any) -> str | None:
    """A name may have its family or not: mpe/simple_tag-v4, simple_tag_v4."""
    path = re.sub(r"_(v\d+)$", r"-\1", name).replace(".", "/")
    wanted = path.removeprefix("pettingzoo/").replace("mpe2/", "mpe/")
    return wanted if wanted in keys else next((key for key in keys if key.endswith(f"/{wanted}")), None)
