import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from corral import PPOConfig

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


def toy(name, **kwargs):
    return {"id": f"{TOYS}:{name}", "kwargs": kwargs}


def weights(policy):
    return torch.cat([weight.flatten() for weight in policy.network.state_dict().values()])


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


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
