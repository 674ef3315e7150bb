"""The compiled twins of Gymnasium's envs, and when `env.compiled` uses them."""

import dataclasses
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from helpers import assert_same_state, needs, small, toy
from scipy.stats import ks_2samp
from stored import FIXTURES

import corral
from corral import InputError
from corral.control.config.env import EnvConfig
from corral.control.envs.compiled.batch import STATE_KEY, CompiledEnvs
from corral.control.envs.compiled.choice import TWINS, twin_class
from corral.control.envs.compiled.twins.base import difference
from corral.control.envs.make import make_local_envs

SLOW = pytest.mark.slow
RUNNER = {
    "forward_reward_weight": 2,
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.02,
    "exclude_current_positions_from_observation": False,
}
HEALTH = {"healthy_reward": 3, "healthy_z_range": [1.0, 1.5], "healthy_angle_range": [-0.5, 0.1]}
ARGUMENTS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3}),
    ("MountainCar-v0", {"goal_velocity": 0.04}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.04}),
    ("HalfCheetah-v5", RUNNER | {"frame_skip": 2}),
    ("Hopper-v4", RUNNER | HEALTH | {"healthy_state_range": [-5, 5]}),
    ("Hopper-v5", RUNNER | HEALTH | {"healthy_state_range": [-5, 5]}),
    ("Walker2d-v4", HEALTH | {"terminate_when_unhealthy": False}),
    ("Walker2d-v5", HEALTH | {"terminate_when_unhealthy": False}),
]


def case(env_id, *values, marks=()):
    extras = ["mujoco"] if TWINS[env_id].twin.startswith("runners") else []
    return pytest.param(env_id, *values, marks=[needs(*extras), *marks], id=env_id)


def envs_of(env_id, count=2, seed=0, **keys):
    return closing(make_local_envs(EnvConfig(id=env_id, **keys), count, seed))


def play(envs, steps, seed=0):
    rng, codec = np.random.default_rng(seed), envs.action_codec
    return [envs.step(codec.to_env(codec.uniform(rng, envs.masks))) for _ in range(steps)]


@pytest.mark.parametrize("env_id", [case(own, marks=[SLOW] * (own != "CartPole-v1")) for own in TWINS])
def test_a_compiled_twin_matches_its_env_from_10_000_random_states(env_id):
    real, rng = gym.make(env_id).unwrapped, np.random.default_rng(1)
    twin, found, expected = twin_class(env_id)(real), [], []
    with envs_of(env_id, 100, compiled=True) as envs:
        for _ in range(100):
            saved = envs.state_dict()
            states = saved[STATE_KEY]["state"]
            for state in states:
                twin.scatter(state, rng)
            assert envs.restore(saved)
            actions = envs.action_codec.to_env(envs.action_codec.uniform(rng, envs.masks))
            step = envs.step(actions)
            found.append(np.column_stack([step.next_observations, step.rewards, step.terminated]))
            for state, action in zip(states, actions, strict=True):
                real.reset()
                twin.impose(state, real)
                expected.append(np.hstack(real.step(action)[:3]))
    np.testing.assert_allclose(np.concatenate(found), expected, rtol=1e-6, atol=1e-6)
    endings = np.array(expected)[:, -1].sum()
    assert endings == 0 if env_id.startswith(("Pendulum", "HalfCheetah")) else 200 < endings < 9_800


@pytest.mark.parametrize("env_id", [case(own, marks=[SLOW] * (own != "CartPole-v1")) for own in TWINS])
def test_a_compiled_twin_starts_its_episodes_as_its_env_does(env_id):
    real = gym.make(env_id)
    real.reset(seed=0)
    expected = np.array([real.reset()[0] for _ in range(10_000)], np.float32)
    with envs_of(env_id, 100, compiled=True, kwargs={"max_episode_steps": 1}) as envs:
        found = np.concatenate([play(envs, 1) and envs.observations for _ in range(100)])
    for own, theirs in zip(found.T, expected.T, strict=True):
        assert ks_2samp(own, theirs).pvalue > 1e-4
    varies = expected.std(axis=0) > 0
    np.testing.assert_allclose(np.corrcoef(found.T[varies]), np.corrcoef(expected.T[varies]), atol=0.06)


@pytest.mark.parametrize(
    ("env_id", "kwargs"), [case(own, {}) for own in TWINS] + [case(*own) for own in ARGUMENTS]
)
def test_a_twins_equations_follow_its_envs_arguments(env_id, kwargs):
    real = gym.make(env_id, **kwargs).unwrapped
    assert set(kwargs) <= set(twin_class(env_id).arguments)
    assert difference(twin_class(env_id)(real), real, 150) is None


