"""ONNX files, read in a process without torch or Corral, and videos."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import python, small, small_a3c, small_replay, toy
from imageio_ffmpeg import read_frames
from onnxruntime import InferenceSession

import corral

PLAY = """
import pickle, sys
import onnxruntime
results = {}
for file, steps in pickle.load(open("given", "rb")).items():
    session, carried, results[file] = onnxruntime.InferenceSession(file), {}, []
    for inputs in steps:
        action, *memory = session.run(None, inputs | carried)
        carried = {"memory": memory[0]} if memory else {}
        results[file].append(action)
assert not {"torch", "corral"} & sys.modules.keys()
pickle.dump(results, open("results", "wb"))
"""


def draw(space, count=1000):
    many = batch_space(space, count)
    many.seed(0)
    return many.sample()


def test_exports_act_as_their_policies_do_without_torch(cli):
    configs = {
        "ppo": small(env=toy("strict", observations="nested", actions="box"), lr=0.1),
        "a3c": small_a3c(env=toy("Spot", flip=True), model={"lstm": 6, "image_features": 8}),
        "dqn": small_replay("dqn", env=toy("Masked"), normalize_observations=True),
        "sac": small_replay("sac"),
        "td7": small_replay("td7"),
        "layer_norm": small_replay("sac", model={"activation": "elu", "layer_norm": True}),
        "maddpg": small_replay("maddpg"),
        "masked": small(env=toy("Masked", source="observation", sizes=[3, 4])),
    }
    given, expected, rng = {}, {}, np.random.default_rng(0)
    for name, config in configs.items():
        policy = corral.load_policy(corral.train(config, name))
        status, out, err = cli("export", name, "--out", f"{name}.onnx")
        assert status == 0, err
        actors = {f"{name}.{agent}.onnx": own for agent, own in getattr(policy, "agents", {}).items()}
        actors = actors or {f"{name}.onnx": policy}
        assert sorted(out.split()) == sorted(actors)
        for file, actor in actors.items():
            raw, mask = draw(actor.observation_space), None
            if actor.mask_source:
                choices = [rng.random((1000, size)).argsort(1) < 2 for size in actor.actions.sizes]
                mask = np.concatenate(choices, 1)
            if actor.mask_source == "observation":
                raw["action_mask"], mask = mask.astype(raw["action_mask"].dtype), None
            inputs = dict(raw) if isinstance(raw, dict) else {"obs": raw}
            if name == "ppo":
                inputs = {
                    "z.0": raw["z"][0],
                    "z.1": raw["z"][1],
                    "a.grid": raw["a"]["grid"],
                    "a.x": raw["a"]["x"],
                }
            if mask is not None:
                inputs["action_mask"] = mask
            if actor.is_recurrent:
                inputs["memory"] = np.zeros((1000, 12), np.float32)
            given[file], expected[file] = [inputs] * 3, [actor.act(raw, mask=mask) for _ in range(3)]
    given["sac.onnx"].append({"obs": given["sac.onnx"][0]["obs"][:1]})
    expected["sac.onnx"].append(expected["sac.onnx"][0][:1])
    Path("given").write_bytes(pickle.dumps(given))
    python(PLAY)
    for file, results in pickle.loads(Path("results").read_bytes()).items():
        for actions, wanted in zip(results, expected[file], strict=True):
            np.testing.assert_allclose(actions, wanted, rtol=1e-4, atol=1e-4, strict=True, err_msg=file)
    assert [file for file, steps in expected.items() if len(np.unique(steps[0])) == 1] == []


class TwoFaced(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.compiler.is_exporting()


def test_an_export_that_differs_from_its_policy_is_not_written(tmp_path):
    run = corral.train(small(model={"network": TwoFaced, "hidden": [64, 64]}), "run")
    with pytest.raises(corral.CorralError, match="disagrees with the policy"):
        corral.export(run, "policy.onnx", network=TwoFaced)
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "run", "--out", "policy.pt"], "policy.onnx"),
        (["export", "run", "--out", "taken.onnx"], "already exists"),
        (["export", "run", "--out", "p.onnx", "--merge-lora"], "for language models"),
        (["export", "run", "--out", "p.onnx"], "cannot be a tensor"),
        (["eval", "run", "--video", "v.avi"], ".mp4 or .gif"),
        (["eval", "run", "--video", "v.gif"], "draws no picture"),
    ],
)
def test_bad_requests_write_nothing(cli, tmp_path, arguments, message):
    corral.train(small(env=toy("strict", observations="text")), "run")
    Path("taken.onnx").write_text("mine")
    status, _, err = cli(*arguments)
    assert status == 2 and message in err
    assert {path.name for path in tmp_path.iterdir()} == {"run", "taken.onnx"}


@pytest.mark.parametrize(
    ("make", "file", "size"),
    [
        (lambda: small(env="CartPole-v1"), "v.gif", (600, 400)),
        (lambda: small_replay("maddpg", env="simple_spread_v4"), "v.mp4", (700, 700)),
        (
            lambda: small(env="ALE/Pong-v5", model={"image_features": 8}, stop={"steps": 1}),
            "v.MP4",
            (160, 210),
        ),
    ],
)
def test_a_video_has_a_frame_for_each_step(cli, make, file, size):
    corral.train(make(), "run")
    status, _, err = cli("eval", "run", "eval.max_episode_steps=6", "--episodes", 1, "--video", file)
    assert status == 0 and "one episode of 6 steps" in err
    header, *frames = read_frames(file)
    assert header["size"] == size and len(frames) == 6 and frames[0] != frames[-1]


def test_a_key_may_have_the_name_of_one_of_torchs_operations():
    space = spaces.Dict(linear=spaces.Box(-1, 1, (2,)), view=spaces.Box(-1, 1, (1,)))
    Path("own.py").write_text(
        "from gymnasium.spaces import *\nfrom toys import Strict\n"
        "make = lambda: Strict(Dict(linear=Box(-1, 1, (2,)), view=Box(-1, 1, (1,))), Box(-1, 1, (1,)))"
    )
    run = corral.train(small(env="own.py:make"))
    (file,) = corral.export(run, "policy.onnx")
    (actions,) = InferenceSession(file).run(None, raw := dict(draw(space, 5)))
    np.testing.assert_allclose(actions, corral.load_policy(run).act(raw), atol=1e-5)
    assert b"corral/control" not in file.read_bytes()
