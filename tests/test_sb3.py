"""Models that the real Stable-Baselines3 trains and saves must act the same once imported."""

import base64
import io
import json
import pickle
import zipfile
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import Strict

import corral
from corral.runtime.storage.policies import find_policy

SPACES = {
    "vector": lambda: spaces.Box(-30, 50, (3,)),
    "other_vector": lambda: spaces.Box(-1, 1, (3,)),
    "matrix": lambda: spaces.Box(-2, 2, (2, 3)),
    "image": lambda: spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "discrete": lambda: spaces.Discrete(5),
    "from_one": lambda: spaces.Discrete(5, start=1),
    "choices": lambda: spaces.MultiDiscrete([2, 4, 3]),
    "flags": lambda: spaces.MultiBinary(3),
    "uneven": lambda: spaces.Box(np.float32([-1, 0, -0.3]), np.float32([3, 0.5, 0.1])),
    "dict": lambda: spaces.Dict(
        [
            ("z", SPACES["vector"]()),
            ("a", spaces.Discrete(3)),
            ("m", SPACES["choices"]()),
            ("f", SPACES["flags"]()),
        ]
    ),
    "sorted_dict": lambda: spaces.Dict(sorted(SPACES["dict"]().items())),
}
QUICK = {
    PPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    A2C: {},
    DQN: {"learning_starts": 16, "buffer_size": 500},
    SAC: {"learning_starts": 24, "buffer_size": 500, "batch_size": 16},
    TD3: {"learning_starts": 24, "buffer_size": 500, "batch_size": 16},
}


def toy(observations="vector", actions="discrete"):
    return Strict(SPACES[observations](), SPACES[actions]())


def toy_keys(observations="vector", actions="discrete"):
    return [f"env.id={__file__}:toy", f"env.kwargs={{observations: {observations}, actions: {actions}}}"]


def trained(algorithm, env, policy=None, steps=32, network=None, **settings):
    policy = policy or ("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy")
    settings = {
        "seed": 1,
        "policy_kwargs": {"net_arch": [16, 8], **(network or {})},
        **QUICK[algorithm],
        **settings,
    }
    model = algorithm(policy, env, **settings)
    for name, parameter in model.policy.named_parameters():
        if name.endswith("bias"):  # At their usual size, they would choose one action for every observation.
            parameter.data *= 0.1
    model.learn(steps)
    model.save("model.zip")
    return model


@pytest.fixture
def imported(cli):
    def run(*words):
        outcome = cli("import-sb3", "model.zip", "--out", "run", "eval.episodes=1", *words)
        assert outcome.status == 0, outcome.err
        return outcome

    return run


@pytest.fixture
def refused(cli):
    def run(*words):
        before = set(Path().iterdir())
        outcome = cli("import-sb3", "model.zip", "--out", "run", *words)
        assert outcome.status == 2, outcome.err
        assert set(Path().iterdir()) == before
        return outcome.err

    return run


def restored():
    """The algorithm as `resume` has it."""
    algorithm = corral.Run("run").config.replace(engine="torch").build()
    algorithm.load_state_dict(find_policy(Path("run")).read_all())
    return closing(algorithm)


def compare_actions(model):
    """Returns the policy, 1,000 observations, and what each library's networks read of them."""
    policy = corral.load_policy("run")
    observations = batch_space(model.observation_space, 1000)
    observations.seed(0)
    raw = observations.sample()
    normalizer = model.get_vec_normalize_env()
    seen = normalizer.normalize_obs(raw) if normalizer else raw
    expected, _ = model.predict(seen, deterministic=True)
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(policy.act(raw), expected, atol=1e-5)
    inputs = policy.preprocessor.read(policy.preprocessor.codec.flatten_batch(raw))
    return policy, raw, inputs, model.policy.obs_to_tensor(seen)[0]


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), rtol=1e-4, atol=1e-4)


