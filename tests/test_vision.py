"""Images, alone and beside vectors, and Atari."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import small, small_a3c, toy
from hypothesis import given
from hypothesis import strategies as st
from toys import Spot, Strict

import corral
from corral import InputError, preflight
from corral.control.config.model import ModelConfig
from corral.control.envs.make import make_local_envs
from corral.control.networks.vision import Vision, _FoldedConv2d
from corral.control.spaces.observations import ObservationCodec
from corral.control.spaces.preprocessor import unpack_pixels


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "to_channels_last"),
    [
        ((9, 11), lambda x: x[..., None]),
        ((9, 11, 3), lambda x: x),
        ((4, 9, 11), lambda x: x.transpose(1, 2, 0)),
        ((8, 8, 12), lambda x: x),
        ((12, 8, 8), lambda x: x.transpose(1, 2, 0)),
        ((2, 9, 11, 3), lambda x: np.concatenate(list(x), axis=2)),
        ((2, 3, 9, 11), lambda x: x.reshape(6, 9, 11).transpose(1, 2, 0)),
    ],
)
def test_frames_stay_bytes_with_their_channels_last(shape, to_channels_last):
    space = picture(*shape)
    frame, codec = space.sample(), ObservationCodec(space)
    expected = to_channels_last(frame)
    assert codec.images[0][1:4] == expected.shape
    np.testing.assert_array_equal(codec.flatten(frame), expected.ravel(), strict=True)


def test_a_row_holds_floats_and_pixels_exactly():
    parts = {"a": picture(3, 5, 5), "b": spaces.Box(-9, 9, (2,)), "c": spaces.Box(0, 1, (2, 3, 3))}
    space = spaces.Dict({**parts, "d": spaces.Box(0, 1, (3, 3, 1), bool), "e": spaces.Discrete(3)})
    codec, item = ObservationCodec(space), space.sample()
    rows = np.stack([codec.flatten(item)] * 2)
    floats = [*item["b"], *item["c"].transpose(1, 2, 0).flat, *np.eye(3)[item["e"]]]
    expected = np.float32([*floats, *item["a"].transpose(1, 2, 0).ravel() / 255, *item["d"].flat])
    assert rows.nbytes == 2 * (4 * 23 + 75 + 9) and [image.start for image in codec.images] == [2, 23, 98]
    for count in (1, 2):
        np.testing.assert_allclose(unpack_pixels(torch.from_numpy(rows[:count]), codec)[-1], expected, 1e-6)
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        codec.flatten({**item, "a": item["a"] / 255})


layer = st.tuples(
    st.just(2), st.integers(3, 7) | st.tuples(st.integers(3, 7), st.integers(3, 7)), st.integers(1, 3)
)


@given(st.integers(3, 90), st.integers(3, 90), st.none() | st.lists(layer, min_size=1, max_size=4))
def test_any_stack_on_any_size_sees_every_pixel(height, width, convolutions):
    codec = ObservationCodec(picture(height, width, 1))
    vision = Vision(codec, ModelConfig(convolutions=convolutions, image_features=None))
    for parameter in vision.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    inputs = torch.ones(1, codec.size, requires_grad=True)
    features = vision(inputs)
    features.sum().backward()
    assert features.shape == (1, vision.outputs) and (inputs.grad > 0).all()


@given(st.integers(2, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 5), st.integers(0, 2))
def test_folding_columns_changes_no_sum_and_no_gradient(stride, strides, spare, height, padding):
    torch.manual_seed(0)
    folded = _FoldedConv2d(3, 2, (height, stride * strides), stride, (padding, 0)).double()
    maps = torch.randn(2, 7, stride * (strides + spare), 3).double().permute(0, 3, 1, 2).requires_grad_()
    results = []
    for output in folded(maps), torch.conv2d(maps, folded.weight, folded.bias, stride, (padding, 0)):
        results.append((output, torch.autograd.grad(output.square().sum(), [maps, *folded.parameters()])))
    torch.testing.assert_close(*results)


def test_the_default_for_atari_is_the_nature_network_channels_last():
    def env():
        return Strict(picture(4, 84, 84), spaces.Discrete(6))

    algorithm = small(env=env, model={"hidden": []}, rollout_steps=2).build()
    algorithm.step()
    network = algorithm.policy.network
    assert sum(p.numel() for p in network.parameters()) == 8_224 + 32_832 + 36_928 + 1_606_144 + 7 * 513
    assert network.vision.stacks[0][2].weight.is_contiguous(memory_format=torch.channels_last)
    assert algorithm.collector.sample()[0].observations.dtype == np.uint8


@pytest.mark.parametrize(("flip", "steps"), [(False, 2_000), (True, 6_000)])
def test_ppo_learns_from_pixels(flip, steps):
    model = {"convolutions": [[8, [3, 3], 2], [8, 3, 2]], "image_features": 16, "hidden": [32]}
    config = small(env={**toy("Spot", flip=flip), "num_envs": 16}, model=model, lr=4e-3, minibatch_size=64)
    run = corral.train(
        config.replace(stop={"steps": steps}, epochs=4, entropy_coef=0.02, clip=0.2, gae_lambda=0.95)
    )
    assert corral.evaluate(run).mean > 0.9
    policy, env = corral.load_policy(run), Spot(flip)
    assert sum(policy.act(env.reset(seed=seed)[0]) == env.answer for seed in range(30)) > 25


def test_pixels_lose_their_own_mean_and_share_one_scale():
    algorithm = small(env=toy("Spot", flip=True), model={"image_features": 4}).build()
    rollout, sightings = algorithm.collector.sample()
    algorithm.collector.record(sightings)
    algorithm.collector._update_normalizers()
    rows = rollout.observations.reshape(32, -1)
    inputs, pixels = algorithm.policy.preprocessor.to_tensor(rows).numpy(), rows[:, 4:] / 255
    expected = (pixels - pixels.mean(axis=0)) / np.sqrt(pixels.var(axis=0).mean() + 1e-4)
    np.testing.assert_allclose(inputs[:, 1:], expected.clip(-10, 10), atol=1e-4)
    assert (inputs[:, 0].mean(), inputs[:, 0].std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("model", [{"convolutions": []}, {"lstm": 4, "image_features": 8}])
def test_a3c_reads_images_flat_or_with_memory(model):
    run = corral.train(small_a3c(env=toy("Spot", flip=True), model=model))
    policy = corral.load_policy(run)
    assert len(policy.network.vision.stacks) == ("lstm" in model)
    assert policy.act(Spot(flip=True).reset(seed=0)[0]) in Spot.action_space


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"convolutions": [[8, 3, 2]]}}, "the env gives no image"),
        ({"model": {"convolutions": [], "image_features": 8}, "env": toy("Spot")}, "convolutions is empty"),
        ({"model": {"convolutions": [8, 3, 2]}}, r"must be \[channels, kernel, stride\]"),
        ({"model": {"convolutions": [[8, 0, 2]]}}, r"must be \[channels, kernel, stride\]"),
        ({"engine": "fused", "env": toy("Spot")}, "reads no images"),
        ({"env": {"id": "ALE/Pong-v5", "kwargs": {"reward_clipping": True}}}, "clip_rewards=true"),
        ({"env": "ALE/Pnog-v5"}, "Did you mean 'ALE/Pong-v5'"),
        ({"env": {"id": "ALE/Pong-v5", "kwargs": {"life_loss_info": True}}}, "episodic_life=true"),
        ({"env": "Pong-v4"}, "Use ALE/Pong-v5"),
    ],
)
def test_a_dry_run_refuses_what_cannot_work(changes, message):
    with pytest.raises(InputError, match=message):
        preflight.check(small(**changes))


def test_a_games_autoreset_mode_does_not_reach_other_vector_envs():
    config = small(env={"id": "ALE/Pong-v5", "kwargs": {"autoreset_mode": "SameStep"}})
    with closing(make_local_envs(config.env, 1, seed=0)) as envs:
        assert envs.first_env().metadata["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
        assert "autoreset_mode" not in gym.vector.VectorEnv().metadata


@pytest.mark.parametrize("episodic_life", [False, True])
def test_atari_reports_the_score_of_the_whole_game(episodic_life):
    import ale_py  # noqa: F401

    settings = {"noop_max": 0, "repeat_action_probability": 0, "use_fire_reset": False}
    env = {"id": "ALE/SpaceInvaders-v5", "kwargs": {**settings, "episodic_life": episodic_life}}
    with closing(make_local_envs(small(env=env).env, 1, seed=0)) as envs:
        assert envs.observations.shape == (1, 84 * 84 * 4) and envs.observations.dtype == np.uint8
        steps = [envs.step(np.ones(1, int))]
        while not steps[-1].episodes:
            steps.append(envs.step(np.ones(1, int)))

    game, score, is_over = gym.make("ALE/SpaceInvaders-v5", repeat_action_probability=0), 0, False
    game.reset(seed=0)
    while not is_over:
        _, reward, is_over, _, _ = game.step(1)
        score += reward
    assert steps[-1].episodes[0].reward == score > 100
    assert sum(step.terminated[0] for step in steps) == (3 if episodic_life else 1)


@pytest.mark.parametrize("recipe", ["a3c-pong", "ppo-pong"])
def test_the_pong_recipes_train_and_their_policies_play(recipe):
    quick = {
        "workers": 0,
        "env.num_envs": 2,
        "rollout_steps": 4,
        "stop.steps": 8,
        "eval.max_episode_steps": 5,
    }
    run = corral.train(corral.load_config(recipe, **quick, **{"eval.episodes": 1}))
    policy = corral.load_policy(run)
    assert run.metrics()[-1]["eval_length"] == 5
    assert policy.act(policy.observation_space.sample()) in spaces.Discrete(6)
