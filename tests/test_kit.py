"""Algorithms that are built from the public parts alone."""

import json
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_state, needs, toy, weights
from toys import Constant

import corral
from corral import InputError, kit

TD3 = f"{Path(__file__).parents[1]}/examples/td3.py:TD3"
QUIET = {key: SMALL[key] for key in ("model", "stop", "eval", "log")} | {"env.num_envs": 2}
REPLAY = QUIET | {"report_steps": 32, "warmup_steps": 32, "minibatch_size": 16, "replay.size": 1000}


def td3(**changes):
    return corral.load_config(TD3, env="Pendulum-v1", **REPLAY).replace(**changes)


class Reinforce(corral.Algorithm):
    config_class = kit.OnPolicyConfig

    def __init__(self, config):
        super().__init__(config)
        self.envs = kit.make_envs(config)
        self.policy = kit.ActorCriticPolicy.for_envs(self.envs.spec, config)
        self.learner = kit.Learner(self, self.loss)
        self.collector = kit.RolloutCollector(self, self.envs, self.learner)
        self.evaluator = kit.EnvEvaluator(self)

    def loss(self, batch):
        return -self.policy.predict(batch).log_probs * batch.returns

    def step(self):
        rollout = self.collector.collect()
        batch = rollout.to_batch(self.learner.advantages(rollout, self.config.gamma, 1), normalize=False)
        learning = self.learner.fit(batch.minibatches(self.rng, 1000, 1), self.config.lr)
        return {**self.collector.metrics(), **learning}


class QLearning(corral.Algorithm):
    """For one-step episodes."""

    config_class = kit.OffPolicyConfig

    def __init__(self, config):
        super().__init__(config)
        self.envs = kit.make_envs(config)
        self.policy = kit.DeterministicPolicy.for_envs(self.envs.spec, config)
        self.replay = kit.ReplayBuffer(self.envs, config)
        self.learner = kit.Learner(self, self.loss)
        self.collector = kit.TransitionCollector(self, self.envs, self.replay)
        self.evaluator = kit.EnvEvaluator(self)

    def loss(self, batch):
        values = self.policy.network.actor(batch.observations).gather(1, batch.actions.long())[:, 0]
        return (values - batch.rewards).square()

    def step(self):
        for _ in self.collector.rounds():
            self.learner.fit_replay(self.replay, self.collector.collect(), self.config.lr)
        return {**self.collector.metrics(), **self.learner.replay_metrics()}


def q_learning(**changes):
    return kit.OffPolicyConfig(algorithm=QLearning, env=toy("Bandit"), **REPLAY).replace(**changes)


def test_the_example_is_short():
    assert len(Path(TD3.rpartition(":")[0]).read_text().splitlines()) < 120


def test_td3_learns_and_resumes_from_the_command_line(cli):
    config = td3(env=toy("Target"), lr=0.01, model={"hidden": [32]}, noise=0.3, minibatch_size=64)
    Path("recipe.yaml").write_text(config.to_yaml())
    assert cli("train", "recipe.yaml", "--dry-run").status == 0
    outcome = cli("train", "recipe.yaml", "--out", "run", "stop.steps=32")
    assert outcome.status == 0 and "TD3 has no kernel" in outcome.err
    before = json.loads(cli("eval", "run", "--json").out)["mean"]
    assert cli("resume", "run", "stop.steps=1500").status == 0
    assert before / 10 < json.loads(cli("eval", "run", "--json").out)["mean"] <= 0


@needs("ope", "export")
def test_td3_records_and_exports():
    run = corral.train(td3())
    assert corral.record(run, "logs.parquet", episodes=2).exists()
    assert corral.export(run, "policy.onnx")[0].exists()


def test_a_resumed_td3_equals_an_unbroken_one():
    """Each stretch ends with an episode, and the env's episodes are all alike."""
    config = td3(env=toy("boxed", name="Constant", limit=4), replay={"prioritized": True})
    with closing(config.build()) as unbroken, closing(config.replace(seed=1).build()) as resumed:
        unbroken.step(), unbroken.step()
        state = unbroken.state_dict()
        resumed.load_state_dict(state)
        resumed.step()
        torch.set_rng_state(state["global_rngs"]["torch"])  # The two share torch's generator.
        assert unbroken.step()["updates"] == 64
        assert_same_state(resumed.state_dict(), unbroken.state_dict())


