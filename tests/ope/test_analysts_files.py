"""An analyst's own table: outcomes among the inputs, formatted cells, and texts that pandas drops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import corral
from corral.data.leaks import outcome_warnings
from corral.data.logs import read_logs


def offers(count=600, seed=0):
    rng = np.random.default_rng(seed)
    fee, action, stays = (
        rng.uniform(10, 60, count).round(2),
        rng.integers(2, size=count),
        rng.random(count) < 0.6,
    )
    columns = {"fee": fee, "region": rng.choice(["NA", "EU"], count), "churned": np.where(stays, "No", "Yes")}
    return columns | {
        "action": action,
        "action_prob": np.full(count, 0.5),
        "reward": stays * fee - 2 * action,
    }


def suspected(table, obs):
    return [text.split("'")[1] for text in outcome_warnings(read_logs(table, {"obs": obs}))]


@pytest.mark.parametrize("seed", range(5))
def test_an_outcome_among_the_inputs_is_found_and_an_innocent_flag_is_not(seed):
    table = offers(seed=seed)
    assert suspected(table, "fee,region,churned") == ["churned"]
    assert suspected(table | {"reward": table["churned"] == "No"}, "region,churned") == ["churned"]
    rng = np.random.default_rng(seed)
    rare_clicks = {"reward": rng.random(600) < 0.02, "vip": rng.random(600) < 0.05}
    assert suspected(table | rare_clicks, "fee,region,vip") == []
    spent = rng.uniform(0, 90, 600)
    assert suspected(
        table | {"spent": spent, "reward": spent * (0.3 - 0.1 * table["action"])}, "fee,spent"
    ) == ["spent"]
    exact = {"reward": (table["region"] == "NA") == table["action"]}
    assert suspected(table | exact, "fee,region") == []


def test_training_and_the_verdict_both_ask_about_an_outcome(caplog):
    pd.DataFrame(offers() | {"note": None}).to_csv("offers.csv", index=False)
    logs = {"path": "offers.csv", "columns": {"obs": "fee,churned,note"}}
    corral.BCConfig(logs=logs, eval={"episodes": 0}).build()
    assert "'churned' is in obs" in caplog.text
    result = corral.assess("offers.csv", by_region, columns=logs["columns"], estimators=["wis"])
    assert any("'churned' is in obs" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$277.99", "($20.00)", "$1,250.50", "-$3.00"], [277.99, -20, 1250.5, -3]),
        (["277,99 €", "1.250,50 €", "-3,00 €"], [277.99, 1250.5, -3]),
        (["15%", "2.5%"], [0.15, 0.025]),
        (["$1,250,000", "$2,000", "$7"], [1_250_000, 2000, 7]),
        ([" $168.58 ", " $-   ", " $(10.00)"], [168.58, 0, -10]),
        (["12€50", "3€20"], None),
        (["$5", "€5"], None),
        (["15%", "0.2"], None),
        (["$1,250", "$2,500"], None),
    ],
)
def test_a_column_of_currency_or_percentages_is_read_unless_it_is_ambiguous(cells, numbers):
    pd.DataFrame({"reward": cells, "obs": cells}).to_csv("logs.csv", index=False)
    if numbers is None:
        with pytest.raises(corral.InputError, match=r"row 2, column 'reward'.*as in 1250\.5"):
            read_logs("logs.csv", {})
    else:
        assert read_logs("logs.csv", {}).rewards.tolist() == pytest.approx(numbers)


def test_a_decimal_comma_beside_a_unit_makes_a_point_ambiguous():
    Path("logs.csv").write_text('obs,reward\n"12,50 €",1.250 €\n"3,20 €",950 €\n', encoding="utf-8")
    with pytest.raises(corral.InputError, match="decimal or thousands"):
        read_logs("logs.csv", {})


def test_empty_cells_are_counted():
    Path("logs.csv").write_text("obs,reward\n1,\n2,5\n3,\n4,\n")
    with pytest.raises(corral.InputError, match=r"row 2.*as are 2 more"):
        read_logs("logs.csv", {})


def by_region(customers: pd.DataFrame):
    return (customers["region"] == "EU").astype(int)


def test_texts_that_pandas_takes_for_gaps_and_new_units_draw_warnings(caplog):
    pd.DataFrame(offers() | {"vip": (np.arange(600) < 4).astype(int)}).to_csv("offers.csv", index=False)
    notes = corral.assess("offers.csv", by_region, estimators=["wis"]).notes
    assert any("gets a gap where 'region' is NA" in note for note in notes)

    logs = {"path": "offers.csv", "columns": {"obs": "fee,region,vip"}}
    policy = corral.BCConfig(logs=logs, eval={"episodes": 0}).build().policy
    customers = pd.read_csv("offers.csv", keep_default_na=False)
    caplog.clear()
    spaced = customers.assign(region=customers["region"] + " ")
    assert (
        policy.log_prob(spaced, customers["action"]) == policy.log_prob(customers, customers["action"])
    ).all()
    policy.act({"fee": 20, "region": "EU", "vip": 1})
    assert not caplog.text
    policy.act(pd.read_csv("offers.csv"))
    assert "has gaps and no 'NA'" in caplog.text and "another unit" not in caplog.text
    policy.act(customers.assign(fee=100 * customers["fee"], region=["US"] + ["EU"] * 599))
    assert (
        "'fee' lies far outside" in caplog.text
        and "in a few rows. They count as one. It knows: EU, NA" in caplog.text
    )


def if_dear(customers: pd.DataFrame):
    return ((customers["fee"] > 1000) & (customers["plan"] == "10%")).astype(int)


def test_a_rule_and_a_policy_read_money_as_the_logs_do():
    table = pd.DataFrame(offers()).assign(plan="10%")
    table["fee"] = (table["fee"] * 30).round(2)
    table.assign(fee=table["fee"].map("${:,.2f}".format), rule=if_dear(table)).to_csv(
        "offers.csv", index=False
    )
    values = corral.rank("offers.csv", [if_dear], target_action_columns=["rule"], estimators=["is"]).targets
    assert values[0].estimates["is"].value == values[1].estimates["is"].value

    logs = {"path": "offers.csv", "columns": {"obs": "fee,churned"}}
    policy = corral.BCConfig(logs=logs, eval={"episodes": 0}).build().policy
    as_written = policy.log_prob(pd.read_csv("offers.csv"), table["action"])
    assert as_written == pytest.approx(policy.log_prob(table, table["action"]))
    with pytest.raises(corral.InputError, match="reads 'fee' as numbers"):
        policy.act({"fee": "$ many", "churned": "No"})
