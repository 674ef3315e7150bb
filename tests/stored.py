"""What later releases must keep. `python tests/stored.py` adds today's surface to the record.

With a name, as in `python tests/stored.py format-2`, it also stores a new set of tiny runs and results.
"""

import inspect
import json
import shutil
import sys
from contextlib import chdir, closing
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
from helpers import SMALL, small, small_a3c, small_replay

import corral
from corral import kit
from corral.cli import app, main
from corral.core import recipes, registry
from corral.language.config.data import BUILT_IN_REWARDS
from corral.regress import logged, suite, tiny
from corral.runtime.storage.seeds import SeedsFolder

FIXTURES = Path(__file__).with_name("fixtures")
SURFACE = FIXTURES / "surface.txt"
PROGRAMS = FIXTURES / "programs"
"""A folder for each release, with its examples and its docs' snippets, which are never edited."""
OBSERVATIONS = {
    "ppo": np.float32([0.6, 0.8, -1]),
    "a3c": np.float32([0.6, 0.8, -1]),
    "dqn": np.float32([0, 1, 0.1, -1]),
    "sac": np.float32([0.6, 0.8, -1]),
    "td7": np.float32([0.6, 0.8, -1]),
    "maddpg": None,
    "bc": np.float32([0, 1, 0.1, -1]),
    "iql": np.float32([0, 1, 0.1, -1]),
    "grpo": "abcda",
    "lm_ppo": "abcda",
    "sft": "abcda",
}
MEMBERS = {
    "corral:Algorithm": "step evaluate state_dict load_state_dict close",
    "corral:Callback": "on_start on_step on_evaluation on_log on_checkpoint on_end",
    "corral:CompiledEnv": "start advance observe mask info",
    "corral:Run": "metrics",
    "corral:RunConfig": "build replace scheduled to_dict from_dict to_yaml from_yaml",
    "corral.control.policies.base:ControlPolicy": "act log_prob reset save",
    "corral.control.policies.team:TeamPolicy": "act log_prob reset save",
    "corral.language.policy:LanguagePolicy": "act save",
    "corral.control.envs.base:Envs": "call set_attr",
    "corral.kit:ActorCriticPolicy": "for_envs predict",
    "corral.kit:DeterministicPolicy": "for_envs",
    "corral.kit:EnvEvaluator": "__init__",
    "corral.kit:Learner": "__init__ advantages fit fit_replay frozen is_due replay_metrics training",
    "corral.kit:ReplayBuffer": "__init__",
    "corral.kit:RolloutCollector": "__init__ collect metrics",
    "corral.kit:TransitionCollector": "__init__ collect metrics rounds",
    "corral.control.batches:Rollout": "to_batch",
    "corral.control.batches:RolloutBatch": "minibatches",
}
PRIVATE_PARAMETERS = {
    "Learner.__init__(kernel)",
    "Learner.__init__(policy)",
    "kit.make_envs(make)",
    "EnvEvaluator.__init__(make)",
}
ON_POLICY_LOSS = {
    "batch": "observations masks actions advantages returns log_probs values",
    "prediction": "log_probs entropies values",
    "self": "config policy.network entropy_coef",
}
TRANSITIONS = "observations masks actions rewards discounts next_observations next_masks weights"
LANGUAGE_LOSS = {
    "batch": "token_mask token_weights log_probs advantages reference_log_probs values returns",
    "prediction": "log_probs",
    "self": "config kl_coef",
}
LOSSES = {
    "ppo": ON_POLICY_LOSS | {"self": "config policy.network entropy_coef clip"},
    "a3c": ON_POLICY_LOSS,
    "dqn": {"batch": TRANSITIONS, "prediction": "values targets", "self": "config policy.network"},
    "sac": {
        "batch": TRANSITIONS,
        "prediction": "values targets log_probs policy_values",
        "self": "config policy.network entropy_coef log_entropy_coef target_entropy",
    },
    "td7": {
        "batch": TRANSITIONS,
        "prediction": "values targets policy_values embeddings next_embeddings",
        "self": "config policy.network",
    },
    "maddpg": {
        "batch": "agents rewards weights",
        "prediction": "values targets policy_values output_squares",
        "self": "config policy.network",
    },
    "bc": {"batch": "observations masks actions", "prediction": "log_probs", "self": "config policy.network"},
    "iql": {
        "batch": TRANSITIONS,
        "prediction": "values targets advantages log_probs",
        "self": "config policy.network advantage_scale",
    },
    "grpo": LANGUAGE_LOSS,
    "sft": {"batch": "token_mask token_weights", "prediction": "log_probs", "self": "config"},
    "lm_ppo": LANGUAGE_LOSS | {"prediction": "log_probs values", "self": "config kl_coef clip"},
}
"""What the docs promise to a `loss` of the user's own."""


def parameters(name, function):
    """Each with its default, and its place if it can be given by that."""
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        default = "" if own.default is own.empty else f"={own.default!r}"
        if own.name != "self" and f"{name}({own.name})" not in PRIVATE_PARAMETERS:
            yield f"{name}({own.name}{default})" + f" #{place}" * (own.kind < own.VAR_POSITIONAL)


