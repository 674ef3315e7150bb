"""What `env.compiled` decides: whether envs run compiled, and if they do not, why."""

from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from corral.control.config.env import EnvConfig
from corral.control.envs.base import SomeEnvs
from corral.control.envs.compiled.env import CompiledEnv, Unsuitable, has_mask
from corral.control.envs.compiled.twins.base import Twin, difference
from corral.control.envs.conventions import MASK_METHOD
from corral.core import references
from corral.core.errors import InputError, describe

if TYPE_CHECKING:
    from corral.control.envs.compiled.batch import CompiledEnvs


class _Entry(NamedTuple):
    twin: str
    entry_point: str
    """Of the real env, inside `gymnasium.envs`."""


TWINS = {
    "CartPole-v0": _Entry("classic:CartPole", "classic_control.cartpole:CartPoleEnv"),
    "CartPole-v1": _Entry("classic:CartPole", "classic_control.cartpole:CartPoleEnv"),
    "Pendulum-v1": _Entry("classic:Pendulum", "classic_control.pendulum:PendulumEnv"),
    "Acrobot-v1": _Entry("classic:Acrobot", "classic_control.acrobot:AcrobotEnv"),
    "MountainCar-v0": _Entry("classic:MountainCar", "classic_control.mountain_car:MountainCarEnv"),
    "MountainCarContinuous-v0": _Entry(
        "classic:MountainCarContinuous", "classic_control.continuous_mountain_car:Continuous_MountainCarEnv"
    ),
    "HalfCheetah-v4": _Entry("runners:HalfCheetah", "mujoco.half_cheetah_v4:HalfCheetahEnv"),
    "HalfCheetah-v5": _Entry("runners:HalfCheetah", "mujoco.half_cheetah_v5:HalfCheetahEnv"),
    "Hopper-v4": _Entry("runners:Hopper", "mujoco.hopper_v4:HopperEnv"),
    "Hopper-v5": _Entry("runners:Hopper", "mujoco.hopper_v5:HopperEnv"),
    "Walker2d-v4": _Entry("runners:Walker2d", "mujoco.walker2d_v4:Walker2dEnv"),
    "Walker2d-v5": _Entry("runners:Walker2d", "mujoco.walker2d_v5:Walker2dEnv"),
}

TEAM_TWINS = {
    "mpe/simple_spread-v4": "particles:Spread",
    "mpe/simple_speaker_listener-v4": "particles:SpeakerListener",
}

_CHECKED_STATES = 50
_OF_MAKE = ("max_episode_steps", "disable_env_checker")  # Arguments that never reach the env.


def has_twin(env_id: Any) -> bool:
    """For one agent's id, which may start with `module:`."""
    return isinstance(env_id, str) and env_id.rpartition(":")[2] in TWINS


def compiled_or(
    as_python: Callable[[], SomeEnvs], compiled: Callable[[], SomeEnvs], config: EnvConfig
) -> SomeEnvs:
    try:
        return compiled()
    except Unsuitable as reason:
        envs, name = as_python(), references.name_of(config.id)  # What is simply wrong should fail here.
        if config.compiled is True:
            envs.close()
            raise InputError(
                f"env.compiled=true, but {name} cannot run compiled: {reason}. Use env.compiled=auto."
            ) from None
        envs.advice = f"{name} runs as Python, not compiled, because {reason}."
        return envs


def twin_class(env_id: str) -> type[Twin]:
    module, _, name = (TEAM_TWINS.get(env_id) or TWINS[env_id].twin).partition(":")
    return getattr(import_module(f"{__package__}.twins.{module}"), name)


def twins_of(spec: EnvSpec, config: EnvConfig, count: int) -> "CompiledEnvs":
    """Raises `Unsuitable` unless the twin is known to behave as the env that the config names."""
    if spec.entry_point != f"gymnasium.envs.{TWINS[spec.id].entry_point}" or spec.kwargs:
        raise Unsuitable("it is not registered as Gymnasium registers it")

    def made() -> tuple[Any, int | None]:
        return _unwrapped(gymnasium.make(spec, **config.arguments()))

    return _checked_twins(spec.id, made, _OF_MAKE, config, count)


def team_twins_of(key: str, make: Callable[[], Any], config: EnvConfig, count: int) -> "CompiledEnvs":
    """As `twins_of`, for a key of `TEAM_TWINS`."""
    from corral.control.envs.compiled.twins.particles import Joint

    return _checked_twins(key, lambda: (Joint(make()), None), (), config, count)


def _checked_twins(
    name: str,
    made: Callable[[], tuple[Any, int | None]],
    others: Sequence[str],
    config: EnvConfig,
    count: int,
) -> "CompiledEnvs":
    """`made` gives the real env and its time limit. `others` are arguments that never reach the env."""
    if keys := config.changed_keys("wrappers", "schedule"):
        raise Unsuitable(f"it has env.{keys[0]}")
    try:
        twin = twin_class(name)
        for key, value in config.kwargs.items():
            if key not in (*twin.arguments, *others) and not (key == "render_mode" and value is None):
                raise Unsuitable(f"its twin does not take env.kwargs.{key}")
        real, limit = made()
        with closing(real):
            twins = [twin(real) for _ in range(count)]
            if found := difference(twins[0], real, _CHECKED_STATES):
                raise Unsuitable(f"its twin gives another {found} than the installed env")
    except Unsuitable:
        raise
    except Exception as error:  # Another version of the env's package, or arguments that the env refuses.
        raise Unsuitable(f"its twin could not be checked against it ({describe(error)})") from error
    envs = _batch(twins, config, limit)
    envs.twin_of = name
    return envs


def is_compiled_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) and isinstance(env.unwrapped, CompiledEnv)


def compile_envs(made: list[Any], config: EnvConfig) -> "CompiledEnvs":
    """Raises `Unsuitable` if compiling would leave out something that the user's envs do."""
    envs, limits = zip(*map(_unwrapped, made), strict=True)
    if len(set(limits)) > 1 or not all(isinstance(env, CompiledEnv) for env in envs):
        raise Unsuitable("its copies are not all alike")
    for name in ("reset", "step"):
        functions = {getattr(getattr(env, name), "__func__", None) for env in envs}
        if functions != {getattr(CompiledEnv, name)}:
            raise Unsuitable(f"it overrides {name}()")
    if config.action_masks and hasattr(envs[0], MASK_METHOD) and not has_mask(envs[0]):
        raise Unsuitable(f"it gives its masks through {MASK_METHOD}(), in place of mask()")
    batch = _batch(envs, config, limits[0])
    batch.check_against_python()
    return batch


def _batch(envs: Sequence[CompiledEnv], config: EnvConfig, limit: int | None) -> "CompiledEnvs":
    from corral.control.envs.compiled.batch import CompiledEnvs  # Other envs need not wait for Numba.

    return CompiledEnvs(envs, config.action_masks, limit, config.identity())


def _unwrapped(env: Any) -> tuple[Any, int | None]:
    """The env inside the wrappers that `gymnasium.make` always adds, and their time limit."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if type(env) is TimeLimit:
            limits.append(env._max_episode_steps)
        elif type(env) not in (OrderEnforcing, PassiveEnvChecker):
            raise Unsuitable(f"it is wrapped in {type(env).__name__}")
        env = env.env
    return env, min(limits, default=None)
