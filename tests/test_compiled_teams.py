"""A `CompiledEnv` with several agents, and the twins of MPE."""

from contextlib import closing

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_state, small, small_replay, weights
from numba.core.runtime import _nrt_python, rtsys

import corral
from corral.control.config.env import EnvConfig
from corral.control.envs.compiled.batch import STATE_KEY
from corral.control.envs.compiled.choice import twin_class
from corral.control.envs.compiled.twins.particles import Joint
from corral.control.envs.teams.compiled import CompiledTeams
from corral.control.envs.teams.make import make_team_envs

SPREAD, SPEAKER = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"


class Tag(corral.CompiledEnv):
    """Unlike agents on a line. The prey may not stand still, and being caught ends the episode."""

    agents = ("hunter", "prey")
    observation_space = spaces.Tuple([spaces.Box(-99, 99, (2,)), spaces.Box(-99, 99, (1,))])
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 2]), spaces.Discrete(3, start=-1)])
    state_size, max_episode_steps, info_keys = 2, 6, ("gap",)

    def start(self, state, rng):
        state[1] = rng.integers(1, 5)

    def advance(self, state, actions, rng):
        state[0] += actions[0] + actions[1]
        state[1] += actions[2]
        return np.array([-1.0, 0.5 + rng.random()]), state[0] >= state[1]

    def observe(self, state):
        return state[0], state[1], state[1] - state[0]

    def mask(self, state):
        return True, True, True, state[0] < 3, True, False, True

    def info(self, state):
        return (state[1] - state[0],)


def envs_of(env, count, **keys):
    return closing(make_team_envs(EnvConfig(id=env, **keys), count, 0, with_state=False))


def random_rows(envs, rng):
    legal = envs.spec.split_masks(envs.masks).legal
    return np.hstack(
        [own.action_codec.uniform(rng, masks) for own, masks in zip(envs.spec.agents, legal, strict=True)]
    )


def test_compiled_teams_give_the_rows_of_python_ones():
    rng, endings = np.random.default_rng(0), set()
    with envs_of(Tag, 5) as compiled, envs_of(Tag, 5, compiled=False) as python:
        assert isinstance(compiled, CompiledTeams) and compiled.spec.names == ["hunter", "prey"]
        for _ in range(60):
            assert_same_state((compiled.observations, compiled.masks), (python.observations, python.masks))
            actions = random_rows(python, rng)
            found, expected = compiled.step(actions), python.step(actions)
            stays = ~expected.terminated[:, 0]  # Nothing reads the masks after an ending.
            assert_same_state(found.next_masks[stays], expected.next_masks[stays])
            assert_same_state(found._replace(next_masks=0)[:-1], expected._replace(next_masks=0)[:-1])
            for one, other in zip(found.episodes, expected.episodes, strict=True):
                assert (one.env, one.length, one.shares) == (other.env, other.length, other.shares)
                assert one.reward == pytest.approx(other.reward)
                endings.add(bool(found.terminated[one.env, 0]))
    assert endings == {True, False}


@pytest.mark.parametrize("make", [small, lambda **keys: small_replay("maddpg", **keys)])
def test_training_is_the_same_compiled_and_in_python(make):
    runs = [
        corral.train(make(env={"id": Tag, "compiled": own}, log={"info": "gap"})) for own in (True, False)
    ]
    assert torch.equal(*(weights(corral.load_policy(run)) for run in runs))
    assert len({run.metrics()[-1]["info_gap"] for run in runs}) == 1


def test_a_resumed_maddpg_goes_on_with_its_compiled_episodes():
    config = small_replay("maddpg", env={"id": Tag})
    whole, parts = corral.train(config), corral.train(config.replace(stop={"steps": 64}))
    corral.resume(parts, stop={"steps": 96})
    assert torch.equal(*(weights(corral.load_policy(run)) for run in (whole, parts)))
    assert whole.metrics()[-1]["episode_return_prey"] == parts.metrics()[-1]["episode_return_prey"]


def test_the_arrays_that_an_env_returns_are_freed():
    rng = np.random.default_rng(0)
    with envs_of(Tag, 50) as envs:
        _nrt_python.memsys_enable_stats()
        for _ in range(20):
            envs.step(random_rows(envs, rng))
        counts = rtsys.get_allocation_stats()
        _nrt_python.memsys_disable_stats()
    assert counts.alloc >= 1000 and counts.free == pytest.approx(counts.alloc, abs=20)


@pytest.mark.parametrize(
    ("key", "kwargs"),
    [
        (SPREAD, {}),
        pytest.param(SPEAKER, {}, marks=pytest.mark.slow),
        pytest.param(
            SPREAD, {"N": 4, "local_ratio": 0.2, "continuous_actions": True}, marks=pytest.mark.slow
        ),
        pytest.param(SPEAKER, {"continuous_actions": True}, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_twin_matches_its_env_from_10_000_random_states(key, kwargs):
    rng, collisions = np.random.default_rng(1), 0
    with envs_of(key, 100, compiled=True, kwargs=kwargs) as envs:
        real = Joint(pettingzoo.make("parallel", key, **kwargs, max_cycles=10**6))
        twin = twin_class(key)(real)
        real.reset(0)
        for _ in range(100):
            saved = envs.state_dict()
            states = saved[STATE_KEY]["state"]
            for state in states:
                twin.scatter(state, rng)
            assert envs.restore(saved)
            rows = random_rows(envs, rng)
            by_env, step, expected = envs.spec.by_env(rows, envs.masks), envs.step(rows), []
            for state, actions in zip(states, by_env, strict=True):
                twin.impose(state, real)
                expected.append(np.hstack(real.step(actions.values())[:2]))
            found = np.hstack([step.next_observations.view(np.float32), step.rewards])
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
            collisions += np.count_nonzero(np.ptp(step.rewards, axis=1))
    assert key == SPEAKER or collisions > 1000


def test_a_twin_keeps_the_time_limit_and_gives_way_to_what_it_lacks(capsys):
    env = {"id": "simple_spread_v4", "kwargs": {"max_cycles": 4}}
    assert small(env=env).build().step()["episode_length"] == 4
    assert "Training on a compiled twin of mpe/simple_spread-v4" in capsys.readouterr().err
    small(env=env, critic="central", critic_input="state").build()
    assert "because critic_input=state needs its state()" in capsys.readouterr().err
    with pytest.raises(corral.InputError, match=r"does not take env\.kwargs\.radius"):
        small(env={"id": SPREAD, "kwargs": {"radius": 0.5}, "compiled": True}).build()
    with pytest.raises(corral.InputError, match="a team's env with a twin"):
        small(env={"id": "two_step", "compiled": True}).build()


class OneReward(Tag):
    def advance(self, state, actions, rng):
        return 1.0, False


class Nameless(Tag):
    agents = ("twin", "twin")


@pytest.mark.parametrize(
    ("env", "message"), [(OneReward, "array of 2 numbers"), (Nameless, "another name for each")]
)
def test_a_team_that_is_wrongly_written_is_told_so(env, message):
    with pytest.raises(corral.InputError, match=message):
        small(env=env).build()
