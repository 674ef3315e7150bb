import numpy as np
import ope_estimated as problems
import pytest
from scipy.special import expit

import corral
from corral import InputError
from corral.data.logs import read_logs
from corral.ope.propensities.fit import estimate

ESTIMATED = {"estimate_propensities": True, "estimators": ["is", "wis"]}


def confounded(rows=4000, sharpness=1.5, gain=0.5, seed=0):
    """Those who would earn more anyway get action 1 more often."""
    rng = np.random.default_rng(seed)
    obs = rng.uniform(-1, 1, rows)
    chance = expit(sharpness * obs)
    action = 1 * (rng.random(rows) < chance)
    logs = {"obs": obs, "action": action, "reward": 2 * obs + gain * action + 0.3 * rng.standard_normal(rows)}
    return logs, np.where(action, chance, 1 - chance)


def treat_all(obs):
    return np.ones(len(obs), int)


def test_estimates_undo_what_obs_explains_and_say_so():
    logs, truth = confounded()
    assert np.abs(estimate(read_logs(logs, {}), 0).of_logged - truth).mean() < 0.03
    result = corral.assess(logs, treat_all, estimate_propensities=True)
    assert logs["reward"][logs["action"] == 1].mean() > 0.9
    assert result.estimates["wdr"].value == pytest.approx(0.5, abs=0.05) and result.verdict == "better"
    found = result.propensities
    assert found.are_estimated and found.overlap == 1 and found.calibration_error < 0.03
    assert sum(own.count for own in found.calibration) == 8000
    assert "no hidden confounder" in result.assumptions[0] and "are estimated" in str(result).split("\n\n")[0]


def test_the_confounders_strength_is_that_of_the_sharp_bound():
    """With a propensity of 1/2 and a rate q below 1 / (1 + G), the rate falls at most by q (1 - 1/G) / 2."""
    rng = np.random.default_rng(0)
    action = np.arange(20_000) % 2
    logs = {"obs": np.zeros(20_000), "action": action, "reward": rng.random(20_000) < 0.1 + 0.1 * action}
    result = corral.assess(logs, treat_all, **ESTIMATED)
    wis = result.estimates["wis"]
    assert result.propensities.confounder == pytest.approx(
        1 / (1 - 2 * wis.difference.low / wis.value), rel=0.02
    )
    worse = corral.assess(logs | {"reward": -1 * logs["reward"]}, treat_all, **ESTIMATED)
    assert worse.verdict == "worse"
    assert worse.propensities.confounder == pytest.approx(result.propensities.confounder, rel=0.01)


def test_a_real_hidden_confounder_is_no_weaker_than_the_strength_that_is_reported():
    rng = np.random.default_rng(0)
    is_keen = rng.random(8000) < 0.5
    action = 1 * (rng.random(8000) < np.where(is_keen, 0.75, 0.25))  # Odds of 3 and 1/3, in place of 1.
    result = corral.assess(
        {"obs": rng.random(8000), "action": action, "reward": is_keen}, treat_all, **ESTIMATED
    )
    assert result.verdict == "better" and 1.5 < result.propensities.confounder < 3


@pytest.mark.parametrize("as_column", [False, True])
def test_a_logged_policy_that_never_explores_gives_no_verdict(as_column):
    logs, _ = confounded(sharpness=1e4)
    given = {"target_column": "new"} if as_column else {"policy": treat_all}
    result = corral.assess(logs | {"new": 1.0 * logs["action"]}, **given, **ESTIMATED)
    assert result.verdict == "cannot tell" and result.propensities.overlap == pytest.approx(0.5, abs=0.1)
    assert result.propensities.confounder is None


def test_a_clusters_own_actions_never_inform_its_propensities():
    rng = np.random.default_rng(0)
    user = np.arange(20).repeat(200)
    logs = {"obs": [f"u{n}" for n in user], "action": user % 2, "reward": rng.random(4000), "cluster": user}
    assert estimate(read_logs(logs, {}), 0).of_logged.mean() < 0.55


def test_masks_and_rare_actions_are_respected():
    rng = np.random.default_rng(0)
    masks = np.column_stack([np.ones(900), np.arange(900) % 2, np.ones(900)]).astype(bool)
    action = masks[:, 1] * rng.integers(2, size=900)
    action[0] = 2
    logs = {"obs": rng.random(900), "action": action, "reward": action, "action_mask": masks}
    table = estimate(read_logs(logs, {}), 0).table
    assert (table[::2, 1] == 0).all() and table[1::2, 1].mean() == pytest.approx(
        action[1::2].mean(), abs=0.04
    )
    assert table.sum(1) == pytest.approx(1, abs=1e-6) and table[:, 2].max() < 0.05


@pytest.mark.parametrize("fault", [None, "constant", "other action", "action 1", "scaled"])
def test_logged_propensities_are_kept_and_checked(fault):
    logs, truth = confounded()
    wrong = {"constant": 0 * truth + 0.5, "other action": 1 - truth, "scaled": 0.8 * truth}
    logs["action_prob"] = (wrong | {"action 1": np.where(logs["action"], truth, 1 - truth)}).get(fault, truth)
    result = corral.assess(logs, treat_all, **ESTIMATED)
    assert result.estimates == corral.assess(logs, treat_all, estimators=["is", "wis"]).estimates
    assert (result.propensities.are_estimated, result.propensities.logged_agree) == (False, fault is None)
    assert ("do not fit the logged actions" in result.answer) == (fault is not None)
    replaced = corral.assess(logs, treat_all, columns={"action_prob": ""}, **ESTIMATED)
    assert replaced.propensities.are_estimated and replaced.verdict == "better"


def test_an_action_that_was_not_always_available_refutes_nothing():
    rng = np.random.default_rng(0)
    count = rng.integers(2, 4, 4000)
    logs = {"obs": rng.random(4000), "action": rng.integers(count), "action_prob": 1 / count}
    result = corral.assess(logs | {"reward": logs["action"] == 1}, treat_all, **ESTIMATED)
    assert result.verdict == "better" and "not always available" in result.answer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": None}, "needs the logs' obs"),
        ({"action": np.linspace(0.1, 0.9, 600)}, "one discrete action"),
        ({"action": np.arange(600) // 2}, "up to 256 actions"),
        ({"cluster": np.arange(600) % 4}, "at least 5 episodes or clusters"),
    ],
)
def test_logs_that_allow_no_estimate_are_refused(change, message):
    logs = {name: own for name, own in (confounded(600)[0] | change).items() if own is not None}
    with pytest.raises(InputError, match=message):
        corral.assess(logs | {"new": np.full(600, 0.5)}, target_column="new", **ESTIMATED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "three-steps"])
def test_intervals_cover_the_truth(name):
    problem = problems.PROBLEMS[name]()
    results = [
        corral.assess(problem.log(seed), problem.target, **problem.options, estimators=["wpdis"])
        for seed in range(1, 41)
    ]
    assert (
        sum(own.estimates["wpdis"].low <= problem.truth <= own.estimates["wpdis"].high for own in results)
        >= 34
    )