def test_td3_steps_its_envs_in_workers():
    row = corral.train(td3(workers=2)).metrics()[-1]
    assert (row["steps"], row["updates"], row["worker_restarts"]) == (96, 64, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_on_policy_algorithm_learns_and_resumes(workers):
    config = kit.OnPolicyConfig(algorithm=Reinforce, env=toy("Bandit"), rollout_steps=16, lr=0.05, **QUIET)
    run = corral.train(config.replace(workers=workers, normalize_observations=False))
    assert corral.resume(run, stop={"steps": 640}).metrics()[-1]["updates"] == 20
    assert np.exp(corral.load_policy(run).log_prob([1.0], 1)) > 0.9


def test_discrete_actions_are_explored_and_masks_obeyed():
    policy = corral.load_policy(corral.train(q_learning(lr=0.02, stop={"steps": 400})))
    assert policy.network.actor(torch.ones(1, 1))[0].tolist() == pytest.approx([0, 1], abs=0.02)
    masked = corral.train(q_learning(env=toy("Masked", sizes=[3, 5])))  # It raises at an illegal action.
    assert weights(corral.load_policy(masked)).isfinite().all()


def test_priorities_need_errors():
    with pytest.raises(InputError, match="needs an objective that gives each transition's error"):
        corral.train(q_learning(replay={"prioritized": True}))


def test_parts_that_a_checkpoint_or_an_evaluation_would_miss_are_refused():
    class TwoBuffers(QLearning):
        def __init__(self, config):
            super().__init__(config)
            self.demonstrations = kit.ReplayBuffer(self.envs, config)

    class Unjudged(QLearning):
        def __init__(self, config):
            super().__init__(config)
            del self.evaluator

    for algorithm, message in (TwoBuffers, "more than one ReplayBuffer"), (Unjudged, "must define evaluate"):
        with pytest.raises(InputError, match=message):
            q_learning(algorithm=algorithm).build()


def test_envs_are_closed_when_building_fails_halfway():
    closed = []

    class Watched(gym.Wrapper):
        def close(self):
            closed.append(self)

    with pytest.raises(InputError, match="TD3 needs a Box"):
        td3(env=lambda: Watched(Constant())).build()
    assert len(closed) == 2


def with_changed(**attributes):
    """Q-learning, whose parts are then replaced by what these functions of the algorithm give."""

    class Changed(QLearning):
        def __init__(self, config):
            super().__init__(config)
            for name, make in attributes.items():
                setattr(self, name, make(self))

    return Changed


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (
            {"learner": lambda q: kit.Learner(q, q.loss, {"q": q.policy.network}, delays={"Q": 2})},
            "not among",
        ),
        ({"learner": lambda q: kit.Learner(q, q.loss, {"q": torch.nn.Linear(1, 1)})}, "would never learn"),
        ({"collector": lambda q: kit.RolloutCollector(q, q.envs, q.learner)}, "needs an ActorCriticPolicy"),
        (
            {"collector": lambda q: kit.TransitionCollector(q, q.envs, q.replay, lambda *_: np.zeros(2))},
            r"shape \[2, 1\]",
        ),
        ({"step": lambda q: lambda: list(q.collector.rounds())}, "or they never end"),
    ],
)
def test_a_mistake_with_the_parts_is_named(attributes, message):
    with pytest.raises(InputError, match=message):
        q_learning(algorithm=with_changed(**attributes)).build().step()


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(InputError, match="no kernel for engine=fused"):
        q_learning(engine="fused").build()
    algorithm = kit.OnPolicyConfig(algorithm=Reinforce, env=toy("Bandit"), rollout_steps=4, **QUIET).build()
    rollout = algorithm.collector.collect()
    minibatches = rollout.to_batch(rollout.values, normalize=False).minibatches(algorithm.rng, 8, 1)
    with pytest.raises(InputError, match="target_kl needs"):
        algorithm.learner.fit(minibatches, 0.1, target_kl=0.1)


def test_a_step_that_advances_nothing_is_pointed_out(capsys):
    corral.train(q_learning(algorithm=with_changed(step=lambda q: dict), stop={"seconds": 0.01}))
    assert "did not advance self.steps" in capsys.readouterr().err


def test_a_part_in_a_list_is_saved_too():
    algorithm = q_learning(algorithm=with_changed(buffers=lambda q: [vars(q).pop("replay")])).build()
    assert "replay" in algorithm.state_dict()


def test_parts_follow_a_config_that_is_replaced():
    algorithm = q_learning(env=toy("Constant")).build()
    algorithm.config = algorithm.config.replace(report_steps=80, eval={"max_episode_steps": 3})
    assert algorithm.step()["steps"] == 80 and algorithm.evaluate(1, 0)["length"] == [3]
