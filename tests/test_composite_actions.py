"""Dict and Tuple actions, for PPO and A3C."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import needs, small, small_a3c, small_replay, weights
from scipy import stats

import corral
from corral.control.spaces.actions import action_codec

HERE = Path(__file__).resolve()
AIM = spaces.Box(np.float32([0, -3]), np.float32([10, -1]))
SPACES = {
    # Not in the order of a row, in which Boxes come first, nor in that of the alphabet.
    "mixed": spaces.Dict(
        [("tool", spaces.Discrete(3, start=1)), ("aim", AIM), ("flags", spaces.MultiBinary(2))]
    ),
    "nested": spaces.Tuple(
        [
            spaces.Discrete(3),
            spaces.Dict(a=spaces.Box(0, 0.1, (), np.float64), b=spaces.MultiDiscrete([2, 3])),
        ]
    ),
    "discrete": spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 2], start=[5, 7])]),
    "boxes": spaces.Dict(aim=AIM, grip=spaces.Box(0, 0.3, (1, 1))),
}


class Picky(gym.Env):
    """Fails on an action outside its space."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space):
        self.action_space = SPACES[space]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), reward, self.t == 5, False, {}


class Workshop(gym.Env):
    """One step. The best is the tool that the state names, with an aim of [7, -2.5]. The next is masked."""

    action_space = SPACES["mixed"]

    def __init__(self, masks="info"):
        self.masks, self.observation_space = masks, spaces.Discrete(3)
        if masks == "observation":
            mask = spaces.Dict(flags=spaces.MultiBinary(4), tool=spaces.MultiBinary(3))
            self.observation_space = spaces.Dict(action_mask=mask, job=spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.job = int(self.np_random.integers(3))
        return self._observe()

    def step(self, action):
        assert action["tool"] - 1 != (self.job + 1) % 3 and action["flags"][0] == 1
        reward = (action["tool"] - 1 == self.job) - np.abs((action["aim"] - [7, -2.5]) / [5, 1]).mean()
        observation, info = self._observe()
        return observation, float(reward), True, False, info

    def _observe(self):
        mask = {"flags": np.int8([0, 1, 1, 1]), "tool": (np.arange(3) != (self.job + 1) % 3).astype(np.int8)}
        if self.masks == "observation":
            return {"action_mask": mask, "job": self.job}, {}
        flat = np.concatenate([mask["tool"], mask["flags"]])
        return self.job, {"action_mask": flat if self.masks == "flat" else mask | {"aim": None}}


def workshops(num_envs, masks, mode):
    return SyncVectorEnv([lambda: Workshop(masks)] * num_envs, autoreset_mode=AutoresetMode(mode))


class TensorPicky(VectorEnv):
    single_observation_space, single_action_space = Picky.observation_space, SPACES["mixed"]
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        return torch.zeros(self.num_envs, 2), {}

    def step(self, actions):
        for row in range(self.num_envs):
            assert SPACES["mixed"].contains({key: part[row].numpy() for key, part in actions.items()})
        ends = torch.ones(self.num_envs, dtype=torch.bool)
        return torch.zeros(self.num_envs, 2), actions["aim"][:, 0], ends, ~ends, {}


def env(name, **kwargs):
    return {"id": f"{HERE}:{name}", "kwargs": kwargs}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("make", [small, small_a3c])
def test_both_engines_train_alike_and_send_actions_of_the_space(make, space):
    found = []
    for engine in "fused", "torch":
        run = corral.train(
            make(env=env("Picky", space=space), engine=engine, entropy_coef=0.1, eval={"episodes": 2})
        )
        assert run.metrics()[-1]["engine"] == engine
        found.append(weights(corral.load_policy(run)))
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def workshop_run(tmp_path_factory):
    lr = {"start": 3e-3, "end": 0}  # At a constant rate, a narrow Gaussian can be thrown off its target.
    updates = {"rollout_steps": 64, "minibatch_size": 64, "epochs": 10, "clip": 0.2, "gae_lambda": 0.95}
    config = corral.PPOConfig(
        env=env("Workshop"), model={"log_std": -0.5}, lr=lr, stop={"steps": 12_000}, **updates
    )
    return corral.train(config, tmp_path_factory.mktemp("workshop") / "run")


def test_it_learns_both_kinds_of_part(workshop_run):
    policy, workshop = corral.load_policy(workshop_run, "latest"), Workshop()
    for seed in range(10):
        job, info = workshop.reset(seed=seed)
        action = policy.act(job, mask=info["action_mask"])
        assert action["tool"] == job + 1 and action["aim"] == pytest.approx([7, -2.5], abs=0.3)


@pytest.mark.parametrize("masks", ["info", "flat", "observation"])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_masks_are_obeyed_nested_or_flat(masks, mode):
    made = env("workshops", masks=masks, mode=mode) if mode else env("Workshop", masks=masks)
    run = corral.train(small(env=made, eval={"episodes": 20, "deterministic": False}))
    assert run.metrics()[-1]["eval_length"] == 1  # The env asserts that each action is legal.


def test_workers_an_lstm_and_tensors_take_them():
    for changes in {"workers": 1, "model": {"lstm": 4}}, {"env": {"id": f"{HERE}:TensorPicky"}}:
        config = small(**{"env": env("Workshop"), "eval": {"episodes": 2}} | changes)
        assert corral.train(config).metrics()[-1]["eval_length"] == 1


def test_log_prob_is_the_sum_over_parts_in_the_envs_units():
    policy = small(env=env("Picky", space="mixed"), normalize_observations=False).build().policy
    last = policy.network.actor.layers[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias[:] = torch.tensor([0.2, -0.5, *np.log([0.2, 0.3, 0.5]), 0, np.log(3), np.log(9), 0])
        policy.network.log_std[:] = torch.tensor([0.1, 0.8]).log()
    aim = stats.norm([6, -2.5], [0.5, 0.8])
    observation, action = np.zeros(2), {"aim": [6.3, -3], "flags": [1, 0], "tool": 2}
    expected = aim.logpdf(6.3)[0] + aim.logcdf(-3)[1] + np.log(0.75 * 0.9)
    assert policy.log_prob(observation, action) == pytest.approx(expected + np.log(0.3), abs=1e-5)
    mask = {"tool": [1, 1, 0], "flags": [1, 1, 1, 1]}
    assert policy.log_prob(observation, action, mask=mask) == pytest.approx(expected + np.log(0.6), abs=1e-5)
    for outside in {"tool": 0}, {"tool": 1.5}, {"aim": [11, -2]}:
        assert policy.log_prob(observation, action | outside) == -np.inf
    with pytest.raises(corral.InputError, match="Give one action of Dict"):
        policy.log_prob(observation, {"aim": [6, -2]})
    with pytest.raises(corral.InputError, match="needs 7 entries"):
        policy.act(observation, mask={"tool": [1, 1, 0]})

    drawn = policy.act(np.zeros((20_000, 2)), deterministic=False, rng=np.random.default_rng(0))
    assert np.bincount(drawn["tool"]) / 20_000 == pytest.approx([0, 0.2, 0.3, 0.5], abs=0.015)
    assert drawn["flags"].mean(0) == pytest.approx([0.75, 0.1], abs=0.015)
    assert stats.kstest(drawn["aim"][:, 0], stats.norm(6, 0.5).cdf).pvalue > 0.001


def test_noise_is_the_same_however_it_is_cut():
    codec, whole, parts = action_codec(SPACES["mixed"]), *map(np.random.default_rng, (0, 0))
    np.testing.assert_array_equal(codec.noise(whole, 5), [*codec.noise(parts, 2), *codec.noise(parts, 3)])


@needs("export")
@pytest.mark.parametrize("masks", ["info", "observation"])
def test_export_has_an_output_for_each_part(masks):
    import onnxruntime

    run = corral.train(small(env=env("Workshop", masks=masks)))
    session = onnxruntime.InferenceSession(*corral.export(run, "policy.onnx"))
    tool, flags = np.int8([[0, 0, 1]]), np.int8([[0, 1, 1, 0]])
    inputs = {"obs": np.array([0]), "action_mask": np.hstack([tool, flags]).astype(bool)}
    if masks == "observation":
        inputs = {"job": np.array([0]), "action_mask.tool": tool, "action_mask.flags": flags}
    found = session.run(["action.tool", "action.flags", "action.aim"], inputs)
    assert [part.tolist() for part in found[:2]] == [[3], [[1, 0]]] and AIM.contains(found[2][0])


@needs("ope")
def test_recorded_logs_hold_the_parts_in_order_and_give_the_policys_value(workshop_run):
    import polars as pl

    logs = pl.read_parquet(corral.record(workshop_run, "logs.parquet", episodes=200))
    policy, row = corral.load_policy(workshop_run), logs.row(7, named=True)
    action = {"tool": row["action"][0], "aim": row["action"][1:3], "flags": row["action"][3:]}
    assert np.log(row["action_prob"]) == pytest.approx(
        policy.log_prob(row["obs"], action, mask=row["action_mask"]), abs=1e-4
    )
    result = corral.assess("logs.parquet", workshop_run, target_mode="stochastic")
    assert result.estimates["is"].value == pytest.approx(logs["reward"].mean(), abs=1e-4)
    assert "dm" not in result.estimates


@needs("ope")
@pytest.mark.parametrize(("space", "mode"), [("discrete", "epsilon:0.5"), ("boxes", "stochastic")])
def test_parts_of_one_kind_have_every_estimator(space, mode):
    import polars as pl

    run = corral.train(small(env=env("Picky", space=space)))
    logs = pl.read_parquet(corral.record(run, "logs.parquet", episodes=60, mode=mode))
    result = corral.assess("logs.parquet", run, target_mode=mode, gamma=1, estimators=["is", "dm"])
    assert result.estimates["is"].value == pytest.approx(logs["reward"].sum() / 60, rel=1e-4)
    assert result.estimates["dm"].value == pytest.approx(logs["reward"].sum() / 60, rel=0.25)
    if space == "discrete":
        assert set(map(tuple, logs["action"])) == set(itertools.product(range(3), (5, 6), (7, 8)))


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_other_algorithms_point_to_ppo(name):
    with pytest.raises(corral.InputError, match=r"Use (dqn or )?ppo"):
        small_replay(name).replace(env=env("Picky", space="boxes")).build()


def test_weights_do_not_load_into_parts_of_another_order(workshop_run):
    policy = small(env=env("Workshop")).build().policy
    state = policy.state_dict()
    for key in "keys", "parts":
        state["action_space"][key].reverse()
    with pytest.raises(corral.InputError, match="the order of the action's parts"):
        policy.load_state_dict(state)
