"""`log.info` and the success rate, on every kind of env, against figures worked out by hand."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import needs, small, small_a3c, small_replay

import corral

HERE = Path(__file__).resolve()
INFO = ["cost", {"key": "place", "reduce": "last"}]


class Walk(gym.Env):
    """Three steps, which cost 1, 2 and 3 tolls. Only the second tells its place. `reset` misleads."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, toll=1.0):
        self.toll = toll

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, 0 if seed is not None else self.episode + 1
        return np.zeros(1, np.float32), {"cost": 1000.0, "place": 1000.0}

    def step(self, action):
        self.t += 1
        info = {"cost": np.float32(self.toll * self.t), "name": "walk"} | (
            {"place": 7.0} if self.t == 2 else {}
        )
        info |= {"is_success": True} if self.t == 3 and self.episode % 4 == 1 else {}
        return np.float32([self.t]), 0.0, self.t == 3, False, info


def walks(num_envs, mode, toll=1.0):
    return SyncVectorEnv([lambda: Walk(toll)] * num_envs, autoreset_mode=AutoresetMode[mode])


def tensor_walks(num_envs, toll=1.0, mode="NEXT_STEP", tells_final_info=True):
    def tensors(info):
        return {key: torch.as_tensor(info[key]) for key in info if "name" not in key and "final" not in key}

    class Tensors(gym.vector.VectorWrapper):
        def reset(self, **arguments):
            return torch.as_tensor(self.env.reset(**arguments)[0]), {}

        def step(self, actions):
            *results, info = self.env.step(actions.numpy())
            kept = tensors(info)
            if "final_obs" in info:
                kept["final_obs"] = torch.as_tensor(np.stack(info["final_obs"]))
                kept |= {"final_info": tensors(info["final_info"])} if tells_final_info else {}
            return *map(torch.as_tensor, results), kept

    return Tensors(walks(num_envs, mode, toll))


class CompiledWalk(corral.CompiledEnv):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    state_size, info_keys = 1, ("place", "cost")

    def __init__(self, toll=1.0):
        self.toll = toll

    def start(self, state, rng):
        pass

    def advance(self, state, action, rng):
        state[0] += 1
        return 0.0, state[0] == 3

    def info(self, state):
        return 4 + state[0], 1000.0 if state[0] == 0 else self.toll * state[0]


ENVS = {
    "serial": {"id": f"{HERE}:Walk"},
    **{mode.name: {"id": f"{HERE}:walks", "kwargs": {"mode": mode.name}} for mode in AutoresetMode},
    "tensors": {"id": f"{HERE}:tensor_walks"},
    "same-step tensors": {"id": f"{HERE}:tensor_walks", "kwargs": {"mode": "SAME_STEP"}},
    "compiled": {"id": f"{HERE}:CompiledWalk"},
}
MAKERS = {"ppo": small, "a3c": small_a3c, "dqn": lambda **changes: small_replay("dqn", **changes)}


@pytest.mark.parametrize(
    ("name", "env", "workers"),
    [(name, env, 0) for name in ("ppo", "dqn") for env in ENVS] + [(name, "serial", 1) for name in MAKERS],
)
def test_figures_are_those_counted_by_hand_and_hold_no_evaluation(name, env, workers):
    judged = {"episodes": 3, "every_steps": 32, "metric": "cost", "env": {"kwargs": {"toll": 10.0}}}
    run = corral.train(MAKERS[name](env=ENVS[env], workers=workers, log={"info": INFO}, eval=judged))
    rows = run.metrics()
    assert {(row["info_cost"], row["info_place"]) for row in rows} == {(1 + 2 + 3, 7)}
    assert (rows[-1]["eval_cost"], rows[-1]["eval_place"]) == (60, 7)
    assert corral.evaluate(run, episodes=12).mean == 60


@pytest.mark.parametrize("env", [name for name in ENVS if name != "compiled"])
def test_training_rows_show_the_share_of_successes(env):
    row = small(env=ENVS[env], rollout_steps=40).build().step()
    each = row["episodes"] // 2
    assert each >= 10 and row["episode_success"] == len(range(1, each, 4)) / each
    assert "episode_success" not in small().build().step()


def test_a_resets_info_is_not_taken_for_the_last_steps():
    env = {"id": f"{HERE}:tensor_walks", "kwargs": {"mode": "SAME_STEP", "tells_final_info": False}}
    with pytest.raises(corral.InputError, match="final_info"):
        small(env=env, log={"info": INFO}).build().step()


def test_a_resumed_compiled_env_goes_on_with_its_sums():
    run = corral.train(small(env=ENVS["compiled"], log={"info": INFO}, stop={"steps": 32}))
    assert corral.resume(run, stop={"steps": 64}).metrics()[-1]["info_cost"] == 6
    changed = corral.resume(run, stop={"steps": 96}, log={"info": {"key": "cost", "reduce": "last"}})
    assert changed.metrics()[-1]["info_cost"] == 3


@needs("mujoco")
def test_the_real_env_is_stepped_for_its_info():
    env = {"id": "HalfCheetah-v5", "kwargs": {"max_episode_steps": 5}}
    row = small(env=env, log={"info": ["reward_forward", "reward_ctrl"]}).build().step()
    assert row["info_reward_forward"] + row["info_reward_ctrl"] == pytest.approx(row["episode_return"])


def paid(env):
    step = env.step

    def telling(actions):
        *results, _ = step(actions)
        return *results, {agent: {"pay": reward} for agent, reward in results[1].items()}

    env.step = telling
    return env


@needs("multiagent")
def test_a_teams_agents_are_added_up():
    env = {"id": "two_step", "wrappers": [paid]}
    config = small_replay("maddpg", env=env, log={"info": "pay"}, eval={"metric": "pay", "episodes": 2})
    row = corral.train(config).metrics()[-1]
    assert row["eval_pay"] == row["eval_return"]
    assert row["info_pay"] == pytest.approx(row["episode_return"]) and row["episode_return"] > 0


def test_a_key_that_never_comes_draws_a_warning(capsys):
    assert small(env=ENVS["serial"], log={"info": "costs"}).build().step()["info_costs"] == 0
    assert (
        "No step has given info['costs'] so far, so it counts as 0. Did you mean 'cost'?"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"env": ENVS["serial"], "log": {"info": "name"}},
            r"info\['name'\] must be one number, and is 'walk'",
        ),
        ({"env": ENVS["compiled"], "log": {"info": "costs"}}, "lack 'costs'. Did you mean 'cost'"),
        ({"env": {"compiled": True}, "log": {"info": "cost"}}, "gives no info"),
        (
            {"env": {"id": "gymnasium.envs:Pendulum-v1", "compiled": True}, "log.info": "cost"},
            "gives no info",
        ),
        ({"log": {"info": ["cost", "cost"]}}, "two metrics named 'cost'"),
        ({"log": {"info": "length"}}, "two metrics named 'length'"),
        ({"eval": {"metric": "cost"}}, "add it to log.info"),
    ],
)
def test_what_cannot_be_counted_is_refused(changes, message):
    with pytest.raises(corral.InputError, match=message):
        small(**changes).build().step()
