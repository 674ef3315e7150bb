"""Code and data are known by what they hold: on resuming, in reports and in suites."""

import json
import tarfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import stored
from helpers import small, small_replay

import corral
from corral.core import identity, references
from corral.regress import judging, results, runner, suite
from corral.report import curves

pytestmark = pytest.mark.filterwarnings("ignore:The code in")

ENV = "from toys import Constant\n\nPAY = {}\n\ndef make():\n    return Constant(reward=PAY)\n"
NETWORK = """
import torch

class Net(torch.nn.Linear):
    def forward(self, rows):
        return {} * super().forward(rows)
"""


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return str(Path(name).absolute())


def easy_run():
    """Every evaluation returns 5 * 10, and the last one is at 96 steps."""
    env = {"id": write("easy.py", ENV.format(10)) + ":make", "kwargs": {}}
    return corral.train(small_replay("dqn", env=env, eval={"episodes": 1}), "run")


def as_first_released(run):
    """Take away all that the first release did not store."""
    record = json.loads((run.path / "run.json").read_text())
    del record["tasks"], record["starts"][0]["digests"]
    (run.path / "run.json").write_text(json.dumps(record))


def best_steps(run):
    return corral.evaluate(run, episodes=1).steps


@pytest.mark.parametrize("prepare", [repr, as_first_released])
def test_resuming_on_another_env_of_the_same_name_chooses_the_best_anew(prepare, capsys):
    prepare(run := easy_run())
    corral.resume(run, env=write("hard.py", ENV.format(1)) + ":make", stop={"steps": 128})
    errors = capsys.readouterr().err
    assert "chosen anew" in errors and "replay buffer still holds" in errors
    assert best_steps(run) == 128


@pytest.mark.parametrize("prepare", [repr, as_first_released])
def test_a_moved_env_keeps_its_best_checkpoint(prepare, capsys):
    prepare(run := easy_run())
    (manifest,) = run.path.glob("checkpoints/*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"score": 51}))
    corral.resume(run, env=f"{Path('easy.py').rename('moved.py')}:make", stop={"steps": 128})
    corral.resume(run, stop={"steps": 160})
    assert "warning" not in capsys.readouterr().err and best_steps(run) == 96


def test_released_runs_keep_their_best_and_draw_no_warning(capsys):
    with tarfile.open(stored.FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    for name in ("ppo", "dqn", "maddpg"):
        (manifest,) = Path(name).glob("checkpoints/*/manifest.json")
        before = json.loads(manifest.read_text())
        manifest.write_text(json.dumps(before | {"score": 1e6}))
        for more in (8, 64):
            corral.resume(name, stop={"steps": before["steps"] + more}, eval={"episodes": 1})
        assert best_steps(name) == before["steps"]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        (lambda text: f'"""Words."""\n# More.\n{text}\n\ndef unused(): ...\n', True),
        (lambda text: text + "if __name__ == '__main__':\n    print(1)\n", True),
        (lambda text: text.replace("make", "build"), True),
        (lambda text: text.replace("10", "11"), False),
        (lambda text: text + "PAY += 1\n", False),
        (lambda text: text.replace("toys", "other_toys"), False),
    ],
)
def test_only_what_can_shape_a_function_counts(edit, is_same):
    text = "open('imported', 'w')\n" + ENV.format(10)
    name = "build" if "build" in edit(text) else "make"
    first, second = write("a.py", text) + ":make", write("b.py", edit(text)) + f":{name}"
    assert identity.of_code(first).matches(identity.of_code(second)) == is_same
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "imports", ["from .rules import PAY", "from pen.rules import PAY", "import pen.rules as PAY"]
)
def test_the_users_own_imports_are_followed_and_never_run(imports):
    write("pen/__init__.py", "open('imported', 'w')")
    write("pen/env.py", f"{imports}\ndef make(): return PAY")
    digests = []
    for pay in (1, 2, 1):
        write("pen/rules.py", f"PAY = {pay}")
        digests.append(identity.of_code("pen.env:make").digest)
    assert digests[0] == digests[2] != digests[1] and not Path("imported").exists()


