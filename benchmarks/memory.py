"""Resident memory over a `ppo-cartpole` run ten times the usual length. Linux only."""

import os
import tempfile
from pathlib import Path
from typing import Any

import corral


class Watch(corral.Callback):
    def __init__(self, every_steps: int) -> None:
        self.every_steps = self.next_steps = every_steps

    def on_log(self, row: dict[str, Any]) -> None:
        if row["steps"] >= self.next_steps:
            self.next_steps += self.every_steps
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(
                f"{row['steps']:>9,} steps  {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f} MB", flush=True
            )


if __name__ == "__main__":
    usual = corral.load_config("ppo-cartpole", log={"progress": False})
    with tempfile.TemporaryDirectory() as folder:
        corral.train(
            usual.replace(stop={"steps": 10 * usual.stop.steps}), folder, callbacks=[Watch(usual.stop.steps)]
        )
