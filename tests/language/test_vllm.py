"""The client of a vLLM server, and its faults."""

import math
from pathlib import Path

import pytest
import torch
from agents import calling
from tiny import small, weights

import corral
from corral import CorralError, InputError
from corral.parallel.seeds import pool_size


def served(config, server, **keys):
    return config.replace(generation={"backend": "vllm", "url": server.url, "folder": "weights", **keys})


@pytest.mark.parametrize("model", [{}, {"lora": 2}])
def test_a_run_on_a_server_is_the_local_run(llama, serve, algorithm, model):
    config, server = small(llama, algorithm, temperature=0.8).replace(model=model), serve(llama)
    remote, local = corral.train(served(config, server)), corral.train(config)
    assert [row["reward"] for row in remote.metrics()] == [row["reward"] for row in local.metrics()]
    torch.testing.assert_close(
        *(weights(corral.load_policy(run)) for run in (remote, local)), atol=1e-4, rtol=0
    )
    assert all(row["sync_gap"] < 1e-4 > row["sampling_gap"] for row in remote.metrics())
    assert not any(Path("weights").iterdir()) and list(server.models) == ["base"]


def test_tools_work_on_a_server_with_one_sync_a_step(agent, serve):
    config, server = calling(agent, sampling_rounds=2, prompts_per_step=2, max_new_tokens=24), serve(agent)
    remote, local = corral.train(served(config, server)), corral.train(config)
    assert [row["samples"] for row in remote.metrics()] == [row["samples"] for row in local.metrics()]
    assert server.syncs == 2 and remote.metrics()[0]["tool_calls"] > 0


@pytest.mark.parametrize("offset, weight", [(0.1, math.exp(-0.1)), (-0.1, math.exp(0.1)), (-0.3, 1.2)])
def test_a_small_gap_is_corrected_by_truncated_importance_weights(llama, serve, offset, weight):
    config, server = small(llama), serve(llama)
    server.offset = offset
    limits = {"max_log_prob_gap": 0.5, "max_importance_weight": 1.2}
    remote = corral.train(served(config, server, **limits)).metrics()[0]
    assert remote["sampling_gap"] == pytest.approx(abs(offset), abs=1e-4)
    assert remote["grad_norm"] == pytest.approx(weight * config.build().step()["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("ignores weights", "still gives exactly the old log-probabilities"),
        ("dies", "does not answer"),
        ("hangs", "gave no answer to /reset_prefix_cache in 5 seconds"),
        ("keeps cache", "kept its cache"),
        ("cuts short", "at neither an end token nor the limit"),
        ("nan", "finite log-probability"),
        ("no ids", "gave no token ids"),
    ],
)
def test_a_failing_server_leaves_a_run_that_resumes(llama, serve, fault, message):
    config, server = small(llama, lr=3e-4), serve(llama)
    server.fault, server.fault_from_sync = fault, 3
    with pytest.raises(CorralError, match=message):
        corral.train(served(config, server, timeout_seconds=5 if fault == "hangs" else 100), "run")
    assert Path("run/checkpoints/step-0000000002").exists()
    corral.resume("run", generation={"url": serve(llama).url, "timeout_seconds": 100})
    assert corral.Run("run").metrics()[-1]["reward"] == corral.train(config).metrics()[-1]["reward"]


@pytest.mark.parametrize("fault", [None, "ignores weights"])
def test_an_evaluation_on_stale_weights_is_warned_of(llama, serve, capsys, fault):
    run, server = corral.train(small(llama, lr=3e-4)), serve(llama)
    server.fault = fault
    for _ in range(2):  # The second time, a sound server has the weights already.
        corral.evaluate(run, episodes=2, generation={"backend": "vllm", "url": server.url})
        assert ("the sync failed" in capsys.readouterr().err) == bool(fault)


def test_a_server_that_cannot_serve_the_run_is_told_how_to_start(llama, model_of, serve):
    config, server = small(llama, temperature=0.9), serve(llama)
    for server.fault, message in [
        ("no dev mode", "Start it with VLLM_SERVER_DEV_MODE=1"),
        ("raw log-probs", "--logprobs-mode processed_logprobs"),
    ]:
        with pytest.raises(CorralError, match=message):
            corral.train(served(config, server))
    other = serve(model_of("qwen2"))
    other.fault = "ignores weights"
    with pytest.raises(CorralError, match=r"more than generation.max_log_prob_gap=0.15"):
        corral.train(served(config, other))
    other.stop()
    with pytest.raises(InputError, match=r"does not answer.*generation.backend=local"):
        corral.train(served(config, other), "never")
    assert not Path("never").exists()


def test_runs_at_once_cannot_share_a_server(llama):
    config = small(llama).replace(generation={"backend": "vllm", "url": "http://127.0.0.1:1"})
    assert pool_size(config, None) == 1
    with pytest.raises(InputError, match="share one vLLM server"):
        pool_size(config, 2)
