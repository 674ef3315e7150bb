"""RLlib's env keys as Corral's."""

import re
from collections.abc import Mapping

from corral.core import references
from corral.regress.rllib.settings import Recipe, RLlibKeys

_OLD_ATARI = re.compile(
    r"(?P<game>\w+?)(Deterministic|NoFrameskip)-v(?P<version>[04])|(?P<plain>Pong|Breakout|SpaceInvaders|Qbert|BeamRider|Seaquest|MsPacman)-v[04]"
)
_SUCCESSORS = {
    "Pendulum-v0": "Pendulum-v1",
    "LunarLander-v2": "LunarLander-v3",
    "FrozenLake-v0": "FrozenLake-v1",
}
_OLD_MUJOCO = re.compile(r"(Ant|HalfCheetah|Hopper|Humanoid|Swimmer|Walker2d)-v[23]")


def translate(name: str, config: RLlibKeys, factories: Mapping[str, str]) -> tuple[Recipe, int | None]:
    """The recipe's keys, and the side of the env's images in pixels, if it is known to give images."""
    if name not in factories and name.endswith("TwoStepGame"):
        return {"env.id": "two_step"}, None
    if name not in factories and (name.startswith(("ALE/", "ale_py:")) or _OLD_ATARI.fullmatch(name)):
        return _atari(name.removeprefix("ale_py:"), config)
    if re.fullmatch(r"(\w+\.)+\w+", name):  # A class, by its module.
        factories = {name: ":".join(name.rsplit(".", 1)), **factories}
    old = _OLD_MUJOCO.fullmatch(name)
    successor = f"{old[1]}-v5" if old else _SUCCESSORS.get(name, name)
    env_config = config.whole("env_config")
    kwargs = {"env.kwargs": env_config} if env_config else {}
    return {"env.id": factories.get(name, successor), **kwargs, **_clipping(config, False)}, None


def is_unknown(env_id: str) -> bool:
    """Names that RLlib had from `register_env` have no version."""
    return not (references.is_reference(env_id) or env_id == "two_step" or re.search(r"[-_]v\d+$", env_id))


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
