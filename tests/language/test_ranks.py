"""Two real gloo ranks under torchrun, on loopback."""

import json
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tiny import TINY, small, torchrun, weights

import corral
from corral import InputError


def logged_steps():
    return [row["steps"] for row in corral.Run("run").metrics()] if Path("run/metrics.jsonl").exists() else []


def wait_for_step(process, step):
    deadline = time.monotonic() + 300
    while max(logged_steps(), default=0) < step:
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.05)


GRADIENTS = """
import corral, os, sys, torch
for name in sys.argv[1:]:
    trainer, seen = corral.load_config(name + ".yaml").build(), []
    trainer.learner.optimizer.register_step_pre_hook(
        lambda optimizer, *_: seen.append(torch.cat([p.grad.flatten() for p in trainer.learner.parameters()]))
    )
    metrics = trainer.step()
    torch.save((seen, metrics["early_stop"], metrics["loss"]), f"{name}-{os.environ.get('RANK', 'alone')}.pt")
"""


@pytest.mark.slow
def test_two_ranks_give_one_ranks_gradient(llama, monkeypatch):
    Path("lonely.py").write_text(
        "def reward(answer, completion_ids):\n"
        "    rows = zip(answer, completion_ids)\n"
        "    return [sum(ids) if n == FIRST else 0.35 for n, ids in rows]\n"
        f"FIRST = {small(llama).build().collector.prompts.at(0).columns['answer']}\n"
    )
    configs = {
        "uneven": small(
            llama, variant="dapo", prompts_per_step=3, kl_coef=0.1, epochs=2, micro_batch_tokens=25
        ),
        "one_rank_has_only_skipped_rows": small(llama, rewards="lonely.py:reward"),
        "one_rank_has_no_prompt": small(llama, prompts_per_step=1, model={"lora": 2}),
        "kl_stop": small(llama, "lm_ppo", epochs=20, target_kl=0.01, critic="separate"),
    }
    for name, config in configs.items():
        Path(f"{name}.yaml").write_text(config.replace(max_grad_norm=None).to_yaml())
    Path("gradients.py").write_text(GRADIENTS)
    process = torchrun("gradients.py", *configs)
    monkeypatch.setattr(sys, "argv", ["", *configs])
    exec(GRADIENTS, {})
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    for name in configs:
        alone, first, second = (torch.load(f"{name}-{rank}.pt") for rank in ("alone", 0, 1))
        assert alone[1] == first[1] == second[1] == (name == "kl_stop")
        assert first[2] == pytest.approx(alone[2], abs=1e-5)
        for expected, got, twin in zip(alone[0], first[0], second[0], strict=True):
            assert torch.equal(got, twin) and (got - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.slow
def test_a_two_rank_run_is_killed_and_resumed(llama):
    config = small(llama, lr=1e-4, checkpoint={"every_seconds": 0}, eval={"episodes": 2, "every_steps": 2})
    config = config.replace(rewards=f"{TINY}:fragile", stop={"steps": 100_000})
    Path("a.yaml").write_text(config.to_yaml())
    killed = torchrun("-m", "corral", "train", "a.yaml", "--out", "run")
    wait_for_step(killed, 3)
    killed.kill()
    killed.communicate(timeout=60)  # The pipes close once both ranks have died too.
    FileLock("run/.lock", timeout=0).acquire().lock.release()

    stopped = torchrun("-m", "corral", "resume", "run")
    wait_for_step(stopped, logged_steps()[-1] + 2)
    stopped.send_signal(signal.SIGTERM)
    assert stopped.communicate(timeout=60)[1].count("Go on with: corral resume run") == 1
    steps = logged_steps()[-1]
    assert Path(f"run/checkpoints/step-{steps:010d}").exists()

    rewards = json.dumps([{"name": f"{TINY}:fragile", "kwargs": {"fail_at": steps + 1}}])
    failed = torchrun("-m", "corral", "resume", "run", f"rewards={rewards}", "eval.episodes=0")
    assert "The reward fragile failed" in failed.communicate(timeout=300)[1]
    assert logged_steps() == list(range(1, steps + 2))
    corral.resume("run", rewards=config.rewards, stop={"steps": steps + 2})  # On one rank, this time.
    alone = corral.train(config.replace(stop={"steps": steps + 2}))
    torch.testing.assert_close(
        *(weights(corral.load_policy(run, "latest")) for run in ("run", alone)), atol=2e-5, rtol=0
    )


def test_control_refuses_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="without torchrun"):
        corral.PPOConfig(env="CartPole-v1").build()
