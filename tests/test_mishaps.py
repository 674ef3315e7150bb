"""What befalls a run from outside: exits, signals, moves, and other readers."""

import json
import os
import resource
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import toys
from helpers import small, small_replay, snapshot, toy

import corral
from corral import PPO, Callback, CorralError, InputError
from corral.runtime import signals
from corral.runtime.storage.checkpoints import Checkpoint


def scores_on_disk():
    manifests = [Checkpoint.open(path).manifest for path in Path("run/checkpoints").glob("step-*")]
    return {manifest.steps: manifest.score for manifest in manifests}


class Acting(toys.Constant):
    """Exits, or sends signals and then hangs, at step `at` of its life."""

    def __init__(self, at, numbers=None, hangs=False):
        super().__init__()
        self.left, self.numbers, self.hangs = at, numbers, hangs

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            for number in self.numbers or sys.exit(0):
                signal.raise_signal(number)
            if self.hangs:
                time.sleep(60)
        return super().step(action)


def acting(**kwargs):
    return {"id": Acting, "kwargs": kwargs, "num_envs": 1}


def test_a_crash_after_an_evaluation_leaves_the_best_its_score():
    env = toy("Faulty", fault="raise", after=20)  # Two envs, so it falls over after 40 steps.
    config = small_replay("dqn", env=env, eval={"episodes": 1, "every_steps": 32}, checkpoint={"keep": 1})
    with pytest.raises(RuntimeError, match="fell over"):
        corral.train(config, "run")
    assert scores_on_disk() == {32: 5, 40: None}


def test_an_env_that_exits_is_a_failure(cli):
    with pytest.raises(CorralError, match=r"sys\.exit.*test_mishaps\.py"):
        corral.train(small(env=acting(at=40)), "run")
    assert scores_on_disk() == {32: None}
    with pytest.raises(CorralError, match=r"sys\.exit"):
        corral.evaluate("run", env={"kwargs": {"at": 1}})
    Path("quits.py").write_text("import sys\ndef make(): sys.exit()")
    assert cli("train", "ppo", "env=quits.py:make", "--dry-run").status == 1


@pytest.mark.parametrize(
    ("numbers", "hangs", "saved"),
    [([signal.SIGHUP], False, 48), ([signal.SIGTERM] * 2, True, 32), ([signal.SIGINT] * 2, True, 32)],
)
def test_a_hangup_saves_and_so_does_a_second_signal_to_a_hung_env(numbers, hangs, saved, monkeypatch):
    monkeypatch.setattr(signals, "SECONDS_OF_GRACE", 0.1)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt) as raised:
        corral.train(small(env=acting(at=40, numbers=list(map(int, numbers)), hangs=hangs)), "run")
    signal.signal(signal.SIGHUP, before)
    assert raised.value.signal_number == numbers[0] and scores_on_disk() == {saved: None}


def test_under_nohup_a_hangup_changes_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    corral.train(small(env=acting(at=40, numbers=[int(signal.SIGHUP)])), "run")
    signal.signal(signal.SIGHUP, before)
    assert scores_on_disk() == {96: None}


class InterruptedTwice(PPO):
    def loss(self, batch, prediction):
        if self.updates == 5:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return super().loss(batch, prediction)


def test_a_second_signal_lets_a_short_update_end():
    with pytest.raises(KeyboardInterrupt):
        corral.train(small(algorithm=InterruptedTwice), "run")
    assert scores_on_disk() == {64: None}


@pytest.mark.parametrize("clear", [lambda: Path("run").rename("moved"), lambda: shutil.rmtree("run")])
def test_a_run_never_writes_into_another_that_took_its_path(clear):
    taken = {}

    class Usurper(Callback):
        def on_step(self, row):
            if row["steps"] == 64:
                clear()
                taken.update(snapshot(corral.train(small(seed=1), "run")))

    with pytest.raises(CorralError, match="moved or deleted"):
        corral.train(small(checkpoint={"every_seconds": 0}), "run", callbacks=[Usurper()])
    assert snapshot("run") == taken


