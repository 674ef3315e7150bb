"""Kill runs and searches at random moments, and resume each: `make check-kills`.

Every batch is saved, so many kills land in a checkpoint's writing. Others land while a resume starts.
After its kills, each run is evaluated, exported and reported.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from kill_cases import CASES, SEARCHES, config_of

import corral
from corral import cli

RUN = Path("run")
_PATIENCE = 300  # Seconds for a command to save its first checkpoint.
ENDLESS = {"checkpoint.every_seconds": 0, "stop.steps": 10**7, "threads": 1, "log.progress": False}
SEARCH = ["tune", "recipe.yaml", "--out", str(RUN), "--finalists", "1", "--repeats", "1", "--jobs", "1"]
# Each command is forked from a process that has only imported torch, which saves seconds a kill.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "corral.pipeline", "corral.algorithms.ppo.algorithm"])


def command(words: list[str], folder: Path, ranks: int) -> None:
    os.chdir(folder)
    with Path("output.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if ranks == 1:
        sys.exit(cli.main(words))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    local = ["--local-addr=127.0.0.1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *local]
    os.execve(sys.executable, [*launcher, "-m", "corral", *words], os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def checkpoints() -> set[Path]:
    with suppress(FileNotFoundError):  # The run may delete a folder during the search.
        return set(RUN.glob("**/checkpoints/step-*"))
    return set()


def kill(words: list[str], ranks: int, rng: random.Random) -> bool:
    """Start the command, and kill it with all its processes. Whether that left a checkpoint half written."""
    before, started = checkpoints(), time.time()
    deadline = started + (rng.uniform(0, 2) if before and rng.random() < 0.2 else _PATIENCE)
    process = PROCESSES.Process(target=command, args=(words, Path.cwd(), ranks))
    process.start()
    while checkpoints() <= before and time.time() < deadline and process.is_alive():
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.5))
    assert process.is_alive() and time.time() < started + _PATIENCE, Path("output.txt").read_text()
    family = [leader := psutil.Process(process.pid), *leader.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.join()
    time.sleep(0.1)
    return any(RUN.glob("**/checkpoints/.tmp-*"))


def saved_steps() -> int:
    return max((int(path.name.removeprefix("step-")) for path in RUN.glob("checkpoints/step-*")), default=0)


def check_rows(run: Path) -> None:
    """A doubled row would leave a gap of no steps, and a missing one a gap of twice the usual."""
    steps = [row["steps"] for row in corral.Run(run).metrics()]
    gaps = [after - before for before, after in pairwise([0, *steps])]
    assert min(gaps) > 0 and max(gaps) < 1.8 * median(gaps), (run, steps)


class OneMore(corral.Callback):
    def on_step(self, row: dict) -> bool:
        return True


def kill_run(config: corral.RunConfig, kills: int, rng: random.Random) -> int:
    often = {"episodes": 2, "every_steps": 1 + config.eval.every_steps // 20}
    Path("recipe.yaml").write_text(config.replace(**ENDLESS, eval=often).to_yaml())
    ranks, in_writing = 2 if config.to_dict()["model"].get("shard") else 1, 0
    words, saved, kept = ["train", "recipe.yaml", "--out", str(RUN)], [0], []
    for _ in range(kills):
        in_writing += kill(words, ranks, rng)
        words = ["resume", str(RUN)]
        saved.append(saved_steps())
        rows = [row for row in corral.Run(RUN).metrics() if row["steps"] <= saved[-1]]
        assert rows[: len(kept)] == kept and (rows[-1]["steps"] if rows else 0) == saved[-1]
        kept = rows
    assert corral.resume(RUN, callbacks=[OneMore()]).metrics()[:-1] == kept
    starts = [start["steps"] for start in json.loads((RUN / "run.json").read_text())["starts"]]
    assert set(starts) == set(saved), (starts, saved)
    for run in RUN.glob("**/run.json"):
        check_rows(run.parent)
    corral.evaluate(RUN, episodes=2)
    corral.export(RUN, "exported" if hasattr(config, "max_new_tokens") else "exported.onnx")
    return in_writing


def kill_search(config: corral.RunConfig, kills: int, rng: random.Random) -> int:
    brief = {"stop.steps": 1280, "eval.every_steps": 640, "eval.episodes": 2}
    Path("recipe.yaml").write_text(config.replace(**ENDLESS | brief).to_yaml())
    words = [*SEARCH, "--search", "lr=log:1e-4:1e-2", "--trials"]
    in_writing, kept = 0, []
    for _ in range(kills):
        in_writing += kill([*words, "1000"], 1, rng)
        trials = json.loads((RUN / "search.json").read_text())["trials"]
        assert trials[: len(kept)] == kept
        kept = [trial for trial in trials if trial["state"] != "running"]
    assert cli.main([*words, str(len(trials))]) == 0
    trials = json.loads((RUN / "search.json").read_text())["trials"]
    assert {trial["state"] for trial in trials} <= {"complete", "pruned"}
    for run in RUN.glob("**/run.json"):
        check_rows(run.parent)
    return in_writing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=13, help="Of each case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options, in_writing = parser.parse_args(), 0
    logging.getLogger("corral").setLevel(logging.WARNING)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            job = kill_search if case in SEARCHES else kill_run
            in_writing += job(config_of(case, Path(scratch)), options.kills, random.Random(case))
            assert not any(RUN.glob("**/damaged-*"))
            assert cli.main(["report", str(RUN), "--out", "report.html"]) == 0
        print(f"{case}: resumed after each of {options.kills} kills", flush=True)
    total = options.kills * len(options.cases)
    print(f"All {total} kills were survived. {in_writing} came while a checkpoint was written or removed.")
