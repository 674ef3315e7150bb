"""Whether one group of seeds beats another."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import small
from scipy import stats
from toys import Constant

import corral
from corral.core import yaml
from corral.core.log import rounded
from corral.core.section import flattened
from corral.functional.intervals import difference_interval
from corral.report import curves
from corral.report.comparing import comparisons, settings
from corral.report.comparing.verdicts import judge

BASE = small(
    env={"kwargs": {"max_episode_steps": 5}}, eval={"episodes": 1, "every_steps": 32}, engine="torch"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Three seeds of each of two groups, evaluated at steps 32, 64 and 96."""
    folder = tmp_path_factory.mktemp("runs")
    for name, lr, seeds in (("a", 3e-4, (0, 1, 2)), ("b", 0.03, (3, 4, 5))):
        for place, seed in enumerate(seeds):
            corral.train(BASE.replace(name=name, lr=lr, seed=seed), folder / name / str(place))
    return folder


@pytest.fixture
def runs(trained):
    return Path(shutil.copytree(trained, "runs"))


def compared():
    groups, _ = curves.pool(sorted(Path("runs").glob("*/*")))
    (panel,) = comparisons.of_groups("task", groups)
    return [dict(zip(panel.table[0], row, strict=True)) for row in panel.table[1:]], panel


def scores(group, steps):
    rows = [row for run in sorted(Path("runs", group).iterdir()) for row in corral.Run(run).metrics()]
    return [row["eval_return"] for row in rows if row["steps"] == steps]


def by_scipy(first, second, level=0.95):
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval(level)
    return f"{rounded(np.mean(first) - np.mean(second))}\n({rounded(low)} to {rounded(high)})"


def edit_rows(pattern, change):
    for run in Path("runs").glob(pattern):
        rows = filter(None, map(change, corral.Run(run).metrics()))
        (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit_configs(pattern, **changes):
    for run in Path("runs").glob(pattern):
        (run / "config.yaml").write_text(corral.Run(run).config.replace(**changes).to_yaml())


@pytest.mark.parametrize(("sizes", "pairs", "scale"), [((2, 2), 1, 1), ((3, 9), 1, 1e-9), ((8, 4), 6, 1e60)])
def test_the_interval_is_scipys(sizes, pairs, scale):
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 1, sizes[0]), rng.normal(0, 5, sizes[1])
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval(1 - 0.05 / pairs)
    found = difference_interval(list(scale * first), list(scale * second), pairs)
    np.testing.assert_allclose(found, scale * np.array(expected), rtol=1e-9)


@pytest.mark.parametrize(("sizes", "stds"), [((3, 3), (1, 1)), ((4, 10), (5, 1))])
def test_the_interval_covers_the_true_difference_95_times_in_100(sizes, stds):
    rng = np.random.default_rng(0)
    first, second = rng.normal(2, stds[0], (2000, sizes[0])), rng.normal(0, stds[1], (2000, sizes[1]))
    intervals = map(difference_interval, first.tolist(), second.tolist())
    assert 0.935 < np.mean([low < 2 < high for low, high in intervals]) < 0.975


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("noise", [0, 2])
def test_alike_groups_whose_seeds_learn_or_fail_seldom_get_a_verdict(seeds, noise):
    rng = np.random.default_rng(0)
    shape = (500, 2, seeds)
    drawn = np.where(rng.random(shape) < 0.5, 500, rng.normal(20, noise, shape))
    assert np.mean([judge(*pair).verdict != "cannot tell" for pair in drawn.tolist()]) < 0.075


