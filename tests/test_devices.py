"""Every algorithm's life on a pretend CUDA or MPS device. No test here needs a real one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small, small_a3c, small_replay, toy
from pretend import accelerator
from tensor_env import Reach

import corral
from corral.regress import tiny

PIXELS = {"convolutions": [[4, 3, 2]], "image_features": 4}
REPLAY = {"normalize_observations": True, "replay": {"prioritized": True}, "updates_per_step": 0.05}
CONTROL = {
    "ppo": lambda: small(epochs=1),
    "ppo lstm": lambda: small(env=toy("Masked"), model={"lstm": 4}, epochs=1),
    "a3c pixels": lambda: small_a3c(env=toy("Spot"), model={**PIXELS, "lstm": 4}),
    "dqn": lambda: small_replay("dqn", env=toy("Masked"), **REPLAY),
    "td7": lambda: small_replay("td7", **REPLAY),
    "sac": lambda: small_replay("sac", env=toy("boxed", name="Spot"), model=PIXELS, **REPLAY),
    "maddpg": lambda: small_replay("maddpg", critic_input="state", twin_critics=True, **REPLAY),
}
every_kind = pytest.mark.parametrize("kind", ["cuda", "mps"])


class ReachThere(Reach):
    def __init__(self, num_envs, device):
        super().__init__(num_envs)  # A generator cannot be on the pretend device.
        self._device = device


def live(config, device):
    """Train, resume, evaluate, and start another run from it."""
    short = {"max_episode_steps": 3} if hasattr(config, "env") else {"samples": 1}
    config = config.replace(eval={"episodes": 1, **short})
    steps = config.stop.steps
    run = corral.train(config.replace(stop={"steps": 2 * steps // 3}), "run")
    before, operations = run.metrics()[-1], device.operations
    after = corral.resume(run, stop={"steps": steps}).metrics()[-1]
    assert after["updates"] > before["updates"] > 0 and np.isfinite(after["loss"])
    assert device.operations > operations > 0
    assert np.isfinite(corral.evaluate(run, episodes=2, device=config.device).mean)
    return config.replace(init_from=run).build()


@every_kind
def test_the_pretend_device_has_a_real_ones_rules(kind):
    with accelerator(kind):
        there, here = torch.ones(2, device=kind), torch.ones(2)
        assert (there[:1] * 2).device.type == kind and (there.cpu() + here).numpy().tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="on both"):
            there + here
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
        with pytest.raises(Exception, match="float64" if kind == "mps" else "eval mode"):
            torch.nn.LSTM(2, 2).eval().to(kind)(there[None])[0].double()


@every_kind
@pytest.mark.parametrize("name", CONTROL)
def test_a_control_run_lives_on_the_device(name, kind):
    with accelerator(kind) as device:
        policy = live(CONTROL[name]().replace(device=kind), device).policy
        policy = next(iter(policy.agents.values())) if name == "maddpg" else policy
        assert policy.network.device.type == kind
        observation = policy.observation_space.sample()
        assert np.isfinite(policy.log_prob(observation, policy.act(observation), starts=[True]))
    if kind == "cuda":  # What the device wrote is exported on a machine without one.
        assert all(file.stat().st_size for file in corral.export("run", "policy.onnx"))


@every_kind
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_an_env_on_the_device(algorithm, kind):
    base = small(epochs=1) if algorithm == "ppo" else small_replay("sac", updates_per_step=0.05)
    config = base.replace(env={"id": ReachThere, "kwargs": {"device": kind}}, device=kind, rollout_steps=8)
    with accelerator(kind) as device:
        assert live(config, device).policy.takes_tensors == ((algorithm, kind) == ("ppo", "cuda"))


@every_kind
@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("grpo", {"epochs": 2, "kl_coef": 0.1}), ("lm_ppo", {"model.lora": 2, "critic": "separate"})],
)
def test_a_language_run_lives_on_the_device(algorithm, changes, kind):
    sizes = {"prompts_per_step": 2, "group_size": 2, "stop.steps": 3, "log.progress": False}
    config = corral.load_config(algorithm, **tiny.setup(Path.cwd()), **sizes).replace(device=kind, **changes)
    with accelerator(kind) as device:
        assert isinstance(live(config, device).policy.act("abcd"), str)
    assert corral.export("run", "model") and any(Path("model").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "expected"), [({"workers": 1}, "cpu"), ({"device": "cpu"}, "cpu"), ({}, "cuda")]
)
def test_a_run_is_judged_on_the_kind_of_simulator_that_trained_it(changes, expected):
    """A GPU's simulator is another task, and ManiSkill refuses one after a CPU's in the same process."""
    run = corral.train(small(env=toy("Spot"), model=PIXELS, stop={"steps": 32}, **changes))
    with accelerator("cuda") as device:
        corral.evaluate(run, episodes=1)
        corral.record(run, "logs.parquet", episodes=1)
    assert bool(device.operations) == (expected == "cuda")