def rewrite(name, content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("model.zip") as archive:
        members = {member: archive.read(member) for member in archive.namelist()} | {name: content}
    with zipfile.ZipFile("model.zip", "w", compression, compresslevel=1) as archive:
        for member, value in members.items():
            archive.writestr(member, value)


def saved_data():
    with zipfile.ZipFile("model.zip") as archive:
        return json.loads(archive.read("data"))


def torch_file(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "network"),
    [
        (PPO, "vector", "uneven", {"net_arch": {"pi": [12], "vf": [8, 6]}, "log_std_init": -2}),
        (PPO, "discrete", "choices", {"activation_fn": torch.nn.ReLU}),
        (PPO, "dict", "flags", {"activation_fn": torch.nn.ELU}),
        (PPO, "matrix", "discrete", {"net_arch": []}),
        (A2C, "choices", "uneven", {"log_std_init": -2}),
    ],
)
def test_an_actor_critic_keeps_its_actions_probabilities_and_values(
    imported, algorithm, observations, actions, network
):
    model = trained(algorithm, toy(observations, actions), network={"ortho_init": False, **network})
    assert "warning" not in imported(*toy_keys(observations.replace("dict", "sorted_dict"), actions)).err
    policy, raw, inputs, theirs = compare_actions(model)
    with torch.no_grad():
        taken, values, log_probs = model.policy(theirs)
        assert_close(policy.network.values(inputs), values)
    inside = np.array(
        [model.action_space.contains(row.astype(model.action_space.dtype)) for row in taken.numpy()]
    )
    assert inside.sum() > 20
    assert_close(policy.log_prob(raw, taken.numpy())[inside], log_probs[inside])
    assert not corral.Run("run").config.normalize_rewards  # The values are in the env's units.


@pytest.mark.parametrize(
    ("observations", "network"), [("dict", {}), ("discrete", {"activation_fn": torch.nn.Tanh})]
)
def test_dqn_keeps_its_actions_and_values(imported, observations, network):
    model = trained(DQN, toy(observations), network={"net_arch": [64], **network})
    assert "VecNormalize" in imported(*toy_keys(observations.replace("dict", "sorted_dict"))).out
    policy, _, inputs, theirs = compare_actions(model)
    assert policy.network.epsilon == pytest.approx(model.exploration_rate)
    with torch.no_grad():
        assert_close(policy.network.values(inputs), model.q_net(theirs))


@pytest.mark.parametrize(("ent_coef", "normalized"), [("auto_0.3", False), (0.2, True)])
def test_sac_keeps_its_actions_probabilities_critics_and_temperature(imported, ent_coef, normalized):
    env, flags, unit = make_vec_env(lambda: toy("dict", "uneven")), [], 1
    env = VecNormalize(env, norm_obs_keys=["z"]) if normalized else env
    model = trained(SAC, env, ent_coef=ent_coef, network={"net_arch": {"pi": [16], "qf": [8, 8]}})
    if normalized:
        env.save("stats.pkl")
        flags, unit = ["--vecnormalize", "stats.pkl"], float(np.sqrt(env.ret_rms.var))
    imported(*toy_keys("sorted_dict", "uneven"), *flags)
    policy, raw, inputs, theirs = compare_actions(model)
    with restored() as sac, torch.no_grad():
        taken, log_probs = model.actor.action_log_prob(theirs)
        inside = (taken.abs() < 0.9).all(1).numpy()  # Near a bound, its density has an epsilon in it.
        assert inside.sum() > 20
        ours = (
            policy.log_prob(raw, model.policy.unscale_action(taken.numpy()))
            + np.log(policy.actions.scale).sum()
        )
        np.testing.assert_allclose(ours[inside], log_probs[inside], atol=1e-3)
        values = sac.learner.networks["critics"](inputs, taken)
        assert_close(values, unit * torch.stack(model.critic(theirs, taken)))
        temperature = ent_coef if normalized else model.log_ent_coef.exp().item()
        assert sac.entropy_coef.item() == pytest.approx(unit * temperature)
        assert sac.config.tune_entropy_coef == (not normalized)


