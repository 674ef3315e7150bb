"""Policies with an LSTM."""

from statistics import fmean

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import small, small_a3c, toy
from hypothesis import given
from hypothesis import strategies as st
from toys import Recall

import corral
from corral import InputError
from corral.control.networks.lstm import OptionalLSTM
from corral.runtime.updates import shuffled_minibatches

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
flags = st.lists(st.booleans(), max_size=30).map(lambda rest: np.array([False, *rest]))


@given(flags)
def test_sequences_give_what_one_step_at_a_time_gives(follows):
    torch.manual_seed(0)
    memory = OptionalLSTM(3, 4)
    inputs, states = torch.randn(len(follows), 3), torch.randn(len(follows), 8)
    expected, state = [], None
    for row, is_carried in enumerate(follows):
        output, state = memory(inputs[row][None], state if is_carried else states[row][None])
        expected.append(output[0])
    outputs = memory(inputs, states, torch.from_numpy(follows))[0], torch.stack(expected)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), memory.parameters()) for o in outputs))


@given(flags, st.integers(1, 40))
def test_shuffling_keeps_sequences_whole(follows, limit):
    order = np.concatenate(
        list(shuffled_minibatches(np.random.default_rng(0), len(follows), limit, 1, follows))
    )
    assert sorted(order) == list(range(len(follows)))
    assert all(order[place - 1] == row - 1 for place, row in enumerate(order) if follows[row])


@pytest.mark.parametrize("mode", MODES)
def test_memory_starts_blank_with_each_episode_and_updates_see_the_policy_that_acted(mode):
    seen = []

    class Watching(corral.PPO):
        def loss(self, batch, prediction):
            seen.append((batch, prediction))
            return super().loss(batch, prediction)

    env = {**toy("counters", mode=mode), "num_envs": 3}
    config = small(env=env, algorithm=Watching, model={"lstm": 5}, normalize_observations=False, lr=0)
    algorithm = config.replace(rollout_steps=11, minibatch_size=7, sequence_steps=3).build()
    torch.nn.init.ones_(algorithm.policy.network.memory.lstm.bias_ih_l0)  # Even zeros then leave a memory.
    for _ in range(3):
        algorithm.step()
    for batch, prediction in seen:
        times = batch.observations[:, 1]
        assert (
            torch.equal(batch.recurrent_states.any(dim=1), times > 0) and not batch.follows[times == 0].any()
        )
        assert not (batch.follows[2:] & batch.follows[1:-1] & batch.follows[:-2]).any()
        torch.testing.assert_close(prediction.values, batch.values)
        torch.testing.assert_close(prediction.log_probs, batch.log_probs)
    assert sum(batch.follows.sum() for batch, _ in seen) > 50


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_bootstraps_with_the_episodes_memory(mode):
    env = {**toy("counters", mode=mode), "num_envs": 1}
    algorithm = small(env=env, model={"lstm": 5}, normalize_observations=False).build()
    rollout, _ = algorithm.collector.sample()
    network, second_episode = algorithm.policy.network, torch.tensor([[1.0, 0], [1, 1], [1, 2]])
    expected = network.values(network.memory.lstm(second_episode)[0])[-1].item()
    assert rollout.next_values[rollout.ended & ~rollout.terminated][0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("lstm", [16, None])
@pytest.mark.parametrize("make", [small, small_a3c])
def test_only_a_recurrent_policy_recalls_a_cue(make, lstm):
    config = make(env={**toy("Recall"), "num_envs": 16}, model={"lstm": lstm}, lr=0.01, stop={"steps": 8_000})
    run = corral.train(config.replace(minibatch_size=128) if make is small else config)
    score = corral.evaluate(run, episodes=200)
    assert score.mean == 1 if lstm else score.mean < 0.62
    if not lstm:
        return

    policy, env, rewards = corral.load_policy(run), Recall(), []
    for seed in range(20):
        observation, is_over = env.reset(seed=seed)[0], False
        policy.reset()
        while not is_over:
            observation, reward, is_over, _, _ = env.step(policy.act(observation))
        rewards.append(reward)
    assert fmean(rewards) == 1


def test_the_policy_carries_a_memory_for_each_env():
    policy = small(model={"lstm": 4}).build().policy
    torch.nn.init.normal_(policy.network.actor.layers[-1].weight, std=0.2)
    steps = np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32)

    def alone(observations):
        policy.reset()
        return [policy.act(observation) for observation in observations][-1]

    expected = [alone(steps[:, 0]), alone(steps[2:, 1])]
    assert not np.allclose(expected[1], alone(steps[:, 1]))
    with pytest.raises(InputError, match=r"Call reset\(\) first"):
        policy.act(steps[0])
    policy.reset()
    policy.act(steps[0]), policy.act(steps[1])
    policy.reset([False, True])
    np.testing.assert_allclose(policy.act(steps[2]), expected, atol=1e-6)
    with pytest.raises(InputError, match="a flag for each of the 2 envs"):
        policy.reset([True])


def test_probabilities_of_logged_episodes_are_those_that_acted():
    def env():
        return SyncVectorEnv([Recall], autoreset_mode=AutoresetMode.SAME_STEP)

    algorithm = small(env=env, model={"lstm": 4}, normalize_observations=False).build()
    policy = algorithm.policy
    torch.nn.init.normal_(policy.network.actor.layers[-1].weight)
    rollout, _ = algorithm.collector.sample()
    observations, actions = rollout.observations[:, 0], rollout.actions[:, 0, 0]
    log_probs = policy.log_prob(observations, actions, starts=np.arange(16) % 4 == 0)
    np.testing.assert_allclose(log_probs, rollout.log_probs[:, 0], atol=1e-5)
    with pytest.raises(InputError, match="starts="):
        policy.log_prob(observations[0], actions[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sequence_steps": 4}, "needs a policy with memory"),
        ({"model": {"lstm": 4}, "engine": "fused"}, "not model"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        small(**changes)
