"""Inputs that could leave a control run silently wrong, each with its right result."""

import os
import random
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import assert_same_state, python, small, small_a3c, small_replay, toy, weights
from imageio_ffmpeg import read_frames
from toys import Constant, Party

import corral
from corral.control.config.env import EnvConfig
from corral.control.envs.make import make_local_envs
from corral.control.envs.teams.make import make_team_envs
from corral.control.spaces.normalizers import ObservationNormalizer


class OneStep(gym.Env):
    """Pays its action, and then overwrites it."""

    observation_space = action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, success=None):
        self.info = {} if success is None else {"success": success}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, action[0] = float(action[0]), 0.123
        return np.zeros(1, np.float32), reward, True, False, self.info


def test_logs_hold_the_action_that_was_taken_though_the_env_edits_it():
    logs = pl.read_parquet(corral.record(corral.train(small(env=OneStep)), "logs.parquet", episodes=20))
    assert logs["action"].list.first().to_list() == logs["reward"].to_list()


def test_an_env_may_edit_an_action_that_arrived_read_only():
    """As arrays do from Ray."""

    class Editing(Party):
        def step(self, actions):
            for action in actions.values():
                assert np.isscalar(action) or action.flags.writeable
            return super().step(actions)

    actions = np.float32([[0.5]])
    actions.flags.writeable = False
    with closing(make_local_envs(EnvConfig(id=OneStep), 1, seed=0)) as envs:
        assert envs.step(actions).rewards.tolist() == [0.5]
    with closing(make_team_envs(EnvConfig(id=Editing), 1, 0, with_state=False)) as envs:
        rows = envs.spec.to_env(np.zeros((1, envs.spec.action_width), np.float32), envs.masks)
        rows.flags.writeable = False
        assert envs.step(rows).valid.all()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        *((flag, 0) for flag in ([False, False], np.array([True, False]), {"a": True, "b": False}, [])),
        *((flag, 0) for flag in (0.3, np.nan, "False", torch.tensor([False, True]))),
        *((flag, 1) for flag in ([True, True], np.ones(2), {"a": True}, np.True_, 1, 1.0, np.array([True]))),
    ],
)
def test_success_needs_every_goal(flag, expected, mode):
    def make(num_envs):
        envs = [lambda: OneStep(flag)] * num_envs
        return SyncVectorEnv(envs, autoreset_mode=mode) if mode else OneStep(flag)

    with closing(small(env=make, engine="torch").build()) as algorithm:
        outcomes = algorithm.evaluate(2, seed=0)
    assert outcomes["success_at_end"] == outcomes["success_once"] == [expected] * 2


@pytest.mark.parametrize("array", [np.float32, torch.tensor])
def test_an_entry_that_never_varied_is_not_magnified(array):
    normalizer = ObservationNormalizer(3)
    for _ in range(3):
        normalizer.update(array([[10.1, 0.0, 1.0], [10.1, 0.0, 5.0]]))
    assert normalizer(array([[10.1, 0.0, 5.0]]))[0].tolist() == [0, 0, 1]
    assert normalizer(array([[10.201, 0.01, 3.0]]))[0].tolist() == pytest.approx([0.01, 0.01, 0], abs=1e-6)


@pytest.mark.parametrize("make", [small, small_a3c])
@pytest.mark.parametrize("penalty", [0, -1e6])
def test_one_huge_reward_draws_a_warning(make, penalty, capsys):
    class Once(gym.RewardWrapper):
        owed = penalty

        def reward(self, reward):
            owed, self.owed = self.owed, 0
            return reward + owed

    algorithm = make(env=lambda: Once(Constant()), rollout_steps=256).build()
    while algorithm.steps < 5000:
        algorithm.step()
    assert ("learning may stall" in capsys.readouterr().err) == bool(penalty)


class Dice(Constant):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.rand() + torch.rand(()).item(), *rest


def test_an_env_that_draws_from_the_global_generators():
    def trained(**settings):
        return corral.load_policy(corral.train(small(env=Dice, eval=settings)), "latest").state_dict()

    assert_same_state(trained(episodes=0), trained(episodes=2, every_steps=32))
    algorithm = small(env=Dice).build()
    first = algorithm.evaluate(3, seed=5)
    algorithm.step()
    assert algorithm.evaluate(3, seed=5) == first != algorithm.evaluate(3, seed=6)


@pytest.mark.parametrize("name", ["ppo", "a3c", "dqn", "sac", "maddpg"])
def test_a_parameter_that_is_frozen_during_a_run_stays(name, engine):
    config = {"ppo": small, "a3c": small_a3c}.get(name, lambda: small_replay(name))()
    algorithm = config.replace(engine=engine).build()
    algorithm.step(), algorithm.step()
    frozen, *others = [weight for weight in algorithm.policy.network.parameters() if weight.ndim == 2]
    before = [weight.detach().clone() for weight in (frozen, others[0])]
    frozen.requires_grad_(False)
    algorithm.step()
    assert torch.equal(frozen, before[0]) and not torch.equal(others[0], before[1])


