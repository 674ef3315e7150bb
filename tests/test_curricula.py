"""`env.schedule`, and calls into the training envs."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import needs, small, small_a3c, small_replay

import corral

HERE = Path(__file__).resolve()


class Paid(corral.CompiledEnv):
    """One step, which pays the wage that held at its reset."""

    observation_space, action_space, state_size = gym.spaces.Box(-1e6, 1e6, (1,)), gym.spaces.Discrete(2), 1

    def __init__(self):
        self.wage, self.name = -100.0, "paid"

    def start(self, state, rng):
        state[0] = self.wage

    def advance(self, state, action, rng):
        state[0] += 1
        return self.wage, True

    def raise_by(self, amount, times=1):
        self.wage += amount * times
        return os.getpid()

    def meddle(self):
        self.state[0] += 1


def batch(num_envs, kind):
    return {"sync": SyncVectorEnv, "async": AsyncVectorEnv}[kind]([lambda: gym.Wrapper(Paid())] * num_envs)


def paid(**keys):
    return {"id": f"{HERE}:Paid", "kwargs": {}, **keys}


def wages_paid(algorithm):
    """In the next step."""
    episodes = algorithm.collector.episodes
    episodes._recent.clear()
    row = algorithm.step()
    return {reward for reward, _ in episodes._recent}, row


STAGES = {"wage": [[0, 1], [32, -2], [64, 3]]}


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (small, {}),
        (small, {"env.compiled": False, "env.wrappers": ["RecordEpisodeStatistics"]}),
        (small, {"workers": 1}),
        (small_a3c, {}),
        (lambda **keys: small_replay("dqn", **keys), {}),
        (lambda **keys: small_replay("dqn", **keys), {"workers": 1, "env.compiled": False}),
    ],
)
def test_stages_reach_the_envs_that_train(make, changes):
    algorithm = make(env=paid(schedule=STAGES), **changes).build()
    try:
        assert algorithm.envs.call("state")[0][0] == 1
        for wage in 1, -2, 3:
            wages, row = wages_paid(algorithm)
            assert wages == {wage} and row["env_wage"] == wage
    finally:
        algorithm.close()


def test_a_schedule_resumes_where_it_was_and_leaves_evaluation_alone():
    config = small(env=paid(schedule={"wage": {"start": 8, "end": -8, "steps": 128}}), eval={"episodes": 2})
    run = corral.train(config)
    assert run.config == config.replace(name=run.config.name)
    rows = corral.resume(run, stop={"steps": 192}).metrics()
    assert [row["env_wage"] for row in rows] == [8, 4, 0, -4, -8, -8]
    assert rows[-1]["episode_return"] == pytest.approx((4 * 0 - 32 * 4 - 64 * 8) / 100)
    assert rows[-1]["eval_return"] == corral.evaluate(run, episodes=2).mean == -100


def test_gravity_is_set_on_the_real_pendulum_in_place_of_its_twin():
    algorithm = small(env={"schedule": {"g": [[0, 0.0]], "max_torque": [[0, 0.0]]}}).build()
    speeds = algorithm.envs.observations[:, 2]
    algorithm.step()
    np.testing.assert_array_equal(algorithm.envs.observations[:, 2], speeds)
    with pytest.raises(corral.InputError, match=r"twin of Pendulum-v1.*env\.compiled=false"):
        small().build().envs.set_attr("g", 1)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_calls_reach_into_gymnasiums_batches(kind):
    algorithm = small(env={"id": f"{HERE}:batch", "kwargs": {"kind": kind}}).build()
    algorithm.envs.set_attr("wage", 5)
    algorithm.envs.set_attr("name", ["a", "b"])
    algorithm.envs.call("raise_by", 2, times=3)
    assert wages_paid(algorithm)[0] == {11} and algorithm.envs.call("name") == [["a", "b"]] * 2
    algorithm.close()


@needs("multiagent")
def test_a_teams_attribute_is_set_under_its_wrappers():
    config = small_replay("maddpg", env={"id": "simple_spread_v4", "schedule": {"max_cycles": [[0, 4]]}})
    assert config.build().step()["episode_length"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("make", [small, small_a3c, lambda **keys: small_replay("dqn", **keys)])
def test_a_replaced_worker_gets_what_was_set(make):
    algorithm = make(env=paid(compiled=False), workers=2).build()
    try:
        algorithm.step()
        algorithm.envs.set_attr("wage", 7.0)
        pids = algorithm.envs.call("raise_by", 0)
        assert len(pids) == 4 and len(set(pids) - {os.getpid()}) == 2
        os.kill(pids[0], signal.SIGKILL)
        assert algorithm.envs.call("wage") == [7] * 4
        wages, row = wages_paid(algorithm)
        assert wages == {7} and row["worker_restarts"] == 1
    finally:
        algorithm.close()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"wag": [[0, 1]]}, r"env\.schedule: The env has no attribute 'wag'. Did you mean 'wage'"),
        ({"raise_by": [[0, 1]]}, "is a method"),
        ({"wage": [[0, "high"]]}, r"type or text of self\.wage"),
        ({"max_episode_steps": [[0, 5]]}, r"are fixed\. Set env\.compiled=false"),
        ({"wage": 3}, r"env\.schedule\.wage must be a schedule, or \[step, value\] pairs"),
        ({"wage": [[5, 1]]}, "rise from step 0"),
        ({"wage": {"end": 1}}, r"env\.schedule\.wage\.start is required"),
    ],
)
def test_a_dry_run_refuses_what_could_not_be_set(schedule, message):
    from corral import preflight

    with pytest.raises(corral.InputError, match=message):
        preflight.check(small(env=paid(schedule=schedule)))


def test_a_schedule_needs_a_length_and_compiled_state_cannot_be_edited():
    with pytest.raises(corral.InputError, match=r"env\.schedule\.wage needs a length"):
        small(env=paid(schedule={"wage": {"start": 1}}), stop={"steps": None})
    with pytest.raises(corral.InputError, match=r"only start\(\) and advance\(\)"):
        small(env=paid()).build().envs.call("meddle")
