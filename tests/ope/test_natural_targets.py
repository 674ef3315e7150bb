"""Targets as a data scientist has them: frames, estimators, chosen actions and continuous functions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import corral
from corral import InputError

IS = {"estimators": ["is"]}


@pytest.fixture
def logs():
    rng = np.random.default_rng(0)
    age = np.where(rng.random(600) < 0.1, np.nan, rng.integers(18, 80, 600))
    action = rng.choice(["mail", "call"], 600, p=[0.7, 0.3])
    return pd.DataFrame(
        {
            "Age": age,
            "home town": rng.choice(["Oslo", "Rome", None], 600),
            "is_member": rng.random(600) < 0.5,
            "action": action,
            "reward": rng.random(600) + ((action == "call") & (age > 50)),
            "action_prob": np.where(action == "mail", 0.7, 0.3),
        }
    )


def by_hand(logs, chances):
    return np.mean(chances / logs["action_prob"] * logs["reward"])


def value(*arguments, **options):
    return corral.assess(*arguments, **IS, **options).estimates["is"].value


def rule(people: pd.DataFrame):
    assert list(people) == ["Age", "home town", "is_member"] and people["is_member"].dtype == bool
    return np.where((people["Age"] > 50) | people["home town"].isna(), "call", "mail")


def polars_rule(people: "pl.DataFrame"):
    is_called = (pl.col("Age") > 50) | pl.col("home town").is_null()
    return people.select(pl.when(is_called).then(pl.lit("call")).otherwise(pl.lit("mail"))).to_series()


@pytest.mark.parametrize("function", [rule, polars_rule])
@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "jsonl"])
def test_a_function_gets_the_users_frame_without_the_outcomes(logs, function, form):
    logs.to_csv("a.csv", index=False), logs.to_parquet("a.parquet")
    logs.to_json("a.jsonl", orient="records", lines=True, double_precision=15)
    expected = by_hand(logs, rule(logs.iloc[:, :3]) == logs["action"])
    assert value(logs if form == "frame" else f"a.{form}", function) == pytest.approx(expected)


def test_a_frames_rows_follow_the_episodes_and_keep_their_types():
    logs = pd.DataFrame(
        {"episode": [2, 1, 2, 1], "t": [1, 1, 0, 0], "action": [0, 1, 1, 0]}, index=[9, 9, 4, 2]
    )
    logs = logs.assign(tier=pd.Categorical([0, 1, 1, 0]), reward=[1, 2, 4, 8], action_prob=0.5)

    def own_tier(rows: pd.DataFrame):
        return rows["tier"].cat.codes

    assert value(logs, own_tier, gamma=1) == 4 * 15 / 2


def test_missing_observations_do_not_stop_fqe(logs):
    result = corral.assess(logs, rule, columns={"obs": ["Age", "home town"]})
    assert result.verdict == "better" and "Observations lack values: Age in" in " ".join(result.notes)
    truth = 0.5 + np.mean(logs["Age"] > 50)
    assert result.estimates["dm"].value == pytest.approx(truth, abs=0.06)
    with pytest.raises(InputError, match="the cell is empty"):
        corral.assess(logs, lambda obs: ["mail"] * len(obs), columns={"obs": "Age"})


def fitted(logs, names=("Age", "home town")):
    prepare = make_column_transformer((SimpleImputer(), ["Age"]), (OneHotEncoder(), [names[1]]))
    labels = np.where(logs["Age"] > 50, "call", "mail")
    return make_pipeline(prepare, LogisticRegression(C=1e-4)).fit(logs[list(names)], labels)


def test_a_pipeline_predicts_or_samples_from_the_columns_it_was_fitted_on(logs):
    model, inputs = fitted(logs), logs[["Age", "home town"]]
    logs[logs.columns[::-1]].to_csv("a.csv", index=False)
    assert value("a.csv", model) == pytest.approx(by_hand(logs, model.predict(inputs) == logs["action"]))
    chances = model.predict_proba(inputs)[np.arange(600), 1 * (logs["action"] == "mail")]
    assert value("a.csv", model, target_mode="stochastic") == pytest.approx(by_hand(logs, chances))
    result = corral.assess("a.csv", model)
    assert (result.target, result.target_mode, result.basis) == ("Pipeline", "greedy", "wdr")


def test_an_estimator_that_cannot_be_a_policy_is_refused(logs):
    with pytest.raises(InputError, match="reads 'action', the logs' action"):
        corral.assess(logs, fitted(logs, ("Age", "action")))
    with pytest.raises(InputError, match="fitted on a column 'home town', which the logs lack"):
        corral.assess(logs.drop(columns="home town"), fitted(logs))
    with pytest.raises(InputError, match="NotFittedError"):
        corral.assess(logs, LogisticRegression(), columns={"obs": "is_member"})
    with pytest.raises(InputError, match="would run any code"):
        corral.assess(logs, "model.joblib")


def top_fifth(people: pd.DataFrame):
    people = people.sort_values("score")
    return (people["score"] > people["score"].quantile(0.8)).map({True: "call", False: "mail"})


def test_a_frame_function_sees_all_rows_and_may_reorder_them():
    rng = np.random.default_rng(0)
    logs = pd.DataFrame({"score": -np.arange(10_000), "action": rng.choice(["call", "mail"], 10_000)})
    logs = logs.assign(reward=rng.random(10_000), action_prob=0.5)
    expected = by_hand(logs, (logs.index < 2000) == (logs["action"] == "call"))
    assert value(logs, top_fifth) == pytest.approx(expected)
    assert value(logs.set_index("score"), top_fifth_of_index) == pytest.approx(expected)
    (
        logs[:5000].to_csv("1.csv", index=False),
        logs[5000:].rename(columns=str.title).to_csv("2.csv", index=False),
    )
    assert value(["1.csv", "2.csv"], top_fifth) == pytest.approx(expected)
    logs[5000:].drop(columns="score").assign(other=1).to_csv("2.csv", index=False)
    with pytest.raises(InputError, match="has no column 'score'"):
        value(["1.csv", "2.csv"], top_fifth)


def top_fifth_of_index(people: pd.DataFrame):
    return np.where(people["score"] > -2000, "call", "mail")


def test_a_csv_gives_a_pandas_function_what_read_csv_would():
    Path("a.csv").write_text(
        "flag,zone,action,reward,action_prob\nTrue,NA,0,1,1\n,EU,0,2,1\nFalse,None,0,3,1\n"
    )

    def check(rows: pd.DataFrame):
        pd.testing.assert_frame_equal(rows, pd.read_csv("a.csv")[["flag", "zone"]])
        return [0] * len(rows)

    assert value("a.csv", check) == 2


def test_an_estimators_columns_do_not_hide_a_confounder():
    """The logged policy gave action 1 mostly to VIPs, who pay more. The action itself costs 0.2."""
    rng = np.random.default_rng(0)
    logs = pd.DataFrame({"obs_0": rng.random(2000), "obs_1": rng.integers(2, size=2000)})
    logs["action"] = 1 * (rng.random(2000) < 0.2 + 0.6 * logs["obs_1"])
    logs["reward"] = logs["obs_1"] - 0.2 * logs["action"]
    model = LogisticRegression().fit(logs[["obs_0"]], logs["obs_0"] > 0.001)
    options = {"estimate_propensities": True, "estimators": ["wis"]}
    assert corral.assess(logs, model, **options).verdict == "worse"
    assert "not in obs: vip" in corral.assess(logs.rename(columns={"obs_1": "vip"}), model, **options).answer


def test_rounded_amounts_are_still_continuous():
    rng = np.random.default_rng(0)
    action = rng.uniform(0, 1, 2000).round(2)
    logs = {"obs": rng.random(2000), "action": action, "reward": action, "action_prob": np.ones(2000)}

    def leaning(rows: pd.DataFrame):
        return stats.beta(2 + rows["obs"], b=1)

    assert value(logs, leaning) == pytest.approx(by_hand(logs, stats.beta.pdf(action, 2 + logs["obs"], 1)))
    assert "no density" in corral.assess(logs, lambda obs: obs / 3, **IS).unavailable["is"]


def test_a_column_of_chosen_actions_is_a_target(logs):
    logs["new"] = np.where(logs["Age"] > 50, "call", "mail")
    is_same = logs["new"] == logs["action"]
    assert value(logs, target_action_column="new") == pytest.approx(by_hand(logs, is_same))
    mixed = value(logs, target_action_column="new", target_mode="epsilon:0.2")
    assert mixed == pytest.approx(by_hand(logs, 0.1 + 0.8 * is_same))
    assert corral.assess(logs, target_action_column="new", columns={"obs": "Age"}).basis == "wdr"
    logs.loc[:99, "new"] = "visit"
    result = corral.assess(logs, target_action_column="new", **IS)
    assert result.verdict == "cannot tell" and "never show: visit" in result.notes[-1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda obs: np.full(len(obs), 0.3), "gives 0.3, and the logs' actions are 0, 1"),
        (lambda obs: ["yes"] * len(obs), "names the actions yes"),
        (lambda obs: [1, 0, 1], "another shape"),
        (lambda obs: stats.norm(obs), "no column of continuous actions"),
    ],
)
def test_what_is_no_action_of_the_logs_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        corral.assess({"obs": range(9), "action": [0, 1, 0] * 3, "reward": range(9)}, function)


def test_a_frame_of_probabilities_goes_by_its_columns_names(logs):
    def mostly_mail(people: pd.DataFrame):
        return pd.DataFrame({"mail": 0.9, "call": 0.1}, people.index)

    with pytest.raises(InputError, match="Name them as the logs do"):
        value(logs, lambda obs: pd.DataFrame({"p_mail": 0.9, "p_call": 0.1}, range(len(obs))))
    assert value(logs, mostly_mail) == pytest.approx(
        by_hand(logs, np.where(logs["action"] == "mail", 0.9, 0.1))
    )


def test_continuous_functions_are_targets():
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, 2000), rng.standard_normal(2000)
    logs = {
        "obs": obs,
        "action": action,
        "reward": -((action - obs) ** 2),
        "action_prob": stats.norm.pdf(action),
    }
    logs["half"] = obs / 2
    expected = by_hand(logs, stats.norm.pdf(action, obs, 0.5))
    sampling = corral.assess(logs, lambda obs: stats.norm(obs, 0.5))
    assert sampling.estimates["is"].value == pytest.approx(expected)
    assert sampling.estimates["wdr"].value == pytest.approx(-0.25, abs=0.03)
    regression = LinearRegression().fit(obs[:, None], obs / 2)
    for result in corral.rank(logs, [regression], target_action_columns=["half"]).targets:
        assert result.basis == "dm" and "no density" in result.unavailable["is"]
        assert result.estimates["dm"].value == pytest.approx(-1 / 12, abs=0.04)


def test_each_pair_of_named_candidates_gets_an_interval(logs):
    def always(action):
        return lambda obs: [action] * len(obs)

    policies = {"mail": always("mail"), "call": always("call"), "same": always("call")}
    ranking = corral.rank(logs, policies, **IS)
    pairs = {(own.first, own.second): own for own in ranking.differences}
    assert list(pairs) == [("call", "same"), ("call", "mail"), ("same", "mail")]
    terms = np.where(logs["action"] == "call", 1, -1) / logs["action_prob"] * logs["reward"]
    pair = pairs["call", "mail"]
    assert (pair.value, pair.verdict) == (pytest.approx(terms.mean()), "better")
    assert pair.value - pair.low == pytest.approx(
        stats.t.ppf(1 - 0.025 / 3, 599) * stats.sem(terms), rel=0.01
    )
    assert (pairs["call", "same"].value, pairs["call", "same"].verdict) == (0, "cannot tell")


def test_the_command_names_candidates_and_answers_first(logs, cli):
    logs.assign(new=np.where(logs["Age"] > 50, "call", "mail")).to_csv("a.csv", index=False)
    code = "from sklearn.dummy import DummyClassifier\nmodel = DummyClassifier().fit([[0]], ['mail'])"
    Path("natural.py").write_text(code)
    words = [
        "ope",
        "a.csv",
        "--policy",
        "old=natural.py:model",
        "--target-action-column",
        "new",
        "--estimators",
        "wis",
    ]
    status, out, _ = cli(*words)
    assert status == 0 and out.startswith("new is better than the logged policy. It earns about")
    assert out.index("old is worse") < out.index("new is better than old.") < out.index("Logs ")
    ranking = corral.rank(
        "a.csv", {"old": "natural.py:model"}, target_action_columns=["new"], estimators=["wis"]
    )
    assert f"{ranking}\n" == out and str(ranking.targets[1]).startswith("old is worse")
    Path("r.json").write_text(cli(*words, "--json").out)
    assert json.loads(Path("r.json").read_text())["differences"][0]["second"] == "old"
    assert cli("report", "r.json", "--out", "r.html").status == 0
    assert "Against" in Path("r.html").read_text() and "It earns about" in Path("r.html").read_text()
    assert "same name" in cli(*words, "--policy", "old=uniform").err
