import numpy as np
import ope_estimated as problems
import pandas as pd
import pytest

import corral
from corral import InputError

RANKED = {"columns": {"position": "position"}}
TWO_SLATES = {
    "episode": [7, 8, 7, 8],
    "position": [2, 1, 1, 2],
    "obs": [0, 1, 0, 1],
    "action": ["b", "b", "a", "c"],
    "reward": [1, 2, 4, 8],
    "action_prob": [0.5, 0.25, 0.2, 0.4],
    "new": [1, 0.5, 0.6, 0.1],
}


def values(*arguments, **options):
    result = corral.assess(*arguments, **RANKED, **options)
    return {name: estimate.value for name, estimate in result.estimates.items()}


def test_both_estimators_by_hand():
    """The ratios are 3 and 2 in one slate, and 2 and 1/4 in the other."""
    expected = {"iips": (3 * 4 + 2 * 1 + 2 * 2 + 8 / 4) / 2, "rips": (3 * 4 + 6 * 1 + 2 * 2 + 8 / 2) / 2}
    assert values(TWO_SLATES, target_column="new") == pytest.approx(expected)
    assert values(TWO_SLATES, target_column="new", horizon=1) == pytest.approx({"iips": 8, "rips": 8})
    result = corral.assess(TWO_SLATES, target_column="new", **RANKED)
    assert (result.gamma, result.behavior_value) == (1, 7.5)
    assert [text[:5] for text in result.assumptions[1:3]] == ["iips:", "rips:"]


def by_position(rows: pd.DataFrame):
    return np.where(rows["position"] == 1, "a", "c")


@pytest.mark.parametrize(
    "function",
    [
        by_position,
        lambda obs: [["a", "c", "b"]] * len(obs),
        lambda obs: np.tile([[1.0, 0, 0], [0, 0, 1]], (len(obs), 1, 1)),
    ],
)
def test_a_function_gives_an_item_a_ranking_or_probabilities_by_position(function):
    assert values(TWO_SLATES, function) == pytest.approx(
        {"iips": (4 / 0.2 + 8 / 0.4) / 2, "rips": 4 / 0.2 / 2}
    )


def test_a_column_called_position_has_no_role_unless_it_is_mapped():
    assert "iips" not in corral.assess(TWO_SLATES, target_column="new").estimates
    with pytest.raises(InputError, match="--column position=NAME"):
        corral.assess(TWO_SLATES, target_column="new", estimators=["iips"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "uniform", "estimators": ["wis"]}, "iips and rips, and not wis"),
        ({"policy": "uniform", "gamma": 0.5}, "Leave out --gamma"),
        ({"policy": lambda obs: [["a"]] * len(obs)}, "fills 1 positions, and the logs have 2"),
        ({"policy": lambda obs: [[0, 1, 0]] * len(obs)}, "repeats an item"),
    ],
)
def test_what_does_not_suit_a_ranking_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        values(TWO_SLATES, **options)


def test_without_slates_each_row_stands_alone():
    rows = {name: own for name, own in TWO_SLATES.items() if name != "episode"}
    result = corral.assess(rows, target_column="new", **RANKED)
    assert result.estimates["iips"].value == pytest.approx(5) and "episode=NAME" in result.unavailable["rips"]


def test_slates_without_repeats_ask_which_probabilities_they_hold():
    logs = problems.slates("rips").log(0)
    columns = {"position": "rank"}
    result = corral.assess(logs, "uniform", columns=columns)
    assert result.verdict == "cannot tell" and "No slate repeats an item" in result.answer
    weights = np.cumprod(1 / np.array([5, 4, 3]) / logs["action_prob"].reshape(-1, 3), 1)
    result = corral.assess(logs, "uniform", columns=columns, estimators=["rips"])
    assert result.estimates["rips"].value == pytest.approx(weights.ravel() @ logs["reward"] / 2000)
    assert not result.warnings


def test_a_fixed_ranking_has_support_where_every_ranking_is_logged():
    rng = np.random.default_rng(0)
    items = np.argsort(rng.random((9000, 5)))[:, :3].ravel()
    logs = {"episode": np.arange(27_000) // 3, "position": np.arange(27_000) % 3, "action": items}
    logs |= {"reward": rng.random(27_000) < items / 10, "action_prob": 1 / (5 - logs["position"])}
    result = corral.assess(logs, lambda obs: [[4, 3]] * len(obs), **RANKED, estimators=["rips"], horizon=2)
    assert (result.verdict, result.support) == ("better", 1)
    assert result.estimates["rips"].value == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize("name", ["iips", "rips"])
def test_intervals_cover_the_truth(name):
    problem = problems.slates(name, count=500)
    found = [corral.assess(problem.log(seed), **problem.options).estimates[name] for seed in range(40)]
    assert sum(own.low <= problem.truth <= own.high for own in found) >= 35


def test_iips_takes_estimated_propensities():
    problem = problems.slates("iips")
    options = {"columns": {"position": "rank", "action_prob": ""}, "estimate_propensities": True}
    result = corral.assess(problem.log(0), target_column="new", **options)
    assert result.estimates["iips"].low < problem.truth < result.estimates["iips"].high
    assert "not given the items above" in result.unavailable["rips"] and result.propensities.confounder > 1
