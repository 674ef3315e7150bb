"""The quick ways to step and to evaluate Python envs give what the plain ways give."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from helpers import small, toy

import corral
from corral import InputError
from corral.control.envs.make import make_local_envs
from corral.control.policies.greedy import GreedyPolicy
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import Diverged


def envs_of(env, count=2):
    return closing(make_local_envs(small(env=env).env, count, seed=0))


def fill(envs, steps):
    trace = envs.new_trace(steps)
    return trace, envs.fill(trace, lambda t: np.zeros((envs.count, envs.action_codec.width), np.float32))


def vector_of(make):
    return lambda num_envs: SyncVectorEnv([make] * num_envs)


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_successive_traces_hold_every_transition_and_episode(mode, steps):
    env = toy("counters", mode=mode, reuse_array=True) if mode else toy("Counter", reuse_array=True)
    with envs_of(env) as envs:
        filled = [fill(envs, steps) for _ in range(28 // steps)]
    for index, length in enumerate([2, 3] if mode else [3, 3]):
        count = 0
        for trace, _ in filled:
            for row in trace.valid[:, index].nonzero()[0]:
                episode, t = divmod(count, length)
                is_last, at = t + 1 == length, (row, index)
                assert trace.observations[at].tolist() == [episode, t] and trace.rewards[at] == t + 1
                assert (trace.ended[at], trace.terminated[at]) == (is_last, is_last and episode % 2 == 0)
                assert trace.final_observations[at].tolist() == ([episode, length] if is_last else [0, 0])
                count += 1
        episodes = [episode[1:3] for _, ended in filled for episode in ended if episode.env == index]
        assert count >= 19 and episodes == [(length * (length + 1) / 2, length)] * (count // length)


class Breaks(toys.Constant):
    """Its 3rd step gives a NaN. It refuses a NaN action, and its episodes last `limit` steps."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, fault, limit):
        super().__init__(limit=limit)
        self.fault = fault

    def step(self, action):
        assert np.isfinite(action).all()
        observation, reward, *rest = super().step(action)
        if self.t == 3 and self.fault == "observation":
            observation[0] = np.nan
        return observation, np.nan if self.t == 3 and self.fault == "reward" else reward, *rest


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(("fault", "limit"), [("reward", 9), ("observation", 9), ("observation", 3)])
def test_a_nan_in_a_rollout_is_blamed_on_the_env_and_its_step(fault, limit, is_vector, engine):
    def make():
        return Breaks(fault, limit)

    algorithm = small(env=vector_of(make) if is_vector else make, engine=engine).build()
    with pytest.raises(Diverged, match=f"Env 0 returned nan in its {fault}.*, 2 steps into an episode"):
        algorithm.collector.collect()


@pytest.mark.parametrize(
    ("part", "spoil", "message"),
    [
        (0, lambda rows: rows[:1], "one observation and one reward for each"),
        (0, lambda rows: rows[:, :1], "does not fit the space"),
        (1, lambda rewards: rewards[:, None], r"must have the shape \[2\], not \[2, 1\]"),
        (3, lambda flags: [False] * 3, r"must have the shape \[2\], not \[3\]"),
        (4, lambda info: {"action_mask": np.ones((2, 2))}, r"but not from reset\(\)"),
    ],
)
def test_a_vector_step_of_the_wrong_form_is_refused_in_a_trace(part, spoil, message):
    class Spoiled(VectorWrapper):
        def step(self, actions):
            results = list(super().step(actions))
            results[part] = spoil(results[part])
            return tuple(results)

    with (
        envs_of(lambda num_envs: Spoiled(toys.counters(num_envs, "NEXT_STEP"))) as envs,
        pytest.raises((InputError, ValueError), match=message),
    ):
        fill(envs, 3)


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_steps_before_an_error_in_a_trace_still_count(is_vector):
    def act(t):
        if t == 2:
            raise RuntimeError("no action")
        return np.zeros((2, 1), np.float32)

    with envs_of(vector_of(toys.Counter) if is_vector else toys.Counter) as envs:
        with pytest.raises(RuntimeError, match="no action"):
            envs.fill(envs.new_trace(9), act)
        trace, episodes = fill(envs, 1)
    assert trace.observations[0].tolist() == [[0, 2]] * 2
    assert [episode[:3] for episode in episodes] == [(0, 6, 3), (1, 6, 3)]


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_box_actions_are_scaled_and_clipped_and_keep_a_nan(shape):
    low, high = np.float32([[-1, 10, -np.inf, 3], [3, 20, np.inf, 3]]).reshape(2, *shape)
    with envs_of(lambda: toys.Strict(spaces.Discrete(2), spaces.Box(low, high))) as envs:
        actions = envs.action_codec.to_env(np.float32([[0.5, -0.2, 7, 1], [-9, 9, -7, -1], [np.nan] * 4]))
    expected = np.float32([[2, 14, 7, 3], [-1, 20, -7, 3], [np.nan] * 4]).reshape(3, *shape)
    np.testing.assert_array_equal(actions, expected, strict=True)


