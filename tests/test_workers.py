import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from multiprocessing import Pipe
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from guests import Guest
from helpers import CORRAL, small, survivors, toy, wait_until, weights
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import corral
from corral import CorralError, InputError
from corral.core.config import WorkersConfig
from corral.runtime.workers import Workers
from corral.runtime.workers.channel import Channel, shared_file


def pool(count=2, **settings):
    return closing(Workers(WorkersConfig(count=count, **settings), Guest, {}))


@given(st.lists(arrays(st.sampled_from([np.uint8, np.float32, np.float64, bool]), array_shapes(min_side=0))))
def test_a_channel_carries_any_arrays_and_keeps_no_hold_on_them(sent):
    file = shared_file()
    left, right = (
        Channel(end, descriptor) for end, descriptor in zip(Pipe(), (file, os.dup(file)), strict=True)
    )
    with closing(left), closing(right):
        left.send([array.T[::-1] for array in sent] + sent)
        received = right.receive()
        right.send(np.ones(10_000))
        assert left.receive().sum() == 10_000
    for got, expected in zip(received, [array.T[::-1] for array in sent] + sent, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_workers_answer_in_any_order_and_end_with_their_children():
    with pool() as workers:
        pids = [pid for *_, pid in workers.map("identify")] + workers.map("start_child")
        processes = list(map(psutil.Process, pids))
        big = np.arange(5_000_000)
        workers.submit(1, "echo", big)
        assert workers.idle() == [0]
        worker, echo = workers.next_done()
        assert worker == 1 and np.array_equal(echo, big)
        with pytest.raises(CorralError, match=r"(?s)In worker \d: Traceback.*guests.py.*in fail.*fell over"):
            workers.map("fail")
    assert len(set(pids)) == 4 and Path("closed-0").exists() and Path("closed-1").exists()
    wait_until(lambda: not survivors(processes))


@pytest.mark.parametrize(
    ("how", "cause"),
    [("exit", "died (exit status 3)"), ("crash", "died (signal 9"), ("hang", "gave no answer within")],
)
def test_a_lost_worker_is_replaced_a_bounded_number_of_times(how, cause, capsys):
    with pool(timeout_seconds=2 if how == "hang" else 100, max_restarts=1) as workers:
        assert workers.map("misbehave", how, 1) == [(0, 0), (1, 1)]
        assert f"warning: Worker 1 {cause}" in capsys.readouterr().err
        assert workers.metrics() == {"worker_restarts": 1}
        with pytest.raises(CorralError, match=r"used up workers\.max_restarts=1"):
            workers.map("misbehave", how, 2)


def test_a_stuck_worker_and_its_child_end_when_the_driver_is_killed():
    code = """
import os, time
from guests import Guest
from corral.core.config import WorkersConfig
from corral.runtime.workers import Workers
workers = Workers(WorkersConfig(count=2), Guest, {})
workers.map("start_child")
if not os.fork():  # As an env might, while it is evaluated.
    time.sleep(600)
workers.submit(1, "misbehave", "hang", 1)
print(flush=True)
workers.next_done()
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as driver:
        driver.stdout.readline()
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    try:
        assert (
            len(family) == 7
        )  # Each worker, its guard and its child; and the fork, which is the user's own.
        wait_until(lambda: len(survivors(family)) == 1)
    finally:
        for process in survivors(family):
            process.kill()


@pytest.mark.slow
def test_workers_get_the_scripts_code_and_registrations_as_they_were_without_running_it():
    Path("pay.txt").write_text("2")
    Path("rules.py").write_text(
        "from pathlib import Path\ndef pay(): return float(Path(__file__).with_name('pay.txt').read_text())\n"
    )
    Path("installed").mkdir()
    Path("installed/rules.py").write_text("def pay(): return 0\n")
    Path("script.py").write_text("""
import sys, gymnasium, psutil, corral
assert sys.argv[1:] == ["mine"]
def make():
    import rules
    return gymnasium.wrappers.TransformReward(gymnasium.make("Short-v0"), lambda _: SCALE * rules.pay())
if __name__ == "__main__":
    SCALE = 10
    gymnasium.register("Short-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=3)
    settings = dict(engine="torch", workers=1, report_steps=48, warmup_steps=1000, replay={"size": 999})
    sac = corral.SACConfig(env=make, **settings).build()
    first = sac.step()
    open("rules.py", "w").write("def pay(): return -1")
    max(psutil.Process().children(), key=lambda child: len(child.cmdline()[0])).kill()
    second = sac.step()
    print(first["episode_return"], second["episode_return"], second["worker_restarts"], second["episodes"])
""")
    environment = os.environ | {"PYTHONPATH": "installed"}
    done = subprocess.run(
        [sys.executable, "script.py", "mine"], capture_output=True, text=True, env=environment
    )
    assert done.stdout.split() == ["60.0", "60.0", "1", "32"], done.stderr


@pytest.mark.slow
def test_ppo_merges_its_workers_rollouts_and_statistics():
    """Each worker's counter is the same, so two workers of one env see what two envs here would."""
    config = small(env=toy("Counter"), epochs=1, minibatch_size=32, max_grad_norm=None, lr=0.01)
    spread = config.replace(workers=2, env={"num_envs": 1})
    with closing(config.build()) as alone, closing(spread.build()) as ppo:
        for _ in range(3):
            got, expected = ppo.step(), alone.step()
        for key in ("steps", "episodes", "episode_return", "value_loss"):
            assert got[key] == pytest.approx(expected[key], rel=1e-4)
        assert got["kl"] < 1e-9  # The workers acted with the learner's weights and normaliser.
        seen = np.array([divmod(t, 3) for t in range(32)])
        assert ppo.policy.normalizer.count == 64
        np.testing.assert_allclose(ppo.policy.normalizer.mean, seen.mean(axis=0))
        np.testing.assert_allclose(ppo.policy.normalizer.variance, seen.var(axis=0))

        first, second = (
            rollout.actions
            for (rollout,), _ in ppo.collector.workers.map("collector.sample_for", ppo.collector.snapshot())
        )
        assert not np.array_equal(first, second)


@pytest.mark.slow
def test_one_seed_gives_the_same_weights_with_a_worker_and_code_that_cannot_be_imported():
    def frozen_projection(inputs, outputs):
        return torch.nn.Sequential(
            torch.nn.Linear(inputs, 4).requires_grad_(False), torch.nn.Linear(4, outputs)
        )

    gym.register("OnlyHere-v0", lambda: gym.make("Pendulum-v1").unwrapped, max_episode_steps=7)
    model = {"network": frozen_projection, "hidden": [64, 64]}
    config = small(env="OnlyHere-v0", model=model, workers=1, epochs=1, minibatch_size=32)
    with closing(config.build()) as one, closing(config.build()) as other:
        rows = [algorithm.step() for algorithm in (one, other, one, other)]
    assert torch.equal(weights(one.policy), weights(other.policy))
    assert all(row["kl"] < 1e-9 and row["episode_length"] == 7 for row in rows)


def test_code_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to workers"):
        small(env=lambda: lock and gym.make("CartPole-v1"), workers=1).build()


def test_an_envs_exception_arrives_with_its_traceback_and_the_run_is_saved(cli):
    Path("recipe.yaml").write_text(small(env=toy("Faulty", fault="raise"), workers=1).to_yaml())
    status, _, err = cli("train", "recipe.yaml", "--out", "run")
    assert status == 1 and 'toys.py", line' in err and "RuntimeError: the simulator fell over" in err
    assert "go on from the checkpoint at 64 steps" in err


@pytest.mark.slow
def test_a_run_outlasts_a_killed_worker_and_ctrl_c_saves_it():
    command = [*CORRAL, "train", "a3c", "env=CartPole-v1", "workers=1", "stop.steps=null", "--out", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            metrics = Path("run/metrics.jsonl")
            wait_until(metrics.exists)
            children = psutil.Process(driver.pid).children
            next(child for child in children() if "python" in child.cmdline()[0]).kill()
            wait_until(lambda: '"worker_restarts": 1' in metrics.read_text())
            family = children(recursive=True)
            os.killpg(driver.pid, signal.SIGINT)
            _, err = driver.communicate(timeout=60)
        finally:
            driver.kill()
    assert driver.returncode == 130 and "Replacing it (1 of 3 times)" in err and "Traceback" not in err
    assert not survivors(family)
    assert (
        corral.evaluate("run", checkpoint="latest", episodes=1).steps
        == corral.Run("run").metrics()[-1]["steps"]
    )
