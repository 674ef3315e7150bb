import json
import re
import sys
from pathlib import Path

import numpy as np
import ope_hard_cases as hard
import polars as pl
import pytest
from helpers import small
from scipy import stats

import corral
from corral import InputError
from corral.core import references

WEIGHTED = ["is", "pdis", "wis", "wpdis"]


def without_probabilities(logs):
    return {name: column for name, column in logs.items() if name != "action_prob"}


@pytest.mark.parametrize("actions", [2, 3])
@pytest.mark.parametrize("as_column", [False, True])
def test_a_segment_without_support_is_measured_and_never_better(actions, as_column):
    for seed in range(5):
        logs, (target,), _, _ = hard.unsupported_segment(seed, actions, rows=4000)
        logs["new"] = 1.0 * (logs["action"] == 0)
        given = {"target_column": "new"} if as_column else {"policy": target}
        result = corral.assess(logs, **given, estimators=WEIGHTED)
        assert result.estimates["wis"].difference.low > 0 and result.verdict == "cannot tell"
        assert result.support == pytest.approx(np.mean(logs["obs"][:, 0] <= 0.96), abs=0.01)


def test_a_segment_without_support_is_found_without_probabilities():
    logs, (target,), _, _ = hard.unsupported_segment(0, rows=3000)
    result = corral.assess(without_probabilities(logs), target)
    assert (result.verdict, result.support) == ("cannot tell", pytest.approx(0.96, abs=0.015))


def test_forced_actions_need_no_observations():
    logs = {"reward": [0, 1] * 495 + [0] * 10, "action_prob": [0.5] * 990 + [1] * 10, "new": [0.2, 0.8] * 500}
    result = corral.assess(logs, target_column="new")
    assert (result.verdict, result.support) == ("cannot tell", pytest.approx(1 - 0.01 * 0.5))


def test_a_segment_of_two_features_is_named():
    rng = np.random.default_rng(0)
    country, age = rng.choice(["de", "es", "fr", "it", "uk"], 5000), rng.integers(20, 70, 5000)
    is_barred = (country == "fr") & (age >= 60)
    logged = np.where(is_barred[:, None], [0, 0.5, 0.5], 1 / 3)
    logs = hard.bandit(age, logged, np.tile([1, 0, 0], (5000, 1)), 1, rng)
    logs |= {"age": logs.pop("obs"), "country": country.tolist()}
    columns = {"obs": ["age", "country"]}
    result = corral.assess(logs, hard.always(0.5, 0.25, 0.25), columns=columns, estimators=WEIGHTED)
    assert result.support == pytest.approx(1 - is_barred.mean() / 2, abs=0.005)
    assert result.verdict == "cannot tell" and "country with age" in result.warnings[0]


@pytest.mark.parametrize("visits", [1, 20])
def test_full_support_draws_no_alarm_even_if_a_user_keeps_one_action(visits):
    for seed in range(10):
        logs, (target,), _, _ = hard.small_gain(seed)
        logs = {name: own.repeat(visits, 0) for name, own in {**logs, "cluster": np.arange(500)}.items()}
        assert corral.assess(logs, target, estimators=WEIGHTED).support == 1


def test_equal_candidates_seldom_give_a_winner():
    cases = (hard.equal_candidates(seed, rows=400) for seed in range(30))
    rankings = [corral.rank(case.logs, case.targets, estimators=["wis"]) for case in cases]
    assert sum(any(own.verdict != "cannot tell" for own in ranking.targets) for ranking in rankings) <= 3
    assert sum(ranking.targets[0].estimates["wis"].difference.low > 0 for ranking in rankings) >= 6


def test_a_verdict_among_candidates_uses_bonferronis_interval():
    rewards = np.linspace(-1, 1, 100)
    logs = {"reward": rewards + 0.1, "action_prob": [0.25] * 100, **dict.fromkeys("abcd", [0.5] * 100)}
    result = corral.rank(logs, target_columns=list("abcd"), estimators=["is"]).targets[0]
    # Each weight is 2, so the difference is the mean reward, with one more episode's variance.
    error = np.sqrt(stats.sem(rewards) ** 2 + rewards.var() / 100**2)
    span = re.search(r"all 4 candidates at once: (\S+) to (\S+)\)", result.explanation).groups()
    assert list(map(float, span)) == pytest.approx(stats.t.interval(1 - 0.05 / 4, 99, 0.1, error), rel=1e-3)
    assert result.candidates == 4


def test_exact_weights_outrank_a_confounded_model():
    logs, targets, gains, _ = hard.hidden_confounder(0)
    ranking = corral.rank(logs, targets)
    assert ranking.ranked_by == "wdr" and [own.verdict for own in ranking.targets] == ["better", "worse"]
    best, worst = ranking.targets
    assert best.estimates["wdr"].difference.value == pytest.approx(gains[1], abs=0.12)
    assert best.estimates["dm"].value < worst.estimates["dm"].value and "set aside" in best.warnings[0]
    alone = corral.assess(without_probabilities(logs), targets[0])
    assert "no hidden confounder" in alone.explanation and "no hidden confounder" in alone.assumptions[0]


