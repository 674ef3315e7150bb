"""ManiSkill, on the real simulator."""

import io
import os
import subprocess
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from helpers import CORRAL, small
from pretend import accelerator

import corral
from corral.control.config.env import EnvConfig
from corral.control.envs.make import make_local_envs
from corral.control.envs.simulators import maniskill


@pytest.fixture(scope="module")
def simulator():
    try:
        make_local_envs(EnvConfig(id="PushCube-v1"), 1, 0).close()
    except corral.InputError as error:
        if os.environ.get("CORRAL_TEST_ALL"):
            raise
        pytest.skip(str(error).partition(". ")[0] + ": see docs/robots.md")


def put_cube_on_goal(envs, index):
    task = envs.first_env().simulators[index].unwrapped
    position = task.goal_region.pose.p.clone()
    position[:, 2] = task.cube_half_size
    task.obj.set_pose(type(task.obj.pose).create_from_pq(position))


@pytest.mark.parametrize(
    ("keys", "ends", "terminates"),
    [
        ({}, True, True),
        ({"bootstrap_on_success": True}, True, False),
        ({"partial_resets": False}, False, False),
    ],
)
def test_success_resets_only_its_own_env(simulator, keys, ends, terminates):
    with closing(make_local_envs(EnvConfig(id="PushCube-v1", **keys), 2, 0)) as envs:
        put_cube_on_goal(envs, 1)
        step = envs.step(np.zeros((2, 8), np.float32))
    assert step.ended.tolist() == [False, ends] and step.terminated.tolist() == [False, terminates]
    assert step.rewards[1] == 1 > step.rewards[0]
    assert (step.next_observations != envs.observations).any(1).tolist() == [False, ends]
    assert bool(envs.advice) == terminates


def test_evaluation_plays_on_after_success_and_tells_the_two_kinds_apart(simulator):
    with closing(make_local_envs(EnvConfig(id="PushCube-v1", kwargs={"max_episode_steps": 4}), 3, 0)) as envs:
        envs.prepare_to_evaluate()
        task = envs.first_env().simulators[1].unwrapped
        start, still = (
            type(task.obj.pose).create(task.obj.pose.raw_pose.clone()),
            np.zeros((3, 8), np.float32),
        )
        put_cube_on_goal(envs, 0), put_cube_on_goal(envs, 1)
        assert not envs.step(still).episodes
        task.obj.set_pose(start)
        episodes = [envs.step(still) for _ in range(3)][-1].episodes
    assert [(e.length, e.success_once, e.success) for e in episodes] == [(4, 1, 1), (4, 1, 0), (4, 0, 0)]


@pytest.mark.slow
def test_a_plain_id_trains_repeatably_and_points_to_the_recipe(simulator, capfd):
    env = {"id": "PushCube-v1", "kwargs": {"max_episode_steps": 5}}
    rows = []
    for number in range(2):
        with closing(small(env=env).build()) as algorithm:
            outcomes = algorithm.evaluate(2, 0) if number else None  # It must not disturb training.
            torch.rand(number)
            rows.append(algorithm.step())
    assert rows[0]["episode_return"] == rows[1]["episode_return"] and rows[0]["episodes"] == 6
    assert outcomes["success_once"] == outcomes["success_at_end"] == [0, 0]
    assert len(set(outcomes["return"])) == 2 and maniskill.ADVICE in capfd.readouterr().err


def test_the_recipe_trains_in_a_worker(simulator):
    small_run = {
        "workers.count": 1,
        "env.num_envs": 1,
        "stop.steps": 50,
        "rollout_steps": 50,
        "eval.episodes": 1,
    }
    (row,) = corral.train(corral.load_config("ppo-pushcube", **small_run), "run").metrics()
    assert row["episodes"] == 1 and row["eval_length"] == 50 and row["eval_success_once"] == 0


@pytest.mark.slow
def test_a_camera_is_read_as_an_image(simulator):
    cameras = {"obs_mode": "rgb", "sensor_configs": {"width": 32, "height": 32, "shader_pack": "minimal"}}
    config = small(env={"id": "PushCube-v1", "num_envs": 1, "kwargs": cameras}, rollout_steps=3)
    with closing(config.build()) as algorithm:
        (image,) = algorithm.policy.preprocessor.codec.images
        assert image[1:] == (32, 32, 3, 255) and algorithm.step()["updates"] == 2
        assert algorithm.envs.rows[0, -3072:].float().std() > 10


@pytest.mark.slow
def test_a_missing_vulkan_device_gets_the_fix(simulator):
    blind = {**os.environ, "VK_ICD_FILENAMES": "none.json"}
    done = subprocess.run([*CORRAL, "train", "ppo-pushcube"], env=blind, capture_output=True, text=True)
    assert done.returncode == 2 and "mesa-lavapipe" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("task", "wrapper", "width"),
    [("PushCube-v1", "CPUGymWrapper", 8), ("TwoRobotPickCube-v1", "FlattenActionSpaceWrapper", 16)],
)
def test_maniskills_own_wrappers_are_understood(simulator, task, wrapper, width):
    from mani_skill.utils import wrappers

    make = maniskill.maker(gymnasium.spec(task), 1, {"max_episode_steps": 2}, "cpu")
    with closing(make_local_envs(EnvConfig(id=lambda: getattr(wrappers, wrapper)(make())), 1, 0)) as envs:
        steps = [envs.step(np.zeros((1, width), np.float32)) for _ in range(2)]
    assert envs.action_codec.width == width and [step.ended[0] for step in steps] == [False, True]


def test_missing_assets_get_the_command_that_downloads_them(simulator, monkeypatch):
    from mani_skill.utils.assets import is_data_source_downloaded

    if is_data_source_downloaded("ycb"):
        pytest.skip("This machine has the assets.")
    monkeypatch.delenv("MS_SKIP_ASSET_DOWNLOAD_PROMPT", raising=False)  # It would download without asking.
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with pytest.raises(corral.InputError, match="download_asset PickSingleYCB-v1"):
        make_local_envs(EnvConfig(id="PickSingleYCB-v1"), 1, 0)


def test_partial_resets_are_only_for_robots():
    with pytest.raises(corral.InputError, match="for ManiSkill"):
        small(env={"partial_resets": False}).build()


def test_a_task_that_needs_a_renderer_for_its_states_starts(simulator):
    with closing(make_local_envs(EnvConfig(id="PushT-v1"), 2, 0)) as envs:
        assert envs.step(np.zeros((2, envs.spec.action_width), np.float32)).valid.all()


def test_pixels_from_a_gpu_join_the_state_of_a_simulator_on_the_cpu(simulator):
    class OnGPU(gymnasium.ObservationWrapper):
        def observation(self, observation):
            return {**observation, "rgb": observation["rgb"].to("cuda")}

    def make():
        from mani_skill.utils.wrappers import FlattenRGBDObservationWrapper

        cameras = {"width": 8, "height": 8}
        env = gymnasium.make("PushCube-v1", obs_mode="rgb", render_backend="cpu", sensor_configs=cameras)
        return OnGPU(FlattenRGBDObservationWrapper(env, depth=False))

    with accelerator("cuda"), closing(make_local_envs(EnvConfig(id=make), 1, 0)) as envs:
        assert envs.step(np.zeros((1, envs.spec.action_width), np.float32)).next_observations.any()