@pytest.mark.parametrize("protocol", [4, 5])
def test_vecnormalize_is_missed_and_then_carried_over(cli, imported, protocol):
    env = VecNormalize(make_vec_env(lambda: toy("vector", "uneven"), 2))
    model = trained(PPO, env)
    Path("stats.pkl").write_bytes(pickle.dumps(env, protocol))  # As `save` does, on each Python.
    keys = toy_keys("vector", "uneven")
    assert "trained with VecNormalize" in cli("import-sb3", "model.zip", "--out", "bare", *keys).err
    assert "warning" not in imported(*keys, "--vecnormalize", "stats.pkl").err
    policy, _, inputs, theirs = compare_actions(model)
    with restored() as ppo, torch.no_grad():
        scaler = ppo.collector.reward_scalers[0]
        assert ppo.config.normalize_rewards and scaler.count == 32
        ours = policy.network.values(inputs).numpy() * np.sqrt(scaler.variance + scaler.mean**2)
        assert_close(ours, env.unnormalize_reward(model.policy.predict_values(theirs).numpy()))


def test_statistics_that_do_not_fit_are_refused(refused):
    trained(PPO, toy())
    words = *toy_keys(), "--vecnormalize", "stats.pkl"
    VecNormalize(make_vec_env(toy), clip_obs=5).save("stats.pkl")
    assert "clip_obs=5" in refused(*words)
    VecNormalize(make_vec_env("CartPole-v1")).save("stats.pkl")
    assert "is not for the observations" in refused(*words)
    Path("stats.pkl").write_text("mean,var")
    assert "VecNormalize.save" in refused(*words)


def test_the_wrappers_in_the_docs_stand_in_for_vecframestack(imported):
    env = VecFrameStack(make_vec_env("CartPole-v1"), 4)
    trained(PPO, env)
    stack = "{name: FrameStackObservation, kwargs: {stack_size: 4, padding_type: zero}}"
    imported("env.id=CartPole-v1", f"env.wrappers=[{stack}, FlattenObservation]", "env.num_envs=1")
    with restored() as ppo:
        env.seed(3)
        ppo.envs.reset(3)
        np.testing.assert_array_equal(ppo.envs.observations, env.reset())
        np.testing.assert_array_equal(ppo.envs.step(np.array([1])).next_observations, env.step([1])[0])


def test_hyperparameters_are_carried_over_or_named(imported):
    settings = {"gamma": 0.9, "ent_coef": 0.02, "clip_range": 0.1, "clip_range_vf": 0.3, "target_kl": 0.5}
    trained(PPO, make_vec_env(toy, 2), learning_rate=lambda left: 1e-3 * left, **settings)
    notes = imported(*toy_keys(), "epochs=7").out
    expected = {"gamma": 0.9, "entropy_coef": 0.02, "clip": 0.1, "value_clip": 0.3, "target_kl": 0.75}
    expected |= {"rollout_steps": 16, "minibatch_size": 16, "env.num_envs": 2, "stop.steps": 32, "epochs": 7}
    values = dict(corral.Run("run").config.dotted_values())
    assert {key: values[key] for key in expected} == expected
    assert "optimiser's state" in notes and "learning_rate, which is a schedule" in notes


def test_dqn_keeps_its_pace_of_updates_and_exploration(imported):
    settings = {"train_freq": 8, "gradient_steps": 2, "target_update_interval": 80, "exploration_fraction": 2}
    model = trained(DQN, make_vec_env(toy, 2), steps=160, **settings)
    assert "replay buffer" in imported(*toy_keys()).out
    config = corral.Run("run").config
    assert (config.rollout_steps, config.updates_per_step, config.target_every_updates) == (8, 0.125, 10)
    assert (config.epsilon.start, config.epsilon.steps) == (model.exploration_rate, 160)
    assert (config.double, config.replay.n_step, config.replay.size) == (False, 1, 500)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(PPO, "Pendulum-v1"), (A2C, "CartPole-v1"), (DQN, "CartPole-v1"), (SAC, "Pendulum-v1")],
)
def test_an_imported_run_plays_and_trains_on(cli, imported, algorithm, env):
    trained(algorithm, gym.make(env))
    imported(f"env={env}", "stop.steps=64")
    first = corral.load_policy("run").network.state_dict()
    assert cli("eval", "run", "--episodes", 1).status == 0
    assert cli("record", "run", "--episodes", 1, "--out", "logs.parquet").status == 0
    for words in (["train", "run/config.yaml", "init_from=run", "--out", "next"], ["resume", "run"]):
        outcome = cli(*words)
        assert outcome.status == 0 and "warning" not in outcome.err, outcome.err
    for run in ("next", "run"):
        last = corral.load_policy(run, "latest").network.state_dict()
        assert 0 < max((last[name] - first[name]).abs().max() for name in first if "layers" in name) < 0.05


