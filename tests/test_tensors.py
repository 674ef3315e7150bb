"""Envs that speak torch tensors, which stay tensors from the env to the loss."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space
from helpers import assert_same_state, small, small_a3c, small_replay, weights
from tensor_toys import Board
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from toys import ACTION_SPACES, OBSERVATION_SPACES

import corral
from corral import preflight
from corral.control.envs.tensors import TensorEnvs
from corral.control.spaces.actions import action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.control.spaces.tensor_codecs import ActionWriter, Flattener

MODES = ["SAME_STEP", "NEXT_STEP", "DISABLED"]


def env(name, **kwargs):
    factory = Path(__file__).with_name("tensor_toys.py")
    return {"id": f"{factory}:make", "kwargs": {"name": name, **kwargs}, "num_envs": 4}


def both_paths(make, name, kwargs, **changes):
    configs = [
        make(env=env(name, in_numpy=flag, **kwargs), engine="torch", **changes) for flag in (False, True)
    ]
    return [config.build() for config in configs]


CASES = [("reach", {}, {}), *(("board", {"mode": mode}, {"image_features": 8}) for mode in MODES)]
CASES += [("board", {"mode": mode}, {"image_features": 8, "lstm": 4}) for mode in MODES[:2]]


@pytest.mark.parametrize(("name", "kwargs", "model"), CASES)
def test_the_tensor_path_gives_the_rollouts_of_the_numpy_path(name, kwargs, model):
    tensors, arrays = both_paths(small, name, kwargs, model=model, rollout_steps=25)
    for _ in range(2):  # The second is normalised by the first.
        (rollout, seen), (expected, expected_seen) = tensors.collector.sample(), arrays.collector.sample()
        tensors.collector.record(seen), arrays.collector.record(expected_seen)
        assert rollout.valid.tolist() == expected.valid.tolist()
        assert (expected.ended & ~expected.terminated).any() and (
            name == "reach" or expected.terminated.any()
        )
        for field, own, wanted in zip(rollout._fields, rollout, expected, strict=True):
            used = expected.valid & ~(expected.terminated & (field == "next_values"))
            np.testing.assert_allclose(own.numpy()[used], wanted[used], atol=1e-5, err_msg=field)
        np.testing.assert_allclose(
            [e[:3] for e in seen.episodes], [e[:3] for e in expected_seen.episodes], 1e-5
        )


@pytest.mark.parametrize("make", [small, small_a3c])
@pytest.mark.parametrize(("name", "kwargs", "model"), [CASES[0], CASES[-1]])
def test_both_paths_learn_the_same(make, name, kwargs, model):
    pair = both_paths(make, name, kwargs, model=model, finite_horizon_gae=True)
    rows = [[algorithm.step() for _ in range(3)][-1] for algorithm in pair]
    torch.testing.assert_close(*(weights(algorithm.policy) for algorithm in pair), atol=2e-5, rtol=0)
    for key in "steps", "updates", "episode_return", "episodes":
        assert rows[0][key] == pytest.approx(rows[1][key], rel=1e-4)
    assert pair[0].evaluate(5, 0)["return"] == pytest.approx(pair[1].evaluate(5, 0)["return"], rel=1e-3)


class Waits(TorchDispatchMode):
    """Counts the operations for which the host would have to wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        indices = arguments[1] if name in ("index", "index_put_", "index_put") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.count += by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal")
        return operation(*arguments, **options or {})


@pytest.mark.parametrize(
    ("name", "kwargs"), [("reach", {}), ("board", {"mode": "NEXT_STEP", "fault": "none"})]
)
def test_no_step_waits_for_the_host_and_nothing_becomes_numpy(name, kwargs, monkeypatch):
    counts = []
    for steps in 8, 16:
        algorithm = small(env=env(name, **kwargs), rollout_steps=steps).build()
        with monkeypatch.context() as patches:
            patches.setattr(torch.Tensor, "numpy", lambda *_, **__: pytest.fail("a tensor became an array"))
            assert algorithm.step()["engine"] == "torch"
            with Waits() as waits:
                rollout, _ = algorithm.collector.sample()
        counts.append(waits.count)
        assert isinstance(algorithm.policy.normalizer.mean, torch.Tensor)
    assert counts[0] == counts[1] > 0
    batch = rollout.to_batch(algorithm.learner.advantages(rollout, 0.9, 0.9), normalize=True)
    inputs = batch._replace(observations=algorithm.policy.preprocessor.to_tensor(batch.observations))
    with Waits() as waits:  # A CUDA graph can hold only what never waits.
        algorithm.learner._backward(inputs)
    assert waits.count == 0


