"""The fused engine is held to torch, and torch's flat Adam to the stock one."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import optimizer_of, python, small, small_replay, toy, weights
from numba.core.codegen import get_host_cpu_features
from toys import ACTION_SPACES, Contrarian, Gated

import corral
from corral import PPO
from corral.algorithms.ppo import algorithm as ppo_module
from corral.control.batches import Minibatch
from corral.control.learn.engine import operation_table
from corral.control.learn.optimizer import FlatAdam
from corral.control.networks.mlp import MLP
from corral.fused import mlp

ENVS = {name: toy("strict", actions=name) for name in ACTION_SPACES} | {
    "masked": toy("Masked"),
    "masked_choices": toy("Masked", sizes=[3, 5], source="observation"),
}
OPTIONS = {
    "plain": {},
    "relu_deep": {"model": {"hidden": [33, 7, 18], "activation": "relu"}},
    "elu_layer_norm": {"model": {"hidden": [19, 6], "activation": "elu", "layer_norm": True}},
    "linear": {"model": {"hidden": []}},
    "clipping": {"value_clip": 0.01, "clip": 0.02, "value_coef": 2, "max_grad_norm": None},
    "entropy": {"entropy_coef": {"start": 0.3, "end": 0.1}, "lr": {"start": 3e-3, "shape": "cosine"}},
    "raw": {"normalize_observations": False, "normalize_rewards": False, "normalize_advantages": False},
    "uneven": {"minibatch_size": 7, "gamma": 0.8, "gae_lambda": 0.5},
    "kl_stop": {"target_kl": 1e-4, "epochs": 8},
}
every_case = pytest.mark.parametrize(("env", "option"), [(env, option) for env in ENVS for option in OPTIONS])


def pair(env, option):
    config = small(env=ENVS[env], lr=3e-3).replace(**OPTIONS[option])
    return config.replace(engine="fused").build(), config.replace(engine="torch").build()


def step_side_by_side(fused, reference):
    """Three steps, whose metrics must agree. Gives the last."""
    for _ in range(3):
        got, expected = fused.step(), reference.step()
        assert (got.pop("engine"), expected.pop("engine")) == ("fused", "torch")
        for metrics in (got, expected):
            del metrics["rollout_seconds"], metrics["update_seconds"]
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)
    return got


@every_case
def test_training_agrees(env, option):
    fused, reference = pair(env, option)
    start = weights(reference.policy)
    got = step_side_by_side(fused, reference)
    assert (weights(reference.policy) - start).abs().max() > 1e-3
    torch.testing.assert_close(weights(fused.policy), weights(reference.policy), rtol=1e-4, atol=1e-5)
    assert (fused.updates < 3 * 16) if option == "kl_stop" else not got["early_stop"]


@every_case
def test_gradients_agree_far_from_the_policy_that_acted(env, option):
    algorithm = small(env=ENVS[env], rollout_steps=32).replace(**OPTIONS[option]).build()
    learner, rollout = algorithm.learner, algorithm.collector.collect()
    batch = rollout.to_batch(learner.advantages(rollout, 0.9, 0.9), normalize=True)
    optimizer_of(algorithm).parameters.add_(0.2 * torch.randn_like(optimizer_of(algorithm).parameters))
    minibatch = Minibatch(batch, np.random.default_rng(0).permutation(64)[:50])
    expected = learner.torch_gradient(minibatch).metrics
    reference = optimizer_of(algorithm).gradients.clone()
    assert learner.kernel.gradient(minibatch).metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert expected["clip_fraction"] > 0
    tolerance = 1e-5 * reference.abs().max().item()
    torch.testing.assert_close(optimizer_of(algorithm).gradients, reference, rtol=1e-4, atol=tolerance)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_kernel_acts_as_the_policy_on_observations_far_outside_the_normalisers_range(is_compiled):
    env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 7}, "compiled": is_compiled}
    ppo, rollouts = small(env=env).build(), []
    ppo.policy.normalizer.update(np.random.default_rng(0).normal(0, 0.07, (999, 3)).astype(np.float32))
    stepper, draws = ppo.collector._stepper, ppo.rng.bit_generator.state
    for actor in ppo.policy, ppo.learner.kernel:
        ppo.rng.bit_generator.state = draws
        stepper.reset(0)
        rollouts.append(stepper.roll_out(actor, 20)[0])
    assert 0 < (np.abs(rollouts[0].observations) == 10).mean() < 1 and rollouts[0].ended.any()
    for got, wanted in zip(*rollouts, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)
    ppo.policy.network.actor.layers[-1].bias.data[0] = float("nan")
    for actor in ppo.policy, ppo.learner.kernel:
        with pytest.raises(corral.CorralError, match="network produced NaN"):
            stepper.roll_out(actor, 1)


def both_passes(network, inputs, upstream):
    """The outputs and the gradient at the inputs. Lanes that hold no row are NaN, and must not leak."""
    room = mlp.new_pass(network, mlp.lanes_for(len(inputs), network.operations))
    lanes, found = room.inputs.shape[1], []
    for start in range(0, len(inputs), lanes):
        rows = len(inputs[start : start + lanes])
        room.inputs[:] = room.by_outputs[:] = np.nan
        room.inputs[:, :rows] = inputs[start : start + rows].T
        room.by_outputs[:, :rows] = upstream[start : start + rows].T
        room.forward(rows), room.backward(rows), room.backward_to_inputs(rows)
        found.append((room.outputs.T[:rows].copy(), room.by_inputs.T[:rows].copy()))
    return map(np.concatenate, zip(*found, strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_the_mlps_kernels_match_stock_torch_layers_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    activation, layer_norm = ("tanh", "relu", "elu")[seed % 3], bool(seed % 2)
    widths = [rng.integers(1, 40), *rng.integers(3, 70, rng.integers(4)), rng.integers(1, 20)]
    if seed % 10 == 0:  # Too wide for tiles, so BLAS takes it.
        widths[1:1] = rng.integers(370, 420, 2)
    network = MLP([int(width) for width in widths], activation, 1.0, layer_norm)
    adam = FlatAdam(network, 1e-8, None)
    adam.parameters.add_(0.2 * torch.randn_like(adam.parameters))
    stock = torch.nn.Sequential()
    for depth, layer in enumerate(network.layers[:-1]):
        stock.extend([layer, network.norms[depth]] if layer_norm else [layer])
        stock.append({"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU, "elu": torch.nn.ELU}[activation]())
    stock = copy.deepcopy(stock.append(network.layers[-1])).double()
    stock.zero_grad()
    inputs = torch.randn(rng.integers(1, 300), widths[0])
    upstream = torch.randn(len(inputs), widths[-1])
    exact_inputs = inputs.double().requires_grad_()
    expected = stock(exact_inputs)
    expected.backward(upstream.double())

    def assert_near(found, exact):
        exact = exact.detach().float()
        torch.testing.assert_close(torch.as_tensor(found), exact, rtol=0, atol=1e-4 * exact.abs().max())

    parameters = adam.parameters.numpy()
    flat = mlp.FlatNetwork(parameters, adam.gradients.numpy(), parameters, operation_table(network))
    outputs, by_input = both_passes(flat, inputs.numpy(), upstream.numpy())
    assert_near(outputs, expected)
    assert_near(network(inputs), expected)
    assert_near(by_input, exact_inputs.grad)
    for kind, layers in (torch.nn.Linear, network.layers), (torch.nn.LayerNorm, network.norms):
        for ours, theirs in zip(layers, [part for part in stock if isinstance(part, kind)], strict=True):
            assert_near(ours.weight.grad, theirs.weight.grad)
            assert_near(ours.bias.grad, theirs.bias.grad)


@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_flat_adam_is_torchs_adam(max_norm):
    torch.manual_seed(0)
    ours = Gated(3, 2).eval()
    stock = copy.deepcopy(ours)
    flat, adam = FlatAdam(ours, 1e-5, max_norm), torch.optim.Adam(stock.parameters(), lr=0.01, eps=1e-5)
    for inputs in torch.randn(20, 5, 3):
        flat.gradients.zero_()
        adam.zero_grad()
        for network in (ours, stock):
            network(inputs).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), max_norm or float("inf"))
        adam.step()
        assert flat.step(0.01) == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_gradient_that_is_not_finite_is_not_applied(engine):
    algorithm = small(engine=engine).build()
    before = weights(algorithm.policy)
    optimizer_of(algorithm).gradients[3] = float("nan")
    assert np.isnan(optimizer_of(algorithm).step(0.1))
    assert torch.equal(weights(algorithm.policy), before) and optimizer_of(algorithm).count == 0


@pytest.mark.parametrize(("algorithm", "action", "used"), [("ppo", 1, "fused"), (Contrarian, 0, "torch")])
def test_a_subclass_trains_on_its_own_loss(algorithm, action, used, capsys):
    trained = small(env=toy("Bandit"), algorithm=algorithm, lr=0.02, normalize_observations=False).build()
    assert {trained.step()["engine"] for _ in range(8)} == {used}
    assert np.exp(trained.policy.log_prob([1.0], action)) > 0.9
    assert ("Contrarian overrides the loss" in capsys.readouterr().err) == (used == "torch")


def test_a_term_added_to_the_loss_is_logged():
    class Decayed(PPO):
        def loss(self, batch, prediction):
            return {**super().loss(batch, prediction), "decay": self.policy.network.log_std.square()}

    metrics = small(algorithm=Decayed, lr=0, model={"log_std": -0.5}).build().step()
    assert metrics["decay_loss"] == 0.25
    assert metrics["loss"] == pytest.approx(metrics["policy_loss"] + metrics["value_loss"] + 0.25)


def test_an_edit_that_only_shows_once_ratios_move_is_noticed(monkeypatch, capsys):
    monkeypatch.setattr(
        ppo_module, "clipped_surrogate_loss", lambda log_ratios, gains, *_: -log_ratios.exp() * gains
    )
    edited, reference = small().build(), small(engine="torch").build()
    assert edited.step()["engine"] == reference.step()["engine"] == "torch"
    assert "the fused kernel's gradient is not that of the loss" in capsys.readouterr().err
    torch.testing.assert_close(weights(edited.policy), weights(reference.policy))


def test_edits_in_the_middle_of_a_run_are_not_ignored(engine):
    algorithm = small(engine=engine).build()
    network = algorithm.policy.network
    algorithm.step()
    network.zero_grad()
    assert algorithm.step()["grad_norm"] > 0
    network.critic.requires_grad_(False)
    assert algorithm.step()["engine"] == "torch" and not network.critic.layers[0].weight.grad.any()
    algorithm.loss = lambda batch, prediction: {"mine": prediction.entropies, "zero": 0.0}
    assert "mine_loss" in algorithm.step()
    network.head = torch.nn.Linear(1, 1)
    with pytest.raises(corral.InputError, match="would not train"):
        algorithm.step()


def test_a_checkpoint_moves_between_engines(engine):
    other = {"fused": "torch", "torch": "fused"}[engine]
    for name in ("same", "switched"):
        corral.train(small(engine=engine), name)
    corral.resume("same", stop={"steps": 160})
    assert corral.resume("switched", stop={"steps": 160}, engine=other).metrics()[-1]["engine"] == other
    torch.testing.assert_close(weights(corral.load_policy("switched")), weights(corral.load_policy("same")))


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in get_host_cpu_features(), reason="for an x86 CPU that has AVX2")
@pytest.mark.parametrize(("cpu", "tiles"), [("haswell", "True 8"), ("nehalem", "False 8")])
def test_the_kernels_match_torch_when_compiled_for_an_older_cpu(cpu, tiles, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma" if cpu == "haswell" else "+sse4.2")
    code = """