class OwnPolicy(ActorCriticPolicy):
    pass


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "cause"),
    [
        (PPO, ("vector", "uneven"), {"use_sde": True}, "gSDE"),
        (TD3, ("vector", "uneven"), {}, "TD3"),
        (PPO, ("image",), {"policy": "CnnPolicy"}, "CNN"),
        (PPO, ("image",), {}, "observes an image"),
        (PPO, (), {"policy": OwnPolicy}, "policy class from the module"),
        (PPO, (), {"network": {"features_extractor_class": Doubling}}, "Doubling"),
        (DQN, (), {"network": {"activation_fn": torch.nn.GELU}}, "GELU"),
    ],
)
def test_what_would_act_otherwise_is_refused_by_name(refused, algorithm, env, settings, cause):
    trained(algorithm, toy(*env), steps=0, **settings)
    assert cause in refused(*toy_keys(*env))


def test_an_env_or_a_key_that_does_not_fit_is_refused(refused, imported):
    trained(PPO, toy("vector", "uneven"))
    assert "env.id=" in refused()
    assert "space is Box(3), and the env's is MultiBinary(3)" in refused(*toy_keys("flags", "uneven"))
    assert "space is Box(3), and the env's is Discrete(5)" in refused(*toy_keys())
    assert "Its actions run from" in refused(*toy_keys("vector", "other_vector"))
    assert "does not start at 0" in refused(*toy_keys("vector", "from_one"))
    assert "model.activation cannot be set" in refused(*toy_keys("vector", "uneven"), "model.activation=relu")
    assert "observations run from" in imported(*toy_keys("other_vector", "uneven")).err
    assert "already holds a run" in refused(*toy_keys("vector", "uneven"))


def test_a_file_that_is_no_model_or_is_huge_is_refused(refused):
    assert "No such file" in refused(*toy_keys())
    Path("model.zip").write_text("text")
    assert "model.save" in refused(*toy_keys())
    zipfile.ZipFile("model.zip", "w").close()
    assert "holds no 'data'" in refused(*toy_keys())
    weights = trained(PPO, toy()).policy.state_dict()
    rewrite("data", json.dumps(saved_data() | {"action_space": None}))
    assert "unknown form" in refused(*toy_keys())
    rewrite("policy.pth", torch_file(weights | {"action_net.bias": torch.full((5,), torch.nan)}))
    assert "NaN" in refused(*toy_keys())
    rewrite("policy.pth", torch_file({"log_std": torch.zeros(1).expand(2**40)}))
    assert "over the limit" in refused(*toy_keys())
    rewrite("policy.pth", bytes(2**28 + 2**20), zipfile.ZIP_DEFLATED)
    assert "unpacks to 257 MiB" in refused(*toy_keys())


class Trap:
    def __reduce__(self):
        return open, (str(Path("sprung").absolute()), "w")


def test_no_pickle_is_run(imported, refused):
    model = trained(PPO, toy(), network={"ortho_init": False})
    data, trap = saved_data(), pickle.dumps(Trap())
    for field in data.values():
        if isinstance(field, dict) and ":serialized:" in field:
            field[":serialized:"] = base64.b64encode(trap).decode()
    rewrite("data", json.dumps(data))
    rewrite("policy.optimizer.pth", torch_file(Trap()))
    imported(*toy_keys())
    compare_actions(model)
    Path("run").rename("first")
    Path("stats.pkl").write_bytes(trap)
    assert "VecNormalize.save" in refused(*toy_keys(), "--vecnormalize", "stats.pkl")
    rewrite("policy.pth", torch_file({"log_std": Trap()}))
    assert "could run code" in refused(*toy_keys())
    assert not Path("sprung").exists()
    pickle.loads(trap).close()  # The trap does work.
    assert Path("sprung").exists()
