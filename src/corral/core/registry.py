"""Algorithms and policies by name, as strings that are imported only when they are needed."""

from importlib.metadata import entry_points
from typing import Any

from corral.core.errors import InputError, require_extra, suggest
from corral.core.references import is_code, resolve, to_text

ENTRY_POINT_GROUP = "corral.algorithms"

ALGORITHMS = {
    "ppo": "PPO",
    "a3c": "A3C",
    "dqn": "DQN",
    "sac": "SAC",
    "td7": "TD7",
    "maddpg": "MADDPG",
    "bc": "BC",
    "iql": "IQL",
    "grpo": "GRPO",
    "lm_ppo": "LMPPO",
    "sft": "SFT",
}
"""Name to class. `algorithms/<name>/` holds the class in algorithm.py and `<class>Config` in config.py."""

POLICIES = {
    "actor_critic": "corral.control.policies.actor_critic:ActorCriticPolicy",
    "actor_critic_team": "corral.control.policies.actor_critic_team:ActorCriticTeam",
    "embedding_actor": "corral.algorithms.td7.policy:EmbeddingPolicy",
    "noisy_actor": "corral.control.policies.deterministic:DeterministicPolicy",
    "offline": "corral.control.offline.policy:OfflinePolicy",
    "q_network": "corral.algorithms.dqn.policy:QPolicy",
    "squashed_actor": "corral.algorithms.sac.policy:SquashedPolicy",
    "team": "corral.algorithms.maddpg.policy:MADDPGPolicy",
    "language": "corral.language.policy:LanguagePolicy",
}
"""The kinds of policy that load without `trust_code`. Checkpoints store these names."""

BUILT_IN_CODE = {
    *(f"corral.algorithms.{folder}.algorithm:{name}" for folder, name in ALGORITHMS.items()),
    *(f"corral.language.rewards:{name}" for name in ("exact_match", "length", "math_answer", "pattern")),
    *("corral.language.arithmetic:problems", "corral.language.arithmetic:solved"),
    *(f"corral.language.calculator:{name}" for name in ("problems", "demonstrations", "multiply")),
    "corral.language.turns.environment:numbered_games",
    *(f"corral.regress.tiny:{name}" for name in ("prompts", "demonstrations", "echoes")),
}
"""The references that need no `trust_code`. Any other name in Corral might lead to any function."""

EXTRA_OF = {
    "maddpg": "multiagent",
    **dict.fromkeys(("ope", "bc", "iql"), "ope"),
    **dict.fromkeys(("grpo", "lm_ppo", "sft", "language"), "llm"),
}
"""What an algorithm, a kind of policy or a package needs."""


def require_extra_of(name: str) -> None:
    if name in EXTRA_OF:
        require_extra(EXTRA_OF[name], name)


def algorithm_names() -> list[str]:
    return [*ALGORITHMS, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]


def algorithm_class(algorithm: Any) -> Any:
    """The class behind a built-in name, another package's entry point, or a reference."""
    if is_code(algorithm):
        found = resolve(algorithm, "algorithm")
    elif not isinstance(algorithm, str):
        raise InputError(f"algorithm must be a name or file.py:Class (got {algorithm!r}).")
    elif algorithm in ALGORITHMS:
        require_extra_of(algorithm)
        found = resolve(f"corral.algorithms.{algorithm}.algorithm:{ALGORITHMS[algorithm]}", "algorithm")
    elif points := entry_points(group=ENTRY_POINT_GROUP, name=algorithm):
        found = resolve(points[algorithm].value, "algorithm")
    else:
        raise InputError(f"Unknown algorithm '{algorithm}'.{suggest(algorithm, algorithm_names())}")
    if not hasattr(found, "config_class"):
        raise InputError(
            f"algorithm: {to_text(algorithm)} must be a subclass of an algorithm, with a config_class."
        )
    return found


def algorithm_for(config: Any) -> Any:
    """The class that a config names, which must take that kind of config."""
    found = algorithm_class(config.algorithm)
    wanted = found.config_class
    if not isinstance(config, wanted) or type(config).model_fields.keys() != wanted.model_fields.keys():
        raise InputError(
            f"algorithm: {found.__name__} takes a {wanted.__name__}, not a {type(config).__name__}. "
            "Set `algorithm` to a class whose `config_class` is this config's."
        )
    return found


def config_class(algorithm: Any) -> Any:
    """An algorithm's config class. For a built-in one this imports no torch."""
    if isinstance(algorithm, str) and algorithm in ALGORITHMS:
        return resolve(f"corral.algorithms.{algorithm}.config:{ALGORITHMS[algorithm]}Config", "algorithm")
    return algorithm_class(algorithm).config_class