import test_engines
from corral.fused.products import tiles
for seed in range(12):
    test_engines.test_the_mlps_kernels_match_stock_torch_layers_on_random_shapes(seed)
print(tiles.IS_SUPPORTED, tiles.VECTOR)
"""
    assert python(code, cwd=Path(__file__).parent).strip() == tiles


def test_a_second_process_compiles_nothing():
    small().build(), small(env="CartPole-v1").build()
    code = """
from numba.core import event
from corral import PPOConfig
with event.install_recorder("numba:compile") as recorder:
    for env, activation in ("CartPole-v1", "relu"), ("Pendulum-v1", "tanh"), ("Taxi-v4", "tanh"):
        model = {"hidden": [5, 6, 7], "activation": activation}
        config = PPOConfig(env=env, model=model, rollout_steps=8, value_clip=1, gamma=1, lr=1)
        print(config.build().step()["engine"])
print(len(recorder.buffer))
"""
    assert python(code).split() == ["fused", "fused", "fused", "0"]


def test_editing_a_callee_in_another_file_recompiles_its_caller(tmp_path):
    package = shutil.copytree(
        Path(corral.__file__).parent, "corral", ignore=shutil.ignore_patterns("__pycache__")
    )
    header = "from corral.fused.jit import kernel\n"
    Path("caller.py").write_text(header + "from corral.fused.callee import g\n@kernel\ndef f(): return g()\n")

    def call():
        command = [sys.executable, "-B", "-c", "import caller; print(caller.f())"]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
        )
        return done.stdout.strip(), "Compiling. This" in done.stderr

    Path(package, "fused/callee.py").write_text(header + "@kernel\ndef g(): return 1\n")
    assert [call(), call()] == [("1", True), ("1", False)]
    Path(package, "fused/callee.py").write_text(header + "@kernel\ndef g(): return 2\n")
    assert call() == ("2", True)


def test_the_callers_thread_count_is_given_back():
    seen, before = [], torch.get_num_threads()

    class Watching(PPO):
        def loss(self, batch, prediction):
            seen.append(torch.get_num_threads())
            return super().loss(batch, prediction)

    small(algorithm=Watching, threads=before + 1).build().step()
    assert set(seen) == {before + 1} and torch.get_num_threads() == before


REPLAY_CASES = [
    ("dqn", {}),
    ("dqn", {"env": toy("Masked"), "replay": {"prioritized": True}, "model": {"hidden": [9, 5]}}),
    ("dqn", {"double": False, "model": {"dueling": True, "activation": "tanh"}, "replay": {"n_step": 1}}),
    ("dqn", {"target_every_updates": 1, "tau": 0.3, "max_grad_norm": 0.01, "normalize_observations": True}),
    ("dqn", {"model": {"hidden": [9, 5], "layer_norm": True}, "target_every_updates": 1, "tau": 0.3}),
    ("sac", {}),
    ("sac", {"model": {"hidden": [9, 5], "activation": "elu", "layer_norm": True}}),
    ("maddpg", {"share_parameters": ["guest"], "model": {"activation": "elu", "layer_norm": True}}),
    ("sac", {"env": toy("Target"), "model": {"hidden": [9, 5], "activation": "tanh"}, "target_entropy": 0.5}),
    ("sac", {"replay": {"prioritized": True, "n_step": 3}, "normalize_observations": True, "tau": 0.3}),
    ("sac", {"entropy_coef": 0.3, "tune_entropy_coef": False, "max_grad_norm": 0.1, "model": {"hidden": []}}),
    ("maddpg", {"gumbel_temperature": 0.5, "output_penalty": 0.1}),
    ("maddpg", {"critic_input": "state", "local_critics": ["cook"], "model": {"activation": "tanh"}}),
    ("maddpg", {"share_parameters": ["guest"], "replay": {"n_step": 3, "prioritized": True}}),
    ("maddpg", {"twin_critics": True, "actor_delay": 2, "target_noise": 0.5}),
    ("maddpg", {"env": toy("Solo", name="Masked", source="observation", sizes=[3, 4])}),
]


@pytest.mark.parametrize(("name", "changes"), REPLAY_CASES)
def test_learning_from_replay_agrees(name, changes):
    own = {"epsilon": 0.3, "target_every_updates": 5} if name == "dqn" else {}
    config = small_replay(name, lr=3e-3, **own).replace(**changes)
    fused, reference = (config.replace(engine=engine).build() for engine in ("fused", "torch"))
    start = reference.state_dict()["trainees"]
    step_side_by_side(fused, reference)
    for part, expected in reference.state_dict()["trainees"].items():
        got = fused.state_dict()["trainees"][part]
        assert not torch.equal(expected["target"], start[part]["target"]) or part == "actor"
        for key in ("weights", "target"):
            torch.testing.assert_close(got[key], expected[key], rtol=1e-3, atol=1e-4)


def test_sacs_gradients_agree_where_actions_saturate_and_deviations_are_clamped():
    sac = small_replay("sac", env=toy("Target")).build()
    sac.step()
    sac.policy.network.actor.layers[-1].bias.data[:] = torch.tensor([9, 0.5, -30, 3])
    assert sac.learner.kernel_agrees(sac.replay.sample(sac.rng, 16, 1)[1].jittered())
    assert sac.learner.engine == "fused" and sac.learner.optimizers["actor"].gradients.any()
