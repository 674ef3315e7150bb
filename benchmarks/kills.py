"""Kill training at random moments, across the algorithms, and resume each run: `make check-kills`.

Every batch is saved, so most kills land in or near a checkpoint's writing.
"""

import argparse
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from itertools import cycle, pairwise
from pathlib import Path

import corral
from corral.regress import tiny

REPLAY = {"warmup_steps": 100, "report_steps": 100, "minibatch_size": 32}
CASES = {
    "ppo-cartpole": {"rollout_steps": 32},
    "a3c-cartpole": {"report_steps": 320, "workers": 1},
    "dqn-cartpole": REPLAY,
    "sac-pendulum": REPLAY | {"model.hidden": [32]},
    "maddpg-spread": REPLAY,
    "grpo": None,
    "lm_ppo": None,
}


class OneMore(corral.Callback):
    def on_step(self, row: dict) -> bool:
        return True


def kill_and_resume(recipe: str, folder: Path, rng: random.Random) -> bool:
    """Whether the kill left a checkpoint half written."""
    settings = {"checkpoint.every_seconds": 0, "eval.episodes": 0, "stop.steps": 10**7, "log.progress": False}
    config = corral.load_config(recipe, **(CASES[recipe] or tiny.setup(folder)), **settings)
    (folder / "recipe.yaml").write_text(config.to_yaml())
    run = folder / "run"
    command = [sys.executable, "-m", "corral", "train", folder / "recipe.yaml", "--out", run]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
    while not any(run.glob("checkpoints/step-*")):
        assert process.poll() is None, f"{recipe} did not start"
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 1))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    was_writing = any(run.glob("checkpoints/.tmp-*"))
    saved = max(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))
    steps = [row["steps"] for row in corral.resume(run, callbacks=[OneMore()]).metrics()]
    assert steps[-2] == saved and all(before < after for before, after in pairwise(steps)), (
        recipe,
        saved,
        steps,
    )
    assert not any(run.glob("checkpoints/damaged-*"))
    return was_writing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, moments, in_writing = parser.parse_args().kills, random.Random(0), 0
    logging.getLogger("corral").setLevel(logging.WARNING)
    for _, name in zip(range(kills), cycle(CASES)):
        with tempfile.TemporaryDirectory() as scratch:
            in_writing += kill_and_resume(name, Path(scratch), moments)
    print(f"All {kills} runs resumed. {in_writing} were killed while writing or removing a checkpoint.")