@pytest.mark.parametrize(("chance", "ranked_by"), [(0.5, "wdr"), (0.02, "dm")])
def test_only_a_warning_about_weights_ranks_by_dm(chance, ranked_by):
    rng = np.random.default_rng(0)
    logs = hard.bandit(np.zeros(200), np.tile([chance, 1 - chance], (200, 1)), np.ones((200, 2)), 1, rng)
    ranking = corral.rank({**logs, "cluster": np.arange(200) % 8}, [hard.always(1, 0), "uniform"])
    assert ranking.ranked_by == ranked_by and "only 8 independent" in " ".join(ranking.targets[0].warnings)


def test_with_a_thousand_actions_dm_is_set_aside_and_vetoes_nothing():
    logs, (target,), (gain,), _ = hard.many_actions(0)
    result = corral.assess(logs, target)
    assert result.verdict == "better" and result.warnings[0].startswith("dm is set aside")
    assert result.estimates["wdr"].difference.value == pytest.approx(gain, abs=0.12)


def test_a_model_that_misses_the_targets_actions_gives_no_verdict():
    logs, (target,), (gain,), _ = hard.many_actions(0, rows=2000, actions=150)
    result = corral.assess(without_probabilities(logs), target)
    assert result.estimates["dm"].difference.high < gain
    assert result.verdict == "cannot tell" and "FQE's model is off by -" in " ".join(result.warnings)


@pytest.mark.parametrize("stays", [False, True])
def test_a_target_that_leaves_an_experts_states_draws_a_warning(stays):
    logs, (uniform,), _, options = hard.experts_logs(0)
    logs["reward"] = logs["reward"] - logs["obs"][:, 2] ** 2  # So that the returns differ.
    result = corral.assess(logs, hard.balancer(3.5) if stays else uniform, **options)
    assert any("leaves the states that the logs show" in own for own in result.warnings) != stays
    assert result.support > 0.95 if stays else (result.support < 0.7 and result.verdict == "cannot tell")


def test_a_column_of_chosen_actions_draws_a_warning_or_a_refusal():
    rng = np.random.default_rng(0)
    actions, chosen = rng.integers(2, size=(2, 400))
    logs = {"action": actions, "reward": 1.0 * actions, "action_prob": [0.5] * 400}
    for column in (chosen, actions):
        assert "chosen actions" in corral.assess({**logs, "new": column}, target_column="new").warnings[-1]
    with pytest.raises(InputError, match="not the action it chooses"):
        corral.assess({**logs, "new": chosen + 1}, target_column="new")
    # A deterministic target's probabilities look the same, and still get their verdict.
    assert corral.assess({**logs, "new": actions == 1}, target_column="new").verdict == "better"
    assert not corral.assess({**logs, "new": 0.1 + 0.8 * actions}, target_column="new").warnings


def test_the_command_and_the_report_give_support_and_assumptions(cli):
    logs = {"reward": [0, 1] * 50, "action_prob": [0.5] * 80 + [1.0] * 20, "new": 0.5}
    pl.DataFrame(logs).write_csv("a.csv")
    words = "ope", "a.csv", "--target-column", "new"
    text = cli(*words).out
    assert "Support   90.0% of" in text and "Assumes   The logged probabilities" in text
    Path("ope.json").write_text(cli(*words, "--json").out)
    assert cli("report", "ope.json", "--out", "report.html").status == 0
    assert all(part in Path("report.html").read_text() for part in ("support 90.0%", "Assumed: The logged"))


def test_a_runs_code_is_imported_only_on_trust_and_its_policy_class_never(cli):
    network = "import torch\nopen('sprung', 'w').close()\nclass Net(torch.nn.Linear): pass\n"
    Path("net.py").write_text(network)
    run = corral.train(
        small(env={"id": "CartPole-v1"}, model={"hidden": [64, 64], "network": "net.py:Net"}), "run"
    )
    corral.record(run, "logs.parquet", episodes=2)
    del sys.modules[references.resolve("net.py:Net", "network").__module__]
    Path("sprung").unlink()

    words = "ope", "logs.parquet", "--policy", "run", "--estimators", "is"
    refused = cli(*words, "--no-trust-code")
    assert refused.status == 2 and "net.py:Net" in refused.err and not Path("sprung").exists()
    with pytest.raises(InputError, match="trust_code=False"):
        corral.assess("logs.parquet", run, trust_code=False)
    trusted = cli(*words)
    assert trusted.status == 0 and trusted.err.index("names code") < trusted.err.index("Importing")
    assert Path("sprung").exists()

    Path("trap.py").write_text("open('trapped', 'w').close()")
    for manifest in run.path.glob("checkpoints/step-*/manifest.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"policy": "trap.py:Policy"}))
    assert "not built in" in cli(*words).err and not Path("trapped").exists()
