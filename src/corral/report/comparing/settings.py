"""What a group's scores depend on besides its policies. Only groups that agree in it are compared.

This follows the configs' `task_identities`, from stored values, since a report imports no run's code.
It leaves out what a policy is made of, as that is what people compare.
"""

from collections.abc import Mapping
from typing import Any

from corral.core.identity import Identity
from corral.core.section import leaves
from corral.report.curves import Group

Settings = dict[str, Identity]

_OF_MANY_TURNS = ("tools", "environment", "max_turns")
_DECIDING = ("env", "eval", "data", "rewards", "temperature", "max_new_tokens", *_OF_MANY_TURNS)
"""With all the keys under them, so that a key that is new to this file counts."""
_NOT_DECIDING = (
    "env.num_envs",
    "env.compiled",
    "env.bootstrap_on_success",
    "env.partial_resets",
    "env.schedule",
    "eval.every_steps",
    "eval.at_start",
    "eval.num_envs",
    "eval.logs",  # Unless it has a path, and such scores are never compared.
)
_ABSENT = Identity("unset", None)


def of_group(group: Group) -> Settings:
    config = group.config
    found = {
        key: Identity(_text(value), group.digests.get(key))
        for key, value in leaves(config)
        # A run from before a key existed lacks it, which is the same as null.
        if _is_under(key, *_DECIDING) and (value is not None or ".kwargs." in key)
    }
    for key, digest in group.digests.items():
        # A reward model is known by the digest of its whole entry.
        if _is_under(key, "rewards") and f"{key}.model" in found:
            found[f"{key}.model"] = found[f"{key}.model"]._replace(digest=digest)
    if reduction := group.info_reductions().get(str(config.get("eval.metric"))):
        found["log.info"] = Identity(reduction, None)
    unused = [*_NOT_DECIDING, *_overridden(config)]
    if "env.id" in config:  # More episodes of an env only lessen the noise. More prompts are another test.
        unused.append("eval.episodes")
    if not (config.get("tools") or config.get("environment.name")):
        unused += _OF_MANY_TURNS
    # The keys of eval.env stand in the place of those that they override.
    kept = {key: value for key, value in found.items() if not _is_under(key, *unused)}
    return {key.replace("eval.env.", "env.", 1): value for key, value in kept.items()}


def differences(first: Settings, second: Settings) -> list[str]:
    """Each key that differs, with its two values."""
    found = []
    for key in first | second:
        one, other = first.get(key, _ABSENT), second.get(key, _ABSENT)
        if not one.matches(other):
            values = "in what it holds" if one.name == other.name else f"{one.name} against {other.name}"
            found.append(f"{key} ({values})")
    return found


def _overridden(config: Mapping[str, Any]) -> list[str]:
    """The keys that evaluation does not read, given the others."""
    keys = [".".join(key.split(".")[1:4]) for key in config if key.startswith("eval.env.kwargs.")]
    for key, replacement in (
        ("env.id", "eval.env.id"),
        ("env.wrappers", "eval.env.wrappers"),
        ("temperature", "eval.temperature"),
        ("data.path", "data.eval_path"),
    ):
        if config.get(replacement) is not None:
            keys.append(key)
    return keys


def _is_under(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _text(value: Any) -> str:
    """The same for g=10 and g=10.0."""
    return repr(value).removesuffix(".0")