def kind_of(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of {value.ndim} axes" + (" with a gradient" if value.requires_grad else "")
    return "a module" if isinstance(value, torch.nn.Module) else type(value).__name__


def loss_contract(name, config):
    """What an overriding loss really finds in its arguments, in a short run."""
    found = set()

    class Watching(registry.algorithm_class(name)):
        def loss(self, batch, prediction):
            arguments = {"self": self, "batch": batch, "prediction": prediction}
            for argument, fields in LOSSES[name].items():
                for field in fields.split():
                    kind = kind_of(attrgetter(field)(arguments[argument]))
                    found.add(f"loss {name} {argument}.{field}: {kind}")
            terms = super().loss(batch, prediction)
            found.update(f"loss {name} term {term}" for term in (terms if isinstance(terms, dict) else ()))
            return terms

    with closing(config.replace(algorithm=Watching).build()) as algorithm:
        while not found:
            algorithm.step()
    return found


def tiny_configs():
    """One for each algorithm. The language model and the logs are written to the working folder."""
    language = tiny.setup(Path.cwd()) | {
        "stop.steps": 1,
        "eval.episodes": 0,
        "lr": 0.01,
        "log.progress": False,
    }
    cartpole = {"id": "CartPole-v1", "kwargs": {}}
    offline = logged.setup(Path.cwd()) | {"stop.steps": 1, "eval.episodes": 0, "model.hidden": [4]}
    pl.read_parquet(offline["logs"]).head(200).write_parquet(offline["logs"])
    return {
        "ppo": small(eval={"episodes": 1}),
        "a3c": small_a3c(model={"lstm": 4}),
        "dqn": small_replay("dqn", env=cartpole, replay={"prioritized": True}),
        "sac": small_replay("sac", env={"id": "Pendulum-v1", "kwargs": {}}),
        "td7": small_replay("td7", env={"id": "Pendulum-v1", "kwargs": {}}),
        "maddpg": small_replay("maddpg", env="two_step"),
        "bc": corral.load_config("bc", **offline),
        "iql": corral.load_config("iql", **offline),
        "grpo": corral.load_config("grpo", **language),
        "lm_ppo": corral.load_config("lm_ppo", **language).replace(model={"lora": 2}),
        "sft": corral.load_config("sft", **language | tiny.setup_demonstrations(Path.cwd())),
    }


def kit_names():
    return [name for name in vars(kit) if not name.startswith("_")]


def surface():
    with TemporaryDirectory() as folder, chdir(folder):
        contracts = [line for name, config in tiny_configs().items() for line in loss_contract(name, config)]
    yield from contracts
    for name in corral.__all__:
        yield f"corral.{name}"
        if inspect.isfunction(found := getattr(corral, name)):
            yield from parameters(f"corral.{name}", found)
    for name in kit_names():
        yield f"kit.{name}"
        if inspect.isfunction(found := getattr(kit, name)) or found is kit.Objective:
            yield from parameters(f"kit.{name}", found)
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
        yield from (f"key {name} {key}" for key, _ in registry.config_class(name).offered_fields())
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


OWN_CODE = '''
import gymnasium


def pendulum():
    return gymnasium.make("Pendulum-v1")


def double(n: int) -> int:
    """Twice n."""
    return 2 * n
'''
SEARCH = "tune recipe.yaml --search lr=log:1e-4:1e-2 --finalists 1 --repeats 1 --jobs 1 --out search"
TABLE = {"town": ["Oslo", "Rome"] * 10, "age": [*range(19), None], "offer": ["call", "mail"] * 10}


def store_layouts():
    """What the plain runs lack. `test_promises.py` goes on with each."""
    Path("own.py").write_text(OWN_CODE)
    own = small(env="own.py:pendulum", eval={"episodes": 1})
    corral.load_policy(corral.train(own, "own-code")).save("policy")
    corral.train(own.replace(seed=0), "seeds/seed-0")
    SeedsFolder("seeds").plan([own.replace(seed=1, name=own.label())])
    Path("recipe.yaml").write_text(small(eval={"episodes": 1}).to_yaml())
    assert main([*SEARCH.split(), "--trials", "2"]) == 0
    game = small(env="tictactoe_v3", model={"convolutions": []})
    corral.train(game.replace(self_play={"enabled": True, "every_steps": 32}), "self-play")
    corral.train(small(env="simple_spread_v4", critic="central", critic_input="state"), "team")
    bits = {"id": "stable_baselines3.common.envs:BitFlippingEnv", "kwargs": {"n_bits": 3}}
    corral.train(small_replay("dqn", env=bits, replay={"hindsight": True}), "hindsight")
    pl.DataFrame(TABLE).write_csv("table.csv")
    logs = {"path": "table.csv", "columns": {"obs": "town,age", "action": "offer"}}
    brief = {"stop.steps": 2, "eval.episodes": 0, "model.hidden": [8], "lr": 0.05}
    corral.train(corral.load_config("bc", logs=logs, **brief), "table")
    sys.path.append(str(FIXTURES.resolve().with_name("language")))
    model = import_module("agents").make_model(Path("chat-model").absolute())
    pl.DataFrame({"prompt": list("abcdef"), "completion": "2"}).write_csv("chats.csv")
    keys = {"model.lora": 2, "stop.steps": 1, "max_new_tokens": 4, "data.holdout": 2, "eval.episodes": 1}
    sources = {
        "data": "chats.csv",
        "warm_start": {"path": "chats.csv", "steps": 1},
        "tools": ["own.py:double"],
    }
    corral.train(corral.load_config("grpo", model=model, rewards="length", **sources, **keys), "tools")
    corral.evaluate("tools", episodes=1, completions="completions.jsonl")


def store(archive):
    sys.argv = ["corral"]
    sys.dont_write_bytecode = True
    with TemporaryDirectory() as folder, chdir(folder):
        configs = tiny_configs()
        for name, config in configs.items():
            corral.train(config, name)
        store_layouts()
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
