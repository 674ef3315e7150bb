"""RLlib's env keys as Corral's."""

import re
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache

import gymnasium
from gymnasium.envs.registration import find_highest_version

from corral.control.config.env import EnvConfig
from corral.control.envs.make import as_python, make_local_envs
from corral.core import references
from corral.core.errors import CorralError, InputError
from corral.migrate.rllib.settings import Recipe, RLlibKeys

_OLD_ATARI = re.compile(
    r"(?P<game>\w+?)(Deterministic|NoFrameskip)-v(?P<version>[04])|(?P<plain>Pong|Breakout|SpaceInvaders|Qbert|BeamRider|Seaquest|MsPacman)-v[04]"
)
_ACTIONS = {
    "sac": (gymnasium.spaces.Box, "a Box of actions", "DQN or PPO"),
    "dqn": (gymnasium.spaces.Discrete, "one Discrete action", "SAC or PPO"),
}


def translate(name: str, config: RLlibKeys, factories: Mapping[str, str]) -> tuple[Recipe, int | None]:
    """The recipe's keys, and the side of the env's images in pixels, if it is known to give images."""
    if name not in factories and name.endswith("TwoStepGame"):
        return {"env.id": "two_step"}, None
    if name not in factories and (name.startswith(("ALE/", "ale_py:")) or _OLD_ATARI.fullmatch(name)):
        return _atari(name.removeprefix("ale_py:"), config)
    if re.fullmatch(r"(\w+\.)+\w+", name):  # A class, by its module.
        factories = {name: ":".join(name.rsplit(".", 1)), **factories}
    env_config = config.whole("env_config")
    kwargs = {"env.kwargs": env_config} if env_config else {}
    return {"env.id": factories.get(name) or _successor(name), **kwargs, **_clipping(config, False)}, None


def is_unknown(env_id: str) -> bool:
    """Names that RLlib had from `register_env` have no version."""
    return not (references.is_reference(env_id) or env_id == "two_step" or re.search(r"[-_]v\d+$", env_id))


def review(env: EnvConfig, algorithm: str) -> list[str]:
    """Notes on why the recipe may not start. Refuses an env whose actions the algorithm cannot take."""
    name = str(env.id)
    if algorithm == "maddpg":
        if name in gymnasium.registry or name.startswith("ALE/"):
            raise InputError(f"MADDPG needs a PettingZoo env, and {name} is Gymnasium's.")
        return []
    space: type | None = None
    notes = []
    if name.startswith("ALE/"):  # Known without the extra.
        space = gymnasium.spaces.Discrete
    if ":" not in name and not is_unknown(name):  # The user's own code is never run.
        try:
            space = _action_space(env.model_dump_json())
        except CorralError as error:
            notes.append(f"Its env does not start here. {error}")
    if algorithm in _ACTIONS:
        wanted, words, others = _ACTIONS[algorithm]
        if space is None:
            notes.append(f"{algorithm.upper()} needs {words}, which was not checked. Otherwise use {others}.")
        elif space is not wanted:
            raise InputError(
                f"Corral's {algorithm.upper()} needs {words}, and {name} has a {space.__name__}. "
                f"Use {others}."
            )
    return notes


@lru_cache(maxsize=1)  # The points of a grid mostly share their env.
def _action_space(env: str) -> type:
    with closing(make_local_envs(as_python(EnvConfig.model_validate_json(env)), 1, 0)) as envs:
        return type(envs.spec.action_codec.space)


def _successor(name: str) -> str:
    """The latest version of an env, if Gymnasium has retired the one that is named."""
    stem, _, version = name.rpartition("-v")
    latest = find_highest_version(None, stem)
    if latest is None or not version.isdecimal() or int(version) >= latest:
        return name
    successor = f"{stem}-v{latest}"
    # MuJoCo's envs before v4 are still registered, but need a library that is gone.
    needs_mujoco_py = "mujoco" in str(gymnasium.registry[successor].entry_point) and int(version) < 4
    return successor if needs_mujoco_py or name not in gymnasium.registry else name


def _atari(name: str, config: RLlibKeys) -> tuple[Recipe, int]:
    old = _OLD_ATARI.fullmatch(name)
    is_deepmind = config.take("preprocessor_pref", "deepmind") == "deepmind"
    side = config.take("model.dim", 84)
    config.choose("env_config.frameskip", None, (None, 1, 4))  # 1 leaves the skipping to the preprocessing.
    stickiness = 0.0 if old and name.endswith("v4") else 0.25
    kwargs = {
        "repeat_action_probability": config.take("env_config.repeat_action_probability", stickiness),
        "full_action_space": config.take("env_config.full_action_space", False),
        "img_height": side,
        "img_width": side,
        "stack_num": 4 if is_deepmind and config.take("model.framestack", True) else 1,
        "grayscale": config.take("model.grayscale", False) or is_deepmind,
        "episodic_life": is_deepmind,
    }
    game = f"ALE/{old['game'] or old['plain']}-v5" if old else name
    return {"env.id": game, "env.kwargs": kwargs, **_clipping(config, is_deepmind)}, side


def _clipping(config: RLlibKeys, default: bool) -> dict[str, bool]:
    clip = config.take("clip_rewards", None)
    if clip not in (None, True, False):
        config.leave("clip_rewards", clip)
    return {"clip_rewards": default if clip is None else clip == 1}
