import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import wait_until
from onnxruntime import InferenceSession
from stored import PROGRAMS

import corral

EXAMPLES = Path(__file__).parents[1] / "examples"


def versions_of(name):
    """Runs a test on today's example, and on each release's that differs from it."""
    found = {}
    for folder in [*sorted(PROGRAMS.glob("*/examples")), EXAMPLES]:
        files = sorted(file for file in folder.glob(name if "." in name else f"{name}/*") if file.is_file())
        if files:
            label = "today" if folder == EXAMPLES else folder.parent.name
            found[tuple(file.read_bytes() for file in files)] = pytest.param(folder / name, id=label)
    return pytest.mark.parametrize("example", found.values())


def install_entry_point(line, monkeypatch):
    """As pip leaves it. `make check-install` installs the plugin with pip itself."""
    (metadata := Path("site/guest-1.0.dist-info").resolve()).mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: guest\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[corral.algorithms]\n{line}")
    monkeypatch.syspath_prepend(metadata.parent)


@versions_of("own_env.py")
def test_an_own_env_trains_is_killed_resumes_and_exports(example):
    process = subprocess.Popen([sys.executable, example])
    wait_until(lambda: any(Path().glob("runs/*/checkpoints/step-*")))
    process.kill()
    process.wait()
    runpy.run_path(str(example), run_name="__main__")
    assert len(json.loads(Path("runs/thermostat/run.json").read_text())["starts"]) == 2
    cold, hot = InferenceSession("thermostat.onnx").run(None, {"obs": np.float32([[12, 0], [25, 14]])})[0]
    assert cold > 2.5 and hot < 0.5


@pytest.mark.slow
@versions_of("stock_control.py")
def test_a_compiled_env_learns_to_keep_a_shop(example, capsys):
    """Random orders make under 4 a day."""
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr()
    assert "compiled code" in output.err and float(output.out.split()[-1]) > 6


@versions_of("team.yaml")
def test_a_team_trains_on_an_env_without_a_recipe(example, cli):
    assert cli("train", example, "stop.steps=2200", "eval.episodes=1").status == 0
    assert corral.Run("runs/team").metrics()[-1]["updates"] > 0
    assert list(corral.load_policy("runs/team").agents) == ["agent_0", "agent_1"]


@pytest.mark.slow
@versions_of("nim.py")
def test_self_play_solves_nim(example, capsys):
    """The heaps' exclusive or is not 0, so the first player can always win."""
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert "perfect player in 100% of games" in lines[0] and lines[1] == "player_0 leaves [2 3 1]"


@versions_of("fine_tune")
def test_fine_tuning_on_a_csv_with_an_own_reward(example):
    recipe = corral.load_config(example / "recipe.yaml", prompts_per_step=1, group_size=2)
    row = recipe.replace(model={"lora": 1}, max_new_tokens=9, temperature=0.1).build().step()
    sample = row["samples"][0]
    assert "capital of" in sample["prompt"][-1]["content"]
    assert sample["reward"] == pytest.approx(1 / len(sample["completion"].split()))


@versions_of("text_game.py")
def test_a_model_plays_a_text_game(example):
    found = runpy.run_path(str(example))
    game = found["Corridor"]()
    way = game.reset(seed=0).split()[-1]
    assert [game.step(way)[1:] for _ in range(abs(game.distance))][-1] == (1, True)
    config = found["CONFIG"].replace(prompts_per_step=1, group_size=2, max_new_tokens=32, model={"lora": 1})
    row = config.build().step()
    assert (
        "Find the cheese" in row["samples"][0]["prompt"][-1]["content"]
        and 0 <= row["reward_environment"] <= 1
    )


@versions_of("choose_policy.py")
def test_two_policies_are_judged_from_a_csv(example, capsys):
    """By hand, the best policy of today's example is worth 4.05."""
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    if len(lines) == 2:  # As released, with two rules that are worth 4.4 and 3, against 3.455.
        assert lines[0].startswith("coupon_if_new: better") and lines[1].startswith("always_coupon: worse")
    else:
        claim = lines[0].removeprefix("learned is better than the logged policy. It earns about ")
        assert float(claim.split()[0]) == pytest.approx(4.05, abs=0.15)
        assert any(line.startswith("learned is better than rule. The difference") for line in lines)
        assert lines[-1].endswith("coupon")


@versions_of("plugin")
def test_another_package_adds_a_new_algorithm(example, cli, monkeypatch):
    points = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    install_entry_point(f"cem = {points['corral.algorithms']['cem']}", monkeypatch)
    monkeypatch.syspath_prepend(example)
    assert "Policies that each step tries" in cli("config", "cem").out
    assert cli("train", "cem", "stop.steps=2000", "--out", "run").status == 0
    assert cli("resume", "run", "stop.steps=15000").status == 0
    assert json.loads(cli("eval", "run", "--episodes", 5, "--json").out)["mean"] > 100
    assert cli("report", "run", "--out", "report.html").status == 0
    assert "episode_return" in Path("report.html").read_text()
    assert corral.load_policy("run", trust_code=True).act(np.zeros(4)) == 0
    with pytest.raises(corral.InputError, match="trust_code"):
        corral.load_policy("run")


def test_another_package_adds_a_subclass(cli, monkeypatch):
    install_entry_point("contrarian = toys:Contrarian", monkeypatch)
    outcome = cli("train", "contrarian", "env=CartPole-v1", "rollout_steps=4", "stop.steps=1", "--out", "run")
    assert outcome.status == 0 and "Contrarian overrides the loss" in outcome.err
    assert corral.Run("run").config.algorithm == "contrarian"
