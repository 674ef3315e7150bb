"""Real processes, signals and damaged files."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import CORRAL, python, small, snapshot, toy

import corral
from corral import CorralError, InputError
from corral.runtime.storage.checkpoints import Checkpoint

PROCESSES = toy("counters", mode="SAME_STEP", processes=True)
ALWAYS_SAVING = {"checkpoint": {"every_seconds": 0}}


def logged_steps(run="run"):
    return [json.loads(line)["steps"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def checkpoints(run="run"):
    return sorted(Path(run, "checkpoints").glob("step-*"))


def assert_resumes_with_every_row_once():
    for path in checkpoints():
        Checkpoint.open(path).verify()
    target = max([int(path.name[5:]) for path in checkpoints()], default=0) + 64
    rows = corral.resume("run", stop={"steps": target}).metrics()
    assert logged_steps() == list(range(32, target + 1, 32))
    assert [row["updates"] for row in rows] == list(range(4, target // 8 + 1, 4))
    assert not list(Path("run").rglob(".tmp-*"))


@contextmanager
def training(config=None):
    """The command, training without end in a process group of its own, once it has logged something new."""
    if config:
        Path("endless.yaml").write_text(config.to_yaml())
    metrics = Path("run/metrics.jsonl")
    size = metrics.stat().st_size if metrics.exists() else 0
    verb = ["train", "endless.yaml", "--out", "run"] if config else ["resume", "run"]
    process = subprocess.Popen(
        [*CORRAL, *verb, "stop.steps=1e9"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 300
        while not metrics.exists() or metrics.stat().st_size <= size:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("number", "env"),
    [(signal.SIGTERM, {}), (signal.SIGINT, PROCESSES), (signal.SIGTERM, PROCESSES)],
    ids=["SIGTERM", "Ctrl-C with env processes", "SIGTERM that kills env processes"],
)
def test_a_signal_saves_and_says_how_to_resume(number, env):
    with training(small(env=env)) as process:
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert "corral resume run" in errors
    # An env's process that was not forked lacks the run's handler, so Gymnasium reports its Ctrl-C.
    if number != signal.SIGINT or multiprocessing.get_all_start_methods()[0] == "fork":
        assert "Traceback" not in errors
    assert checkpoints()[-1].name == f"step-{logged_steps()[-1]:010d}"
    assert_resumes_with_every_row_once()


def test_two_processes_cannot_write_to_one_run(cli):
    with training(small()):
        outcome = cli("resume", "run")
    assert outcome.status == 2 and "Another process is training in run" in outcome.err


@pytest.mark.slow
def test_kill_9_at_every_file_operation_of_a_run():
    Path("short.yaml").write_text(
        small(engine="torch", stop={"steps": 64}, checkpoint={"every_seconds": 0, "keep": 1}).to_yaml()
    )
    code = """
import corral, itertools, os, signal, sys
config = corral.load_config("short.yaml")
config.build().step()
for fatal in itertools.count():
    os.makedirs(f"case-{fatal}")
    if os.fork() == 0:
        os.chdir(f"case-{fatal}")
        operations = itertools.count()
        def die(event, arguments):
            touches_run = event in ("open", "os.rename", "os.mkdir") and "/run" in str(arguments[0])
            is_write = touches_run and (event, *arguments[1:2]) != ("open", "r")
            if (is_write or event in ("os.remove", "os.rmdir")) and next(operations) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        corral.train(config, "run")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""
    python(code)
    cases = sorted(Path.cwd().glob("case-*"))
    assert len(cases) > 30
    for case in cases:
        os.chdir(case)
        if not Path("run/config.yaml").exists():
            corral.train(small(), "run")
        assert_resumes_with_every_row_once()


@pytest.mark.parametrize(
    ("limit", "hidden", "victim"), [(20_000, 2000, "checkpoints"), (50_000, 8, "metrics.jsonl")]
)
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(limit, hidden, victim):
    """A limit on file size makes the system fail writes part-way, as a full disk does."""
    corral.train(small(model={"hidden": [hidden]}, **ALWAYS_SAVING), "run")
    done = subprocess.run(
        [*CORRAL, "resume", "run", "stop.steps=1e6"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert (
        f"Cannot write {Path('run', victim).absolute()}" in done.stderr and "corral resume run" in done.stderr
    )
    assert_resumes_with_every_row_once()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 40)])
@pytest.mark.parametrize(
    "name", ["manifest.json", "policy.safetensors", "training.json", "training.safetensors"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, capsys):
    corral.train(small(**ALWAYS_SAVING), "run")
    damage(checkpoints()[-1] / name)
    assert corral.evaluate("run", episodes=1).steps == (96 if name.startswith("training") else 64)
    corral.resume("run")
    errors = capsys.readouterr().err
    assert "step-0000000096 is damaged" in errors and "from checkpoint step-0000000064" in errors
    assert Path("run/checkpoints/damaged-1-step-0000000096").is_dir()
    assert_resumes_with_every_row_once()


def test_with_every_checkpoint_damaged_nothing_is_touched():
    corral.train(small(), "run")
    flip_a_bit(checkpoints()[0] / "policy.safetensors")
    before = snapshot("run")
    for use in (corral.resume, corral.load_policy):
        with pytest.raises(CorralError, match=r"Every checkpoint .* is damaged"):
            use("run")
    assert snapshot("run") == before


@pytest.mark.parametrize("pattern", ["run.json", "checkpoints/*/manifest.json"])
def test_a_later_format_is_refused_and_not_taken_for_damage(pattern):
    (file,) = corral.train(small(), "run").path.glob(pattern)
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 2}))
    with pytest.raises(InputError, match="format 2, which needs a later Corral"):
        corral.resume("run", stop={"steps": 500})


def test_starting_anew_keeps_the_old_metrics():
    rows = (corral.train(small(), "run").path / "metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    assert_resumes_with_every_row_once()
    assert Path("run/abandoned-1-metrics.jsonl").read_text() == rows


@pytest.mark.parametrize("text", ["", '{"format": 1, "starts": 3}'])
def test_a_damaged_record_stops_nothing(text, capsys):
    (corral.train(small(), "run").path / "run.json").write_text(text)
    assert_resumes_with_every_row_once()
    assert "run.json is damaged" in capsys.readouterr().err
