"""From `env.id` to running envs, with a message for each way that can fail."""

import inspect
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from corral.control.config.base import ControlConfig
from corral.control.config.env import EnvConfig
from corral.control.envs.base import LocalEnvs, SomeEnvs
from corral.control.envs.compiled import choice
from corral.control.envs.serial import SerialEnvs
from corral.control.envs.simulators import atari, maniskill
from corral.control.envs.single import SingleAgentEnvs
from corral.control.envs.vector import VectorEnvs
from corral.control.envs.wrappers import made_and_wrapped
from corral.core import references
from corral.core.errors import CorralError, InputError, describe, require_extra, suggest
from corral.core.log import warn_once

Maker = Callable[[EnvConfig, int, int], LocalEnvs]
"""Takes the config, a count and a seed."""

_HIDDEN_STATE = {
    "NormalizeObservation": "its statistics are not saved with the policy. Use normalize_observations",
    "NormalizeReward": "returns are reported in its units. Use normalize_rewards",
}

# The batch that holds each env, by the env's id(), so that an evaluation never resets a training env.
_owners: WeakValueDictionary[int, SingleAgentEnvs] = WeakValueDictionary()


class IsTeam(InputError):
    """The env has several agents."""


def make_local_envs(config: EnvConfig, count: int, seed: int, device: str = "cpu") -> SingleAgentEnvs:
    """`count` envs, reset. A factory's vector env may have a size of its own."""
    spec = None if references.is_code(config.id) else _find_spec(str(config.id))
    make = _registered(spec, config, count, device) if spec else _factory(config, count)
    make = partial(made_and_wrapped, make, config.wrappers)

    def build() -> SingleAgentEnvs:
        if spec and spec.id in choice.TWINS and config.compiled and config.partial_resets:
            real = partial(_wrap, make, count, as_python(config), seed)
            envs = choice.compiled_or(real, partial(choice.twins_of, spec, config, count), config)
        else:
            envs = _wrap(make, count, config, seed)
        envs.bootstraps_on_success = config.bootstrap_on_success
        return envs

    return started(build, config, seed)


def as_python(config: EnvConfig) -> EnvConfig:
    return config.model_copy(update={"compiled": False})


def training_maker_for(config: ControlConfig) -> Callable[[EnvConfig, int, int], SingleAgentEnvs]:
    """A run's simulators all share a device, because one process cannot mix them. Workers use the CPU."""
    return partial(make_local_envs, device="cpu" if config.workers.count else config.device)


def one_python_env(config: ControlConfig) -> SingleAgentEnvs:
    """For a look at the env itself, which is never compiled."""
    return training_maker_for(config)(as_python(config.env), 1, config.seed)


def started(build: Callable[[], SomeEnvs], config: EnvConfig, seed: int) -> SomeEnvs:
    try:
        envs = build()
        try:
            envs.reset(seed)
        except BaseException:
            envs.close()
            raise
    except CorralError:
        raise
    except Exception as error:
        arguments = f" with env.kwargs={config.kwargs}" if config.kwargs else ""
        name = references.to_text(config.id)
        raise InputError(f"Cannot start the env {name}{arguments}. {describe(error)}") from error
    return envs


def is_tuple_team(env: Any) -> bool:
    """Tuples alone do not tell, since one agent's observation and action may have parts."""
    if not (isinstance(env, gymnasium.Env) and isinstance(env.action_space, gymnasium.spaces.Tuple)):
        return False
    return choice.is_compiled_env(env) or env.has_wrapper_attr("n_agents")


def is_pettingzoo_name(env_id: Any) -> bool:
    """mpe2:simple_tag_v4 looks like a factory, but names a module."""
    return bool(re.match(r"(mpe2|pettingzoo\.\w+):", str(env_id)))


def registrations() -> list[bytes]:
    """For `register` in a worker, which does not run the script that may have registered envs."""
    packed = []
    # ManiSkill takes seconds to import, and a worker that needs its tasks finds them itself.
    for spec in filterfalse(maniskill.is_task, gymnasium.registry.values()):
        with suppress(Exception):  # One that cannot travel matters only if it is made, which then fails.
            packed.append(cloudpickle.dumps(spec))
    return packed