def test_a_policy_loads_while_checkpoints_rotate(capsys):
    run = corral.train(small(), "run")
    (first,) = Path("run/checkpoints").iterdir()
    source, is_done = shutil.copytree(first, "source"), threading.Event()

    def rotate(previous):
        for steps in range(100, 10**9):
            if is_done.is_set():
                return
            newest = shutil.copytree(source, Path("draft")).rename(first.with_name(f"step-{steps:010d}"))
            shutil.rmtree(previous.rename("dropped"))
            previous = newest

    rotation = threading.Thread(target=rotate, args=(first,))
    rotation.start()
    try:
        assert all(corral.load_policy(run).act([0, 0, 0]).shape == (1,) for _ in range(40))
    finally:
        is_done.set()
        rotation.join()
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["dqn", "sac", "maddpg"])
def test_a_resumed_run_maps_none_of_its_checkpoints_files(name, tmp_path):
    class Looking(Callback):
        def on_start(self, run, algorithm):
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    corral.resume(corral.train(small_replay(name)), stop={"steps": 128}, callbacks=[Looking()])


def test_a_run_opens_however_large_or_deep_its_config():
    deep = 1
    for _ in range(40):
        deep = [deep]
    kwargs = {"fault": [deep, *(number / 7 for number in range(20_100))]}
    run = corral.train(small(env=toy("Faulty", **kwargs)), "run")
    assert run.config.env.kwargs == kwargs
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
    Path("run/config.yaml").write_text(bomb)
    with pytest.raises(InputError, match="aliases included"):
        corral.resume(run)


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("stop.steps=100.000", "For 100000,"),
        ("model.hidden=[1,024]", "For 1024,"),
        ("model.hidden=[64, 2,048]", "For 2048,"),
        ("model.hidden=[128,256]", None),
        ("gamma=0.990", None),
        ("env.kwargs.g=9.807", None),
    ],
)
def test_what_may_be_a_separator_of_thousands_draws_a_warning(override, advice, cli):
    status, _, errors = cli("train", "ppo", "env=Pendulum-v1", override, "--dry-run")
    assert status == 0 and (advice in errors if advice else "warning" not in errors)


@pytest.mark.parametrize(
    "steps", ['"5"', "Infinity", "NaN", "true", "1" + "0" * 400, "1e30"], ids=lambda s: s[:8]
)
def test_an_odd_metrics_row_costs_no_other(steps):
    run = corral.train(small(), "run")
    first, *rest = (file := run.path / "metrics.jsonl").read_text().splitlines(keepends=True)
    file.write_text("".join([first, f'{{"steps": {steps}}}\n', *rest]))
    rows = corral.resume(run, stop={"steps": 128}).metrics()
    assert [row["steps"] for row in rows if "loss" in row] == [32, 64, 96, 128]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_what_the_system_refuses_is_said_in_a_line(cli):
    run, long = corral.train(small(), "run"), "x" * 300
    for words in (
        f"train ppo-cartpole --out {long}",
        f"eval {long}",
        f"eval run --checkpoint {long}",
        f"report run --out {long}.html",
        f"record run --episodes 1 --out {long}.parquet",
        f"regress {long}",
    ):
        status, _, errors = cli(*words.split())
        assert status == 2 and "name too long" in errors, words
    for words in (
        "train ppo-cartpole --out ~nouser/x",
        "export run --out ~nouser/x",
        "report run --out ~nouser/x.html",
    ):
        status, _, errors = cli(*words.split())
        assert status == 2 and "unknown user" in errors, words
    with pytest.raises(CorralError, match=r"Cannot write logs\.parquet"), file_size_limit(5000):
        corral.record(run, "logs.parquet", episodes=1)
    assert os.listdir() == ["run"]  # noqa: PTH208


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged():
    """A link to itself fails as a lack of permission does, and for root too."""
    (manifest,) = corral.train(small(), "run").path.glob("checkpoints/*/manifest.json")
    manifest.unlink()
    manifest.symlink_to(manifest.name)
    for use in (corral.resume, corral.load_policy):
        with pytest.raises(InputError, match=r"Cannot use .*manifest\.json"):
            use("run")


def test_an_active_weights_and_biases_run_is_used_and_left_open(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    own = wandb.init(config={"lr": 7})
    run = corral.train(small(log={"wandb": True}))
    assert wandb.run is own and own.config["lr"] == 7
    own.log({"afterwards": 1})
    own.finish()
    wandb.teardown()
    (content,) = (file.read_bytes() for file in Path().rglob("*.wandb"))
    assert b"afterwards" in content and json.dumps(run.metrics()[-1]["loss"])[:8].encode() in content