@pytest.mark.parametrize(("kwargs", "limit"), [({}, 200), ({"max_episode_steps": 7}, 7)])
def test_a_twin_keeps_the_time_limit_which_is_no_ending(kwargs, limit):
    with envs_of("Pendulum-v1", compiled=True, kwargs=kwargs) as envs:
        steps = play(envs, 2 * limit)
    assert [t + 1 for t, step in enumerate(steps) if step.ended.any()] == [limit, 2 * limit]
    assert not any(step.terminated.any() for step in steps)
    rewards = sum(step.rewards for step in steps[limit:])
    assert [(own.reward, own.length) for own in steps[-1].episodes] == [(own, limit) for own in rewards]


@SLOW
@needs("mujoco")
def test_mujoco_twins_step_on_threads_and_resume_exactly():
    def run(envs, index):
        return [envs.table.step(index) for _ in range(300)]

    with envs_of("Hopper-v5", compiled=True) as envs, envs_of("Hopper-v5", seed=9) as resumed:
        play(envs, 15)
        assert resumed.restore(envs.state_dict())
        envs.table.actions[:] = resumed.table.actions[:] = [[0.3, -0.2, 0.9], [-0.5, 0.1, 0.2]]
        with ThreadPoolExecutor(2) as pool:
            assert not np.any(list(pool.map(run, [envs, envs], range(2))))
        assert not np.any([run(resumed, index) for index in range(2)])
        assert_same_state(envs.state_dict(), resumed.state_dict())


def with_another_gravity(monkeypatch):
    def init(self, original=CartPoleEnv.__init__):
        original(self)
        self.gravity = 9.9

    monkeypatch.setattr(CartPoleEnv, "__init__", init)


def registered_with(**changes):
    spec = dataclasses.replace(gym.spec("CartPole-v1"), **changes)
    return lambda monkeypatch: monkeypatch.setitem(gym.registry, spec.id, spec)


WRAPPER = gym.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=0.5)


@pytest.mark.parametrize(
    ("prepare", "kwargs", "reason"),
    [
        (None, {"render_mode": "rgb_array"}, "its twin does not take env.kwargs.render_mode"),
        (with_another_gravity, {}, "its twin gives another observation than the installed env"),
        (registered_with(entry_point=PendulumEnv), {}, "it is not registered as Gymnasium registers it"),
        (registered_with(additional_wrappers=(WRAPPER,)), {}, "it is wrapped in ClipReward"),
    ],
)
def test_auto_steps_the_real_env_and_says_why_and_true_refuses(prepare, kwargs, reason, monkeypatch, capsys):
    if prepare:
        prepare(monkeypatch)
    with closing(small(env={"id": "CartPole-v1", "kwargs": kwargs, "num_envs": 1}).build()) as ppo:
        assert not isinstance(ppo.envs, CompiledEnvs)
    assert f"CartPole-v1 runs as Python, not compiled, because {reason}." in capsys.readouterr().err
    with pytest.raises(InputError, match=reason):
        envs_of("CartPole-v1", 1, compiled=True, kwargs=kwargs)


@pytest.mark.parametrize(
    ("env", "is_twin"),
    [({}, True), ({"compiled": True}, True), ({"compiled": False}, False), (toy("pendulum"), False)],
)
def test_a_twin_is_used_only_for_an_id_and_is_announced(env, is_twin, capsys):
    with closing(small(env=env, engine="torch").build()) as ppo:
        assert isinstance(ppo.envs, CompiledEnvs) == is_twin
    assert ("compiled twin of Pendulum-v1" in capsys.readouterr().err) == is_twin


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ppo env=FrozenLake-v1 env.compiled=true", "needs a corral.CompiledEnv"),
        ("ppo env=CartPole-v1 env.compiled=fast", "must be auto, true or false"),
        ("ppo env=CartPole-v1 env.compiled=true env.kwargs.nope=1", "unexpected keyword argument 'nope'"),
        ("ppo env=CartPole-v1 env.partial_resets=false", "is for ManiSkill"),
    ],
)
def test_bad_keys_are_refused(words, message, cli):
    outcome = cli("train", *words.split())
    assert outcome.status == 2 and message in outcome.err


@needs("ope", "video")
def test_evaluation_video_and_recording_play_the_real_env(monkeypatch):
    played = []

    def step(self, action, original=PendulumEnv.step):
        played.append(isinstance(self, PendulumEnv))
        return original(self, action)

    config = small(env={"compiled": True, "kwargs": {"max_episode_steps": 3}}, eval={"episodes": 1})
    run = corral.train(config)
    with closing(config.build()) as ppo:
        monkeypatch.setattr(PendulumEnv, "step", step)
        ppo.step()
        assert len(played) == 0
        ppo.evaluate(2, seed=0)
        assert len(played) == 6
    corral.evaluate(run, episodes=1, video="film.gif")
    assert len(played) == 12
    corral.record(run, "logs.parquet", episodes=1)
    assert len(played) == 15


def test_a_run_that_was_stored_without_the_key_resumes_on_the_real_env(capsys):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    assert corral.resume("ppo", stop={"steps": 128}).config.env.compiled is False
    assert "twin" not in capsys.readouterr().err
    assert corral.resume(corral.train(small()), stop={"steps": 128}).config.env.compiled == "auto"