def closure(name):
    return lambda: gym.make(name)


def with_default(name):
    return lambda name=name: gym.make(name)


def local_class(name):
    class Maker:
        def __call__(self):
            return gym.make(name)

    return Maker()


@pytest.mark.parametrize("build", [closure, with_default, local_class, partial(partial, gym.make)])
def test_code_without_a_file_is_known_by_what_it_does_and_holds(build):
    first, again, other = (identity.of_code(build(name)) for name in ("A-v0", "A-v0", "B-v0"))
    assert first.matches(again) and not first.matches(other)


def test_rewards_and_prompts_are_known_by_their_content():
    def task(folder, prompt, pay):
        data = write(f"{folder}/train.jsonl", json.dumps({"prompt": prompt}))
        reward = write(f"{folder}/reward.py", f"def score(completions): return [{pay}] * len(completions)")
        config = corral.load_config("grpo", model="any/model", data=data, rewards=f"{reward}:score")
        return config.task_identities()

    first = task("a", "x", 1)
    others = task("b", "x", 1), task("c", "y", 1), task("d", "x", 2)
    changed = [[key for key in first if not first[key].matches(other[key])] for other in others]
    assert changed == [[], ["data.path"], ["rewards.0"]]


def test_another_network_of_the_same_name_is_pointed_out(capsys):
    first, other = (
        write(f"{name}.py", NETWORK.format(sign)) + ":Net" for name, sign in (("a", 1), ("b", -1))
    )
    run = corral.train(small(model={"hidden": [64, 64], "network": first}))
    corral.evaluate(run, episodes=1)
    corral.load_policy(run, network=references.resolve(first, ""))
    assert "warning" not in capsys.readouterr().err
    corral.evaluate(run, episodes=1, model={"network": other})
    corral.train(run.config.replace(init_from=run.path, model={"network": other}))
    assert capsys.readouterr().err.count("not what these weights were trained with") == 2
    corral.resume(run, model={"network": other}, stop={"steps": 128})
    assert "change in model.network" in capsys.readouterr().err
    logs = corral.record(run, "logs.parquet", episodes=2)
    write("b.py", NETWORK.format(2))
    corral.assess(logs, run, target_mode="stochastic", estimators=["is"], checkpoint="latest")
    assert "not what these weights were trained with" in capsys.readouterr().err


def test_a_report_pools_lambdas_only_if_they_are_alike(cli):
    envs = ["CartPole-v1", "CartPole-v1", "Acrobot-v1"]
    runs = [corral.train(small(name="a", env=closure(name), seed=seed)) for seed, name in enumerate(envs)]
    groups, _ = curves.pool([run.path for run in runs])
    assert [group.seeds for group in groups] == [[0, 1], [2]]
    assert cli("report", "runs", "--out", "page.html").status == 0
    page = Path("page.html").read_text()
    assert page.count("Learning: ") == 2 and "env.id digest" in page
    for run in runs:
        as_first_released(run)
    assert len(curves.pool([run.path for run in runs])[0]) == 3


def test_a_suite_says_when_its_baseline_ran_other_code():
    def measured(folder, pay):
        write(f"{folder}/env.py", ENV.format(pay))
        write(f"{folder}/recipe.yaml", "algorithm: ppo\nenv: env.py:make")
        (case,) = suite.load(
            write(f"{folder}/suite.yaml", "cases: [{name: a, recipe: recipe.yaml, episodes: 0}]")
        )
        return case, results.CaseResult(name="a", definition={}, digests=runner._digests(case))

    facts = {"suite": "", "time": "", "machine": "", "identity": "", "smoke": False}
    baseline = results.Result(**facts, cases=[measured("before", 1)[1]])
    for folder, pay, notes in (("moved", 1, []), ("edited", 2, ["The baseline ran other code as: env."])):
        case, result = measured(folder, pay)
        judging.judge(case, result, baseline)
        assert result.notes == notes
