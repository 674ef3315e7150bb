"""Programs written against a release keep working, and what they stored keeps opening."""

import json
import tarfile
import tomllib
from pathlib import Path

import pytest
import stored
from helpers import python
from packaging.requirements import Requirement

import corral
from corral.core.errors import EXTRAS, has_extra
from corral.regress import results, suite


def test_the_public_surface_only_grows_and_is_on_record():
    recorded, now = set(stored.SURFACE.read_text().splitlines()), set(stored.surface())
    assert recorded - now == set(), "These were public, and must keep working."
    assert now - recorded == set(), "If these are meant to be public for good, run python tests/stored.py."


@pytest.fixture(params=sorted(stored.FIXTURES.glob("*.tar.xz")), ids=lambda file: file.name)
def unpacked(request):
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("name", stored.OBSERVATIONS)
def test_a_stored_run_acts_as_it_did_and_resumes(unpacked, name):
    if (expected := json.loads(Path("expected.json").read_text()).get(name)) is None:
        pytest.skip(f"That release had no {name}.")
    assert stored.behaviour(name) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    before = corral.Run(name).metrics()
    moved = {"model": "./tiny"} if name in ("grpo", "lm_ppo", "sft") else {}
    moved |= {"logs": "cartpole.parquet"} if name in ("bc", "iql") else {}
    after = corral.resume(name, stop={"steps": before[-1]["steps"] + (1 if moved else 8)}, **moved).metrics()
    assert after[: len(before)] == before and after[-1]["updates"] > before[-1]["updates"]
    assert after[-1].keys() >= {key for key in before[-1] if not key.startswith("eval")}


@pytest.fixture
def layouts(unpacked):
    if not Path("own.py").exists():
        pytest.skip("That release stored none of these.")


SOURCES = {"model": "./chat-model", "data": "chats.csv", "tools": ["own.py:double"]}


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        *((name, {}) for name in ("self-play", "team", "hindsight")),
        ("own-code", {"env": "own.py:pendulum"}),
        ("table", {"logs": "table.csv"}),
        ("tools", SOURCES),
    ],
)
def test_a_stored_run_with_more_parts_resumes_and_knows_its_moved_files(layouts, name, moved, capsys):
    before = corral.Run(name).metrics()
    after = corral.resume(name, stop={"steps": before[-1]["steps"] + 1}, **moved).metrics()
    assert after[:-1] == before and after[-1]["steps"] > before[-1]["steps"]
    assert "change" not in capsys.readouterr().err


def test_stored_searches_seeds_and_policies_go_on(layouts, cli):
    trials = json.loads(Path("search/search.json").read_text())["trials"]
    assert cli(*stored.SEARCH.split(), "--trials", 3).status == 0
    assert json.loads(Path("search/search.json").read_text())["trials"][:-1] == trials
    assert cli("resume", "seeds", "env=own.py:pendulum", "--jobs", 1).status == 0
    assert list(corral.evaluate("seeds", episodes=1, env="own.py:pendulum").seeds) == [0, 1]
    assert cli("report", "search", "seeds", "--out", "report.html").status == 0
    observation = stored.OBSERVATIONS["ppo"]
    assert corral.load_policy("policy").act(observation) == corral.load_policy("own-code").act(observation)
    assert corral.load_policy("table").act({"town": "Rome", "age": None}) == "mail"
    corral.evaluate("tools", checkpoint="warm_start", episodes=1, completions="new.jsonl", **SOURCES)
    old, new = (
        json.loads(Path(name).read_text().splitlines()[0]) for name in ("completions.jsonl", "new.jsonl")
    )
    assert new.keys() >= old.keys() and new["prompt"] == old["prompt"]


def test_stored_logs_suites_and_results_open(unpacked, cli):
    estimate = corral.assess("logs.parquet", "uniform", estimators=["wis"]).to_dict()
    earlier = json.loads(Path("ope.json").read_text())
    assert estimate.keys() >= earlier.keys()
    assert estimate["estimates"]["wis"]["value"] == pytest.approx(earlier["estimates"]["wis"]["value"])
    assert [case.name for case in suite.load("suite.yaml")] == ["case"]
    assert results.read(Path("baseline.json")).cases[0].trials[0].steps == 96
    assert cli("report", "baseline.json", "ope.json", "--out", "report.html").status == 0


def test_every_extra_is_known_by_its_modules():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() - {"all", "dev"} == EXTRAS.keys()
    everywhere, robot = map(Requirement, project["optional-dependencies"]["all"])
    assert everywhere.extras | robot.extras == EXTRAS.keys() and everywhere.marker is None
    linux = {"sys_platform": "linux", "platform_machine": "x86_64", "python_version": "3.12"}
    assert robot.marker.evaluate(linux)
    assert not robot.marker.evaluate(linux | {"python_version": "3.13"})
    assert not robot.marker.evaluate(linux | {"platform_machine": "aarch64"})


def test_without_its_extra_a_command_says_what_to_install():
    code = """
import io, sys, contextlib
sys.modules |= dict.fromkeys(["lz4", "mpe2", "datasets", "matplotlib", "mujoco", "ale_py", "mani_skill"])
from corral import *
from corral.cli import main
for words in sys.argv[1:]:
    with contextlib.redirect_stderr(sys.stdout):
        assert main(words.split()) == 2
"""
    commands = {
        "ope": "ope logs.csv --policy uniform",
        "multiagent": "train maddpg-spread",
        "llm": "train grpo-arithmetic",
        "report": "report run --out report.html",
        "mujoco": "train ppo-halfcheetah",
        "atari": "train ppo-pong",
        "robot": "train ppo-pushcube",
    }
    lines = python(code, *commands.values()).splitlines()
    assert [line.partition("pip install ")[2] for line in lines] == [f'"corral[{own}]"' for own in commands]


def test_a_folder_of_a_packages_name_is_no_extra(monkeypatch):
    Path("old_logs").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(EXTRAS, "wandb", ("old_logs",))
    assert not has_extra("wandb") and all(map(has_extra, EXTRAS.keys() - {"wandb", "robot"}))
