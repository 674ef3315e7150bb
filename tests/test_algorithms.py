"""What holds for every control algorithm. language/test_runs.py and ope/test_offline.py hold the others."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TOYS, assert_same_state, python, small, small_a3c, small_replay, toy, weights
from toys import Gated

import corral
from corral import CorralError, InputError
from corral.core import registry
from corral.runtime.storage.policies import find_policy

NAMES = ["ppo", "a3c", "dqn", "sac", "td7", "maddpg"]
REPLAYING = NAMES[2:]
every_algorithm = pytest.mark.parametrize("name", NAMES)


def config_of(name, **changes):
    if name not in REPLAYING:
        return {"ppo": small, "a3c": small_a3c}[name](**changes)
    return small_replay(name, normalize_observations=True, replay={"prioritized": True}).replace(**changes)


def on_toy(name, toy_name, **kwargs):
    """A toy with two actions, in the form that the algorithm takes."""
    wrapper = {"sac": "boxed", "td7": "boxed", "maddpg": "Solo"}.get(name)
    return toy(wrapper, name=toy_name, **kwargs) if wrapper else toy(toy_name, **kwargs)


def test_the_suite_covers_every_algorithm():
    assert {*NAMES, "bc", "iql", "grpo", "lm_ppo", "sft"} == set(registry.ALGORITHMS)


@every_algorithm
def test_one_seed_gives_the_same_weights_and_evaluation_changes_nothing(name):
    def trained(seed, **changes):
        return corral.load_policy(corral.train(config_of(name, seed=seed, **changes)), "latest").state_dict()

    assert_same_state(trained(1), trained(1, eval={"episodes": 1, "every_steps": 32, "deterministic": False}))
    with pytest.raises(AssertionError):
        assert_same_state(trained(1), trained(2))


@every_algorithm
def test_a_resumed_run_equals_an_unbroken_one(name):
    """Each stretch ends with an episode, and the env's episodes are all alike."""
    config = config_of(name, env=on_toy(name, "Constant", limit=4), lr={"start": 0.01, "steps": 160})
    unbroken = corral.train(config.replace(stop={"steps": 160}), "unbroken")
    corral.train(config, "broken")
    resumed = corral.resume("broken", stop={"steps": 160})
    states = [find_policy(run.path, "latest").read_all() for run in (unbroken, resumed)]
    for state in states:
        state.pop("reward_scaler", None)  # Equal to rounding only: its sums are cleared at another moment.
    assert_same_state(*states)
    rows = [
        [{k: v for k, v in row.items() if "seconds" not in k} for row in run.metrics()]
        for run in (unbroken, resumed)
    ]
    assert rows[0] == rows[1] and rows[0][-1]["updates"] > rows[0][2]["updates"] > 0


def test_policies_load_and_act_in_a_process_without_their_algorithms():
    cases = {}
    for name in NAMES:
        config = config_of(name, lr=0.05)
        trained = []

        class Keep(corral.Callback):
            def on_start(self, run, algorithm, trained=trained):
                trained.append(algorithm.policy)

        corral.train(config, name, callbacks=[Keep()])
        (policy,) = trained
        observation = (
            {"host": np.float32([1, 2, 3])} if name == "maddpg" else policy.observation_space.sample()
        )
        action = policy.act(observation, deterministic=False, rng=np.random.default_rng(0))
        cases[name] = (
            observation,
            action,
            repr((policy.act(observation), action, policy.log_prob(observation, action))),
        )
    Path("cases").write_bytes(pickle.dumps(cases))
    code = """
import pickle, sys, corral, numpy as np
for name, (observation, action, _) in pickle.load(open("cases", "rb")).items():
    policy = corral.load_policy(name)
    sampled = policy.act(observation, deterministic=False, rng=np.random.default_rng(0))
    print(repr((policy.act(observation), sampled, policy.log_prob(observation, action))))
assert not [name for name in sys.modules if "algorithms." in name and name.endswith(".algorithm")]
assert not [name for name in sys.modules if name.startswith(("pettingzoo", "toys"))]
"""
    assert python(code).splitlines() == [expected for *_, expected in cases.values()]


@every_algorithm
def test_every_command_works(name, cli):
    Path("recipe.yaml").write_text(config_of(name).to_yaml())
    assert cli("train", "recipe.yaml", "--dry-run").status == 0 and not Path("runs").exists()
    assert cli("train", "recipe.yaml", "--out", "run", "eval.episodes=1").status == 0
    assert cli("resume", "run", "stop.steps=128").status == 0
    assert cli("train", "recipe.yaml", "init_from=run").status == 0
    score = json.loads(cli("eval", "run", "--episodes", 2, "--json", "--checkpoint", "latest").out)
    assert (score["episodes"], score["steps"]) == (2, 128)
    assert "max_grad_norm" in cli("config", name).out and f"{name}-" in cli("recipes").out