def test_a_temperature_that_is_frozen_during_a_run_stays(engine):
    sac = small_replay("sac", engine=engine).build()
    before = [sac.step()["entropy_coef"] for _ in range(2)][-1]
    sac.log_entropy_coef.requires_grad_(False)
    assert sac.step()["entropy_coef"] == before != 1


@pytest.mark.parametrize(("name", "changes"), [("sac", {}), ("maddpg", {"critic_input": "state"})])
def test_critics_and_temperature_come_with_init_from(name, changes):
    config, trained = small_replay(name, lr=0.01, **changes), []

    class Keep(corral.Callback):
        def on_start(self, run, algorithm):
            trained.append(algorithm)

    run = corral.train(config, callbacks=[Keep()])
    first, second = trained[0].state_dict(), config.replace(init_from=run, seed=1).build().state_dict()
    for network, saved in first["trainees"].items():
        assert_same_state(second["trainees"][network]["weights"], saved["weights"])
        assert second["trainees"][network]["optimizer"]["count"] == 0
    assert_same_state(second.get("state_normalizers"), first.get("state_normalizers"))


def test_init_from_keeps_a_fixed_temperature_and_says_when_critics_do_not_fit(capsys):
    run = corral.train(small_replay("sac", lr=0.01))
    fixed = small_replay("sac", init_from=run, entropy_coef=0.3, tune_entropy_coef=False).build()
    assert fixed.entropy_coef.item() == pytest.approx(0.3) and "warning" not in capsys.readouterr().err
    team = corral.train(small_replay("maddpg"))
    twins = small_replay("maddpg", init_from=team, twin_critics=True).build()
    assert "init_from holds no critics of this shape" in capsys.readouterr().err
    assert torch.equal(weights(twins.policy), weights(corral.load_policy(team)))
    for file in run.path.glob("checkpoints/*/training.*"):
        file.unlink()
    small_replay("sac", init_from=run).build()
    assert "init_from holds no critics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dqn rollout_steps=1e9", "rollout_steps times"),
        ("ppo rollout_steps=1e9", "rollout_steps times"),
        ("ppo epochs=1e9", "epochs must be at most"),
        ("sac model.hidden=[16384,16384,16384,16384,16384,16384]", "1,342,177,280 weights"),
        ("ppo model.convolutions=[[4096,64,1],[4096,64,1]]", "over the limit"),
    ],
)
def test_sizes_that_could_never_run_are_refused(words, message, cli):
    status, _, err = cli("train", *words.split(), "env=CartPole-v1", "--dry-run")
    assert status == 2 and message in err


def test_text_observations_flatten_alike_in_every_process():
    code = """
from gymnasium.spaces import Text
from corral.control.spaces.observations import ObservationCodec
print(ObservationCodec(Text(4)).flatten("ab1").tolist())
"""
    assert len({python(code, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "123"}) == 1


def test_kernels_run_as_python_for_a_debugger():
    code = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from helpers import small, small_a3c, small_replay
replaying = [small_replay(name, updates_per_step=0.05) for name in ("dqn", "sac", "maddpg")]
for config in [small(epochs=1), small_a3c(), *replaying]:
    algorithm = config.build()
    row = [algorithm.step() for _ in range(2)][-1]
    print(row["engine"], row["loss"])
"""
    plain, compiled = (python(code, env=os.environ | {"NUMBA_DISABLE_JIT": flag}).split() for flag in "10")
    assert plain[::2] == ["fused"] * 5
    assert np.float64(plain[1::2]) == pytest.approx(np.float64(compiled[1::2]), rel=1e-3)


PAINTER = """
import os
import numpy as np
from toys import Constant

RENDERER = os.environ.get("MUJOCO_GL")  # As dm_control reads it, once.

class Painter(Constant):
    def __init__(self, render_mode=None):
        super().__init__()

    def render(self):
        draws = RENDERER and os.environ["SDL_VIDEODRIVER"] != "dummy"  # As highway-env decides.
        return np.full((16, 16, 3), 200 if draws else 0, np.uint8)
"""


@pytest.mark.parametrize("driver", [None, "dummy"])
def test_a_video_has_a_picture_or_a_warning(driver, cli, monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if driver:
        monkeypatch.setenv("SDL_VIDEODRIVER", driver)
    Path("painter.py").write_text(PAINTER)
    corral.train(small(env=toy("Constant")), "run")
    status, _, err = cli("eval", "run", "env=painter.py:Painter", "--episodes", 1, "--video", "video.gif")
    _, frame, *_ = read_frames("video.gif")
    assert status == 0 and any(frame) == (not driver) and ("is black" in err) == bool(driver)
