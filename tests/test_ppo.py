import numpy as np
import pytest
import torch
from helpers import assert_same_state, small, toy, weights

import corral
from corral import PPO, CorralError


@pytest.mark.parametrize(("env", "value"), [({"limit": 5}, 10), ({"limit": 1, "terminate": True}, 1)])
def test_a_time_limit_is_not_an_ending(env, value, engine):
    config = small(env=toy("Constant", **env), engine=engine, gamma=0.9, gae_lambda=1, stop={"steps": 3200})
    algorithm = config.replace(
        lr={"start": 0.05}, normalize_rewards=False, normalize_observations=False
    ).build()
    for _ in range(100):
        algorithm.step()
    assert algorithm.policy.network.values(torch.ones(1, 1)).item() == pytest.approx(value, abs=0.1)


def test_reported_returns_are_the_envs_own():
    run = corral.train(small(env=toy("Constant", reward=250), normalize_rewards=True, eval={"episodes": 2}))
    assert run.metrics()[-1]["episode_return"] == run.metrics()[-1]["eval_return"] == 1250


def test_the_minibatch_that_trips_the_kl_stop_is_not_applied(engine):
    # One minibatch an epoch, so a run of k epochs takes the first k updates of a longer one.
    config = small(engine=engine, minibatch_size=32, lr=0.01)
    unstopped = [config.replace(epochs=epochs).build() for epochs in range(1, 7)]
    kls = [algorithm.step()["last_kl"] for algorithm in unstopped]
    assert max(kls[:3]) < kls[3]

    stopped = config.replace(epochs=6, target_kl=(max(kls[:3]) + kls[3]) / 2).build()
    metrics = stopped.step()
    assert (metrics["early_stop"], metrics["updates"], metrics["batch_updates"]) == (True, 3, 3)
    assert metrics["last_kl"] == kls[3]
    assert torch.equal(weights(stopped.policy), weights(unstopped[2].policy))
    assert_same_state(stopped.state_dict()["optimizer"], unstopped[2].state_dict()["optimizer"])


def test_the_kl_stop_ends_every_epoch_and_measures_r_minus_1_minus_log_r():
    kls = []

    class Watching(PPO):
        def loss(self, batch, prediction):
            ratios = (prediction.log_probs.double() - batch.log_probs).exp()
            kls.append((ratios - 1 - ratios.log()).mean().item())
            return super().loss(batch, prediction)

    metrics = small(algorithm=Watching, target_kl=0.003, lr=0.01, epochs=20, minibatch_size=4).build().step()
    assert max(kls[:-1]) <= 0.003 < kls[-1] == pytest.approx(metrics["last_kl"], rel=1e-3)
    assert metrics["updates"] == len(kls) - 1


def test_logged_updates_are_the_optimiser_steps_taken(engine):
    algorithm = small(engine=engine, target_kl=0.002, lr=0.01, epochs=10).build()
    rows = [algorithm.step() for _ in range(4)]
    assert any(row["early_stop"] for row in rows)
    taken = algorithm.state_dict()["optimizer"]["count"]
    assert rows[-1]["updates"] == sum(row["batch_updates"] for row in rows) == taken < 4 * 20


def test_each_epoch_uses_every_row_once():
    seen = []

    class Watching(PPO):
        def loss(self, batch, prediction):
            seen.append(batch.actions[:, 0].tolist())
            return super().loss(batch, prediction)

    small(algorithm=Watching, minibatch_size=15).build().step()
    first, second = ([row for rows in epoch for row in rows] for epoch in (seen[:3], seen[3:]))
    assert [len(rows) for rows in seen] == [10, 11, 11] * 2
    assert first != second and set(first) == set(second) and len(set(first)) == 32


@pytest.mark.parametrize(("rollout_steps", "minibatch_size"), [(17, 16), (3, 2), (1, 64)])
def test_a_minibatch_of_one_row_leaves_weights_finite(rollout_steps, minibatch_size, engine):
    config = small(
        env={"num_envs": 1}, engine=engine, rollout_steps=rollout_steps, minibatch_size=minibatch_size
    )
    algorithm = config.build()
    assert [algorithm.step()["engine"] for _ in range(3)] == [engine] * 3
    assert weights(algorithm.policy).isfinite().all()


def test_one_seed_gives_the_same_weights_twice(engine):
    def trained(seed):
        return weights(corral.load_policy(corral.train(small(engine=engine, seed=seed))))

    assert torch.equal(trained(1), trained(1))
    assert not torch.equal(trained(1), trained(2))


def test_episodes_differ_between_envs_seeds_and_resumes():
    algorithms = [small(seed=seed).build() for seed in (0, 1, 0)]
    algorithms[2].step()
    algorithms[2].load_state_dict(algorithms[2].state_dict())
    starts = np.concatenate([algorithm.envs.observations for algorithm in algorithms])
    assert len(np.unique(starts, axis=0)) == 6
    assert len(set(algorithms[0].evaluate(12, seed=0)["return"])) == 12


def test_evaluation_changes_nothing():
    algorithm = small(eval={"deterministic": False}).build()
    algorithm.step()
    before, observations = algorithm.state_dict(), algorithm.envs.observations.copy()
    assert algorithm.evaluate(2, seed=0) == algorithm.evaluate(2, seed=0)
    assert_same_state(algorithm.state_dict(), before)
    np.testing.assert_array_equal(algorithm.envs.observations, observations)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda v: v * np.nan, r"loss is NaN.*odd_loss=nan"),
        (lambda v: (v - v).abs().sqrt(), "loss's gradient is NaN"),
    ],
)
def test_a_nan_in_the_loss_is_named_and_never_applied(term, message):
    class Odd(PPO):
        def loss(self, batch, prediction):
            return {**super().loss(batch, prediction), "odd": term(prediction.values)}

    algorithm = small(algorithm=Odd).build()
    before = weights(algorithm.policy)
    with pytest.raises(CorralError, match=message):
        algorithm.step()
    assert torch.equal(weights(algorithm.policy), before)


def test_divergence_stops_the_run(engine):
    with pytest.raises(CorralError, match="lower lr"):
        corral.train(small(lr=1e30, engine=engine))


def test_the_cartpole_recipe_solves_cartpole():
    run = corral.train(corral.load_config("ppo-cartpole", stop={"reward": 500}))
    assert {row["engine"] for row in run.metrics()} == {"fused"}
    assert corral.evaluate(run).mean >= 475


def test_continuous_actions_learn():
    run = corral.train(corral.load_config("ppo-pendulum", stop={"steps": 80_000}, eval={"episodes": 0}))
    assert corral.evaluate(run, episodes=20).mean > -400  # A random policy scores about -1,200.


def test_halfcheetah_runs():
    run = corral.train(corral.load_config("ppo-halfcheetah", stop={"steps": 1}, eval={"episodes": 1}))
    assert (run.metrics()[-1]["engine"], run.metrics()[-1]["eval_length"]) == ("fused", 1000)
