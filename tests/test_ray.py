"""Real Ray nodes, on loopback."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import ray
from helpers import CORRAL, TOYS, small_a3c, survivors, wait_until
from ray.cluster_utils import Cluster

from corral import InputError, Run
from corral.runtime.workers.cluster import on_loopback_only


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps its token there.
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or the tests that run beside these starve its workers.


def test_training_goes_on_and_learns_after_a_node_is_killed(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own").mkdir()
    Path("own/physics.py").write_text("NAME = 'CartPole-v1'\n")
    Path("own/task.py").write_text(
        "import gymnasium, physics\ndef make(num_envs): return gymnasium.make_vec(physics.NAME, num_envs)\n"
    )
    # Without this, the head waits half a minute before it believes that a node has died.
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27}
    with on_loopback_only():
        cluster = Cluster(
            True, head_node_args={**node, "include_dashboard": False, "_system_config": impatient}
        )
        try:
            doomed = cluster.add_node(**node)
            workers = {"count": 2, "backend": "ray", "address": cluster.address}
            env = {"id": "own/task.py:make", "num_envs": 8}
            config = small_a3c(env=env, workers=workers, model={"hidden": [64, 64]}, stop={"steps": None})
            with closing(config.replace(rollout_steps=20, report_steps=800, lr=2e-3).build()) as a3c:
                before = a3c.step()
                assert len(ray.nodes()) == 2 and "CPU" not in ray.available_resources()

                Path("own").rename("moved")  # From here on, no node has the user's files.
                cluster.remove_node(doomed, allow_graceful=False)
                is_back = wait_until(
                    lambda: (r := a3c.step())["worker_restarts"] and all(r["worker_gradients"]), 200
                )
                wait_until(lambda: a3c.step()["episode_return"] > 150, 200)
                Path("moved").rename("own")
                score = fmean(a3c.evaluate(10, seed=0)["return"])
            assert not ray.is_initialized()
        finally:
            cluster.shutdown()
    assert is_back and before["episode_return"] < 40 and score > 150
    assert "was lost with its process or its node" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_local_instance_stays_on_loopback_and_ends_with_the_run(number):
    settings = [
        f"env={TOYS}:WithAChild",
        "eval.episodes=0",
        "workers.count=1",
        "workers.backend=ray",
        "stop.steps=null",
        "engine=torch",
    ]
    algorithm = "a3c" if number == signal.SIGKILL else "ppo"
    with subprocess.Popen([*CORRAL, "train", algorithm, *settings, "--out", "run"]) as driver:
        try:
            wait_until(Path("run/metrics.jsonl").exists, 200)
            family = psutil.Process(driver.pid).children(recursive=True)
            hosts = {end.ip for p in family for c in p.net_connections() for end in (c.laddr, c.raddr) if end}
            assert any(process.name() == "sleep" and process.ppid() != driver.pid for process in family)
            os.kill(driver.pid, number)
            driver.wait(60)
        finally:
            driver.kill()
    assert hosts and all(ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    wait_until(lambda: not survivors(family), 20)
    if number == signal.SIGTERM:
        assert driver.returncode == 143 and list(Path("run/checkpoints").glob("step-*"))


def test_an_address_without_a_cluster_is_refused():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{reserved.getsockname()[1]}", "127.0.0.1"):
            with pytest.raises(InputError, match="Cannot join a Ray cluster"):
                small_a3c(workers={"count": 1, "backend": "ray", "address": address}).build()


@pytest.mark.slow
def test_workers_share_the_runs_environment_under_uv_run():
    code = """
import corral, ray
a3c = corral.A3CConfig(env="CartPole-v1", workers={"count": 1, "backend": "ray"}, engine="torch").build()
print(sorted(ray.get_runtime_context().runtime_env.keys() & {"py_executable", "working_dir"}))
a3c.close()
"""
    Path("script.py").write_text(code)
    uv = [pytest.importorskip("uv").find_uv_bin(), "run", "--no-project", "--offline"]
    done = subprocess.run([*uv, "--python", sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.slow
def test_the_docs_commands_start_a_cluster_and_train_on_it(tmp_path):
    """As written, but on loopback and a free port, and with a run that is small enough for two cores."""
    page = (Path(__file__).parents[1] / "docs/workers.md").read_text()
    *starts, train = re.search(r"## On a cluster.*?```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    ray_on_loopback = f"""
from types import SimpleNamespace
from ray.scripts import scripts
from {on_loopback_only.__module__} import on_loopback_only
# The command refuses a second node on loopback, which the rest of Ray accepts.
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | dict(ENABLE_RAY_CLUSTER=True))
with on_loopback_only():
    scripts.main()
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

    def run(program, line, *more):
        words = shlex.split(line.replace("HEAD", "127.0.0.1").replace("6379", port), comments=True)
        with Path("output").open("w") as output:  # Not a pipe, which the nodes would hold open.
            done = subprocess.run([*program, *words[1:], *more], env=variables, stdout=output, stderr=output)
        assert done.returncode == 0, Path("output").read_text()

    try:
        for line in starts:
            small_node = ["--num-cpus=1", f"--object-store-memory={2**27}"] if " start " in line else []
            run([sys.executable, "-c", ray_on_loopback], line, *small_node)
        run(CORRAL, train, "workers.count=2", "stop.steps=40", "stop.reward=null", "eval.episodes=0")
    finally:
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("HOME") == str(tmp_path) and process.pid != os.getpid():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert Run("runs/a3c-pong").metrics()[-1]["updates"] > 0