def test_a_tensor_run_learns_resumes_and_loads():
    config = small(env={**env("reach"), "num_envs": 64}, model={"hidden": [16]}, minibatch_size=256, lr=0.02)
    run = corral.train(config.replace(stop={"steps": 5_000}), "run")
    corral.resume(run, stop={"steps": 12_000})
    assert corral.evaluate(run, eval={"metric": "success_once"}).mean > 0.9
    assert (corral.load_policy(run).act(np.float32([1, -1])) * [-1, 1] > 0).all()


def test_a_tensor_run_is_restored_whole():
    first, second = (small(env=env("reach")).build() for _ in range(2))
    first.step(), first.step()
    second.load_state_dict(first.state_dict())
    assert_same_state(second.state_dict(), first.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(env=env("reach"), engine="fused"),
        lambda: small(env=env("reach"), workers=1),
        lambda: small_a3c(env=env("reach"), workers=1),
        lambda: small_replay("sac", env=env("reach")),
        lambda: small_replay("dqn", env=env("board")),
    ],
)
@pytest.mark.slow
def test_kernels_workers_and_replay_take_tensor_envs_too(make):
    with closing(make().build()) as algorithm:
        before = weights(algorithm.policy)
        rows = [algorithm.step() for _ in range(4)]
        assert rows[-1]["episodes"] and not torch.equal(before, weights(algorithm.policy))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("reward", "its reward"), ("observation", "its observation"), ("mask", "no action")],
)
def test_a_fault_is_blamed_on_its_source(fault, message):
    with pytest.raises(corral.CorralError, match=message):
        small(env=env("board", fault=fault)).build().step()


@pytest.mark.parametrize("in_numpy", [False, True])
def test_success_can_be_bootstrapped(in_numpy):
    settings = {**env("reach", in_numpy=in_numpy), "num_envs": 64}
    plain, hopeful = (
        small(env={**settings, "bootstrap_on_success": flag}).build().collector.sample()[0]
        for flag in (False, True)
    )
    assert plain.terminated.any() and not hopeful.terminated.any()
    assert hopeful.ended.tolist() == plain.ended.tolist()
    assert (hopeful.next_values[plain.terminated] != 0).all()


@pytest.mark.parametrize("name", ["vector", "image", "scalar", "discrete", "nested"])
def test_tensors_flatten_as_arrays_do(name):
    codec = ObservationCodec(space := OBSERVATION_SPACES[name]())
    space.seed(0)
    batch = batch_space(space, 5).sample()
    rows = Flattener(codec)(tree_map_only(np.ndarray, torch.from_numpy, batch))
    np.testing.assert_array_equal(rows.numpy(), codec.flatten_batch(batch), strict=True)


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_tensors_become_actions_as_arrays_do(name):
    codec = action_codec(ACTION_SPACES[name]())
    rows = np.random.default_rng(0).normal(size=(9, codec.width)).astype(np.float32) * 2
    rows = np.float32(rows > 0) if codec.sizes else rows
    np.testing.assert_array_equal(
        ActionWriter(codec)(torch.from_numpy(rows)).numpy(), codec.to_env(rows), strict=True
    )


def test_cuda_graphs_are_refused_where_they_cannot_run():
    with pytest.raises(corral.InputError, match="needs device=cuda"):
        preflight.check(small(cuda_graphs=True, device="cpu"))
    with pytest.raises(corral.InputError, match="lstm"):
        small(cuda_graphs=True, model={"lstm": 4})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_take_the_updates_of_the_eager_run():
    config = small(env=env("reach", device="cuda"), lr=0.05, target_kl=0.02, clip={"start": 0.3, "end": 0.1})
    pair = [config.replace(cuda_graphs=flag).build() for flag in (False, True)]
    eager, graphed = ([algorithm.step()["batch_updates"] for _ in range(3)] for algorithm in pair)
    assert eager == graphed and isinstance(pair[1].envs, TensorEnvs)
    torch.testing.assert_close(*(weights(algorithm.policy) for algorithm in pair))


@pytest.mark.parametrize("fault", ["undeclared", "no finals", "listed finals"])
def test_a_same_step_env_that_would_be_misread_is_refused(fault):
    class Careless(Board):
        def step(self, actions):
            self.metadata = Board(1).metadata
            *results, info = super().step(actions)
            finals = info.pop("final_obs")
            return *results, info | {
                "undeclared": {"final_obs": finals},
                "listed finals": {"final_obs": [finals]},
            }.get(fault, {})

    mode = "NEXT_STEP" if fault == "undeclared" else "SAME_STEP"
    with (
        closing(small(env=lambda num_envs: Careless(num_envs, mode), engine="torch").build()) as algorithm,
        pytest.raises(corral.InputError, match="SAME_STEP"),
    ):
        algorithm.step()
