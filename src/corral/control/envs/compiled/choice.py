"""What `env.compiled` decides: whether envs run compiled, and if they do not, why."""

import inspect
from contextlib import closing
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from corral.control.config.base import EnvConfig
from corral.control.envs.compiled.env import CompiledEnv, Unsuitable, has_mask
from corral.control.envs.compiled.twins.base import difference
from corral.control.envs.single import SingleAgentEnvs
from corral.core.errors import describe


class _Entry(NamedTuple):
    twin: str
    entry_point: str
    """With `max_episode_steps`, as Gymnasium registers the env."""
    max_episode_steps: int


TWINS = {
    "CartPole-v0": _Entry("classic:CartPole", "classic_control.cartpole:CartPoleEnv", 200),
    "CartPole-v1": _Entry("classic:CartPole", "classic_control.cartpole:CartPoleEnv", 500),
    "Pendulum-v1": _Entry("classic:Pendulum", "classic_control.pendulum:PendulumEnv", 200),
    "Acrobot-v1": _Entry("classic:Acrobot", "classic_control.acrobot:AcrobotEnv", 500),
    "MountainCar-v0": _Entry("classic:MountainCar", "classic_control.mountain_car:MountainCarEnv", 200),
    "MountainCarContinuous-v0": _Entry(
        "classic:MountainCarContinuous",
        "classic_control.continuous_mountain_car:Continuous_MountainCarEnv",
        999,
    ),
}

_CHECKED_STATES = 50
_OF_MAKE = ("max_episode_steps", "disable_env_checker")  # Arguments that never reach the env.


def twin_class(env_id: str) -> Any:
    module, _, name = TWINS[env_id].twin.partition(":")
    return getattr(import_module(f"{__package__}.twins.{module}"), name)


def twins_of(spec: EnvSpec, config: EnvConfig, count: int) -> SingleAgentEnvs:
    """Raises `Unsuitable` unless the twin is known to behave as the env that the config names."""
    entry = TWINS[spec.id]
    registered = spec.entry_point, spec.max_episode_steps, spec.kwargs, tuple(spec.additional_wrappers)
    if registered != (f"gymnasium.envs.{entry.entry_point}", entry.max_episode_steps, {}, ()):
        raise Unsuitable("it is not registered as Gymnasium registers it")
    kind = twin_class(spec.id)
    kwargs = {key: value for key, value in config.kwargs.items() if key not in _OF_MAKE}
    if kwargs.get("render_mode") is None:
        kwargs.pop("render_mode", None)
    known = list(inspect.signature(kind).parameters)[1:]
    if unknown := [key for key in kwargs if key not in known]:
        raise Unsuitable(f"its twin does not take env.kwargs.{unknown[0]}")
    with closing(gymnasium.make(spec, **config.kwargs)) as made:
        real, limit = _unwrapped(made)
        try:
            twins = [kind(real, **kwargs) for _ in range(count)]
            found = difference(twins[0], real, _CHECKED_STATES)
        except Exception as error:  # Another version of Gymnasium, or arguments that the real env may refuse.
            raise Unsuitable(f"its twin could not be checked against it ({describe(error)})") from error
    if found:
        raise Unsuitable(f"its twin gives another {found} than the installed env")
    envs = _batch(twins, config, limit, is_checked=False)
    envs.announcement = f"Training on a compiled twin of {spec.id}. Evaluation plays the real env."
    return envs


def is_compiled_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) and isinstance(env.unwrapped, CompiledEnv)


def compiled(made: list[Any], config: EnvConfig, is_checked: bool) -> SingleAgentEnvs:
    """Raises `Unsuitable` if compiling would leave out something that the user's envs do."""
    envs, limits = zip(*map(_unwrapped, made), strict=True)
    if len(set(limits)) > 1 or not all(isinstance(env, CompiledEnv) for env in envs):
        raise Unsuitable("its copies are not all alike")
    for name in ("reset", "step"):
        if any(
            getattr(getattr(env, name), "__func__", None) is not getattr(CompiledEnv, name) for env in envs
        ):
            raise Unsuitable(f"it overrides {name}()")
    if hasattr(envs[0], "action_masks") and config.action_masks and not has_mask(envs[0]):
        raise Unsuitable("it gives its masks through action_masks(), in place of mask()")
    return _batch(envs, config, limits[0], is_checked)


def _batch(envs: Any, config: EnvConfig, limit: int | None, is_checked: bool) -> Any:
    from corral.control.envs.compiled.batch import CompiledEnvs  # Other envs need not wait for Numba.

    batch = CompiledEnvs(envs, config.action_masks, limit, config.identity())
    if is_checked:
        batch.check_against_python()
    return batch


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
