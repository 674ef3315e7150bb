"""Training against a real vLLM server on this machine: `make check-vllm`."""

import argparse
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

import corral

RECIPE, BAR = "grpo-arithmetic", 0.7
SETTINGS = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@contextmanager
def server(python: str, folder: Path, *flags: str) -> Iterator[tuple[str, subprocess.Popen]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", corral.load_config(RECIPE).model.name]
    command += ["--host", "127.0.0.1", "--port", str(port), "--logprobs-mode", "processed_logprobs"]
    command += ["--generation-config", "vllm", "--enforce-eager", "--max-model-len", "512", *flags]
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | SETTINGS, stdout=file, stderr=file)
    try:
        while process.poll() is None:
            with suppress(OSError), urlopen(f"{url}/health", timeout=5):
                break
            time.sleep(1)
        assert process.poll() is None, log.read_text()[-3000:]
        yield url, process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def losing_later_weights(url: str) -> Iterator[str]:
    """A proxy that passes on the first sync, and only pretends to pass on the others."""
    syncs = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body, answer = self.rfile.read(int(self.headers["Content-Length"] or 0)), b"{}"
            if self.path == "/collective_rpc":
                syncs.append(body)
            if self.path != "/collective_rpc" or len(syncs) == 1:
                with urlopen(
                    Request(url + self.path, body or None, {"Content-Type": "application/json"})
                ) as real:
                    answer = real.read()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

        def log_message(self, *_: object) -> None:
            pass

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 256

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def config_for(url: str, **changes: object) -> corral.RunConfig:
    config = corral.load_config(RECIPE, generation={"backend": "vllm", "url": url})
    return config.replace(eval={"episodes": 0, "at_start": False}, **changes)


def gaps(run: corral.Run) -> str:
    largest = {key: max(row.get(key) or 0 for row in run.metrics()) for key in ("sync_gap", "sampling_gap")}
    return ", ".join(f"largest {key} {gap:.1e}" for key, gap in largest.items())


def failure(config: corral.RunConfig, out: Path, *callbacks: corral.Callback) -> str:
    try:
        corral.train(config, out, callbacks=callbacks)
    except corral.CorralError as error:
        (saved,) = out.glob("checkpoints/step-*")
        return f"stopped, with {saved.name} saved: {error}"
    raise AssertionError("The fault went unnoticed.")


def whole_weights(python: str, folder: Path) -> None:
    with server(python, folder, "--dtype", "float32") as (url, process):
        run = corral.train(config_for(url), folder / "learns")
        score = corral.evaluate(run, checkpoint="latest", episodes=100, generation={"backend": "local"})
        print(f"Solved {score.mean:.1%} ({score.low:.1%} to {score.high:.1%}), {gaps(run)}", flush=True)
        assert score.mean >= BAR
        with losing_later_weights(url) as proxy:
            print("A sync that fails silently:", failure(config_for(proxy), folder / "silent"), flush=True)

        class Stop(corral.Callback):
            def on_log(self, row: dict) -> None:
                process.terminate()
                process.wait()

        print("A server that goes away:", failure(config_for(url), folder / "gone", Stop()), flush=True)


def adapters(python: str, folder: Path) -> None:
    """vLLM computes adapters in 16 bits only."""
    with server(python, folder, "--dtype", "bfloat16", "--enable-lora") as (url, _):
        keys = {"model": {"lora": 8}, "lr": 3e-4, "temperature": 0.8, "stop": {"steps": 4}}
        run = corral.train(config_for(url, log={"reference_kl": True}, **keys), folder / "adapters")
        print(f"LoRA in bfloat16: KL {run.metrics()[-1]['reference_kl']:.2f} from the base, {gaps(run)}")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (whole_weights, adapters)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server-python", required=True)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    options = parser.parse_args()
    for name in options.checks:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](options.server_python, Path(scratch))
