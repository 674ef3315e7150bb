import contextlib
import math
import re
from pathlib import Path

import pydantic
import pytest
import toys
from helpers import TOYS, python, small
from hypothesis import given
from hypothesis import strategies as st

from corral import InputError, PPOConfig, load_config
from corral.core import yaml
from corral.core.recipes import built_in_recipes, parse_overrides

KEYS = [key for key, _ in PPOConfig.dotted_fields()]
plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(codec="utf-8")),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("ab.1 ", max_size=4) | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def test_a_config_is_frozen_and_replace_validates_and_merges():
    config = PPOConfig(env="CartPole-v1", stop={"steps": 10, "seconds": 5})
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.gamma = 0.5
    with pytest.raises(InputError, match="gamma must be between 0 and 1"):
        config.replace(gamma=2)
    changed = config.replace(stop={"steps": 20}, **{"env.num_envs": 3}).replace(env="Acrobot-v1")
    assert (changed.stop.steps, changed.stop.seconds, changed.env.num_envs) == (20, 5, 3)
    assert (changed.env.id, config.env.id, config.stop.steps) == ("Acrobot-v1", "CartPole-v1", 10)


@pytest.mark.parametrize(
    "config",
    [
        *map(load_config, built_in_recipes()),
        small(env=toys.Counter, algorithm=toys.Contrarian, clip={"start": 1}),
    ],
    ids=lambda config: config.label(),
)
def test_round_trips(config):
    assert type(config).from_dict(config.to_dict()) == type(config).from_yaml(config.to_yaml()) == config


@given(plain_data)
def test_any_env_argument_survives_yaml(value):
    config = small(env={"kwargs": {"value": value}})
    assert PPOConfig.from_yaml(config.to_yaml()).env.kwargs == {"value": value}


@given(st.sampled_from([key for key in KEYS if key != "algorithm"] + ["env", "stop", "lr.start"]), plain_data)
def test_any_value_is_refused_clearly_or_round_trips(key, value):
    try:
        config = small().replace(**{key: value})
    except InputError as error:
        assert key.partition(".")[0] in str(error)
    else:
        assert PPOConfig.from_yaml(config.to_yaml()) == config