@every_algorithm
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gama=0.9", "Did you mean 'gamma'"),
        ("gamma=2", "gamma must be between 0 and 1"),
        ("env=Nowhere-v0", "Unknown"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(name, override, message, cli):
    status, _, err = cli("train", name, "env=CartPole-v1", override)
    assert status == 2 and message in err and "Traceback" not in err and not Path("runs").exists()


@every_algorithm
def test_a_policy_of_another_kind_is_refused(name):
    corral.train(config_of("sac" if name == "dqn" else "dqn"), "other")
    with pytest.raises(InputError, match="another kind of algorithm"):
        config_of(name, init_from="other").build()


@every_algorithm
def test_an_own_loss_and_an_own_network_are_used(name):
    class Mine(registry.algorithm_class(name)):
        def loss(self, batch, prediction):
            return {"nothing": 0 * prediction.values, "mine": torch.tensor(3.0)}

    model = {"hidden": type(config_of(name).model).model_fields["hidden"].default, "network": Gated}
    for algorithm in (
        config_of(name, algorithm=Mine).build(),
        config_of(name, algorithm=Mine, model=model).build(),
    ):
        before = [parameter.clone() for parameter in algorithm.policy.network.parameters()]
        assert [algorithm.step() for _ in range(2)][-1]["mine_loss"] == 3
        assert all(map(torch.equal, before, algorithm.policy.network.parameters()))
    run = corral.train(config_of(name, model=model))
    assert any(isinstance(part, Gated) for part in corral.load_policy(run, network=Gated).network.modules())


@every_algorithm
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_nan_from_an_env_stops_the_run_and_keeps_the_last_checkpoint(name, fault):
    config = config_of(name, env=on_toy(name, "Faulty", fault=fault), checkpoint={"every_seconds": 0})
    with pytest.raises(CorralError, match=f"returned nan in its {fault}"):
        corral.train(config, "run")
    assert (
        corral.Run("run").metrics()[-1]["steps"] == 64 and weights(corral.load_policy("run")).isfinite().all()
    )


@pytest.mark.parametrize("name", REPLAYING)
def test_nan_from_a_loss_stops_the_run(name):
    class Broken(registry.algorithm_class(name)):
        def loss(self, batch, prediction):
            return prediction.values * (np.nan if self.updates == 3 else 1)

    algorithm = config_of(name, algorithm=Broken).build()
    with pytest.raises(CorralError, match="The loss is NaN or infinite at update 4"):
        algorithm.step(), algorithm.step()
    assert weights(algorithm.policy).isfinite().all()


@pytest.mark.parametrize("name", REPLAYING)
@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 1 / (1 - 0.9 * 4 / 5))])
def test_a_time_limit_is_no_ending(name, terminate, value):
    """The env's states look alike, so an ending is one chance in five at each step."""
    rate = {"start": 0.1, "end": 0.003}
    own = {"sac": {"entropy_coef": 1e-6}, "maddpg": {"critic_lr": rate}}.get(
        name, {"target_every_updates": 1}
    )
    env = on_toy(name, "Constant", terminate=terminate)
    config = small_replay(
        name, env=env, gamma=0.9, tau=1, lr=rate, model={"hidden": []}, stop={"steps": 1400}, **own
    )
    if name == "dqn" and terminate:  # Huber's loss clips each error at 1: 4/5 (1 - v/10) = 1/5.
        value = 7.5
    if name == "td7" and terminate:  # Its priorities weight the clipped error: 4 (1 - v/10) = (v - 1)^0.4.
        value = 5.45
    run = corral.train(config.replace(minibatch_size=128, replay={"n_step": 1}, max_grad_norm=None))
    assert run.metrics()[-1]["q"] == pytest.approx(value, rel=0.12)


@pytest.mark.parametrize("name", REPLAYING)
def test_clipped_rewards_are_stored_and_not_reported(name):
    algorithm = small_replay(
        name, env=on_toy(name, "Constant", reward=7), clip_rewards=True, replay={"n_step": 1}
    ).build()
    assert algorithm.step()["episode_return"] == 35
    assert (algorithm.replay.sample(algorithm.rng, 9, 1)[1].rewards == 1).all()


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_a_reset_step_is_in_no_buffer_count_or_statistic(mode):
    env = {"id": f"{TOYS}:counters", "kwargs": {"mode": mode}, "num_envs": 1}
    dqn = config_of("dqn", env=env, report_steps=6, warmup_steps=2).build()
    row = dqn.step()
    assert [row[key] for key in ("steps", "replay_transitions", "updates", "episode_return")] == [6, 6, 1, 3]
    assert dqn.policy.normalizer.mean.tolist() == pytest.approx([1, 0.5])
