from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import small, toy

import corral
from corral import CorralError, InputError
from corral.control.envs.make import make_local_envs
from corral.control.spaces.observations import ObservationCodec

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def counter_transitions(length, count):
    for index in range(count):
        episode, t = divmod(index, length)
        is_last = t + 1 == length
        yield [episode, t], t + 1, [episode, t + 1], is_last and episode % 2 == 0, is_last


@pytest.mark.parametrize(
    ("env", "lengths"),
    [(toy("Counter", reuse_array=reuse), [3, 3]) for reuse in (False, True)]
    + [(toy("counters", mode=mode, reuse_array=reuse), [2, 3]) for mode in MODES for reuse in (False, True)]
    + [(toy("counters", mode=mode, processes=True), [2, 3]) for mode in MODES],
)
def test_every_kind_of_env_gives_the_same_transitions(env, lengths):
    with closing(make_local_envs(small(env=env).env, 2, seed=0)) as envs:
        steps = [(envs.observations, envs.step(np.zeros(2, int))) for _ in range(20)]
    for index, length in enumerate(lengths):
        seen = [
            (
                before[index].tolist(),
                s.rewards[index],
                s.next_observations[index].tolist(),
                s.terminated[index],
                s.ended[index],
            )
            for before, s in steps
            if s.valid[index]
        ]
        assert len(seen) >= 13 and seen == list(counter_transitions(length, len(seen)))
        episodes = [episode[1:4] for _, step in steps for episode in step.episodes if episode.env == index]
        assert episodes == [(sum(range(length + 1)), length, n % 2 == 0) for n in range(len(seen) // length)]


def test_a_reset_step_is_in_no_loss_count_or_statistic():
    rows = []

    class Watching(corral.PPO):
        def loss(self, batch, prediction):
            rows.extend(batch.observations.tolist())
            return super().loss(batch, prediction)

    env = {**toy("counters", mode="NEXT_STEP"), "num_envs": 1}
    algorithm = small(env=env, algorithm=Watching, rollout_steps=9, epochs=1).build()
    metrics = algorithm.step()
    assert sorted(rows) == [[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [2, 1]]
    assert [metrics[key] for key in ("steps", "episodes", "episode_return", "episode_length")] == [6, 3, 3, 2]
    assert algorithm.state_dict()["reward_scaler"]["mean"] == pytest.approx((1 + 2.99) / 2)
    assert algorithm.policy.normalizer.count == 0  # As the update saw it, until the next batch begins.
    algorithm.step()
    assert algorithm.policy.normalizer.mean.tolist() == [1, 0.5]


def test_a_batch_of_only_reset_steps_is_never_logged():
    env = {**toy("counters", mode="NEXT_STEP"), "num_envs": 1}
    run = corral.train(small(env=env, rollout_steps=1, stop={"steps": 5}))
    assert [row["steps"] for row in run.metrics()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_bootstraps_from_the_final_observation(mode, engine):
    algorithm = small(env=toy("counters", mode=mode), engine=engine, rollout_steps=12).build()
    rollout = algorithm.collector.collect()
    goes_on = rollout.valid & ~rollout.terminated
    expected = algorithm.policy.values(
        rollout.observations[goes_on] + np.float32([0, 1]), rollout.recurrent_states[goes_on]
    )
    assert (rollout.ended & goes_on).any()
    np.testing.assert_allclose(rollout.next_values[goes_on], expected, atol=1e-5)


@pytest.mark.parametrize("name", toys.OBSERVATION_SPACES)
def test_flattening_is_gymnasiums(name):
    space = toys.OBSERVATION_SPACES[name]()
    space.seed(0)
    items = [space.sample() for _ in range(4)]
    expected = np.float32([spaces.flatten(space, item) for item in items])
    codec = ObservationCodec(space)
    np.testing.assert_array_equal([codec.flatten(item) for item in items], expected)
    np.testing.assert_array_equal(
        codec.flatten_batch(concatenate(space, items, create_empty_array(space, 4))), expected
    )


@pytest.mark.parametrize(
    ("observations", "actions"),
    [(name, "discrete") for name in toys.OBSERVATION_SPACES]
    + [("vector", name) for name in toys.ACTION_SPACES],
)
def test_any_space_trains_loads_and_acts_inside_the_action_space(observations, actions):
    env = toys.strict(observations, actions)
    config = small(env=toy("strict", observations=observations, actions=actions), model={"log_std": 1})
    policy = corral.load_policy(corral.train(config.replace(eval={"episodes": 2})))
    assert (policy.observation_space, policy.action_space) == (env.observation_space, env.action_space)
    items = [env.reset(seed=seed)[0] for seed in range(20)]
    assert all(
        policy.act(item, deterministic=mode) in env.action_space for item in items for mode in (True, False)
    )
    batch = concatenate(env.observation_space, items, create_empty_array(env.observation_space, 20))
    np.testing.assert_allclose(policy.act(batch), [policy.act(item) for item in items], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2), "no flat form"),
        (spaces.Discrete(2), spaces.Dict(a=spaces.Text(2)), "not supported"),
        (spaces.Discrete(2), spaces.Box(0, 5, (2,), np.int64), "not supported"),
    ],
)
def test_other_spaces_are_refused_at_the_start(observation_space, action_space, message):
    with pytest.raises(InputError, match=message):
        small(env=lambda: toys.Strict(observation_space, action_space)).build()


@pytest.mark.parametrize("sizes", [[6], [3, 4]])
@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_masks_are_obeyed_in_training_evaluation_and_acting(mode, source, sizes):
    kwargs = {"source": source, "sizes": sizes}
    env = toy("masked_vector", mode=mode, **kwargs) if mode else toy("Masked", **kwargs)
    policy = corral.load_policy(corral.train(small(env=env, eval={"episodes": 3})))
    env = toys.Masked(**kwargs)
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        mask = None if source == "observation" else env.masks
        action = policy.act(observation, mask=mask, deterministic=seed % 2 == 0)
        assert all(legal[choice] for legal, choice in zip(env.masks, np.ravel(action), strict=True))
        illegal = [legal.argmin() for legal in env.masks]
        assert policy.log_prob(observation, illegal, mask=mask) == -np.inf


def test_one_legal_action_in_2000_stays_finite(engine):
    algorithm = small(env=toy("Masked", sizes=[2000], legal=1), engine=engine, entropy_coef=0.1).build()
    metrics = [algorithm.step() for _ in range(2)][-1]
    assert (metrics["entropy"], metrics["kl"], metrics["engine"]) == (0, 0, engine)
    assert all(weight.isfinite().all() for weight in algorithm.policy.network.parameters())


def test_masks_can_be_switched_off():
    with pytest.raises(AssertionError, match="illegal"):
        small(env={**toy("Masked"), "action_masks": False}).build().step()


def test_a_mask_that_allows_nothing_is_named():
    with pytest.raises(CorralError, match="allows no action"):
        small(env=toy("Masked", legal=0)).build()


def test_acting_without_the_mask_it_was_trained_with_warns(capsys):
    small(env=toy("Masked")).build().policy.act([0, 0])
    assert "trained with action masks" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:The code in `env`")
@pytest.mark.parametrize(("make", "count"), [(gym.make, 2), (gym.make, 1), (gym.make_vec, 1)])
def test_a_factory_that_returns_one_env_again_is_refused(make, count):
    env = make("CartPole-v1")
    with pytest.raises(InputError, match="same env twice"):
        corral.train(small(env={"id": lambda: env, "num_envs": count}, eval={"episodes": 1}))


@pytest.mark.parametrize("tail", [(1, False, {}), (1, False, False, None), (None, False, False, {})])
def test_a_step_of_the_wrong_form_is_explained(tail):
    class Old(toys.Constant):
        def step(self, action):
            return np.ones(1), *tail

    with pytest.raises(InputError, match=r"step\(\) must return"):
        small(env=Old).build().step()


def test_an_additive_mask_is_not_read_backwards():
    with pytest.raises(InputError, match="not -inf"):
        small(env="CartPole-v1").build().policy.act([0] * 4, mask=[0, -np.inf])


def test_a_time_limit_can_be_lifted():
    assert (
        small(env={"id": "CartPole-v1", "kwargs": {"max_episode_steps": -1}}, rollout_steps=99)
        .build()
        .step()["episode_length"]
        > 7
    )


def test_a_wrapper_whose_statistics_would_be_lost_draws_a_warning(capsys):
    small(env=lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))).build()
    assert "not saved with the policy" in capsys.readouterr().err


def test_evaluation_does_not_favour_short_episodes():
    outcomes = small(env=toy("counters", mode="NEXT_STEP")).build().evaluate(13, seed=0)
    assert sorted(outcomes["length"]) == sorted([*range(2, 12), 2, 3, 4])
    assert outcomes["success_at_end"] == outcomes["success_once"] == [1] * 13


def test_an_endless_evaluation_episode_is_cut_off(capsys):
    algorithm = small(env=toy("Constant", limit=-1, reward=2), eval={"max_episode_steps": 50}).build()
    assert algorithm.evaluate(2, seed=0) == {"return": [100, 100], "length": [50, 50]}
    assert "cut off at eval.max_episode_steps=50" in capsys.readouterr().err