@pytest.mark.parametrize(
    ("first", "second", "pairs", "verdict", "remark"),
    [
        ([500] * 5, [500] * 3, 1, "cannot tell", "Every seed scored 500"),
        ([0.1 + 0.2] * 9, [0.3] * 7, 1, "cannot tell", "Every seed scored 0.3"),
        ([1] * 3, [0] * 3, 1, "cannot tell", "by luck"),  # 2 of 20 deals
        ([0] * 4, [1] * 4, 1, "worse", "no interval"),  # 2 of 70
        ([0] * 4, [1] * 4, 3, "cannot tell", "by luck"),
        ([500] * 3, [20, 21, 22], 1, "better", "rare outcomes"),
        ([500, 501], [20, 21, 22], 1, "cannot tell", "needs 3 seeds"),
        ([4, 5, 6], [1, 2, 3], 1, "better", "confirm it with 5"),  # p is 0.021
        ([4, 5, 6], [1, 2, 3], 3, "cannot tell", "luck of the seeds"),
    ],
)
def test_verdicts_at_the_edges(first, second, pairs, verdict, remark):
    judgement = judge(first, second, pairs)
    assert judgement.verdict == verdict and remark in judgement.remark
    assert judgement.low is None or judgement.low < judgement.high


def test_groups_are_compared_on_their_last_evaluations(runs):
    (row,), panel = compared()
    assert (row["A"], row["B"], row["At step"], panel.warnings) == ("a", "b", "96", [])
    assert (
        row["A minus B"] == by_scipy(scores("a", 96), scores("b", 96))
        and row["Verdict on A"] == "cannot tell"
    )
    edit_rows("b/*", lambda row: row | {"eval_return": row["eval_return"] + 1000})
    (row,), _ = compared()
    assert row["Verdict on A"] == "worse" and row["In words"].startswith("b beats a. If seeds")


def test_a_run_that_ended_early_moves_the_comparison_to_a_step_that_all_reached(runs):
    edit_rows("b/1", lambda row: row["steps"] <= 64 and row)
    (row,), _ = compared()
    assert row["At step"] == "64" and row["A minus B"] == by_scipy(scores("a", 64), scores("b", 64))
    assert "Some went on, to 96" in row["In words"] and "not reached their stop rule" in row["In words"]
    edit_rows("a/*", lambda row: row["steps"] == 96 and row)
    rows, panel = compared()
    assert not rows and "no step at which all" in panel.warnings[0]


def test_a_seed_counts_once_and_one_seed_gets_no_verdict(runs):
    edit_configs("b/*", seed=3)
    rows, panel = compared()
    assert not rows and "No verdict on b: one seed" in panel.warnings[0]


def test_a_run_without_an_evaluation_is_not_passed_over(runs):
    edit_rows("b/1", lambda row: row | {"eval_return": None})
    rows, panel = compared()
    assert not rows and "a run has no evaluation" in panel.warnings[0]


def test_runs_that_stopped_at_stop_reward_get_no_verdict(runs):
    for seed in range(3):
        corral.train(BASE.replace(name="c", seed=seed, stop={"reward": -1000}), f"runs/c/{seed}")
    edit_configs("b/*", stop={"reward": 1000})  # Never reached.
    rows, panel = compared()
    assert [(row["A"], row["B"]) for row in rows] == [("a", "b")]
    assert "No verdict on c: a run stopped at stop.reward" in panel.warnings[0]


def test_scores_from_before_a_resume_changed_the_task_do_not_count(runs):
    edit_configs("a/*", env={"kwargs": {"g": 5}})
    for run in Path("runs/b").iterdir():
        corral.resume(run, env={"kwargs": {"g": 5}}, stop={"steps": 128})
    rows, panel = compared()
    assert not rows and "no step at which all" in panel.warnings[0]


def test_different_evaluations_and_estimates_from_logs_get_no_verdict(runs):
    edit_configs("b/*", eval={"deterministic": False})
    rows, panel = compared()
    assert not rows and "eval.deterministic (False against True)" in panel.warnings[0]
    Path("logs.csv").touch()
    edit_configs("*/*", eval={"deterministic": True, "logs": {"path": "logs.csv"}})
    rows, panel = compared()
    assert not rows and "No verdict on a, b: the scores are estimates from logs" in panel.warnings[0]


