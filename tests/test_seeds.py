"""A folder of seeds: training in parallel, resuming, and scoring across them."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from helpers import CORRAL, small, snapshot, survivors, toy, wait_until, weights
from scipy import stats

import corral
from corral.parallel.pool import core_count
from corral.parallel.seeds import pool_size

HOOKS = """
import os, pathlib, signal, time, corral

class Mishap(corral.Callback):
    '''Does to a seed's second step what the file mishap-SEED says.'''

    def on_start(self, run, algorithm):
        self.order = pathlib.Path(f"mishap-{algorithm.config.seed}")
        pathlib.Path(f"pid-{algorithm.config.seed}").write_text(str(os.getpid()))

    def on_step(self, row):
        order = self.order.read_text() if self.order.exists() else ""
        if order == "crawl":
            time.sleep(0.05)
        elif order == "raise" and row["steps"] == 64:
            raise RuntimeError("the hook fell over")
        elif order and row["steps"] == 64:
            os.kill(os.getpid(), signal.Signals[order])
"""


@pytest.fixture
def recipe():
    Path("hooks.py").write_text(HOOKS)
    Path("small.yaml").write_text(small(name="small", log={"callbacks": ["hooks.py:Mishap"]}).to_yaml())
    return "small.yaml"


def steps_of(folder):
    return {run.name: corral.Run(run).metrics()[-1]["steps"] for run in sorted(Path(folder).iterdir())}


def test_eval_gives_the_t_interval_of_the_seeds_means(cli):
    for seed in (0, 2, 10):  # All that the first --seeds left.
        corral.train(small(seed=seed), f"a/seed-{seed}")
    alone = [corral.evaluate(f"a/seed-{seed}", episodes=2).mean for seed in (0, 2, 10)]
    low, high = stats.ttest_1samp(alone, 0).confidence_interval()
    score = json.loads(cli("eval", "a", "--episodes", 2, "--json").out)
    assert [score[key] for key in ("mean", "low", "high")] == pytest.approx([sum(alone) / 3, low, high])
    assert {seed: own["mean"] for seed, own in score["seeds"].items()} == dict(
        zip(("0", "2", "10"), alone, strict=True)
    )
    outcome = cli("eval", "a", "--episodes", 2)
    *each, total = outcome.out.splitlines()
    assert [line.partition(":")[0] for line in each] == ["seed 0", "seed 2", "seed 10"]
    assert total.endswith("across 3 seeds)") and "warning" not in outcome.err
    assert cli("resume", "a", "stop.steps=128", "--jobs", 1).status == 0
    assert steps_of("a") == {"seed-0": 128, "seed-2": 128, "seed-10": 128}


def test_only_seeds_of_one_config_are_pooled(cli):
    corral.train(small(env=toy("Constant")), "a/seed-0")
    assert "on one seed, which gives no interval" in cli("eval", "a").out
    corral.train(small(env=toy("Constant"), seed=1, gamma=0.5), "a/seed-1")
    with pytest.raises(corral.InputError, match=r"cannot be pooled: gamma \(0.99 and 0.5\)\."):
        corral.evaluate("a", gamma=0.9)
    shutil.rmtree("a/seed-1")
    shutil.copytree("a/seed-0", "a/seed-1")
    assert "was trained with seed=0" in cli("eval", "a").err


def test_seeds_of_code_that_changed_in_between_are_not_pooled(cli, recipe):
    assert cli("train", recipe, "--seeds", 0, "--out", "a").status == 0
    Path("hooks.py").write_text(HOOKS.replace("0.05", "0.06"))
    assert cli("train", recipe, "--seeds", 1, "--out", "a").status == 0
    assert "log.callbacks.0.name (its code or data)" in cli("eval", "a").err


def test_resume_goes_on_with_failed_interrupted_and_waiting_seeds(cli, recipe):
    Path("mishap-0").write_text("raise")
    Path("mishap-2").write_text("SIGTERM")
    outcome = cli("train", recipe, "--seeds", "0,1,2,3", "--out", "a", "--jobs", 1)
    assert (outcome.status, outcome.out) == (143, "a/seed-1\n")
    assert "seed 0 failed, and the others go on. RuntimeError: the hook fell over" in outcome.err
    assert "Go on with all the seeds: corral resume a" in outcome.err
    scored = cli("eval", "a", "--episodes", 1)
    assert "across 2 seeds" in scored.out and "for want of a checkpoint: seed 0, seed 3" in scored.err
    assert "short of a stop rule: seed 2 (at 64 steps)" in scored.err

    before = snapshot("a")
    for words, message in {
        "resume a seed=4": "seed= cannot be set",
        "resume a normalize_rewards=false": "cannot change in the middle",
        "resume a --no-trust-code": "names code",
        "resume a --jobs 0": "at least 1",
        "resume a/seed-1 --jobs 2": "is for a folder of seeds",
        "eval a --video a.gif": "such as a/seed-0",
        "eval a --checkpoint a/seed-1/checkpoints/step-0000000096": "such as a/seed-0",
    }.items():
        refused = cli(*words.split())
        assert refused.status == 2 and message in refused.err, words
    assert snapshot("a") == before

    outcome = cli("resume", "a", "--jobs", 1)
    assert outcome.status == 1 and "1 of 4 seeds failed.\nseed 0: RuntimeError" in outcome.err
    Path("mishap-0").unlink()
    assert cli("resume", "a", "--jobs", 1).status == 0
    assert steps_of("a") == {f"seed-{seed}": 96 for seed in range(4)}
    assert corral.Run("a/seed-3").config == corral.load_config(recipe, seed=3)


def test_overrides_that_do_not_fit_a_checkpoint_start_no_waiting_seed(cli, recipe):
    Path("mishap-0").write_text("SIGTERM")
    assert cli("train", recipe, "--seeds", "0,1", "--out", "a", "--jobs", 1).status == 143
    before = snapshot("a")
    assert cli("resume", "a", "model.hidden=[4]", "--jobs", 1).status == 2 and snapshot("a") == before


def test_bad_input_leaves_no_folder_of_seeds(cli):
    outcome = cli("train", "ppo", "env=cartpole-v1", "--seeds", "0,1", "--jobs", 1)
    assert outcome.status == 2 and outcome.err.count("Did you mean 'CartPole-v1'?") == 1
    assert cli("train", "ppo-cartpole", "--seeds", "0,1", "--out", __file__).status == 2
    assert "needs --seeds" in cli("train", "ppo-cartpole", "--jobs", 2).err
    assert not list(Path().iterdir())


def test_language_models_gpus_wide_runs_and_torchrun_stay_in_turn_unless_asked(monkeypatch):
    wide = small(threads=core_count()), small(workers=core_count())
    for config in (corral.load_config("grpo-arithmetic"), small(device="cuda"), *wide):
        assert (pool_size(config, None), pool_size(config, 3)) == (1, 3)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert pool_size(small(), None) == 1
    with pytest.raises(corral.InputError, match="Leave out --jobs"):
        pool_size(small(), 2)


@pytest.mark.slow
def test_parallel_seeds_equal_those_trained_alone_and_outlive_one_that_dies(cli, recipe):
    Path("mishap-1").write_text("SIGKILL")
    outcome = cli("train", recipe, "--seeds", "3,1,2,0", "--out", "a", "--jobs", 2)
    assert (outcome.status, outcome.out) == (1, "a/seed-3\na/seed-2\na/seed-0\n")
    assert "seed 1: Its process died (signal 9" in outcome.err and "seed 0: Stopped at" in outcome.err
    assert len({Path(f"pid-{seed}").read_text() for seed in range(4)}) in (2, 3)
    for seed in (0, 2, 3):
        alone = corral.train(small(seed=seed))
        assert torch.equal(weights(corral.load_policy(alone)), weights(corral.load_policy(f"a/seed-{seed}")))


@pytest.mark.slow
@pytest.mark.skipif(core_count() < 2, reason="needs two cores")
def test_a_network_that_takes_every_core_trains_alone(cli, recipe):
    large = ["engine=torch", "model.hidden=[1024,1024]", "minibatch_size=256", "stop.steps=32"]
    assert cli("train", recipe, *large, "--seeds", "0,1").status == 0
    assert Path("pid-0").read_text() == Path("pid-1").read_text() != str(os.getpid())


@pytest.mark.slow
@pytest.mark.skipif(core_count() < 2, reason="needs two cores")
def test_ctrl_c_saves_every_running_seed(cli, recipe):
    for seed in range(core_count() + 1):
        Path(f"mishap-{seed}").write_text("crawl")
    jobs = ["--jobs", "2"] if core_count() > 2 else []
    words = ["train", recipe, "stop.steps=1e9", "--seeds", "0,1,2", "--out", "a", *jobs]
    process = subprocess.Popen([*CORRAL, *words], stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: all(Path(f"a/seed-{seed}/metrics.jsonl").exists() for seed in (0, 1)))
        assert "Another process is training" in cli("resume", "a").err
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in errors and not survivors(children)
    for run in ("a/seed-0", "a/seed-1"):
        assert json.loads(Path(run, "run.json").read_text())["starts"][0]["command"][1:] == words
        (checkpoint,) = Path(run).glob("checkpoints/step-*")
        assert checkpoint.name == f"step-{corral.Run(run).metrics()[-1]['steps']:010d}"
    assert sorted(path.name for path in Path("a").iterdir()) == ["seed-0", "seed-1", "seed-2.waiting.yaml"]
