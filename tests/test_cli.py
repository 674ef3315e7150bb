import json
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import CORRAL, TOYS, python, small, toy

import corral
from corral import PPOConfig
from corral.core.recipes import built_in_recipes


@pytest.fixture
def recipe():
    Path("small.yaml").write_text(small(name="small").to_yaml())
    return "small.yaml"


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "train --help",
        "recipes",
        "config ppo",
        "train ppo-cartpole --dry-run",
        "train ppo gama=1",
        "config lm_ppo",
        "train deepscaler --dry-run",
        "train grpo-arithmetic --dry-run",
    ],
)
def test_help_and_configs_import_no_torch(words):
    code = (
        "import sys, corral.cli; corral.cli.main(sys.argv[1:]); print({'torch', 'numba'} & set(sys.modules))"
    )
    assert python(code, *words.split()).splitlines()[-1] == "set()"


def test_train_resume_and_eval(cli, recipe):
    trained = cli("train", recipe, "log.progress=true", "eval.episodes=1")
    assert (trained.status, trained.out) == (0, "runs/small\n")
    assert (
        "Engine: fused" in trained.err
        and "96 steps  return -  eval -" in trained.err
        and " left" in trained.err
    )
    assert "\x1b" not in trained.err and "\r" not in trained.err
    assert cli("resume", "runs/small", "stop.steps=128").status == 0
    scored = cli("eval", "runs/small", "--episodes", 3, "--checkpoint", "latest")
    assert "95% interval" in scored.out and "over 3 episodes" in scored.out
    assert "latest checkpoint, at 128 steps" in scored.err


def test_a_terminal_gets_a_bar(recipe):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        [*CORRAL, "train", recipe, "log.progress=true"], stderr=theirs, env=environment
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # How Linux ends a terminal's output.
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert all(text in screen.decode() for text in ("━", "100%", "96 steps", "return", "/s", "left"))


def test_json_is_alone_on_stdout_and_imports_are_announced():
    corral.train(small(env=toy("Chatty", reward=2)), "run")
    done = subprocess.run([*CORRAL, "eval", "run", "--json"], capture_output=True, text=True)
    score = json.loads(done.stdout)
    assert [score[key] for key in ("mean", "low", "high", "episodes")] == [10, 10, 10, 100]
    assert f"Importing {TOYS}" in done.stderr and "hello from C" in done.stderr


def test_eval_takes_overrides(cli):
    corral.train(small(env=toy("Constant")), "run")
    assert json.loads(cli("eval", "run", "env.kwargs.reward=3", "--json").out)["mean"] == 15


def test_seeds_get_a_folder_each(cli, recipe):
    assert cli("train", recipe, "--seeds", "3,1", "--out", "a", "--jobs", 1).out == "a/seed-3\na/seed-1\n"
    assert [corral.Run(f"a/seed-{seed}").config.seed for seed in (1, 3)] == [1, 3]
    assert cli("train", recipe, "--seeds", "2,3", "--out", "a").status == 2
    assert not Path("a/seed-2").exists()
    assert "a/seed-" in cli("export", "a", "--out", "policy.onnx").err


def test_a_dry_run_prints_the_config_and_writes_nothing(cli):
    outcome = cli("train", "ppo-cartpole", "env=Acrobot-v1", "--dry-run")
    assert PPOConfig.from_yaml(outcome.out) == corral.load_config("ppo-cartpole", env="Acrobot-v1")
    assert not list(Path().iterdir())


def test_recipes_and_config_list_everything(cli):
    assert [line.split()[0] for line in cli("recipes").out.splitlines()] == list(built_in_recipes())
    lines = {line.split()[0]: line for line in cli("config", "ppo").out.splitlines()}
    assert all(field.description and key in lines for key, field in PPOConfig.dotted_fields())
    assert lines["gamma"].split()[1:4] == ["0.99", "The", "discount"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train ppo-cartpol", "Did you mean 'ppo-cartpole'?"),
        ("train PPO", "Did you mean 'ppo'?"),
        ("train ppo", "env.id is required"),
        ("train ppo env=cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("train ppo env=CartPole --dry-run", "Did you mean 'CartPole-v1'?"),
        ("train ppo env=Pendulum-v0", "Did you mean 'Pendulum-v1'?"),
        ("train ppo env=nowhere:Maze-v0", "No module named 'nowhere'"),
        ("train ppo env=absent.py:make", "there is no file"),
        (f"train ppo env={TOYS}:Countr", "Did you mean 'Counter'?"),
        ("train ppo env=os:getcwd", "must return a Gymnasium Env"),
        ("train ppo-cartpole env.kwargs.wind=1", "unexpected keyword argument 'wind'"),
        (f"train ppo-cartpole algorithm={TOYS}:Counter", "must be a subclass of an algorithm"),
        ("train ppo-cartpole device=cuda:99", "Use device=auto"),
        ("train ppo-cartpole device=cuda:99 --dry-run", "Use device=auto"),
        ("train ppo-cartpole init_from=nothing --dry-run", "init_from:"),
        ("train ppo-cartpole gamma 0.9", "Write key=value"),
        ("train ppo-cartpole gamma=", "has no value"),
        ("train ppo-cartpole --seeds 0,x", "whole numbers"),
        ("train ppo-cartpole --seeds 1,1", "twice"),
        ("train ppo-cartpole seed=1 --seeds 2", "not both"),
        ("train ppo-cartpole --otu a", "--otu"),
        (f"train ppo-cartpole --out {TOYS}", "is a file"),
        (f"train ppo-cartpole --out {TOYS}/below", "Cannot write"),
        ("trian", "train"),
        ("config pop", "Did you mean 'ppo'?"),
        ("resume nothing", "is not a run"),
        ("eval nothing", "is not a run"),
        ("eval nothing --episodes many", "--episodes"),
        ("eval nothing episodes=5", "--episodes 5"),
    ],
)
def test_bad_input_exits_2_with_the_fix_before_any_work(words, message, cli):
    outcome = cli(*words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not list(Path().iterdir())
