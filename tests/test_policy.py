import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import TOYS, assert_same_state, python, small, toy, weights
from scipy import stats

import corral
from corral import InputError


class Keeper(corral.Callback):
    def on_start(self, run, algorithm):
        self.algorithm = algorithm


def test_a_policy_loaded_in_a_fresh_process_acts_as_it_did():
    keeper = Keeper()
    run = corral.train(small(env=toy("strict", actions="box"), lr=0.01), callbacks=[keeper])
    observations = np.random.default_rng(0).normal(size=(5, 3)).tolist()
    code = """
import corral, json, sys
policy = corral.load_policy(sys.argv[1])
print(json.dumps([policy.act(observation).tolist() for observation in json.loads(sys.argv[2])]))
assert not [name for name in sys.modules if name.startswith(("toys", "corral.algorithms", "numba"))]
"""
    actions = json.loads(python(code, run, json.dumps(observations)))
    assert actions == [keeper.algorithm.policy.act(observation).tolist() for observation in observations]


def test_acting_and_loading_change_no_state():
    run = corral.train(small())
    stream = torch.get_rng_state()
    policy = corral.load_policy(run)
    corral.evaluate(run, episodes=1)
    before = policy.state_dict()
    assert policy.act([1, 0, 5]) == policy.act([1, 0, 5])
    assert policy.act([1, 0, 5], deterministic=False) != policy.act([1, 0, 5], deterministic=False)
    assert_same_state(policy.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
def test_discrete_probabilities_are_the_frequencies_of_sampled_actions(actions):
    algorithm = small(env=toy("strict", actions=actions), lr=0.01).build()
    algorithm.step()
    policy, batch = algorithm.policy, np.ones((40_000, 3))
    sampled, counts = np.unique(policy.act(batch, deterministic=False, rng=0), axis=0, return_counts=True)
    probabilities = np.exp(policy.log_prob(batch[: len(sampled)], sampled))
    assert probabilities.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(probabilities, counts / 40_000, atol=0.01)
    assert policy.log_prob(batch[0], sampled[0] + 50) == -np.inf


def test_box_probabilities_are_in_the_envs_units_with_tail_mass_at_the_bounds():
    config = small(env=lambda: toys.Strict(spaces.Box(0, 1), spaces.Box(10.1, 30.1)), model={"log_std": 0})
    policy = config.build().policy
    normal = stats.norm(policy.act([0.5])[0], 10)
    got = [policy.log_prob([0.5], [action]) for action in (10.1, 17, 30.1, 31)]
    assert got == pytest.approx(
        [normal.logcdf(10.1), normal.logpdf(17), normal.logsf(30.1), -np.inf], rel=1e-5
    )
    sampled = policy.act(np.full((20_000, 1), 0.5), deterministic=False, rng=0)
    assert np.mean(sampled == np.float32(10.1)) == pytest.approx(normal.cdf(10.1), abs=0.01)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([1, 2], "does not fit"),
        ([1, np.nan, 2], "NaN"),
        ((np.ones(3), {}), "does not fit"),
        ("abc", "does not fit"),
    ],
)
def test_a_bad_observation_is_named(observation, message):
    with pytest.raises(InputError, match=message):
        small().build().policy.act(observation)


def test_a_network_of_ones_own_learns_resumes_and_is_evaluated(capsys):
    model = {"hidden": [64, 64], "network": toys.Gated, "kwargs": {"width": 5}}
    run = corral.train(small(env=toy("Bandit"), model=model, lr=0.02, epochs=1, minibatch_size=32))
    assert "Engine: torch on cpu (model.network" in capsys.readouterr().err
    rows = corral.resume(run, stop={"steps": 640}).metrics()
    assert max(row["kl"] for row in rows) < 1e-9  # Dropout would move the ratios of a batch's first update.
    assert corral.evaluate(run, episodes=50, eval={"deterministic": False}).mean > 0.9
    with pytest.raises(InputError, match=r"model\.kwargs was"):
        corral.resume(run, stop={"steps": 999}, model={"kwargs": {"width": 6}})
    assert corral.load_policy(run, network=toys.Gated).network.actor.head.in_features == 5


def test_loading_runs_no_code_that_the_run_names_unless_trusted():
    Path("net.py").write_text(
        "import torch\nopen('imported', 'w').close()\nclass Net(torch.nn.Linear): pass\n"
    )
    run = corral.train(small(model={"hidden": [64, 64], "network": "net.py:Net"}))
    Path("imported").unlink()
    code = """
import corral, os, sys
try:
    corral.load_policy(sys.argv[1])
except corral.InputError as error:
    print("trust_code=True" in str(error), os.path.exists("imported"))
corral.load_policy(sys.argv[1], trust_code=True)
print(os.path.exists("imported"))
"""
    assert python(code, run).split() == ["True", "False", "True"]


def test_a_manifest_cannot_name_code_either():
    manifest = next(corral.train(small()).path.glob("checkpoints/*/manifest.json"))
    manifest.write_text(manifest.read_text().replace("actor_critic", f"{TOYS}:Gated"))
    with pytest.raises(InputError, match="trust_code=True"):
        corral.load_policy(manifest.parent)


def test_a_network_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match=r"maps \[batch, 3\] to \[batch, 1\].*gave \[2, 7\]"):
        small(model={"hidden": [64, 64], "network": lambda inputs, _: torch.nn.Linear(inputs, 7)}).build()


def test_init_from_takes_the_policy_and_starts_the_counters_anew():
    source = corral.train(small(), "source")
    config = small(init_from=source, seed=5)
    algorithm = config.build()
    assert_same_state(algorithm.policy.state_dict(), corral.load_policy(source).state_dict())
    assert (algorithm.steps, algorithm.updates) == (0, 0)
    run = corral.train(config.replace(lr=0))
    assert torch.equal(weights(corral.load_policy(run)), weights(algorithm.policy))
    shutil.rmtree(source)
    assert corral.resume(run, stop={"steps": 128}).metrics()[-1]["steps"] == 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"hidden": [9]}}, r"model.hidden was \[8\]"),
        ({"env": "CartPole-v1"}, "observation space was"),
    ],
)
def test_init_from_a_policy_that_does_not_fit_says_why(change, message):
    with pytest.raises(InputError, match=message):
        small(init_from=corral.train(small()), **change).build()


def test_a_given_mask_narrows_that_of_the_observation():
    policy = small(env="tictactoe_v3").build().policy.agents["player_1"]
    seen = {"observation": np.zeros((3, 3, 2), np.int8), "action_mask": np.int8([0, 0, 1, 1, 0, 0, 0, 0, 0])}
    assert {policy.act(seen, mask=[1] * 9, deterministic=False, rng=seed) for seed in range(30)} == {2, 3}
    assert policy.log_prob(seen, 3, mask=np.arange(9) > 2) == 0
    assert policy.act(seen, mask=np.arange(9) == 8) == 8
