"""corral tune. Most searches here vary a constant reward, so that every score is known beforehand."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import CORRAL, needs, small, small_replay, snapshot, survivors, toy, wait_until
from scipy import stats

import corral
from corral.core import registry
from corral.report.comparing.verdicts import against_untuned
from corral.tune.folder import SearchFolder
from corral.tune.record import Trial
from corral.tune.space import space_for

pytestmark = needs("tune")


@pytest.fixture
def recipe():
    config = small(name="small", env=toy("Constant"), eval={"episodes": 1, "every_steps": 32})
    Path("small.yaml").write_text(config.to_yaml())
    return "small.yaml"


def stored(folder="out"):
    return json.loads(Path(folder, "search.json").read_text())


def test_a_range_takes_the_type_of_its_key():
    words = [
        "epochs=1e0:8",
        "clip=0:1",
        "lr=log:1e-4:1e-2",
        "model.hidden=[64,64],[256]",
        "target_kl=null,0.1",
    ]
    space = space_for(small(), words, {})
    assert [space[key].is_whole for key in ("epochs", "clip", "lr")] == [True, False, False]
    assert space["lr"][1:] == (1e-4, 1e-2, True)
    assert space["model.hidden"].values == [[64, 64], [256]] and space["target_kl"].values == [None, 0.1]
    dependent = ["replay.alpha=0.1:0.9", "replay.prioritized=false,true"]
    assert len(space_for(small_replay("dqn"), dependent, {})) == 2


def test_the_default_space_leaves_out_what_is_set_or_unused_and_keeps_a_schedule():
    overrides = {"gamma": 0.9}
    space = space_for(corral.load_config("ppo-cartpole", **overrides), [], overrides)
    assert set(corral.PPOConfig.search_space) ^ set(space) == {"gamma", "model.log_std", "lr", "lr.start"}
    assert "model.log_std" in space_for(small(), [], {})
    assert "model.log_std" not in space_for(small(), [], {"model": {"log_std": 0}})


@pytest.mark.parametrize(
    ("word", "warns"),
    [("lr=1e-4:1e-3", False), ("env.kwargs.g=5:10", True), ("env.id=CartPole-v0,CartPole-v1", True)],
)
def test_searching_the_task_itself_draws_a_warning(word, warns, caplog):
    space_for(small(), [word], {})
    assert ("the easiest wins" in caplog.text) == warns
    caplog.clear()
    space_for(small(eval={"env": {"id": "Pendulum-v1", "kwargs": {"g": 10}}}), [word], {})
    assert not caplog.text


@pytest.mark.parametrize(
    ("untuned", "words"),
    [([1, 2, 3], "beats"), ([7, 8, 9], "luck of the seeds"), ([10, 12, 14], "Keep your")],
)
def test_the_winner_is_set_against_the_untuned_recipe(untuned, words):
    assert words in against_untuned([10, 11, 12], untuned, 3)


def test_an_ended_trial_keeps_its_metrics_and_none_of_its_checkpoints():
    folder = SearchFolder(Path("out"))
    run = corral.train(small(), out=folder.trial_path(0))
    corral.train(small(), out=run.path / "warm_start")
    folder.drop_checkpoints(0)
    assert not list(run.path.rglob("*.safetensors")) and len(list(run.path.rglob("metrics.jsonl"))) == 2


@pytest.mark.parametrize("name", registry.ALGORITHMS)
def test_every_default_space_is_valid_and_documented(name):
    recipes = {"grpo": "grpo-gsm8k", "lm_ppo": "lm-ppo-arithmetic"}
    keys = {"model": "a/model", "data": "a/dataset"} if name == "sft" else {"env": "Pendulum-v1"}
    keys |= {"logs": "a.csv"} if name in ("bc", "iql") else {}
    config = (
        corral.load_config(recipes[name], lr=1e-5) if name in recipes else corral.load_config(name, **keys)
    )
    page = (Path(__file__).parents[1] / "docs/tuning.md").read_text()
    row = ", ".join(f"`{key}={own.spec}`" for key, own in space_for(config, [], {}).items())
    assert f"| `{name}` | {row} |" in page


def test_pruning_compares_curves_at_the_same_steps():
    from corral.tune.strategy import should_prune

    # Lines of slopes 1 to 5, each evaluated at steps of its own. At 500 steps their median is 1,500.
    complete = [
        Trial(number=n, values={}, steps=900 + n, curve=[(s + n, (s + n) * n) for s in (100, 300, 900)])
        for n in range(1, 6)
    ]

    def is_pruned(*curve, others=complete):
        return should_prune(Trial(number=6, values={}, curve=curve), others)

    assert is_pruned((500, 1499)) and not is_pruned((500, 1501))
    assert not is_pruned((250, 1501), (500, 0)), "one bad evaluation is no reason"
    assert not is_pruned((250, 0)), "too early"
    assert not is_pruned((500, 0), others=complete[:4]), "too few to compare with"


def test_suggestions_close_in_on_the_best_values_and_shun_failures():
    from corral.tune.strategy import suggest

    space, trials = space_for(small(), ["gamma=0:1", "model.hidden=[4],[8]", "epochs=log:1:9"], {}), []
    for number in range(40):
        values = suggest(space, trials, seed=number)
        state = "failed" if values["model.hidden"] == [4] else "complete"
        trials.append(Trial(number=number, values=values, state=state, score=-abs(values["gamma"] - 0.3)))
    assert all(type(trial.values["epochs"]) is int for trial in trials)
    # By chance, a fifth would do both.
    assert sum(trial.state == "complete" and trial.score > -0.2 for trial in trials[20:]) >= 12


def test_finalists_are_the_best_trial_and_those_whose_neighbours_worked():
    from corral.tune.strategy import finalists

    # Below 0.5, two trials in three score nothing, and the third a little more than any above.
    scores = [(0.01 * n, 0 if n % 3 else 99 - 0.01 * n) for n in range(50)]
    scores += [(0.01 * n, 95) for n in range(50, 100)] * 2
    trials = [
        Trial(number=number, values={"gamma": gamma}, state="complete", score=score)
        for number, (gamma, score) in enumerate(scores)
    ]
    best, *others = (
        own.values["gamma"] for own in finalists(space_for(small(), ["gamma=0:1"], {}), trials, 4)
    )
    assert best == 0 and len(set(others)) == 3 and min(others) >= 0.5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--search gama=0.9,0.99", "Did you mean 'gamma'?"),
        ("--search gamma=0.5:2", "gamma must be between 0 and 1"),
        ("--search gamma=0.9:0.5", "LOW must be a number below HIGH"),
        ("--search lr=log:0:1", "LOW must be above 0"),
        ("--search lr=log:1e-4", "is no range"),
        ("--search lr=1e-4", "two or more values"),
        ("--search lr", "takes KEY=SPEC"),
        ("--search epochs=1.5:4", "must be a whole number"),
        ("--search epochs=2,2", "a value twice"),
        ("--search epochs=1,2 epochs=3,4", "names epochs twice"),
        ("--search model.hidden=8:16", "must be a list"),
        ("--search model.hidden=[8,[16]", "not valid YAML"),
        ("--search logs.test_share=0:0.5", "cannot be searched"),
        ("--search seed=1,2", "cannot be searched"),
        ("--search eval.metric=return,length", "cannot be searched"),
        ("lr.start=0.1 --search lr=0:1", "both set and searched"),
        ("eval.episodes=0", "eval.episodes must be at least 1"),
        ("stop.steps=null", "Set stop.steps or stop.seconds"),
        ("--trials 0", "--trials must be above 0"),
        ("--minutes nan", "--minutes must be above 0"),
        ("--jobs 0", "--jobs must be at least 1"),
    ],
)
def test_bad_input_exits_2_before_any_work(words, message, cli, recipe):
    outcome = cli("tune", recipe, *words.split(), "--out", "out")
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
    assert not Path("out").exists()


def test_a_search_prunes_and_names_a_winner_by_fresh_seeds(cli, recipe):
    words = ["tune", recipe, "--search", "env.kwargs.reward=1.0:9", "--out", "out", "--jobs", 1]
    outcome = cli(*words, "--trials", 9, "--finalists", 2, "--repeats", 2)
    assert outcome.status == 0 and "may change the task" in outcome.err
    record = stored()
    assert [record[key] for key in ("format", "kind", "name", "metric")] == [1, "search", "small", "return"]
    assert record["space"] == {"env.kwargs.reward": "1.0:9"}
    complete = {}
    for trial in record["trials"]:
        score = 5 * trial["values"]["env.kwargs.reward"]
        is_pruned = len(complete) >= 5 and score < stats.scoreatpercentile(list(complete.values()), 50)
        assert (trial["state"], trial["steps"]) == (("pruned", 32) if is_pruned else ("complete", 96))
        assert trial["curve"][-1] == [trial["steps"], trial["score"]] and trial["score"] == pytest.approx(
            score
        )
        if not is_pruned:
            complete[trial["number"]] = score
    assert len(record["trials"]) == 9 > len(complete)
    best = sorted(complete, key=complete.get, reverse=True)[:2]
    assert [own["number"] for own in record["finalists"]] == best and record["winner"] == best[0]
    assert record["finalists"][0]["scores"] == pytest.approx([complete[best[0]]] * 2)
    assert record["untuned"]["scores"] == [5, 5]
    assert f"The winner leads the untuned recipe by {complete[best[0]] - 5:.4g}" in outcome.out
    used = {corral.Run(run).config.seed for run in Path("out/trials").iterdir()}
    assert len(used | set(record["finalists"][0]["seeds"])) == 9 + 2
    assert "across 2 seeds" in outcome.out and outcome.out.endswith("Recipe: out/best.yaml\n")
    assert not any(Path("out/trials").glob("*/checkpoints"))

    assert cli("train", "out/best.yaml").out == "runs/small-tuned\n"
    assert corral.evaluate("runs/small-tuned").mean == pytest.approx(complete[best[0]])
    again = cli(*words, "--trials", 9, "--finalists", 2, "--repeats", 2)
    assert again.out == outcome.out and stored()["trials"] == record["trials"]
    assert cli(*words, "--minutes", 0.001, "--finalists", 2, "--repeats", 2).out == outcome.out

    before = snapshot("out")
    refused = cli("tune", recipe, "gamma=0.5", "--search", "env.kwargs.reward=1:3", "--out", "out")
    assert refused.status == 2 and snapshot("out") == before
    assert "gamma (0.99 and 0.5), --search env.kwargs.reward ('1.0:9' and '1:3')" in refused.err
    assert "is not empty" in cli("tune", recipe, "--out", "runs").err
    Path("out/search.json").write_text("{")
    assert "search.json is damaged" in cli(*words).err


@pytest.mark.slow
def test_a_broken_recipe_stops_early_and_bad_trials_do_not(cli, recipe):
    broken = cli("tune", recipe, "env.kwargs.wind=1", "--out", "out", "--jobs", 1)
    assert broken.status == 2 and "The recipe fails without any searched value" in broken.err
    assert "'wind'" in broken.err.splitlines()[-1] and len(stored()["trials"]) == 3

    search = ["env.kwargs.fault=null,reward", "model.layer_norm=false,true", "model.hidden=[8],[1]"]
    words = [f"env.id={toy('Faulty')['id']}", "--search", *search, "--trials", 10, "--finalists", 1]
    assert cli("tune", recipe, *words, "--repeats", 1, "--out", "out", "--jobs", 1).status == 0
    causes = set()
    for trial in stored()["trials"]:
        fault, has_norm, hidden = trial["values"].values()
        cause = "at least 2 wide" if has_norm and hidden == [1] else "reward" if fault else None
        assert cause in trial["error"] if cause else trial["score"] == 5
        assert (trial["state"] == "failed") == bool(cause)
        causes.add(cause)
    assert len(causes) == 3


@pytest.mark.slow
def test_a_killed_search_leaves_no_process_and_goes_on(cli):
    config = small(eval={"episodes": 1, "every_steps": 32}, log={"callbacks": ["stall.py:Stall"]})
    Path("small.yaml").write_text(config.to_yaml())
    Path("stall.py").write_text(
        "import os, time, corral\n"
        "class Stall(corral.Callback):\n"
        "    def on_start(self, run, algorithm):\n"
        "        self.is_late = run.path.name in ('2', '3')\n"
        "    def on_step(self, row):\n"
        "        if self.is_late and row['steps'] == 64 and not os.path.exists('go'):\n"
        "            time.sleep(600)\n"
    )
    words = [
        "tune",
        "small.yaml",
        "--search",
        "lr=log:1e-4:1e-2",
        "--trials",
        "5",
        "--finalists",
        "1",
        "--jobs",
        "2",
        "--out",
        "out",
    ]
    process = subprocess.Popen([*CORRAL, *words])
    try:
        wait_until(lambda: all(any(Path(f"out/trials/{n}").glob("checkpoints/step-*")) for n in (2, 3)))
        assert "Another process" in cli(*words).err
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    assert len(children) >= 2
    wait_until(lambda: not survivors(children), seconds=10)
    before = stored()["trials"]
    assert [trial["state"] for trial in before] == ["complete", "complete", "running", "running"]

    Path("go").touch()
    assert cli(*words).status == 0
    record = stored()
    assert record["trials"][:2] == before[:2] and record["trials"][3]["values"] == before[3]["values"]
    assert [[steps for steps, _ in trial["curve"]] for trial in record["trials"]] == [[32, 64, 96]] * 5
    (winner,) = record["finalists"]
    runs = [f"out/finalists/{record['winner']}/seed-{seed}" for seed in winner["seeds"]]
    scores = [corral.evaluate(run, episodes=100, checkpoint="latest").mean for run in runs]
    assert winner["scores"] == pytest.approx(scores)
    interval = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (winner["low"], winner["high"]) == pytest.approx(interval)