def register(packed: list[bytes]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # As their packages are imported here too.
    for each in packed:
        with suppress(ImportError):  # Its own module registers it, if the config names that.
            spec = pickle.loads(each)
            gymnasium.registry[spec.id] = spec


def _wrap(make: Callable[[], Any], count: int, config: EnvConfig, seed: int) -> SingleAgentEnvs:
    first = make()
    _warn_of_hidden_state(first)
    is_gymnasium = isinstance(first, gymnasium.Env | VectorEnv)
    if is_tuple_team(first) or (not is_gymnasium and hasattr(first, "possible_agents")):
        first.close()
        raise IsTeam("The env has several agents, and this algorithm trains one. Use ppo or maddpg.")
    if not is_gymnasium:
        raise InputError(
            "env.id must return a Gymnasium Env or VectorEnv, or for several agents a PettingZoo env, "
            f"not {type(first).__name__}."
        )
    is_robot = maniskill.is_simulator(first)
    is_batched = isinstance(first, VectorEnv) or (is_robot and first.unwrapped.num_envs > 1)
    made: list[Any] = [first, *(make() for _ in range(0 if is_batched else count - 1))]
    identities = {id(env.unwrapped) for env in made}
    if len(identities) < len(made) or any(key in _owners and _owners[key].is_open for key in identities):
        raise InputError("env.id returned the same env twice. It must build a new one on each call.")
    if not (is_robot or config.partial_resets):
        raise InputError("env.partial_resets is for ManiSkill's own envs, and this is none. Leave it out.")
    envs: SingleAgentEnvs
    if config.compiled and choice.is_compiled_env(first):
        serial = partial(SerialEnvs, made, config.action_masks)
        envs = choice.compiled_or(serial, partial(choice.compile_envs, made, config), config)
    elif config.compiled is True:
        raise InputError(
            "env.compiled=true needs a corral.CompiledEnv, outside any vector env, or an id with a twin: "
            f"{', '.join(choice.TWINS)}. Use env.compiled=auto."
        )
    elif not (is_robot or is_batched):
        envs = SerialEnvs(made, config.action_masks)
    elif not is_robot and atari.is_ale(made[0]):
        envs = atari.AtariEnvs(made[0], config.action_masks)
    else:
        envs = _as_tensors(made, is_robot, config, seed) or VectorEnvs(made[0], config.action_masks)
    if is_robot and config.partial_resets and not config.bootstrap_on_success:
        envs.advice = maniskill.ADVICE
    _owners.update(dict.fromkeys(identities, envs))
    return envs


def _as_tensors(made: list[Any], is_robot: bool, config: EnvConfig, seed: int) -> SingleAgentEnvs | None:
    if "torch" not in sys.modules:  # Then no env gives tensors, and a dry run need not wait for the import.
        return None
    from corral.control.envs.simulators.robots import Robots
    from corral.control.envs.tensors import TensorEnvs, device_of

    env = Robots(made, config.partial_resets) if is_robot else made[0]
    return TensorEnvs(env, config.action_masks, device) if (device := device_of(env, seed)) else None


def _factory(config: EnvConfig, count: int) -> Callable[[], Any]:
    factory = references.resolve(config.id, "env.id")
    size = {"num_envs": count} if "num_envs" in inspect.signature(factory).parameters else {}
    return partial(factory, **{**size, **config.arguments()})


def _registered(spec: EnvSpec, config: EnvConfig, count: int, device: str) -> Callable[[], Any]:
    arguments = config.arguments()
    if config.wrappers and (atari.is_game(spec) or maniskill.is_task(spec)):
        raise InputError(
            f"{spec.id} runs in a batched simulator, which env.wrappers cannot wrap. "
            "Set its options in env.kwargs, or give env.id a factory that makes a single env."
        )
    if atari.is_game(spec):
        return atari.maker(spec, count, arguments)
    if maniskill.is_task(spec):
        return maniskill.maker(spec, count, arguments, device)
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        require_extra("mujoco", spec.id)
        _quieten_mujoco()
    # An env's own batched version steps many copies faster, but cannot lift its time limit.
    has_limit = config.kwargs.get("max_episode_steps", 1) not in (None, -1)
    is_wrapped = config.wrappers or spec.additional_wrappers or "disable_env_checker" in config.kwargs
    if spec.vector_entry_point and count > 1 and has_limit and not is_wrapped:
        return partial(gymnasium.make_vec, spec, count, **arguments)
    return partial(gymnasium.make, spec, **arguments)


def _find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:  # Gymnasium's `module:Name-v0` imports the module that registers the env.
        references.import_source(module, "env.id")
    for source in atari, maniskill:
        if name not in gymnasium.registry:
            source.register_if_needed(name)
    if name not in gymnasium.registry:
        raise InputError(
            f"Unknown env '{name}'.{suggest(name, gymnasium.registry)} Write an env that another package "
            "registers as package:Name-v0, and a factory as file.py:function. "
            "Atari needs the atari extra, and ManiSkill the robot extra. "
            "For a PettingZoo env, use ppo or maddpg."
        )
    return gymnasium.registry[name]


def _quieten_mujoco() -> None:
    """Left alone, MuJoCo repeats each warning for every env, and also writes it to MUJOCO_LOG.TXT."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda message: warn_once(f"MuJoCo: {message}"))


def _warn_of_hidden_state(env: Any) -> None:
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if trouble := _HIDDEN_STATE.get(type(env).__name__):
            warn_once(f"The env is wrapped in {type(env).__name__}, and {trouble} instead.")
        env = env.env
