"""What later releases must keep. `python tests/stored.py` adds today's surface to the record.

With a name, as in `python tests/stored.py format-2`, it also stores a new set of tiny runs and results.
"""

import inspect
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from helpers import SMALL, small, small_a3c, small_replay

import corral
from corral.cli import app, main
from corral.core import recipes, registry
from corral.language.config import BUILT_IN_REWARDS
from corral.regress import suite, tiny

FIXTURES = Path(__file__).with_name("fixtures")
SURFACE = FIXTURES / "surface.txt"
OBSERVATIONS = {
    "ppo": np.float32([0.6, 0.8, -1]),
    "a3c": np.float32([0.6, 0.8, -1]),
    "dqn": np.float32([0, 1, 0.1, -1]),
    "sac": np.float32([0.6, 0.8, -1]),
    "maddpg": None,
    "grpo": "abcda",
    "lm_ppo": "abcda",
}
MEMBERS = {
    "corral:Algorithm": "step evaluate state_dict load_state_dict close",
    "corral:Callback": "on_start on_step on_log on_checkpoint on_end",
    "corral:Run": "metrics",
    "corral:RunConfig": "build replace scheduled to_dict from_dict to_yaml from_yaml",
    "corral.control.policy:ControlPolicy": "act log_prob reset",
    "corral.control.team_policy:TeamPolicy": "act log_prob",
    "corral.language.policy:LanguagePolicy": "act",
}


def parameters(name, function):
    """Each with its default, and its place if it can be given by that."""
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        default = "" if own.default is own.empty else f"={own.default!r}"
        if own.name != "self":
            yield f"{name}({own.name}{default})" + f" #{place}" * (own.kind < own.VAR_POSITIONAL)


def surface():
    for name in corral.__all__:
        yield f"corral.{name}"
        if inspect.isfunction(found := getattr(corral, name)):
            yield from parameters(f"corral.{name}", found)
    for reference, names in MEMBERS.items():
        owner = corral.core.references.resolve(reference, "")
        for name in names.split():
            yield (member := f"{owner.__name__}.{name}")
            yield from parameters(member, getattr(owner, name))
    for verb in (verb for verb in app if not verb.startswith("-")):
        for own in inspect.signature(app[verb].default_command).parameters.values():
            is_flag = own.kind is own.KEYWORD_ONLY
            yield f"corral {verb} " + (f"--{own.name.replace('_', '-')}" if is_flag else own.name.upper())
    for name in registry.ALGORITHMS:
        yield from (f"key {name} {key}" for key, _ in registry.config_class(name).dotted_fields())
    yield from (f"key case {key.replace('bar.', 'pass.')}" for key, _ in suite.Case.dotted_fields())
    yield from (f"recipe {name}" for name in recipes.built_in_recipes())
    yield from (f"suite {file.stem}" for file in suite.BUILT_IN_FOLDER.glob("*.yaml"))
    yield from (f"reward {name}" for name in BUILT_IN_REWARDS)


def behaviour(name):
    """Of the stored policy, as plain data."""
    policy, observation = (
        corral.load_policy(name, **({"model": "tiny"} if name == "lm_ppo" else {})),
        OBSERVATIONS[name],
    )
    if isinstance(observation, str):
        return [sum(weight.abs().sum().item() for weight in policy.model.parameters())]
    if name == "maddpg":
        policy = next(iter(policy.agents.values()))
        policy.observation_space.seed(0)
        observation = policy.observation_space.sample()
    action = policy.act(observation)
    return [
        *np.ravel(action).tolist(),
        *np.ravel(policy.log_prob(observation, action, starts=[True])).tolist(),
    ]


def store(archive):
    sys.argv = ["corral"]
    with TemporaryDirectory() as folder, chdir(folder):
        language = tiny.setup(Path.cwd()) | {
            "stop.steps": 1,
            "eval.episodes": 0,
            "lr": 0.01,
            "log.progress": False,
        }
        cartpole = {"id": "CartPole-v1", "kwargs": {}}
        configs = {
            "ppo": small(eval={"episodes": 1}),
            "a3c": small_a3c(model={"lstm": 4}),
            "dqn": small_replay("dqn", env=cartpole, replay={"prioritized": True}),
            "sac": small_replay("sac", env={"id": "Pendulum-v1", "kwargs": {}}),
            "maddpg": small_replay("maddpg", env="two_step"),
            "grpo": corral.load_config("grpo", **language),
            "lm_ppo": corral.load_config("lm_ppo", **language).replace(model={"lora": 2}),
        }
        for name, config in configs.items():
            corral.train(config, name)
        corral.record("dqn", "logs.parquet", episodes=3)
        estimate = corral.assess("logs.parquet", "uniform", estimators=["wis"])
        Path("ope.json").write_text(json.dumps(estimate.to_dict()))
        case = {"name": "case", "recipe": "ppo", "overrides": SMALL, "seeds": [0], "episodes": 1}
        Path("suite.yaml").write_text(json.dumps({"format": 1, "cases": [case]}))
        assert main(["regress", "suite.yaml", "--out", "baseline.json"]) == 0
        Path("expected.json").write_text(json.dumps({name: behaviour(name) for name in configs}))
        shutil.make_archive(str(archive), "xztar", owner="root", group="root")


if __name__ == "__main__":
    earlier = SURFACE.read_text().splitlines() if SURFACE.exists() else []
    SURFACE.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
    for name in sys.argv[1:]:
        assert not any(FIXTURES.glob(f"{name}.*")), "A stored set is never replaced."
        store(FIXTURES.resolve() / name)
