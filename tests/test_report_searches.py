"""The report of a search, from its search.json."""

import json
import re
from html import unescape
from pathlib import Path

import pytest
from helpers import small
from scipy import stats

import corral
from corral.core.log import rounded
from corral.report import search_file, searches

NAME = "<i>mine</i> $a^$"


def trial(number, state, score, lr, choice, error=None):
    curve = [] if score is None else [[100, score / 2], [200, score]]
    values = {"lr": lr, NAME: choice}
    keys = {"state": state, "values": values, "score": score, "steps": 200, "curve": curve, "error": error}
    return {"number": number, "further": "key", **keys}


def finalist(number, scores):
    low, high = stats.ttest_1samp(scores, 0).confidence_interval()
    return {
        "number": number,
        "seeds": [7, 8, 9],
        "scores": scores,
        "mean": sum(scores) / 3,
        "low": low,
        "high": high,
    }


def search(**changes):
    trials = [
        trial(0, "pruned", 99.0, 1e-4, None),
        trial(1, "complete", 70.0, 0.00123456789, [64, 64]),
        trial(2, "failed", None, 1e-2, "null", "<b>NaN</b> in the loss"),
        trial(3, "complete", 80.0, 3e-4, True),
        trial(4, "running", float("nan"), 2e-3, 1),
    ]
    finalists = [finalist(3, [10, 12, 14]), finalist(1, [60, 61, 65])]
    space = {"lr": "log:1e-4:1e-2", NAME: "null,[64, 64],'null',true,1"}
    keys = {"name": NAME, "metric": "return", "space": space, "trials": trials, "finalists": finalists}
    return {"format": 1, "kind": "search", **keys, "winner": 1, **changes}


def write(values, folder="runs/tuned"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "search.json").write_text(json.dumps(values))


def panels(values):
    return searches.of_search(search_file.parse(values, Path("search.json")))


def labels(chart):
    return list(map(unescape, re.findall(r"<text[^>]*>([^<]*)</text>", chart)))


def test_a_search_shows_its_winner_finalists_trials_and_keys():
    outcome, by_key, trials = panels(search(disqualified={"0": "NaN"}))
    assert outcome.warnings == ["Trial 0 was a finalist, but failed on a fresh seed: NaN"]
    assert outcome.text[0] == f"Trial 1 won, with lr=0.00123456789, {NAME}=[64, 64]."
    assert outcome.text[1] == "On fresh seeds its mean return is 62 (55.43 to 68.57)."
    low, high = stats.ttest_ind([10, 12, 14], [60, 61, 65], equal_var=False).confidence_interval()
    assert [row[4] for row in outcome.table[1:]] == [
        f"worse: -50\n({rounded(low)} to {rounded(high)})",
        "the winner",
    ]
    assert trials.table[1:] == [
        ["3", "finalist", "80", "200", "0.0003", "true", ""],
        ["1", "winner", "70", "200", "0.001235", "[64, 64]", ""],
        ["4", "running", "-", "200", "0.002", "1", ""],
        ["0", "pruned", "99", "200", "0.0001", "null", ""],
        ["2", "failed", "-", "200", "0.01", "'null'", "<b>NaN</b> in the loss"],
    ]
    assert {"lr", "0.0001", "0.001", "0.01"} <= set(labels(by_key.charts[0]))
    assert {NAME, "null", "'null'", "true", "[64, 64]"} <= set(labels(by_key.charts[1]))


def test_a_searchs_trials_are_not_listed_as_runs(cli):
    write(search(space={}))
    Path("runs/search.json").write_text("someone else's")
    for name, folder in (("a-trial", "runs/tuned/0"), ("plain", "runs/plain")):
        run = corral.train(small(name=name, stop={"steps": 32}, engine="torch"), folder)
        (run.path / "metrics.jsonl").write_text("")  # Charts are not the point here.
    assert cli("report", "runs", "runs/tuned", "--out", "report.html").status == 0
    page = Path("report.html").read_text()
    assert page.count("Trial 1 won") == 1 and "<td>plain</td>" in page
    assert "a-trial" not in page and "<b>" not in page and "<i>mine" not in page
    assert cli("report", "runs/tuned/0", "--out", "report.html").status == 0
    assert "<td>a-trial</td>" in Path("report.html").read_text()


@pytest.mark.parametrize("trials", [[], [trial(0, "running", None, 1e-3, 1) | {"values": {}}]])
def test_an_unfinished_search_names_no_winner(cli, trials):
    write(search(trials=trials, finalists=[], winner=None))
    assert cli("report", "runs/tuned", "--out", "report.html").status == 0
    assert "There is no winner" in Path("report.html").read_text()


def test_a_long_search_says_what_it_leaves_out():
    trials = [trial(number, "complete", float(number), 1e-3, 1) | {"curve": []} for number in range(1000)]
    *_, shown = panels(search(trials=trials, space={}))
    assert [row[0] for row in shown.table[1:]] == [str(number) for number in range(999, 899, -1)]
    assert "one trial in 4" in shown.text[1] and "the last 900" in shown.text[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(search(format=2, trials="anew")), "has format 2, which needs a later Corral"),
        (json.dumps(search(trials=[{"number": 0}])), "damaged at trials.0.state"),
        (json.dumps(search(winner=9)), "there is no trial 9"),
        (json.dumps(search())[:60], "search.json is not the JSON"),
    ],
    ids=["later", "field", "winner", "torn"],
)
def test_a_later_or_damaged_search_is_refused(cli, text, message):
    Path("search.json").write_text(text)
    status, _, errors = cli("report", ".", "--out", "report.html")
    assert status == 2 and message in errors and not Path("report.html").exists()
