import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from corral import A3CConfig, PPOConfig, load_config
from corral.core.errors import has_extra

TOYS = Path(__file__).with_name("toys.py")
CORRAL = [sys.executable, "-m", "corral"]

SMALL = {
    "env": {"id": "Pendulum-v1", "num_envs": 2},
    "model": {"hidden": [8]},
    "rollout_steps": 16,
    "minibatch_size": 16,
    "epochs": 2,
    "stop": {"steps": 96},
    "eval": {"episodes": 0},
    "log": {"progress": False},
}


def small(**changes):
    """A config with batches of 32 steps and 4 updates, which stops after 3 batches."""
    return PPOConfig(**SMALL).replace(**changes)


def small_a3c(**changes):
    """A config without workers, whose steps are 2 gradients of 16 rows, and which stops after 3 steps."""
    shared = {key: SMALL[key] for key in ("env", "model", "stop", "eval", "log")}
    return A3CConfig(**shared, workers=0, rollout_steps=8, report_steps=32).replace(**changes)


def small_replay(name, /, **changes):
    """A config with 3 stretches of 32 steps, and 8 updates in each after the first."""
    env = {"dqn": toy("strict"), "maddpg": toy("Party")}.get(name, toy("pendulum"))
    shared = {key: SMALL[key] for key in ("model", "stop", "eval", "log")}
    sizes = {"report_steps": 32, "warmup_steps": 32, "minibatch_size": 16, "updates_per_step": 0.25}
    sizes |= {"model.embedding": 6, "target_every_updates": 6} if name == "td7" else {}
    return load_config(name, **shared, **sizes, env={**env, "num_envs": 2}, replay={"size": 1000}).replace(
        **changes
    )


def needs(*extras):
    """For a test among the core's, which `make check-python` runs with few extras."""
    return pytest.mark.skipif(not all(map(has_extra, extras)), reason=f"needs the extras {extras}")


def toy(name, /, **kwargs):
    return {"id": f"{TOYS}:{name}", "kwargs": kwargs}


def weights(policy):
    return torch.cat([weight.flatten() for weight in policy.network.state_dict().values()])


def optimizer_of(algorithm, network="policy"):
    return algorithm.learner.optimizers[network]


def python(code, *arguments, **options):
    """The stdout of `code` in a fresh process."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_state(left, right, path=""):
    if isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left:
            assert_same_state(left[key], right[key], f"{path}/{key}")
    elif isinstance(left, list | tuple):
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_same_state(*pair, f"{path}/{index}")
    elif isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype and torch.equal(left, right), path
    else:
        np.testing.assert_array_equal(left, right, err_msg=path, strict=isinstance(left, np.ndarray))


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def survivors(processes):
    """Those of psutil's `processes` that still run."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