FLAT = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Box(0, 1, (2, 2)), c=spaces.MultiBinary(2))


@pytest.mark.parametrize("space", [FLAT, *(toys.OBSERVATION_SPACES[key]() for key in ("discrete", "nested"))])
def test_flattening_in_place_is_gymnasiums(space):
    codec = ObservationCodec(space)
    row = np.ones(codec.size, np.float32)
    for _ in range(20):
        codec.flatten_into(row, observation := space.sample())
        assert row.tolist() == np.float32(spaces.flatten(space, observation)).tolist()


@pytest.mark.parametrize("change", [{"a": 2}, {"a": -2}, {"a": 0.5}, {"b": np.zeros(1)}])
def test_flattening_in_place_refuses_what_does_not_fit(change):
    with pytest.raises(InputError, match="does not fit the space"):
        ObservationCodec(FLAT).flatten_into(np.zeros(9, np.float32), FLAT.sample() | change)


@pytest.mark.parametrize(
    ("env", "model"),
    [
        (toy("strict", actions="discrete"), {"activation": "tanh"}),
        (toy("strict", actions="multi_discrete"), {"activation": "relu"}),
        (toy("strict", actions="box"), {"activation": "elu", "layer_norm": True, "hidden": [16, 8]}),
        (toy("Masked"), {}),
    ],
)
def test_an_evaluation_acts_as_the_loaded_policy_does(env, model):
    run = corral.train(small(env=env, model=model, lr=0.01))
    loaded, live = corral.load_policy(run.path), small(env=env, model=model, init_from=str(run.path)).build()
    greedy, state = live.policy.greedy(), loaded.initial_state(10)
    assert isinstance(greedy, GreedyPolicy)
    with envs_of(env, 10) as envs:
        for _ in range(20):
            actions, _ = greedy.act_flat(envs.observations, envs.masks, state, None)
            expected, _ = loaded.act_flat(envs.observations, envs.masks, state, None)
            np.testing.assert_array_equal(actions, expected, strict=True)
            envs.step(actions)


def test_an_evaluation_obeys_a_hook_on_the_network():
    class PaysAction(toys.Constant):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action), *rest

    algorithm = small(env=PaysAction).build()
    (before,) = algorithm.evaluate(1, seed=0)["return"]
    algorithm.policy.network.actor.register_forward_hook(lambda module, inputs, outputs: -outputs)
    assert algorithm.evaluate(1, seed=0)["return"] == [5 - before]


def test_an_evaluation_takes_no_step_that_would_not_count():
    steps = []

    class Counted(gym.Wrapper):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    algorithm = small(env=lambda: Counted(gym.make("CartPole-v1")), eval={"num_envs": 4}).build()
    lengths = algorithm.evaluate(6, seed=0)["length"]
    assert len(set(lengths)) > 1 and len(steps) == sum(lengths)