@given(st.text("ae1.=:-[]{},&*!'\" \n\t#?|>%", max_size=14))
def test_any_override_is_parsed_or_refused(text):
    with contextlib.suppress(InputError):
        assert list(parse_overrides([f"key={text}"])) == ["key"]


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("gamma", "1.5", "gamma must be between 0 and 1 (got 1.5)."),
        ("lr", "-1", "lr must be at least 0 (got -1)."),
        ("lr", ".nan", "lr must be a finite number"),
        ("lr", "0,001", "lr must be a number, such as 0.5 or 3e-4"),
        ("lr.end", "0", "lr.start is required"),
        ("lr", "{start: 1, stpes: 5}", "Unknown key 'lr.stpes'. Did you mean 'lr.steps'?"),
        ("epochs", "true", "epochs is not a switch"),
        ("epochs", "2.5", "epochs must be a whole number"),
        ("env.num_envs", "0", "env.num_envs must be between 1 and 65,536"),
        ("model.hidden", "64,64", "model.hidden must be a list in brackets"),
        ("model.hidden", "[64, 0]", "model.hidden.1 must be between 1 and 16,384"),
        ("model.kwargs", "{a: 1}", "no model.network to take them"),
        ("engine", "fast", "engine must be 'auto', 'fused' or 'torch'"),
        ("device", "gpu", "device must be auto, cpu, cuda"),
        ("format", "2", "needs a later Corral"),
        ("stop", "1000", "stop is a group of keys. Set one of: stop.steps"),
        ("rollout_steps", "1e9", "must be at most 16,777,216"),
        ("gama", "0.9", "Unknown key 'gama'. Did you mean 'gamma'?"),
        ("Gamma", "0.9", "Did you mean 'gamma'?"),
        ("stop.step", "5", "Unknown key 'stop.step'. Did you mean 'stop.steps'?"),
        ("stpo.steps", "5", "Did you mean 'stop'?"),
        ("hidden", "[5]", "Did you mean 'model.hidden'?"),
        ("algorithm", "pop", "Unknown algorithm 'pop'. Did you mean 'ppo'?"),
    ],
)
def test_python_yaml_and_the_command_line_give_the_same_error(key, text, message, cli):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        PPOConfig(env="CartPole-v1", **{key: yaml.parse(text, key)})
    recipe = write("recipe.yaml", f"extends: ppo\nenv: CartPole-v1\n{key}: {text}\n")
    expected = (2, "", f"error: {raised.value}\n")
    assert cli("train", recipe) == cli("train", "ppo", "env=CartPole-v1", f"{key}={text}") == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stop": {"reward": 1}}, "eval.episodes must be at least 1"),
        ({"stop": {"steps": None}, "lr": {"start": 1}}, "needs a length"),
        ({"lr": {"start": 1, "steps": 5, "warmup_steps": 9}}, "must be below lr.steps"),
        ({"engine": "fused", "device": "cuda"}, "only on the CPU"),
        ({"engine": "fused", "model": {"network": toys.Gated, "hidden": [64, 64]}}, "only the built-in MLP"),
        ({"model": {"network": toys.Gated}}, "hidden and activation do not shape"),
        ({"model": {"network": toys.Gated, "hidden": [64, 64], "layer_norm": True}}, "put the LayerNorm in"),
        ({"model": {"hidden": [], "layer_norm": True}}, "needs hidden layers"),
        ({"model": {"hidden": [8, 1], "layer_norm": True}}, "at least 2 wide"),
        ({"env": {"kwargs": {"a": object()}}}, "in a factory function"),
        ({"env": toys.Counter()}, "a function or class"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        small(**changes)


def test_defaults_then_ancestors_then_the_recipe_then_overrides():
    write("team/base.yaml", "extends: ppo-cartpole\nepochs: 3\ngamma: 0.5\nenv.kwargs: {a: 1, b: {c: 2}}\n")
    write("team/mine.yaml", "extends: base.yaml\ngamma: 0.6\nclip: 0.3\nenv:\n  kwargs: {b: {d: 3}}\nlog:\n")
    config = load_config("team/mine.yaml", **parse_overrides(["clip=3e-1", "stop.steps=1e6", "lr.end=1e-5"]))
    assert (config.name, config.env.id, config.epochs, config.gamma) == ("mine", "CartPole-v1", 3, 0.6)
    assert (config.clip, config.stop.steps, config.value_coef) == (0.3, 1_000_000, 0.5)
    assert (config.lr.start, config.lr.end) == (load_config("ppo-cartpole").lr.start, 1e-5)
    assert config.env.kwargs == {"a": 1, "b": {"c": 2, "d": 3}}
    assert config.replace(env={"kwargs": {}}, lr=0.1).env.kwargs == {}


def test_a_file_reference_is_found_beside_its_recipe(tmp_path):
    write("team/world.py", "")
    config = load_config(write("team/a.yaml", "algorithm: ppo\nenv: world.py:make\n"))
    assert config.env.id == f"{tmp_path}/team/world.py:make"
    write("team/rows.csv", "")
    config = load_config(write("team/b.yaml", "extends: grpo-arithmetic\ndata: rows.csv\nmodel: ./\n"))
    assert (config.data.path, config.model.name) == (f"{tmp_path}/team/rows.csv", f"{tmp_path}/team")


def test_a_callable_is_stored_as_a_reference():
    assert small(env=toys.Counter).env.id == f"{TOYS}:Counter"
    assert small(env=math.sqrt).env.id == "math:sqrt"
    assert small(env=lambda: None).to_dict()["env"]["id"].startswith("<not importable>")


@pytest.mark.parametrize(
    ("guard", "stored"), [('if __name__ == "__main__": ', "script.py:make"), ("", "> make")]
)
def test_a_scripts_function_is_importable_only_behind_a_main_guard(guard, stored):
    show = "print(corral.PPOConfig(env=make).to_dict()['env']['id'])"
    write("script.py", f"import corral\ndef make(): pass\n{guard}{show}\n")
    assert python("import runpy; runpy.run_path('script.py', run_name='__main__')").strip().endswith(stored)


RECIPE = "# Café\nalgorithm: ppo\nenv: CartPole-v1\nlr: 3e-4\nstop:\n  steps: 100_000\n"


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", " \r\n\r\n"),
        f"---\n{RECIPE.strip()}",
    ],
)
def test_a_recipe_as_people_save_it(saved):
    assert load_config(write("a.yaml", saved)) == PPOConfig(
        name="a", env="CartPole-v1", lr=3e-4, stop={"steps": 100_000}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold `key: value` lines"),
        ("env: CartPole-v1", "names no algorithm"),
        ("algorithm: ppo", "env.id is required"),
        ("extends: a.yaml", "extends itself"),
        ("extends: ppo-cartpol", "Did you mean 'ppo-cartpole'"),
        ("extends: [ppo]", "must name one recipe"),
        ("stop:\n\tsteps: 1", "line 2.*not tabs"),
        ("lr: 1\nlr: 2", "line 2.*duplicate key"),
        ("name: Café".encode("cp1252") + b"\n", "not UTF-8"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [*a]", "limit of 20,000 values"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)),
            "20,000 values",
        ),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        ("#" * 300_000, "limit of 256,000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_recipe_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        load_config(write("a.yaml", text))


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        ({"start": 8, "end": 4}, {0: 8, 25: 7, 100: 4, 500: 4}),
        ({"start": 8, "steps": 40}, {10: 6, 40: 0, 90: 0}),
        ({"start": 8, "shape": "cosine", "steps": 90}, {0: 8, 30: 6, 45: 4, 90: 0}),
        ({"start": 8, "warmup_steps": 20}, {4: 2, 19: 8, 20: 8, 60: 4}),
    ],
)
def test_schedules(schedule, values):
    config = small(lr=schedule, stop={"steps": 100})
    assert {step: config.scheduled(config.lr, step) for step in values} == pytest.approx(values)


def test_a_key_cannot_hide_a_method_of_configs():
    with pytest.raises(InputError, match="cannot have a key 'label'"):

        class Labelled(PPOConfig):
            label: str = "mine"


def test_null_turns_off_an_optional_group_and_leaves_others_alone(caplog):
    game = load_config("ppo-tic-tac-toe", self_play=None, env=None, **{"eval.env": {"kwargs": {"a": 1}}})
    assert not game.self_play.enabled and game.env.num_envs == 64 and not caplog.text
    assert not game.replace(eval={"env": None}).eval.env.kwargs
    assert (
        load_config("grpo-arithmetic", model={"lora": 4}).replace(model={"lora": None}).model.lora.rank == 4
    )
    assert "set its rank to null" in caplog.text
