from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import optimizer_of, small_a3c, toy, weights
from test_engines import ENVS
from toys import ContrarianA3C

import corral
from corral import InputError


@pytest.mark.parametrize("env", ENVS)
def test_the_engines_agree(env):
    config = small_a3c(env=ENVS[env], entropy_coef=0.1, value_coef=0.7, lr=3e-3)
    fused, reference = (config.replace(engine=engine).build() for engine in ("fused", "torch"))
    start = weights(reference.policy)
    for _ in range(3):
        got, expected = fused.step(), reference.step()
        assert (got.pop("engine"), expected.pop("engine")) == ("fused", "torch")
        assert got.pop("staleness_counts") == expected.pop("staleness_counts") == {"0": 2}
        assert got.pop("worker_gradients") == expected.pop("worker_gradients") == [2]
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert (weights(reference.policy) - start).abs().max() > 1e-3
    torch.testing.assert_close(weights(fused.policy), weights(reference.policy), rtol=1e-4, atol=1e-5)


def test_the_loss_is_the_papers(engine):
    """With a network of zeros, both actions have probability 1/2, and a return is its discounted rewards."""
    env = {**toy("Counter"), "num_envs": 1}
    settings = {"gamma": 0.5, "gae_lambda": 1, "entropy_coef": 0.1, "normalize_rewards": False}
    algorithm = small_a3c(env=env, engine=engine, rollout_steps=3, report_steps=3, **settings).build()
    optimizer_of(algorithm).parameters.zero_()
    returns, metrics = np.array([1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3]), algorithm.step()
    assert metrics["policy_loss"] == pytest.approx(np.log(2) * returns.mean())
    assert metrics["value_loss"] == pytest.approx(0.5 * (returns**2).mean())
    assert metrics["entropy_loss"] == pytest.approx(-0.1 * np.log(2))


@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 3.1)])
def test_a_time_limit_is_no_ending(terminate, value):
    env = toy("Constant", terminate=terminate)
    config = small_a3c(env=env, gamma=0.9, lr={"start": 0.1, "end": 0}, stop={"steps": 8000})
    algorithm = config.replace(normalize_rewards=False, normalize_observations=False, gae_lambda=1).build()
    while algorithm.steps < 8000:
        algorithm.step()
    assert algorithm.policy.network.values(torch.ones(1, 1)).item() == pytest.approx(value, abs=0.5)


def test_clipped_rewards_are_learned_from_and_not_reported():
    env = toy("Constant", reward=7, limit=1, terminate=True)
    algorithm = small_a3c(env=env, clip_rewards=True, normalize_rewards=False, lr=0).build()
    optimizer_of(algorithm).parameters.zero_()
    metrics = algorithm.step()
    assert (metrics["value_loss"], metrics["episode_return"]) == (0.5, 7)


def test_one_worker_computes_what_the_run_would_have():
    """The counter's observations and rewards are the same for any seed, so values are too."""
    config = small_a3c(env=toy("Counter"), max_grad_norm=None, lr={"start": 0.03, "end": 0.01})
    with closing(config.build()) as alone, closing(config.replace(workers=1).build()) as learner:
        for _ in range(3):
            got, expected = learner.step(), alone.step()
        assert got["staleness_counts"] == {"0": 2} and got["updates"] == 6 and got["engine"] == "fused"
        for key in ("value_loss", "episode_return", "episodes", "lr"):
            assert got[key] == pytest.approx(expected[key], rel=1e-4)
        torch.testing.assert_close(*(a.policy.network.critic.state_dict() for a in (learner, alone)))
        for part in ("reward_scaler", "sampler"):
            assert str(learner.state_dict()[part]) == str(alone.state_dict()[part])

        learner.policy.network.actor.requires_grad_(False)
        with pytest.raises(InputError, match="workers would ignore a change to requires_grad"):
            learner.step()
        learner.loss = lambda batch, prediction: prediction.entropies
        with pytest.raises(InputError, match="workers would ignore a change to loss"):
            learner.step()


def test_no_worker_waits_for_another_and_a_stale_gradient_is_dropped():
    Path("closed").touch()
    with closing(small_a3c(env=toy("Gate"), workers=2, max_staleness=5, stop={"steps": None}).build()) as a3c:
        rows = [a3c.step() for _ in range(10)]
        assert sorted(np.sum([row["worker_gradients"] for row in rows], axis=0)) == [0, 20]
        assert a3c.updates == 20 and not any(row["largest_staleness"] for row in rows)

        Path("closed").unlink()
        while not (row := a3c.step())["dropped_gradients"]:
            pass
        assert row["largest_staleness"] >= 20 and row["staleness_counts"][str(row["largest_staleness"])] == 1
        assert a3c.updates == optimizer_of(a3c).count == a3c.steps // 16 - 1


def test_workers_train_on_a_subclasss_loss_and_the_run_resumes():
    config = small_a3c(env=toy("Bandit"), algorithm=ContrarianA3C, workers=1, lr=0.03, stop={"steps": 320})
    corral.train(config.replace(normalize_observations=False), "run")
    run = corral.resume("run", stop={"steps": 640}, workers=0)
    assert [(row["updates"], row["engine"]) for row in run.metrics()] == [
        (n, "torch") for n in range(2, 42, 2)
    ]
    assert np.exp(corral.load_policy(run).log_prob([1.0], 0)) > 0.9


def test_a_loss_that_is_not_finite_stops_the_run():
    class Broken(corral.A3C):
        def loss(self, batch, prediction):
            return prediction.values * (np.nan if self.updates == 3 else 1)

    with pytest.raises(corral.CorralError, match="The loss is NaN or infinite at update 4"):
        corral.train(small_a3c(algorithm=Broken, checkpoint={"every_seconds": 0}), "run")
    assert weights(corral.load_policy("run")).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": {"count": 2, "address": "auto"}}, "needs workers.backend=ray"),
        ({"workers": {"count": 0, "backend": "ray"}}, "workers.count of at least 1"),
        ({"workers": 2, "device": "cuda"}, "workers compute on the CPU"),
        ({"max_staleness": -1}, "max_staleness must be at least 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        small_a3c(**changes)