def test_language_models_are_compared_only_on_the_same_prompts_rewards_and_sampling():
    base = corral.load_config("grpo-arithmetic")

    def differing(digest="same", **changes):
        groups = [
            curves.Group("", dict(flattened(config.to_dict())), digests={"data.path": own})
            for config, own in ((base, "same"), (base.replace(**changes), digest))
        ]
        return [text.split()[0] for text in settings.differences(*map(settings.of_group, groups))]

    assert differing(lr=0.5, group_size=2, model={"name": "other/model"}) == []
    assert differing(digest="edited") == ["data.path"]
    assert differing(max_new_tokens=999, eval={"samples": 16}) == ["eval.samples", "max_new_tokens"]
    assert differing(rewards=[base.rewards[0].model_dump() | {"weight": 7}])[0] == "rewards.0.weight"
    base = corral.load_config("grpo-calculator")
    assert differing(max_turns=7) == ["max_turns"] and differing(tools=["math:sqrt"]) == ["tools.0"]


LAST = {"log": {"info": [{"key": "x", "reduce": "last"}]}, "eval": {"metric": "x"}}


@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        ({}, {"env": {"kwargs": {"g": 5}}}, ["env.kwargs.g"]),
        ({}, {"eval": {"env": {"kwargs": {"g": 5}}}}, ["env.kwargs.g"]),
        ({}, {"eval": {"env": {"id": "Other-v0"}}}, ["env.id"]),
        ({}, {"env": {"wrappers": ["ClipAction"]}}, ["env.wrappers.0.name"]),
        ({}, {"eval": {"metric": "length", "episodes": 7}}, ["eval.metric"]),
        (LAST, LAST | {"log": {"info": ["x"]}}, ["log.info"]),
        ({"env": {"kwargs": {"g": 5}}}, {"env": {"kwargs": {"g": 9}}, "eval.env.kwargs.g": 5.0}, []),
        ({}, {"env": {"wrappers": ["ClipAction"]}, "eval": {"env": {"wrappers": []}}}, []),
        ({}, {"env": {"num_envs": 4}, "gamma": 0.5, "eval": {"every_steps": 9}, "log": {"info": ["x"]}}, []),
    ],
)
def test_only_what_a_score_depends_on_keeps_groups_apart(first, second, keys):
    def of(changes):
        stored = yaml.parse(BASE.replace(**changes).to_yaml(), "config")
        return settings.of_group(curves.Group("", dict(flattened(stored))))

    assert [text.split()[0] for text in settings.differences(of(first), of(second))] == keys


def test_with_many_groups_the_leaders_pairs_are_shown_and_all_pairs_widen_them(runs):
    for number, name in enumerate("cdef", start=1):
        shutil.copytree("runs/a", f"runs/{name}")
        edit_configs(f"{name}/*", name=name)
        shift = 500 if name == "e" else number
        edit_rows(
            f"{name}/*", lambda row, by=shift: row | {"eval_return": row["eval_return"] + by, "seconds": by}
        )
    rows, panel = compared()
    assert [(row["A"], row["B"]) for row in rows] == [("e", other) for other in "abcdf"]
    assert rows[1]["A minus B"] == by_scipy(scores("e", 96), scores("b", 96), 1 - 0.05 / 15)
    assert "Of 15 pairs" in panel.text[1]


def priced(prices):
    return Constant(reward=float(Path(prices).read_text()))


def test_a_changed_file_among_the_envs_arguments_is_another_task(caplog):
    config = small(env={"id": priced, "kwargs": {"prices": "prices.txt"}}, eval={"episodes": 1})
    for name, price in ("a", "1"), ("b", "10"):
        Path("prices.txt").write_text(price)
        for seed in range(2):
            corral.train(config.replace(name=name, seed=seed), f"runs/{name}/{seed}")
    rows, panel = compared()
    assert not rows and "env.kwargs.prices (in what it holds)" in panel.warnings[0]
    corral.evaluate("runs/b/0", episodes=1)
    assert "edited since training" not in caplog.text
    corral.evaluate("runs/a/0", episodes=1)
    assert "What env.kwargs.prices names has been edited since training" in caplog.text
    corral.resume("runs/b/0", stop={"steps": 128})
    assert "has changed" not in caplog.text
    corral.resume("runs/a/0", stop={"steps": 128})
    assert "The file in env.kwargs.prices has changed" in caplog.text and "chosen anew" not in caplog.text
