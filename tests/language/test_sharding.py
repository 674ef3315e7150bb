"""FSDP2 on two real gloo ranks."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from agents import calling, teaching
from tiny import TINY, small, torchrun, weights

import corral

STEP = """
import corral, os, sys, torch
from corral.runtime import shards

def size(tensors):
    storages = {own.data_ptr(): own.nbytes() for own in (shards.local(t).untyped_storage() for t in tensors)}
    return sum(storages.values())

for name in sys.argv[1:]:
    trainer, seen = corral.load_config(name + ".yaml").build(), []
    learner = trainer.learner
    learner.optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch.cat([shards.whole(p.grad).flatten() for p in learner.parameters()]))
    )
    metrics = trainer.step()
    models = [learner._model, getattr(learner, "reference", None), getattr(trainer, "_critic", None)]
    held = [weight.detach() for model in models if model for weight in model.module.parameters()]
    held += [moment for own in learner.optimizer.state.values() for moment in own.values()]
    if learner._model.sharding:
        held += learner._model.sharding._twin.parameters()
    numbers = [metrics["loss"], metrics["grad_norm"]]
    torch.save((seen, numbers, size(held)), f"{name}-{os.environ.get('RANK', 'alone')}.pt")
"""


def finish(process):
    out, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    return out


@pytest.mark.slow
def test_two_shards_give_one_processs_gradient_in_about_half_its_memory(llama, model_of, agent, monkeypatch):
    uneven = {"prompts_per_step": 3, "micro_batch_tokens": 25, "kl_coef": 0.1, "epochs": 2}
    configs = {
        "uneven": small(llama, variant="dapo", **uneven).replace(model={"gradient_checkpointing": True}),
        "lora": small(llama, **uneven).replace(model={"lora": 2}),
        "plain_path": small(model_of("granite"), **uneven),
        "critic": small(llama, "lm_ppo", critic="separate", **uneven),
        "one_rank_has_no_row": small(
            llama, "lm_ppo", prompts_per_step=1, group_size=1, normalize_advantages=False
        ),
        "tools": calling(agent, prompts_per_step=3, micro_batch_tokens=60),
        "sft": teaching(agent, prompts_per_step=3, micro_batch_tokens=30),
    }
    for name, config in configs.items():
        Path(f"{name}.yaml").write_text(config.replace(model={"shard": True}).to_yaml())
    Path("step.py").write_text(STEP)
    process = torchrun("step.py", *configs)
    monkeypatch.setattr(sys, "argv", ["", *configs])
    exec(STEP, {})
    finish(process)
    for name in configs:
        gradients, numbers, size = torch.load(f"{name}-alone.pt")
        for own, own_numbers, own_size in (torch.load(f"{name}-{rank}.pt") for rank in (0, 1)):
            assert own_numbers == pytest.approx(numbers, abs=1e-5, rel=1e-3), name
            for expected, got in zip(gradients, own, strict=True):
                assert (got - expected).norm() < 1e-3 * expected.norm(), name
            assert own_size <= 0.6 * size, name


@pytest.mark.slow
def test_a_sharded_run_resumes_on_another_number_of_ranks_and_exports(llama):
    config = small(llama, "lm_ppo", critic="separate", lr=1e-4, eval={"episodes": 2, "every_steps": 2})
    config = config.replace(model={"shard": True}, rewards=f"{TINY}:fragile")
    corral.train(config.replace(stop={"steps": 1}), "run")
    rewards = json.dumps([{"name": f"{TINY}:fragile", "kwargs": {"fail_at": 3}}])
    failed = torchrun("-m", "corral", "resume", "run", "stop.steps=9", f"rewards={rewards}")
    assert "The reward fragile failed" in failed.communicate(timeout=400)[1]
    assert Path("run/checkpoints/step-0000000003").exists()
    corral.resume("run", rewards=config.rewards, stop={"steps": 4})
    alone = corral.load_policy(corral.train(config.replace(stop={"steps": 4})), "latest")
    torch.testing.assert_close(
        weights(corral.load_policy("run", "latest")), weights(alone), atol=2e-5, rtol=0
    )
    (folder,) = corral.export("run", "model", checkpoint="step-0000000003")
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_shards_send_their_weights_to_a_server(llama, serve, lora):
    config = small(llama).replace(model={"shard": True, "lora": lora})
    Path("a.yaml").write_text(
        config.replace(generation={"backend": "vllm", "url": serve(llama).url}).to_yaml()
    )
    finish(torchrun("-m", "corral", "train", "a.yaml", "--out", "run"))
    rows, expected = corral.Run("run").metrics(), corral.train(config).metrics()
    assert [row["reward"] for row in rows] == [row["reward"] for row in expected]
    assert max(row["sync_gap"] for row in rows) < 1e-4
